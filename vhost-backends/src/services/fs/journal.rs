//! The shared memory in which a share's state outlives its tender. Only the pages that are used take memory.
//!
//! A tender may die between any two stores. So each record is filled in first, and then made valid by a
//! store to one word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_abi::fs::{Handle, MAX_ACL_BYTES, MAX_COUNTS, MAX_STAGED_COUNTS};
use bulkhead_abi::{MAX_COMMANDS_PER_REQUEST, MAX_PORTS, RING_ENTRIES, load_bytes, store_bytes};
use bulkhead_host::memory::{AllAtomic, Shared};
use siphasher::sip::SipHasher13;
use zerocopy::FromBytes;

use crate::shared::state::Word;

pub const MAX_HANDLES: usize = 1 << 20;
pub const BUCKETS: usize = 1 << 17;
/// The number of intent records, which is more than there can be requests in flight.
pub const INTENTS: usize = RING_ENTRIES;
/// The most changes to handles' counts that all the orders of one request can carry.
const COMMITTED_COUNTS: usize = MAX_COMMANDS_PER_REQUEST as usize * MAX_STAGED_COUNTS + MAX_COUNTS;

/// The room for one encoded call. The longest is the one that sets an access control list.
const CALL_WORDS: usize = MAX_ACL_BYTES as usize / 8 + 16;

/// A mapping of an [`FsJournal`].
pub type SharedJournal = Shared<FsJournal>;

/// Identifies a request to a successor: its port, queue and head, and a hash of its header.
pub type RequestKey = [u64; 2];

/// One port's FUSE session, which owns the handles that its tenant was given.
#[derive(FromBytes)]
#[repr(C)]
pub struct FsSession {
    /// Zero if the port has no session. The low byte is the port's number.
    pub number: Word,
    pub options: Word,
    /// The number of the frontend's connection that the session belongs to.
    pub connection: Word,
    /// How often that frontend had reset the device when the session began.
    pub resets: Word,
    /// When a request of the session was last marked as alone.
    pub last_alone: Word,
    /// The value of `syncfs_failures` when the session began, or was last told of a failure.
    pub known_syncfs_failures: AtomicU64,
    /// The session was loaded from a saved one, so its tenant may know handles whose files were not found again.
    pub was_loaded: Word,
}

/// One entry of the handle table.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct HandleEntry {
    /// A [`super::file::HandleKind`].
    pub kind: Word,
    pub handle: Word,
    pub session: Word,
    pub key: [Word; 3],
    pub count: Word,
    /// The next handle in its hash chain.
    pub next: Word,
}

/// Some of the handles. A handle that takes another's place is not among them.
#[derive(FromBytes)]
#[repr(C)]
pub struct HandleSet([Word; MAX_HANDLES]);

impl HandleSet {
    pub fn has(&self, handle: Handle) -> bool {
        self.0[handle.0 as usize % MAX_HANDLES].get() == handle.0
    }

    pub fn set(&self, handle: Handle, is_member: bool) {
        let word = &self.0[handle.0 as usize % MAX_HANDLES];
        if is_member {
            word.set(handle.0);
        } else {
            word.replace_if(handle.0, 0);
        }
    }
}

/// The new handle counts of the one request that is being completed. A successor applies them again.
#[derive(FromBytes)]
#[repr(C)]
pub struct Commit {
    /// How many of `counts` are valid. Zero while no commit is under way.
    pub len: Word,
    pub request: [Word; 2],
    pub written: Word,
    /// A handle, and its count from now on.
    pub counts: [[Word; 2]; COMMITTED_COUNTS],
}

/// A byte string of bounded length in shared memory.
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

/// The log record of a call that must not take effect twice. See [`super::intents`].
#[derive(FromBytes)]
#[repr(C)]
pub struct Intent {
    pub request: [Word; 2],
    pub session: Word,
    /// The call's request was left in the ledger of a ring that has stopped, and may be replayed when the ring
    /// restarts.
    pub is_parked: Word,
    /// The state that the call would change, as it was just before: a file's size, or what a name stood for.
    pub before: Word,
    /// The handles that the outcome names, or that a successor needs to resolve the call.
    pub handles: [Word; 2],
    pub outcome: Bytes<32>,
    pub call: Bytes<CALL_WORDS>,
}

/// All of a share's state that a successor needs, apart from the descriptors.
#[derive(FromBytes)]
#[repr(C)]
pub struct FsJournal {
    /// The secret key of the buckets' hash, so that a tenant cannot provoke collisions.
    pub seed: Word,
    /// The counter from which handles and sessions are numbered.
    pub last_serial: Word,
    /// The index of the first entry that has never been used.
    pub untouched: Word,
    /// The handles with a serial below this were open when a call last reported a failed writeback.
    failed_before: AtomicU64,
    pub syncfs_failures: AtomicU64,
    pub commit: Commit,
    pub sessions: [FsSession; MAX_PORTS],
    /// The [`super::intents::IntentState`] of each intent. They are kept together, since a successor reads
    /// them all.
    pub intent_states: [Word; INTENTS],
    pub intents: [Intent; INTENTS],
    pub buckets: [Word; BUCKETS],
    pub entries: [HandleEntry; MAX_HANDLES],
    /// For each entry, the number of the inode that it keeps open. Zero if the file does not count towards the
    /// quota.
    pub inodes: [Word; MAX_HANDLES],
    /// The open files that have a `flock` lock.
    pub flocks: HandleSet,
    /// The open files whose failed writeback was reported to a save of the session, and not yet to their tenant.
    pub unreported_failures: HandleSet,
}

#[allow(unsafe_code)]
// SAFETY: it is built from words and atomic integers alone.
unsafe impl AllAtomic for FsJournal {}

impl FsJournal {
    pub fn next_serial(&self) -> u64 {
        self.last_serial.add(1);
        self.last_serial.get()
    }

    /// Records that a call has reported a failed writeback. Linux will not report it to any description that
    /// is opened later.
    pub fn record_failure(&self) {
        self.failed_before.fetch_max(self.last_serial.get() + 1, SeqCst);
    }

    /// Whether any call has reported a failed writeback since the session got this handle.
    pub fn has_failure_since(&self, session: u64, handle: Handle) -> bool {
        self.failed_before.load(SeqCst) > (session >> 8).max(handle.0 / MAX_HANDLES as u64)
    }

    /// Whether a sync of a filesystem has failed since the session last asked.
    pub fn take_syncfs_failure(&self, session: u64) -> bool {
        let failures = self.syncfs_failures.load(SeqCst);
        let own = self.sessions.get(session as u8 as usize);
        own.is_some_and(|own| own.known_syncfs_failures.fetch_max(failures, SeqCst) < failures)
    }

    /// Whether the session has not ended.
    pub fn is_current(&self, session: u64) -> bool {
        session != 0
            && self
                .sessions
                .get(session as u8 as usize)
                .is_some_and(|own| own.number.get() == session)
    }
}

/// Hashes bytes for the journal. The algorithm is fixed, since a successor may be another build.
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
