//! Guards for a long call, such as a snapshot or an export.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_proto::Key;

use crate::daemon::context::Daemon;

/// Marks an object as busy, which holds up its deletion. Dropping the guard queues a pass for the
/// object.
pub struct BusyGuard {
    daemon: Arc<Daemon>,
    key: Key,
}

impl BusyGuard {
    pub fn begin(daemon: &Arc<Daemon>, key: &Key) -> Self {
        daemon.busy.add(key);
        Self { daemon: Arc::clone(daemon), key: key.clone() }
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        self.daemon.busy.remove(&self.key);
        self.daemon.store.queue.add(self.key.clone(), Duration::ZERO);
    }
}

/// Tells a blocking thread whether the call that it works for is still open.
#[derive(Clone)]
pub struct Cancellation(Arc<AtomicBool>);

/// Cancels when dropped. The call's future holds it, and is dropped when the caller goes away.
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
