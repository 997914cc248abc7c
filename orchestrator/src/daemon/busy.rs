//! Tracks the objects that have a snapshot, an export or a rollback under way. Their deletion has to wait for that operation.
//!
//! This is kept only in memory. If the daemon dies, the next daemon recognises the files of unfinished operations, and
//! removes them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use bulkhead_host::locked;
use bulkhead_proto::Key;

/// The number of operations under way on each busy object.
#[derive(Default)]
pub struct BusyObjects(Mutex<BTreeMap<Key, usize>>);

impl BusyObjects {
    pub fn add(&self, key: &Key) {
        *locked(&self.0).entry(key.clone()).or_default() += 1;
    }

    /// Undoes one call of `add`.
    pub fn remove(&self, key: &Key) {
        let mut counts = locked(&self.0);
        if let Some(count @ 2..) = counts.remove(key) {
            counts.insert(key.clone(), count - 1);
        }
    }

    /// Runs `work` unless the object is busy. No operation on any object can begin meanwhile, so it must be quick.
    pub fn unless_busy<T>(&self, key: &Key, work: impl FnOnce() -> T) -> Option<T> {
        let counts = locked(&self.0);
        (!counts.contains_key(key)).then(work)
    }

    pub fn is_busy(&self, key: &Key) -> bool {
        locked(&self.0).contains_key(key)
    }
}
