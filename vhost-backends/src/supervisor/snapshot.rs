//! Copying an image as it was at one instant, while it is in use.

use std::fs::File;
use std::io;
use std::path::Path;

use bulkhead_host::ipc::Fd;
use bulkhead_host::space::Allowance;
use bulkhead_host::{clock, staging};
use rustix::io::Errno;

use super::Supervisor;
use super::disk::{ChangeError, Disk, image_job};
use crate::services::blk::COPY_CHUNKS;
use crate::services::blk::image_job::ImageJobKind;
use crate::shared::config::{DiskConfig, Format};

const LEAST_CHUNK_BITS: u32 = 18;

impl Supervisor {
    /// The copy has the image's format, key and backing files. It appears whole or not at all.
    pub(super) fn copy_disk(
        &self,
        path: &Path,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(), ChangeError> {
        let disk @ Disk { image, config, state } = &self.disk()?;
        if self.handles().config.domain.as_ref().is_some_and(|domain| domain.vm.is_none()) {
            return Err(ChangeError::EngineWrites);
        }
        let _turn = self.take_turn()?;
        let unwritable = |error| ChangeError::Copy(path.into(), error);
        if path.symlink_metadata().is_ok() {
            return Err(unwritable(Errno::EXIST.into()));
        }
        self.refuse_if_writes_lost()?;
        let go_on = || match (self.shared.stop.is_set(), is_wanted()) {
            (true, _) => Err(ChangeError::Stopping),
            (false, false) => Err(ChangeError::Cancelled),
            (false, true) => Ok(()),
        };
        let file = Fd::from(staging::stage(&path.with_file_name("")).map_err(unwritable)?);
        let copied = self.copy_before_writes(disk, &file, &go_on);
        state.copy.asked.set(0u64);
        // A page that was lost and evicted before it was copied has been reported by now.
        self.refuse_if_writes_lost()?;
        copied.map_err(|error| {
            if let ChangeError::Io(error) = error { unwritable(error) } else { error }
        })?;
        if config.format() == Format::Qcow2 && !config.read_only {
            let config = DiskConfig { bytes: None, ..DiskConfig::clone(config) };
            let tidy = image_job(
                self.handles(),
                &image.on_copy(file.clone())?,
                config,
                ImageJobKind::Tidy,
            );
            tidy.start()?.finish_while(|| go_on().is_ok())?;
        }
        file.sync_all().map_err(unwritable)?;
        go_on()?;
        staging::publish(&file, path).map_err(unwritable)
    }

    fn copy_before_writes(
        &self,
        Disk { image, config, state }: &Disk,
        to: &File,
        go_on: &dyn Fn() -> Result<(), ChangeError>,
    ) -> Result<(), ChangeError> {
        let copy = &state.copy;
        let least = state.reach.get().max(image.lengths()?[0]) / COPY_CHUNKS;
        let bits = (u64::BITS - least.leading_zeros()).max(LEAST_CHUNK_BITS);
        copy.chunk_bits.set(bits);
        copy.wanted.clear();
        copy.copied.clear();
        let asked = clock::now();
        copy.asked.set_time(asked);
        // The tender withdraws the request when a write has waited too long.
        let is_abandoned = || copy.asked.time() != asked;
        if !self.await_tender(|| copy.frozen.time() == asked || is_abandoned()) || is_abandoned() {
            return Err(ChangeError::NotQuiet);
        }
        let from = image.reopen_cached(false)?.file;
        let len = image.lengths()?[0];
        to.set_len(len)?;
        let mut allowance = config.keeps_headroom.then(Allowance::default);
        let mut secure = |chunk: u64| {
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
        let chunks = len.div_ceil(1 << bits).min(COPY_CHUNKS);
        let (mut chunk, mut wishes) = (0, None);
        while chunk < chunks && !is_abandoned() {
            go_on()?;
            if wishes.replace(copy.wanted_count.get()) != wishes {
                copy.wanted.drain().try_for_each(&mut secure)?;
            }
            // No write has passed a chunk that is not copied, so its holes are those of the instant.
            let first_with_data = (staging::next_data(&from, chunk << bits)? >> bits).min(chunks);
            for hole in chunk..first_with_data {
                copy.copied.insert(hole);
            }
            if first_with_data < chunks {
                secure(first_with_data)?;
            }
            chunk = first_with_data + 1;
        }
        if is_abandoned() { Err(ChangeError::TooSlow) } else { Ok(()) }
    }
}
