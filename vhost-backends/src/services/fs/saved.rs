//! A tenant's session as it goes into a snapshot or to another host.
//!
//! Files are named by their paths beneath the share, and opened again where the state is loaded. A VMM stores these bytes
//! for any time, so their layout changes only with `MAGIC`. They come back from a VMM, and are trusted no more than it is.

use std::io;
use std::os::unix::fs::FileExt;

use bulkhead_abi::fs::{decode, encode};
use bulkhead_host::ipc::Fd;
use rustix::fs::{AtFlags, StatxFlags, fstat, statx};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8] = b"BHSHAR01";
const MAX_BYTES: usize = 256 << 20;
/// The limits on a session's deleted files, which are copied while its tenant is paused.
pub const MAX_DELETED_BYTES: usize = 64 << 20;
pub const MAX_DELETED_FILES: usize = 128;

/// Why a session cannot be saved or loaded.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("the tenant cannot move while it has {0} open, which cannot be found in the share")]
    Unnamed(String),
    #[error(
        "the tenant cannot move while it has more than {MAX_DELETED_FILES} deleted files open, or more than {} MiB in them",
        MAX_DELETED_BYTES >> 20
    )]
    TooMuchDeleted,
    #[error("the tenant has a deleted file open, and no copy of it can be made")]
    Copy(#[source] io::Error),
    #[error("the tenant cannot move while it has a lock on {0}")]
    Locked(String),
    #[error("the tenant cannot move while one of its changes is unanswered")]
    Unanswered,
    #[error("the share's state is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the state to load is damaged, or is not that of a share of Bulkhead's")]
    Unreadable,
    #[error("the state to load is of another directory")]
    OtherDirectory,
    #[error("the tenant has {0} open, which is another file now")]
    Replaced(String),
    #[error("the tenant has {0} open, which cannot be opened again")]
    Open(String, #[source] Errno),
    #[error("the state to load needs a higher limit on open files")]
    TooManyFiles,
    #[error(
        "the state cannot be loaded beside another tenant's files; give the tenant a backend of its own"
    )]
    Taken,
    #[error("cannot save or load the share's state")]
    Io(#[from] io::Error),
}

impl From<Errno> for TransferError {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// Tells a file from others in a way that holds on another host, where devices and mounts have other numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastingIdentity {
    inode: u64,
    /// The birth time, where the filesystem has one. It tells a new file from a deleted one with the same number.
    born: Option<(i64, u32)>,
}

impl LastingIdentity {
    pub fn of(file: &Fd) -> Result<Self, Errno> {
        let found = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::BTIME)?;
        let is_dated = found.stx_mask & StatxFlags::BTIME.bits() != 0;
        let born = is_dated.then_some((found.stx_btime.tv_sec, found.stx_btime.tv_nsec));
        Ok(Self { inode: found.stx_ino, born })
    }

    pub fn matches(self, other: Self) -> bool {
        self.inode == other.inode && self.born.zip(other.born).is_none_or(|(one, two)| one == two)
    }
}

/// An open file that has no name any more. Nobody else can reach it, so a copy serves as well.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeletedFile {
    pub content: Vec<u8>,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
}

/// Where a handle's file is found again.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Whereabouts {
    /// The path is from the share's root, and begins with a dot.
    Named(Vec<u8>, LastingIdentity),
    /// An index of [`SavedSession::deleted`].
    Deleted(u32),
}

/// A file that the tenant has looked up or opened.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedHandle {
    pub handle: u64,
    pub count: u64,
    pub whereabouts: Whereabouts,
    /// None for a file that was only looked up.
    pub open_flags: Option<u32>,
    /// A writeback of the file has failed, and the tenant has not been told yet.
    pub has_failed: bool,
}

/// All that a share holds for one tenant.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedSession {
    /// Zero if the tenant has not mounted the share.
    pub options: u64,
    /// No handle that the tenant has been given has a higher serial.
    pub last_serial: u64,
    pub root: LastingIdentity,
    pub handles: Vec<SavedHandle>,
    pub deleted: Vec<DeletedFile>,
}

impl SavedSession {
    pub fn write(&self, file: &Fd) -> Result<(), TransferError> {
        let bytes = [MAGIC, &encode(self)].concat();
        if bytes.len() > MAX_BYTES {
            return Err(TransferError::TooLarge);
        }
        Ok(file.write_all_at(&bytes, 0)?)
    }

    pub fn read(file: &Fd) -> Result<Self, TransferError> {
        let len = fstat(file)?.st_size as usize;
        if len > MAX_BYTES {
            return Err(TransferError::TooLarge);
        }
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, 0)?;
        bytes.strip_prefix(MAGIC).and_then(decode).ok_or(TransferError::Unreadable)
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_host::memory;

    use super::*;

    #[test]
    fn the_first_format_is_still_read() {
        let stored =
            b"BHSHAR01\x09\xac\x02\x02\x00\x01\x81\x80\x40\x03\x00\x03./a\x0c\x01\x0a\x07\x01\x02\x01\x01\x02hi\x04\x05\x06\x0e\x08";
        let file = memory::immutable_file("state", stored).unwrap();
        let handle = SavedHandle {
            handle: 1 << 20 | 1,
            count: 3,
            whereabouts: Whereabouts::Named(
                b"./a".into(),
                LastingIdentity { inode: 12, born: Some((5, 7)) },
            ),
            open_flags: Some(2),
            has_failed: true,
        };
        let deleted =
            DeletedFile { content: b"hi".into(), mode: 4, uid: 5, gid: 6, modified: (7, 8) };
        let root = LastingIdentity { inode: 2, born: None };
        let expected = SavedSession {
            options: 9,
            last_serial: 300,
            root,
            handles: vec![handle],
            deleted: vec![deleted],
        };
        assert_eq!(SavedSession::read(&file).unwrap(), expected);
        for len in 0..stored.len() {
            let cut = memory::immutable_file("state", &stored[..len]).unwrap();
            assert!(matches!(SavedSession::read(&cut), Err(TransferError::Unreadable)));
        }
    }
}
