//! Keeping an image's two promises: a lost write is remembered, and writes go only to the file that
//! the next start would open.

use std::time::Duration;

use bulkhead_host::{describe, locked, writeback};
use rustix::fs::{Advice, fadvise};

use super::Supervisor;
use super::disk::{ChangeError, Disk};
use crate::services::blk::Mark;
use crate::shared::control::Rollout;

const RECHECK: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Runs on a thread of its own, since any call on the image may stall.
    pub(super) fn watch_disk(&self) {
        let Ok(disk) = self.disk() else { return };
        loop {
            let seen = self.shared.announcements();
            self.check_place(&disk);
            self.has_lost_writes();
            self.end_orphaned_growth();
            self.shared.await_that(RECHECK, || self.shared.announcements() != seen);
        }
    }

    /// The tender holds writes as soon as the file's name changes. This decides whether the path
    /// still leads to the file, and also notices a link or a mount that has been changed.
    fn check_place(&self, Disk { image, config, state }: &Disk) {
        let name = image.name_digest();
        let is_displaced = image.has_path && !image.is_at(&config.image);
        if let Some(name) = name.filter(|_| !is_displaced && state.name.is_set()) {
            state.name.set(name);
        }
        if state.displaced.is_set() != is_displaced {
            state.displaced.set(is_displaced);
            self.shared.announce();
        }
    }

    /// Asks the kernel and the tender, and marks the image if either knows of a lost write.
    pub(super) fn has_lost_writes(&self) -> bool {
        let Ok(Disk { image, config, state }) = self.disk() else { return false };
        let mut is_marked = locked(&self.loss_is_marked);
        if writeback::has_failed(&image.error_check_fd) && !state.flush_failed.is_set() {
            state.flush_failed.set(true);
            self.shared.announce();
        }
        if state.flush_failed.is_set() && !*is_marked {
            *is_marked = image.marks(config).and_then(|marks| marks.set(Mark::LostWrites)).is_ok();
        }
        state.flush_failed.is_set()
    }

    /// The operator accepts what is on the disk, so from here on that is what is served.
    pub(super) fn acknowledge_loss(&self) -> Result<(), ChangeError> {
        let Disk { image, config, state } = self.disk()?;
        if !self.has_lost_writes() {
            return Ok(());
        }
        let _turn = self.take_turn()?;
        let mut is_marked = locked(&self.loss_is_marked);
        // The first sync of a description hears of the old failure.
        for description in [&image.error_check_fd, &image.locked] {
            let _ = description.sync_data();
            description.sync_data().map_err(ChangeError::StillFailing)?;
        }
        // Linux keeps the pages that it could not write, until it happens to evict them.
        fadvise(&image.error_check_fd, 0, None, Advice::DontNeed).map_err(std::io::Error::from)?;
        // The tender may have cached lost tables, and it and its standby may yet hear of the failure.
        for _ in ["tender", "standby"] {
            self.roll(Rollout::Restart).map_err(|error| ChangeError::Restart(describe(&error)))?;
        }
        *is_marked = false;
        image.marks(config)?.clear(Mark::LostWrites)?;
        if writeback::has_failed(&image.error_check_fd) {
            return Err(ChangeError::StillFailing(rustix::io::Errno::IO.into()));
        }
        state.flush_failed.set(false);
        self.shared.announce();
        Ok(())
    }
}
