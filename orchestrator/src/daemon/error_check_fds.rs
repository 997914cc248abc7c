//! A descriptor for each volume's file, kept only to check for lost writes after its whole backend
//! has died.
//!
//! Linux reports a failed writeback once to each file description that was open at the time. If a
//! dying backend's flush was the first to see the error, no description that the next backend opens
//! would see it.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bulkhead_host::{locked, writeback};
use bulkhead_proto::Object;

/// The error-check fds, keyed by the volume's `created_version`.
#[derive(Default)]
pub struct ErrorCheckFds(Mutex<HashMap<u64, Arc<File>>>);

impl ErrorCheckFds {
    /// Opens the volume's file unless it is open already. Returns the file if this call opened it.
    pub fn watch(&self, volume: &Object, file: &Path) -> Option<Arc<File>> {
        let id = volume.meta().created_version;
        if locked(&self.0).contains_key(&id) {
            return None;
        }
        // Use `O_NONBLOCK`: if a named pipe has taken the file's place, a plain open would wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(file).ok()?;
        let file = Arc::new(file);
        locked(&self.0).insert(id, Arc::clone(&file));
        Some(file)
    }

    /// Closes the fd after the backend has gone. Returns whether the host has lost a write to the
    /// file.
    pub fn close(&self, volume: &Object) -> bool {
        self.forget(volume).is_some_and(|file| writeback::has_failed(&file))
    }

    /// Drops the fd without checking it, for a loss that has been acknowledged or a volume that is
    /// deleted.
    pub fn forget(&self, volume: &Object) -> Option<Arc<File>> {
        locked(&self.0).remove(&volume.meta().created_version)
    }
}
