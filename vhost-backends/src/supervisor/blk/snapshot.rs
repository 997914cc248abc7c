//! Copying an image as it was at one instant, while it is in use.

use std::fs::File;
use std::io;
use std::path::Path;

use bulkhead_host::ipc::Fd;
use bulkhead_host::space::Allowance;
use bulkhead_host::{clock, staging};
use rustix::io::Errno;

use super::disk::SupervisedDisk;
use super::error::ChangeError;
use super::instant::{CopyBeforeWrite, begin_copy};
use super::integrity::refuse_if_writes_lost;
use crate::services::blk::image_job::ImageJobKind;
use crate::supervisor::stop::Stopping;

const LEAST_CHUNK_BITS: u32 = 18;
const MOST_CHUNKS: u64 = 1 << 18;

/// Copies the image to `path`. The copy has the image's format, key and backing files. It appears whole or not at all.
/// Copying ends early once `is_wanted` returns false.
pub fn snapshot(
    disk: &SupervisedDisk,
    path: &Path,
    is_wanted: &dyn Fn() -> bool,
) -> Result<(), ChangeError> {
    let SupervisedDisk { backend, image, .. } = disk;
    let _change = begin_copy(disk)?;
    let unwritable = |error| ChangeError::Copy(path.into(), error);
    if path.symlink_metadata().is_ok() {
        return Err(unwritable(Errno::EXIST.into()));
    }
    let check_wanted = || match (backend.shared.stop.is_set(), is_wanted()) {
        (true, _) => Err(Stopping.into()),
        (false, false) => Err(ChangeError::Cancelled),
        (false, true) => Ok(()),
    };
    let staged = staging::stage(&path.with_file_name("")).map_err(unwritable)?;
    let file = Fd::from(staged.try_clone().map_err(unwritable)?);
    let copied = copy_before_writes(disk, &file, &check_wanted);
    // Check again: if a page was lost and evicted before it was copied, the kernel has reported that
    // by now.
    refuse_if_writes_lost(disk)?;
    copied.map_err(
        |error| {
            if let ChangeError::Io(error) = error { unwritable(error) } else { error }
        },
    )?;
    if disk.has_spare_clusters() {
        let tidy = disk.image_job(&image.on_copy(file.clone())?, None, ImageJobKind::Tidy);

        tidy.start()?.finish_while(|| check_wanted().is_ok())?;
    }
    file.sync_all().map_err(unwritable)?;
    check_wanted()?;
    staging::publish(&staged, path).map_err(unwritable)
}

/// Copies each chunk before the tender lets a write change it. The chunks that writes wait for go first.
fn copy_before_writes(
    disk: &SupervisedDisk,
    to: &File,
    check_wanted: &dyn Fn() -> Result<(), ChangeError>,
) -> Result<(), ChangeError> {
    let SupervisedDisk { image, config, state, .. } = disk;
    let copy = &state.copy;
    let least = disk.most_file_bytes()? / MOST_CHUNKS;
    let bits = (u64::BITS - least.leading_zeros()).max(LEAST_CHUNK_BITS);
    let instant = CopyBeforeWrite::begin(disk, bits)?;
    let from = image.reopen_cached(false)?.file;
    let len = image.lengths()?[0];
    to.set_len(len)?;
    let mut allowance = config.keeps_headroom.then(Allowance::default);
    let mut copy_chunk = |chunk: u64| {
        if copy.copied.contains(chunk) {
            return Ok(());
        }
        let range = chunk << bits..len.min((chunk + 1) << bits);
        let bytes = range.end.saturating_sub(staging::next_data(&from, range.start)?);
        if allowance.as_mut().is_some_and(|left| !left.take(to, bytes, 0, clock::now())) {
            return Err(io::Error::from(Errno::NOSPC));
        }
        staging::copy_sparsely(&from, to, range)?;
        copy.copied.insert(chunk);
        Ok(())
    };
    let chunks = len.div_ceil(1 << bits);
    let mut chunk = 0;
    let mut wanted_count = None;
    while chunk < chunks {
        instant.check()?;
        check_wanted()?;
        if wanted_count.replace(copy.wanted_count.get()) != wanted_count {
            copy.wanted.drain(copy.chunks.get()).try_for_each(&mut copy_chunk)?;
        }
        // Skip holes. The tender lets no write reach a chunk that is not copied yet, so such a chunk's holes are as
        // they were at the start.
        let first_with_data = (staging::next_data(&from, chunk << bits)? >> bits).min(chunks);
        copy.copied.insert_all(chunk..first_with_data);
        if first_with_data < chunks {
            copy_chunk(first_with_data)?;
        }
        chunk = first_with_data + 1;
    }
    instant.check()
}
