//! The memory in which a share outlives its tender. Only the pages that are used exist.
//!
//! A tender may die between any two stores. So each thing here is filled in first, and then made to
//! count by one word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_abi::fs::{Handle, MAX_COUNTS, MAX_STAGED_COUNTS};
use bulkhead_abi::{MAX_COMMANDS_PER_REQUEST, MAX_PORTS, RING_ENTRIES, load_bytes, store_bytes};
use bulkhead_host::memory::{AllAtomic, Shared};
use siphasher::sip::SipHasher13;
use zerocopy::FromBytes;

use crate::shared::state::Word;

pub const MAX_HANDLES: usize = 1 << 20;
pub const BUCKETS: usize = 1 << 17;
/// More than there are requests in flight.
pub const INTENTS: usize = RING_ENTRIES;
/// As many as all the orders of one request can have.
const COMMITTED_COUNTS: usize = MAX_COMMANDS_PER_REQUEST as usize * MAX_STAGED_COUNTS + MAX_COUNTS;

pub type SharedJournal = Shared<FsJournal>;

/// Names a request to a successor: where it is in its port's ledger, and a hash of its header.
pub type RequestKey = [u64; 2];

#[derive(FromBytes)]
#[repr(C)]
pub struct FsSession {
    /// Zero is none. The low byte is the port's number.
    pub number: Word,
    pub options: Word,
    /// The frontend that it was begun for.
    pub connection: Word,
    /// How many of the failed syncs of a filesystem it has been told of, or began after.
    pub known_syncfs_failures: AtomicU64,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct HandleEntry {
    /// Its [`super::handles::HandleKind`].
    pub kind: Word,
    pub handle: Word,
    pub session: Word,
    pub key: [Word; 3],
    pub count: Word,
    /// The handle that follows it in its bucket.
    pub next: Word,
}

/// The counts of the one request that is being completed.
#[derive(FromBytes)]
#[repr(C)]
pub struct Commit {
    /// Zero while there is none.
    pub len: Word,
    pub request: [Word; 2],
    pub written: Word,
    /// A handle, and its count from now on.
    pub counts: [[Word; 2]; COMMITTED_COUNTS],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Bytes<const WORDS: usize> {
    len: Word,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Bytes<WORDS> {
    pub fn get(&self) -> Vec<u8> {
        load_bytes(&self.words, self.len.get() as usize)
    }

    pub fn set(&self, bytes: &[u8]) {
        store_bytes(&self.words, bytes);
        self.len.set(bytes.len() as u64);
    }
}

/// A call that must not be made twice.
#[derive(FromBytes)]
#[repr(C)]
pub struct Intent {
    pub request: [Word; 2],
    pub session: Word,
    /// Its request was left in the ledger of a ring that has stopped.
    pub is_parked: Word,
    /// What the call found just before it began, and would change.
    pub before: Word,
    /// Those that its outcome names, or that settling it takes.
    pub handles: [Word; 2],
    pub call: Bytes<80>,
    pub outcome: Bytes<32>,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct FsJournal {
    /// Of the buckets' hash, which a tenant must not be able to aim.
    pub seed: Word,
    /// Handles and sessions are numbered from it.
    pub last_serial: Word,
    /// No entry from here on has ever been used.
    pub untouched: Word,
    /// A call has heard of a failed writeback since the handles before this serial were made.
    failed_before: AtomicU64,
    pub syncfs_failures: AtomicU64,
    pub commit: Commit,
    pub sessions: [FsSession; MAX_PORTS],
    /// Each a [`super::notes::IntentState`]. They lie together, since a successor reads them all.
    pub intent_states: [Word; INTENTS],
    pub intents: [Intent; INTENTS],
    pub buckets: [Word; BUCKETS],
    pub entries: [HandleEntry; MAX_HANDLES],
    /// For each entry, the inode that it keeps open, if that counts towards what the share holds.
    pub inodes: [Word; MAX_HANDLES],
}

#[allow(unsafe_code)]
// SAFETY: it is built from words and atomic integers alone.
unsafe impl AllAtomic for FsJournal {}

impl FsJournal {
    pub fn next_serial(&self) -> u64 {
        self.last_serial.add(1);
        self.last_serial.get()
    }

    /// A call has heard of a failed writeback, which no description that is opened from now on will.
    pub fn record_failure(&self) {
        self.failed_before.fetch_max(self.last_serial.get() + 1, SeqCst);
    }

    /// Whether any call has heard of a failed writeback since the session got this handle.
    pub fn has_failure_since(&self, session: u64, handle: Handle) -> bool {
        self.failed_before.load(SeqCst) > (session >> 8).max(handle.0 / MAX_HANDLES as u64)
    }

    /// Whether a sync of a filesystem has failed since the session last asked.
    pub fn take_syncfs_failure(&self, session: u64) -> bool {
        let failures = self.syncfs_failures.load(SeqCst);
        let own = self.sessions.get(session as u8 as usize);
        own.is_some_and(|own| own.known_syncfs_failures.fetch_max(failures, SeqCst) < failures)
    }

    pub fn is_current(&self, session: u64) -> bool {
        session != 0
            && self
                .sessions
                .get(session as u8 as usize)
                .is_some_and(|own| own.number.get() == session)
    }
}

/// A successor may be another build, so what is hashed into the journal uses a fixed algorithm.
pub fn hash(key: u64, bytes: &[u8]) -> u64 {
    SipHasher13::new_with_keys(key, 0).hash(bytes)
}

pub fn load<const N: usize>(words: &[Word; N]) -> [u64; N] {
    words.each_ref().map(Word::get)
}

pub fn store<const N: usize>(words: &[Word; N], values: [u64; N]) {
    words.iter().zip(values).for_each(|(word, value)| word.set(value));
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_the_same_in_every_build() {
        assert_eq!(
            super::hash(7, b"a request's header"),
            0x02f9_3a0a_77a8_a36c,
            "a new hash needs a new FORMAT"
        );
    }
}
