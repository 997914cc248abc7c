//! Lets a test kill the daemon after any one of the steps that change the world.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

static LEFT: AtomicU64 = AtomicU64::new(u64::MAX);

pub fn die_after(steps: u64) {
    LEFT.store(steps, SeqCst);
}

pub fn done() {
    if LEFT.fetch_sub(1, SeqCst) == 1 {
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    }
}
