//! The supervisor's part of a disk: opening, growing, copying and watching its image.

mod disk;
mod error;
mod growth;
mod integrity;
mod open;
mod snapshot;
mod status;

use std::time::Duration;

pub use self::disk::SupervisedDisk;
pub use self::error::ChangeError;
pub use self::growth::{resize, settle};
pub use self::integrity::{acknowledge_loss, has_lost_writes};
pub use self::open::open_layers;
pub use self::snapshot::snapshot;
pub use self::status::{flush_failed, state, status, upstream_status};

const RECHECK: Duration = Duration::from_secs(1);

/// Checks the image's path, its lost writes and orphaned holds, for ever. Runs on its own thread,
/// since any call on the image may stall.
pub fn watch(disk: &SupervisedDisk) {
    let shared = &disk.backend.shared;
    loop {
        let seen = shared.announcements();
        integrity::check_path(disk);
        has_lost_writes(disk);
        growth::end_orphaned_growth(disk);
        shared.await_that(RECHECK, || shared.announcements() != seen);
    }
}
