//! What was done for each request, for as long as it may be replayed.
//!
//! A record is stored under the request's *ticket*: its position in the tenant's queue. The next
//! request in that position replaces the record, so nobody has to report that a reply has arrived.

use std::collections::HashSet;

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::journal::{self, SessionJournal};

/// Tickets are below this.
pub const TICKETS: u64 = 1 << 18;
const STRIDE: u64 = 256;
const INTENDED: u32 = 1;
const DONE: u32 = 2;

/// The state that a change expects to alter. The tenant's kernel holds locks that keep other
/// requests from altering it.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Intent {
    /// The inode at a name, a file's size, or whether an attribute exists.
    pub before: u64,
    /// The nodes that are moved and replaced, or zero.
    pub source: u64,
    pub victim: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReplayRecord {
    mount: u64,
    unique: u64,
    intent: Intent,
    stage: u32,
    errno: i32,
    len: u64,
    reply: [u8; 160],
}

/// How far an earlier generation got with a request.
pub enum Progress {
    Nothing,
    /// The change may or may not have been made.
    Intended(Intent),
    Done(Result<Vec<u8>, Errno>),
}

/// Identifies a request across generations.
#[derive(Clone, Copy)]
pub struct Key {
    pub ticket: u64,
    pub unique: u64,
}

/// The part of the journal that records each request's intent and reply.
pub struct ReplayLog {
    /// The number of the current mount. Records carry it, since each mount numbers its requests afresh.
    pub mount: u64,
    /// The tickets that this generation has seen. Only the first request with a ticket can be a
    /// replay.
    seen: HashSet<u64>,
}

impl ReplayLog {
    pub fn new(mount: u64) -> Self {
        Self { mount, seen: HashSet::new() }
    }

    pub fn past(&mut self, journal: &mut SessionJournal, key: Key) -> Progress {
        if !self.seen.insert(key.ticket) {
            return Progress::Nothing;
        }
        let record: ReplayRecord = journal.read(place(key));
        match record.stage {
            _ if (record.mount, record.unique) != (self.mount, key.unique) => Progress::Nothing,
            INTENDED => Progress::Intended(record.intent),
            DONE if record.errno == 0 => {
                Progress::Done(Ok(record.reply.iter().take(record.len as usize).copied().collect()))
            }
            DONE => Progress::Done(Err(Errno::from_raw_os_error(record.errno))),
            _ => Progress::Nothing,
        }
    }

    /// Logs the intent, and commits it with all else that has been written to the journal.
    pub fn intend(&self, journal: &mut SessionJournal, key: Key, intent: Intent) {
        self.commit(
            journal,
            key,
            ReplayRecord { stage: INTENDED, intent, ..ReplayRecord::new_zeroed() },
        );
    }

    /// Logs the reply, and commits it with all else that has been written to the journal.
    pub fn conclude(
        &self,
        journal: &mut SessionJournal,
        key: Key,
        result: &Result<Vec<u8>, Errno>,
    ) {
        let mut record = ReplayRecord { stage: DONE, ..ReplayRecord::new_zeroed() };
        match result {
            Ok(reply) => {
                record.len =
                    record.reply.iter_mut().zip(reply).map(|(to, from)| *to = *from).count() as u64
            }
            Err(errno) => record.errno = errno.raw_os_error(),
        }
        self.commit(journal, key, record);
    }

    fn commit(&self, journal: &mut SessionJournal, key: Key, record: ReplayRecord) {
        journal.write(
            place(key),
            ReplayRecord { mount: self.mount, unique: key.unique, ..record }.as_bytes(),
        );
        journal.commit();
    }
}

fn place(key: Key) -> u64 {
    journal::NOTES + key.ticket % TICKETS * STRIDE
}
