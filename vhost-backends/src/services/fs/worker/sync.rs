//! Syncs, and the failures of writeback that they report.
//!
//! Linux reports a failure once to each open file description, and never to a description that is opened
//! after any other has reported it. So a sync must neither lose its report nor consume another's.

use std::sync::atomic::Ordering::SeqCst;

use bulkhead_abi::fs::Durability;
use bulkhead_host::ipc::Fd;
use bulkhead_recovery::Failpoint;
use rustix::fs::{fdatasync, fsync, syncfs};
use rustix::io::{Errno, Result};

use super::executor::Executor;
use super::job::{CallInput, CallJob};
use crate::services::fs::file::{HandleKind, identify, open_file};

/// The two values that a sync's intent logs. They say whether the error-check fd has been synced already, since
/// that description too reports a failure only once.
const CHECK_FD_UNSYNCED: u64 = 0;
const CHECK_FD_SYNCED: u64 = 1;

impl Executor {
    /// Syncs a file or its filesystem. It first opens a second description of the file, the error-check fd. If
    /// this tender dies before it logs the result, a successor learns the result by syncing that description.
    pub(super) fn sync(&self, job: &CallJob, durability: Durability) -> Result<()> {
        let is_of_filesystem = durability == Durability::Filesystem;
        let sync_as = |durability, file: &Fd| {
            let synced = match durability {
                Durability::Data => fdatasync(file),
                Durability::File => fsync(file),
                Durability::Filesystem => syncfs(file),
            };
            if synced.is_err() {
                // Only this thread knows of the failure until it is recorded.
                self.shared.pass(Failpoint::CallMade);
                self.journal.record_failure();
                let is_syncfs = durability == Durability::Filesystem;
                self.journal.syncfs_failures.fetch_add(is_syncfs.into(), SeqCst);
            }
            synced
        };
        let sync = |file: &Fd| sync_as(durability, file);
        // A tenant has no description of the whole filesystem. So `syncfs` is called on the backend's own
        // description of the root, which gets the reports of failures for all tenants.
        let root = || {
            let is_on_device =
                |root: &&Fd| identify(root).is_ok_and(|root| root.device == job.on.identity.device);
            self.open_root.as_ref().filter(is_on_device)
        };
        let access =
            if job.on.kind == HandleKind::WritableFile { libc::O_WRONLY } else { libc::O_RDONLY };
        let describe = || {
            open_file(&job.on.file, access as u32)
                .or_else(|_| open_file(&job.on.file, libc::O_RDONLY as u32))
        };
        let checked = match (&job.input, job.earlier_attempt()) {
            (CallInput::ErrorCheck(error_check_fd), Some(CHECK_FD_UNSYNCED)) => {
                self.intend(job, CHECK_FD_SYNCED);
                // The error-check fd does not report a failure that was reported to anyone before it was
                // opened. The root and the tenant's file have been open for longer, so a `syncfs` on either
                // still reports a failure that a host program has already been told of.
                if let Some(older) =
                    root().or((job.on.kind != HandleKind::Node).then_some(&job.on.file))
                {
                    let _ = sync_as(Durability::Filesystem, older);
                }
                sync(error_check_fd)
                    .and(fail_if(self.journal.has_failure_since(job.session, job.call.on)))
            }
            (_, Some(_)) => Err(Errno::IO),
            (input, None) => {
                if let (CallInput::PlaceForErrorCheck(place), Ok(error_check_fd)) =
                    (input, describe())
                {
                    let _ = self.fd_store.put(*place, &error_check_fd);
                }
                self.intend(job, CHECK_FD_UNSYNCED);
                Ok(())
            }
        };
        let file = if job.on.kind == HandleKind::Node { describe()? } else { job.on.file.clone() };
        if !is_of_filesystem {
            let synced = checked.and(sync(&file));
            let unreported = &self.journal.unreported_failures;
            let has_failed = unreported.has(job.call.on);
            unreported.set(job.call.on, false);
            return synced.and(fail_if(has_failed));
        }
        let synced = sync(root().unwrap_or(&file));
        checked.and(synced).and(fail_if(self.journal.take_syncfs_failure(job.session)))
    }
}

fn fail_if(has_failed: bool) -> Result<()> {
    if has_failed { Err(Errno::IO) } else { Ok(()) }
}
