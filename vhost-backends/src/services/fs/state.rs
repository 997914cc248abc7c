//! The memory that a share's tenders have in common with its supervisor, which never reads the journal.

use bulkhead_host::memory::{AllAtomic, Shared};
use zerocopy::FromBytes;

use super::drain::CallDrain;
use super::location::Location;
use crate::shared::state::Word;

/// A mapping of an [`FsState`].
pub type SharedFsState = Shared<FsState>;

/// A share's figures for its status, and the words with which its tender and supervisor signal each other.
#[derive(FromBytes)]
#[repr(C)]
pub struct FsState {
    /// The bytes that the share holds, and those that the calls under way may add.
    pub held: Word,
    /// The share's files have been counted since the backend started.
    pub is_counted: Word,
    /// The bytes that were written to btrfs since it last brought its free space up to date.
    pub uncommitted: Word,
    /// How many handles, open files and waits for locks the tenants have.
    pub handles: Word,
    pub open_files: Word,
    pub lock_waits: Word,
    pub location: Location,
    pub drain: CallDrain,
}

#[allow(unsafe_code)]
// SAFETY: it is built from words and atomic integers alone.
unsafe impl AllAtomic for FsState {}
