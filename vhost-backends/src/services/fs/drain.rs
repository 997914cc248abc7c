//! Lets a share's host calls finish before a rollout kills its tender.
//!
//! Linux keeps no record of what a call returned to a killed thread. A successor can only look at the
//! filesystem, where another program may have been at work too, so a rollout waits until no such call is in
//! flight.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use bulkhead_host::clock;
use zerocopy::FromBytes;

/// The longest wait for calls in flight. The tender that is being replaced may be too broken to finish them.
const TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The shared words with which the supervisor stops a tender's workers from beginning calls.
#[derive(FromBytes)]
#[repr(C)]
pub struct CallDrain {
    /// No call begins before this time, in nanoseconds. It is a time and not a flag, so that calls resume if
    /// the supervisor dies.
    closed_until: AtomicU64,
    /// The calls that have begun, and whose outcome is not in the journal yet.
    in_flight: AtomicU64,
}

impl CallDrain {
    /// Stops new calls, and waits for those in flight. The supervisor kills the tender next.
    pub fn close(&self) {
        let deadline = clock::now() + TIMEOUT;
        self.closed_until.store((deadline + TIMEOUT).as_nanos() as u64, SeqCst);
        while self.in_flight.load(SeqCst) > 0 && clock::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Forgets the last tender's calls, and lets the new tender's begin.
    pub fn reopen(&self) {
        self.in_flight.store(0, SeqCst);
        self.closed_until.store(0, SeqCst);
    }

    /// Blocks a worker until its call may begin.
    pub fn begin_call(&self) {
        loop {
            // Count the call before reading `closed_until`. Then either this worker sees that calls are
            // stopped, or the supervisor sees this call.
            self.in_flight.fetch_add(1, SeqCst);
            let closed_until = Duration::from_nanos(self.closed_until.load(SeqCst));
            let Some(left) = closed_until.checked_sub(clock::now()) else { return };
            self.end_call();
            thread::park_timeout(left);
        }
    }

    pub fn end_call(&self) {
        self.in_flight.fetch_sub(1, SeqCst);
    }
}
