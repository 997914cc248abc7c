//! Memory that every process of a backend maps: what the tender shows, and what it is told.
//!
//! It outlives any one tender, and reading it costs the data path nothing. A tender may be
//! compromised, so readers take only numbers and bounded text from it.

mod history;
mod measures;
mod port;
mod word;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use bulkhead_abi::MAX_PORTS;
use bulkhead_host::clock;
use bulkhead_host::memory::{AllAtomic, Shared};
use bulkhead_recovery::Failpoint;
use rustix::thread::futex;
use zerocopy::FromBytes;

use self::history::History;
pub use self::history::{ListedRequest, Messages, RecoveryRecord, Text};
use self::measures::RecoveryMeasures;
pub use self::port::{PortState, PortStateRef};
pub use self::word::Word;
use crate::shared::control::State;

/// How many post-mortems the status lists.
pub const KEPT_RECORDS: u64 = 32;

/// A mapping of the [`BackendState`].
pub type SharedState = Shared<BackendState>;

/// What every backend has in shared memory. A service's own shared state is in that service's `state.rs`.
#[derive(FromBytes)]
#[repr(C)]
pub struct BackendState {
    // Written by the tender.
    /// The heartbeat: when the tender last went round its loop.
    pub beat: Word,
    /// The tender is in a call that a slow disk may block.
    pub in_host_call: Word,
    state: Word,
    pub generation: Word,
    pub revision: Word,
    pub on_previous_image: Word,
    pub component_pid: Word,
    pub heap_used: Word,
    pub port_table_followed: Word,
    pub in_flight: Word,
    /// When the oldest request in flight was taken.
    pub oldest_taken: Word,
    pub snapshot_bytes: Word,
    pub held: Word,

    pub completed: Word,
    pub replayed: Word,
    pub rejected: Word,
    pub poisoned: Word,

    pub faults: Word,
    /// The number of the last injection that is over.
    pub injection_done: Word,
    /// The number of the last injection that found no request to poison.
    pub injection_missed: Word,
    pub records: History<{ size_of::<RecoveryRecord>() / 8 }, { KEPT_RECORDS as usize + 1 }>,
    pub recoveries: RecoveryMeasures,
    pub port_errors: Messages,
    /// The id of the port that the last port error is about.
    pub port_in_error: Word,
    /// Why tenders have exited.
    exit_messages: Messages,
    /// How many of the exit messages a successor has already read for a recovery's record.
    exit_messages_taken: Word,
    changes: AtomicU32,

    // Written by the supervisor.
    pub stop: Word,
    /// Why and since when the tender is out of service, for its successor's record.
    pub takeover_cause: Word,
    pub takeover_since: Word,
    pub injection: Word,
    pub injection_kind: Word,

    pub failpoint: Word,
    pub failpoint_skips: Word,
    pub port_table_posted: Word,

    // Written by the tender.
    /// Indexed by the port's number.
    pub ports: [PortState; MAX_PORTS],
}

#[allow(unsafe_code)]
// SAFETY: words, receipts, histograms and histories hold only atomic integers.
unsafe impl AllAtomic for BackendState {}

impl BackendState {
    pub fn state(&self) -> State {
        State::from_repr(self.state.get() as u8).unwrap_or(State::Starting)
    }

    pub fn set_state(&self, state: State) {
        if self.state() != state {
            self.state.set(state as u8);
            self.announce();
        }
    }

    pub fn push_record(&self, record: &RecoveryRecord) {
        self.recoveries.add(record);
        self.records.push(record);
    }

    pub fn record(&self, index: u64) -> Option<RecoveryRecord> {
        self.records.get(index)
    }

    pub fn last_port_error(&self) -> Option<String> {
        self.port_errors.last()
    }

    pub fn set_exit_message(&self, words: &str) {
        self.exit_messages.say(words);
    }

    pub fn take_exit_message(&self) -> Option<String> {
        let (count, heard) = (self.exit_messages.count(), self.exit_messages_taken.get());
        self.exit_messages_taken.set(count);
        self.exit_messages
            .get::<Text>(count.checked_sub(1).filter(|_| count != heard)?)?
            .printable()
    }

    /// Wakes everyone in `await_that`.
    pub fn announce(&self) {
        self.changes.fetch_add(1, Release);
        let _ = futex::wake(&self.changes, futex::Flags::empty(), i32::MAX as u32);
    }

    pub fn announcements(&self) -> u32 {
        self.changes.load(Acquire)
    }

    /// Whether the condition came true in time. The condition is checked after each announcement.
    pub fn await_that(&self, timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
        let deadline = clock::now() + timeout;
        loop {
            let seen = self.changes.load(Acquire);
            if condition() {
                return true;
            }
            let Some(left) = deadline.checked_sub(clock::now()) else { return false };
            let _ = futex::wait(
                &self.changes,
                futex::Flags::empty(),
                seen,
                Some(&clock::timespec(left)),
            );
        }
    }

    /// Passes a failpoint. If the operator has armed it, the process dies here as if by `kill -9`.
    #[inline]
    pub fn pass(&self, failpoint: Failpoint) {
        if self.reaches(failpoint) {
            let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
        }
    }

    /// Whether this failpoint is armed and has no skips left. A call uses up one skip, or disarms the failpoint.
    #[inline]
    pub fn reaches(&self, failpoint: Failpoint) -> bool {
        self.failpoint.get_relaxed() == failpoint as u64 && self.trip()
    }

    #[cold]
    fn trip(&self) -> bool {
        let skips = self.failpoint_skips.get().checked_sub(1);
        skips.inspect(|&skips| self.failpoint_skips.set(skips)).is_none()
            && self.failpoint.take() != 0
    }
}
