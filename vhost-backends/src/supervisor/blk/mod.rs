//! The supervisor's part of a disk: opening, growing, copying and watching its image.

mod backup;
mod disk;
mod error;
mod flatten;
mod growth;
mod handover;
mod instant;
mod integrity;
mod open;
mod snapshot;
mod status;

use std::time::Duration;

pub use self::backup::serve_backup;
pub use self::disk::SupervisedDisk;
pub use self::error::ChangeError;
pub use self::flatten::flatten;
pub use self::growth::{resize, settle};
pub use self::handover::follow_tenant;
pub use self::integrity::{acknowledge_loss, has_lost_writes};
pub use self::open::open_layers;
pub use self::snapshot::snapshot;
pub use self::status::{flush_failed, state, status, upstream_status};

const RECHECK: Duration = Duration::from_secs(1);

/// Checks the image's path, its lost writes, its restore and orphaned holds, for ever. Runs on its own thread,
/// since any call on the image may stall.
pub fn watch(disk: &SupervisedDisk) {
    let shared = &disk.backend.shared;
    loop {
        let seen = shared.announcements();
        integrity::check_path(disk);
        has_lost_writes(disk);
        disk.is_arriving();
        if let Some(map) = disk.image.changes.as_ref().filter(|_| disk.state.change_epoch.is_set())
        {
            map.follow(&disk.image.error_check_fd);
        }
        growth::end_orphaned_growth(disk);
        shared.await_that(RECHECK, || shared.announcements() != seen);
    }
}
