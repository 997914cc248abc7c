//! An open description of each volume's file, which outlives the backend's total loss.
//!
//! Linux reports a failed writeback to each description that was open at the time. If a dying
//! backend's flush was the first to hear of one, no description that the next backend opens would.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bulkhead_host::{locked, writeback};
use bulkhead_proto::Object;

/// By the version at which the volume was created.
#[derive(Default)]
pub struct ErrorCheckFds(Mutex<HashMap<u64, Arc<File>>>);

impl ErrorCheckFds {
    /// Returns the description if it is new.
    pub fn watch(&self, volume: &Object, file: &Path) -> Option<Arc<File>> {
        let id = volume.meta().created_version;
        if locked(&self.0).contains_key(&id) {
            return None;
        }
        // Opening a named pipe that has taken the file's place would wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(file).ok()?;
        let file = Arc::new(file);
        locked(&self.0).insert(id, Arc::clone(&file));
        Some(file)
    }

    /// For a backend that has gone. Returns whether the host has lost a write to its image.
    pub fn close(&self, volume: &Object) -> bool {
        self.forget(volume).is_some_and(|file| writeback::has_failed(&file))
    }

    /// For a loss that has been acknowledged, and for a volume that is deleted.
    pub fn forget(&self, volume: &Object) -> Option<Arc<File>> {
        locked(&self.0).remove(&volume.meta().created_version)
    }
}
