//! What was done for each request, for as long as it may be replayed.
//!
//! A note is filed under the request's *ticket*: its place in the tenant's queue. The next request in
//! that place replaces it, so nobody has to say when a reply has arrived.

use std::collections::HashSet;

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::journal::{self, Journal};

/// Tickets are below this.
pub const TICKETS: u64 = 1 << 18;
const STRIDE: u64 = 256;
const INTENDED: u32 = 1;
const DONE: u32 = 2;

/// What a change expects to change. The tenant's kernel holds the locks that keep it so.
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
struct Note {
    mount: u64,
    unique: u64,
    intent: Intent,
    stage: u32,
    errno: i32,
    len: u64,
    reply: [u8; 160],
}

pub enum Past {
    Nothing,
    /// The change may or may not have been made.
    Intended(Intent),
    Done(Result<Vec<u8>, Errno>),
}

#[derive(Clone, Copy)]
pub struct Key {
    pub ticket: u64,
    pub unique: u64,
}

pub struct Notes {
    /// Counts mounts, since each numbers its requests afresh.
    pub mount: u64,
    /// Only the first request that this generation sees in a place can be a replay.
    seen: HashSet<u64>,
}

impl Notes {
    pub fn new(mount: u64) -> Self {
        Self { mount, seen: HashSet::new() }
    }

    pub fn past(&mut self, journal: &mut Journal, key: Key) -> Past {
        if !self.seen.insert(key.ticket) {
            return Past::Nothing;
        }
        let note: Note = journal.read(place(key));
        match note.stage {
            _ if (note.mount, note.unique) != (self.mount, key.unique) => Past::Nothing,
            INTENDED => Past::Intended(note.intent),
            DONE if note.errno == 0 => {
                Past::Done(Ok(note.reply.iter().take(note.len as usize).copied().collect()))
            }
            DONE => Past::Done(Err(Errno::from_raw_os_error(note.errno))),
            _ => Past::Nothing,
        }
    }

    /// Commits, with all that has been written to the journal.
    pub fn intend(&self, journal: &mut Journal, key: Key, intent: Intent) {
        self.commit(journal, key, Note { stage: INTENDED, intent, ..Note::new_zeroed() });
    }

    /// Likewise.
    pub fn conclude(&self, journal: &mut Journal, key: Key, result: &Result<Vec<u8>, Errno>) {
        let mut note = Note { stage: DONE, ..Note::new_zeroed() };
        match result {
            Ok(reply) => {
                note.len =
                    note.reply.iter_mut().zip(reply).map(|(to, from)| *to = *from).count() as u64
            }
            Err(errno) => note.errno = errno.raw_os_error(),
        }
        self.commit(journal, key, note);
    }

    fn commit(&self, journal: &mut Journal, key: Key, note: Note) {
        journal
            .write(place(key), Note { mount: self.mount, unique: key.unique, ..note }.as_bytes());
        journal.commit();
    }
}

fn place(key: Key) -> u64 {
    journal::NOTES + key.ticket % TICKETS * STRIDE
}
