//! Stopping a backend.
//!
//! A stop has two phases. [`StopRequest::request`] tells the tender to drain, and the supervisor
//! keeps replacing processes meanwhile. Once the tender has drained or the stop is forced, the main
//! thread stops each part's [`StoppableLock`], and other threads are refused with [`Stopping`].

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use bulkhead_host::locked;

use super::backend::SupervisedBackend;
use super::signals;

/// The refusal of work that comes too late.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the backend is stopping")]
pub struct Stopping;

/// Lets any thread ask the main thread to stop the backend.
pub struct StopRequest {
    backend: Arc<SupervisedBackend>,
    is_forced: AtomicBool,
}

impl StopRequest {
    pub fn new(backend: Arc<SupervisedBackend>) -> Self {
        Self { backend, is_forced: AtomicBool::new(false) }
    }

    /// Returns at once. Without `force`, the tender drains its requests first.
    pub fn request(&self, force: bool) {
        self.is_forced.fetch_or(force, SeqCst);
        self.backend.shared.stop.set(true);
        self.backend.handles.ring_bell();
        signals::wake_main_loop();
    }

    pub fn is_forced(&self) -> bool {
        self.is_forced.load(SeqCst)
    }
}

/// A mutex that refuses everyone once it has been stopped, including those who were waiting.
#[derive(Default)]
pub struct StoppableLock<T = ()> {
    value: Mutex<T>,
    is_stopped: AtomicBool,
}

impl<T> StoppableLock<T> {
    /// Fails if the lock has been stopped.
    pub fn check(&self) -> Result<(), Stopping> {
        if self.is_stopped.load(SeqCst) { Err(Stopping) } else { Ok(()) }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, T>, Stopping> {
        self.check()?;
        let guard = locked(&self.value);
        self.check()?;
        Ok(guard)
    }

    /// Returns `None` if another thread holds the lock.
    pub fn try_lock(&self) -> Result<Option<MutexGuard<'_, T>>, Stopping> {
        let guard = self.guard_if_free();
        self.check()?;
        Ok(guard)
    }

    /// Refuses new holders, and waits for the present one to finish.
    pub fn stop(&self) {
        self.stop_without_waiting();
        drop(locked(&self.value));
    }

    /// Refuses new holders, and calls `interrupt` repeatedly until the present one has finished.
    pub fn stop_interrupting(&self, interrupt: impl Fn()) {
        self.stop_without_waiting();
        while self.guard_if_free().is_none() {
            interrupt();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Refuses new holders. The present one may still be at work.
    pub fn stop_without_waiting(&self) {
        self.is_stopped.store(true, SeqCst);
    }

    fn guard_if_free(&self) -> Option<MutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_stop_waits_for_the_holder_and_refuses_everyone_else() {
        let lock = StoppableLock::<u32>::default();
        let mut guard = lock.lock().unwrap();
        assert!(lock.try_lock().unwrap().is_none());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| lock.lock().map(drop));
            let stopper = scope.spawn(|| lock.stop());
            while lock.check().is_ok() {
                thread::yield_now();
            }
            *guard += 1;
            assert!(!stopper.is_finished());
            assert_eq!(lock.try_lock().map(drop), Err(Stopping));
            drop(guard);
            assert_eq!(waiter.join().unwrap(), Err(Stopping));
        });
        assert_eq!(lock.lock().map(drop), Err(Stopping));
    }
}
