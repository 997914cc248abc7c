//! Memory that every process of a backend maps: what the tender shows, and what it is told.
//!
//! It outlives any one tender, and reading it costs the data path nothing. A tender may be
//! compromised, so readers take only numbers and bounded text from it.

mod forwarding;
mod measures;
mod port;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bulkhead_abi::MAX_PORTS;
use bulkhead_host::clock;
use bulkhead_host::memory::{AllAtomic, Shared};
use bulkhead_recovery::Failpoint;
use rustix::thread::futex;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use self::forwarding::Forwarding;
use self::measures::RecoveryMeasures;
pub use self::port::{PortState, PortStateRef};
use crate::shared::control::State;

pub const KEPT_RECORDS: u64 = 32;
pub const LISTED_REQUESTS: usize = 16;

pub type SharedState = Shared<BackendState>;

/// A number with one writer at a time.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub fn set(&self, value: impl Into<u64>) {
        self.0.store(value.into(), Release);
    }

    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Returns whether it had the expected value.
    pub fn replace_if(&self, expected: u64, value: u64) -> bool {
        self.0.compare_exchange(expected, value, Release, Acquire).is_ok()
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, Acquire)
    }

    pub fn is_set(&self) -> bool {
        self.get() != 0
    }

    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.get())
    }

    pub fn set_time(&self, time: Duration) {
        self.set(time.as_nanos() as u64);
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Text([u8; 256]);

impl Text {
    pub fn new(text: &str) -> Self {
        let mut bytes = [0; 256];
        bytes.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
        Self(bytes)
    }

    /// Safe to show on a terminal.
    pub fn printable(&self) -> Option<String> {
        let bytes = self.0.iter().take_while(|&&byte| byte != 0);
        let text: String =
            bytes.map(|&byte| if byte.is_ascii_graphic() { byte as char } else { ' ' }).collect();
        (!text.is_empty()).then_some(text)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ListedRequest {
    pub queue: u16,
    pub descriptor: u16,
    pub readable: u32,
    pub writable: u32,
    pub at_component: u16,
    pub port: u16,
    /// The device's request header, and no payload.
    pub header: [u8; 16],
}

/// The post-mortem of one recovery.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    pub generation: u64,
    pub unix_micros: u64,
    /// Zero when unknown.
    pub detect_nanos: u64,
    /// Zero when the generation failed before it was ready.
    pub restore_nanos: u64,
    pub replayed: u32,
    pub cause: u8,
    pub step: u8,
    pub listed: u16,
    pub message: Text,
    pub requests: [ListedRequest; LISTED_REQUESTS],
}

/// A short history with one writer, whose death at any point leaves it readable.
#[derive(FromBytes)]
#[repr(C)]
pub struct History<const WORDS: usize, const SLOTS: usize> {
    count: Word,
    slots: [[AtomicU64; WORDS]; SLOTS],
}

impl<const WORDS: usize, const SLOTS: usize> History<WORDS, SLOTS> {
    pub fn count(&self) -> u64 {
        self.count.get()
    }

    fn push(&self, entry: &(impl IntoBytes + Immutable)) {
        let slot = &self.slots[self.count() as usize % SLOTS];
        for (word, bytes) in slot.iter().zip(entry.as_bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
        self.count.add(1);
    }

    /// Entry number `index`, unless it is yet to come or has been overwritten.
    fn get<T: FromBytes>(&self, index: u64) -> Option<T> {
        let is_kept = || (1..SLOTS as u64).contains(&self.count().wrapping_sub(index));
        let words = is_kept().then(|| {
            self.slots[index as usize % SLOTS].each_ref().map(|word| word.load(Acquire))
        })?;
        T::read_from_bytes(words.as_bytes()).ok().filter(|_| is_kept())
    }
}

impl History<{ size_of::<Text>() / 8 }, 2> {
    pub fn say(&self, words: &str) {
        self.push(&Text::new(words));
    }

    pub fn last(&self) -> Option<String> {
        self.get::<Text>(self.count().checked_sub(1)?)?.printable()
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct BackendState {
    // Written by the tender.
    /// When its loop last turned.
    pub beat: Word,
    /// It is in a call that a slow disk may block.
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
    pub flush_failed: Word,
    pub completed: Word,
    pub replayed: Word,
    pub rejected: Word,
    pub poisoned: Word,
    pub host_errors: Word,
    pub faults: Word,
    /// A share's.
    pub handles: Word,
    pub open_files: Word,
    pub lock_waits: Word,
    /// It needs a domain, and none is ready.
    pub wants_domain: Word,
    /// What the domain that is starting waits for. It is empty once it no longer does.
    pub domain_waits: History<{ size_of::<Text>() / 8 }, 2>,
    /// The number of the last injection that is over, and whether it found no request to poison.
    pub injection_done: Word,
    pub injection_missed: Word,
    pub records: History<{ size_of::<Record>() / 8 }, { KEPT_RECORDS as usize + 1 }>,
    pub recoveries: RecoveryMeasures,
    pub port_errors: History<{ size_of::<Text>() / 8 }, 2>,
    /// The id of the port that the last of them is about.
    pub port_in_error: Word,
    /// What the component has found wrong with its image.
    pub image_errors: History<{ size_of::<Text>() / 8 }, 2>,
    /// Why a tender gave up, and how many of those a successor has put in its record.
    last_words: History<{ size_of::<Text>() / 8 }, 2>,
    last_words_heard: Word,
    changes: AtomicU32,

    // Written by the supervisor.
    pub stop: Word,
    /// Why and since when the tender is out of service, for its successor's record.
    pub takeover_cause: Word,
    pub takeover_since: Word,
    pub injection: Word,
    pub injection_kind: Word,
    pub slow_disk_delay: Word,
    pub slow_disk_until: Word,
    pub failpoint: Word,
    pub failpoint_skips: Word,
    pub port_table_posted: Word,
    /// The last attempt to start a domain failed.
    pub lacks_domain: Word,

    // Written by the tender.
    pub forwarding: Forwarding,
    /// By number.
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

    pub fn push_record(&self, record: &Record) {
        self.recoveries.add(record);
        self.records.push(record);
    }

    pub fn record(&self, index: u64) -> Option<Record> {
        self.records.get(index)
    }

    pub fn last_port_error(&self) -> Option<String> {
        self.port_errors.last()
    }

    pub fn leave_last_words(&self, words: &str) {
        self.last_words.say(words);
    }

    pub fn take_last_words(&self) -> Option<String> {
        let (count, heard) = (self.last_words.count(), self.last_words_heard.get());
        self.last_words_heard.set(count);
        self.last_words.get::<Text>(count.checked_sub(1).filter(|_| count != heard)?)?.printable()
    }

    /// Wakes everyone in `await_that`.
    pub fn announce(&self) {
        self.changes.fetch_add(1, Release);
        let _ = futex::wake(&self.changes, futex::Flags::empty(), i32::MAX as u32);
    }

    pub fn announcements(&self) -> u32 {
        self.changes.load(Acquire)
    }

    /// Whether the condition came true in time. It is tried again after each announcement.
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

    /// Dies here, as if by `kill -9`, if the operator asked for that.
    #[inline]
    pub fn pass(&self, failpoint: Failpoint) {
        if self.reaches(failpoint) {
            let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
        }
    }

    /// Whether the operator's fault is due here.
    #[inline]
    pub fn reaches(&self, failpoint: Failpoint) -> bool {
        self.failpoint.0.load(Relaxed) == failpoint as u64 && self.trip()
    }

    #[cold]
    fn trip(&self) -> bool {
        let skips = self.failpoint_skips.get().checked_sub(1);
        skips.inspect(|&skips| self.failpoint_skips.set(skips)).is_none()
            && self.failpoint.take() != 0
    }
}

impl Record {
    pub fn blank() -> Self {
        Self::new_zeroed()
    }
}
