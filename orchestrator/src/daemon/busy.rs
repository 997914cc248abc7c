//! Which objects have work under way that their deletion has to wait for.
//!
//! A job lives only in this daemon's memory. What it leaves on disk can be told from finished work,
//! so the next daemon undoes it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_host::locked;
use bulkhead_proto::{Key, Object};

use super::Daemon;

#[derive(Default)]
pub struct BusyObjects(Mutex<BTreeMap<Key, usize>>);

impl BusyObjects {
    pub fn is_busy(&self, key: &Key) -> bool {
        locked(&self.0).contains_key(key)
    }
}

/// The object is looked at again when this is dropped.
pub struct BusyGuard {
    daemon: Arc<Daemon>,
    key: Key,
}

impl BusyGuard {
    pub fn begin(daemon: &Arc<Daemon>, key: &Key) -> Self {
        *locked(&daemon.busy.0).entry(key.clone()).or_default() += 1;
        Self { daemon: Arc::clone(daemon), key: key.clone() }
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        let mut busy = locked(&self.daemon.busy.0);
        if let Some(count @ 2..) = busy.remove(&self.key) {
            busy.insert(self.key.clone(), count - 1);
        }
        self.daemon.store.queue.add(self.key.clone(), Duration::ZERO);
    }
}

impl Daemon {
    /// Whether this very object exists and is not being deleted. Deleting it cancels its jobs.
    pub fn still_has(&self, object: &Object) -> bool {
        self.store.get(&object.key()).is_some_and(|now| {
            now.meta().created_version == object.meta().created_version && !now.is_being_deleted()
        })
    }
}

/// Tells a blocking thread whether the call that it works for is still open.
#[derive(Clone)]
pub struct Cancellation(Arc<AtomicBool>);

/// Kept by the call's future, which is dropped when the caller goes away.
pub struct CancelOnDrop(Cancellation);

impl Cancellation {
    pub fn new() -> (Self, CancelOnDrop) {
        let cancellation = Self(Arc::default());
        (cancellation.clone(), CancelOnDrop(cancellation))
    }

    pub fn is_wanted(&self) -> bool {
        !self.0.load(SeqCst)
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.0.store(true, SeqCst);
    }
}
