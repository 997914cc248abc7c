//! Lets a test kill the daemon after any one step that changes the host. Release builds leave it out.

#[cfg(debug_assertions)]
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

#[cfg(debug_assertions)]
static LEFT: AtomicU64 = AtomicU64::new(u64::MAX);

#[cfg(debug_assertions)]
pub fn die_after(steps: u64) {
    LEFT.store(steps, SeqCst);
}

/// Call this after each change to the host. In a debug build, it kills the daemon when the count given to
/// `die_after` is reached.
pub fn done() {
    #[cfg(debug_assertions)]
    if LEFT.fetch_sub(1, SeqCst) == 1 {
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    }
}
