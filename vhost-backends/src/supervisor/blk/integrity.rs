//! Keeping an image's two promises: a lost write is remembered, and writes go only to the file that
//! the next start would open.

use bulkhead_host::{locked, writeback};
use rustix::fs::{Advice, fadvise};

use super::disk::SupervisedDisk;
use super::error::ChangeError;
use crate::services::blk::{Mark, Ownership};

/// Checks whether the configured path still leads to the image, and records the answer in the shared state. The
/// tender holds writes as soon as the file's name changes, and waits for this check. The check also notices a link
/// or a mount that has been changed.
pub fn check_path(disk: &SupervisedDisk) {
    let SupervisedDisk { image, config, state, .. } = disk;
    let name = image.name_digest();
    let is_displaced = image.has_path && !image.is_at(&config.image);
    if let Some(name) = name.filter(|_| !is_displaced && state.name.is_set()) {
        state.name.set(name);
    }
    if state.displaced.is_set() != is_displaced {
        state.displaced.set(is_displaced);
        disk.backend.shared.announce();
    }
}

/// Whether the kernel or the tender knows of a lost write. If so, this also marks the image.
pub fn has_lost_writes(disk: &SupervisedDisk) -> bool {
    let SupervisedDisk { image, config, state, .. } = disk;
    // A failure is the owner's to report. If that is never acknowledged, this backend finds the mark.
    if Ownership::of(state) == Ownership::Inactive {
        return false;
    }
    let mut is_marked = locked(&disk.loss_is_marked);
    if writeback::has_failed(&image.error_check_fd) && !state.flush_failed.is_set() {
        state.flush_failed.set(true);
        disk.backend.shared.announce();
    }
    if state.flush_failed.is_set() && !*is_marked {
        *is_marked = image.marks(config).and_then(|marks| marks.set(Mark::LostWrites)).is_ok();
    }
    state.flush_failed.is_set()
}

/// Clears the record of lost writes: the operator accepts what is on the disk, and the backend serves that from
/// here on. `restart_tender` must replace the tender by its standby, or say why it could not.
pub fn acknowledge_loss(
    disk: &SupervisedDisk,
    restart_tender: impl Fn() -> Result<(), String>,
) -> Result<(), ChangeError> {
    let SupervisedDisk { image, config, state, .. } = disk;
    if !has_lost_writes(disk) {
        return Ok(());
    }
    let _change = disk.begin_change()?;
    let mut is_marked = locked(&disk.loss_is_marked);
    // The first sync of each open file description reports the old failure, so sync twice.
    for description in [&image.error_check_fd, &image.locked] {
        let _ = description.sync_data();
        description.sync_data().map_err(ChangeError::StillFailing)?;
    }
    // Evict the cached pages, so that reads show what is on the disk. Linux keeps the pages that it could not write
    // until it happens to evict them.
    fadvise(&image.error_check_fd, 0, None, Advice::DontNeed).map_err(std::io::Error::from)?;
    // Replace both processes: the tender may have cached tables that were lost, and the
    // descriptors of either may still report the old failure.
    for _ in ["tender", "standby"] {
        restart_tender().map_err(ChangeError::Restart)?;
    }
    // The lost writes have changed the image unrecorded, and may have been those of a flattening.
    if let Some(map) = &image.changes {
        map.discard(state);
    }
    if !state.is_flat.is_set() {
        state.flattened.set(0u64);
    }
    *is_marked = false;
    image.marks(config)?.clear(Mark::LostWrites)?;
    if writeback::has_failed(&image.error_check_fd) {
        return Err(ChangeError::StillFailing(rustix::io::Errno::IO.into()));
    }
    state.flush_failed.set(false);
    disk.backend.shared.announce();
    Ok(())
}

pub fn refuse_if_writes_lost(disk: &SupervisedDisk) -> Result<(), ChangeError> {
    if has_lost_writes(disk) { Err(ChangeError::WritesLost) } else { Ok(()) }
}
