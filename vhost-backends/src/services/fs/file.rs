//! An open file of a share: its identity, and the ways to examine and reopen it.
//!
//! Where Linux wants a path for an `O_PATH` descriptor, it is given the descriptor's number. The
//! tender's working directory is `/proc/self/fd`, so that number is a relative path to the file.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use bulkhead_abi::fs::{Owner, Status, Time};
use bulkhead_host::ipc::Fd;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, openat2, statx,
};
use rustix::io::{Errno, Result};

pub const MAX_XATTR_BYTES: usize = 64 << 10;

/// Identifies a file. The same file has a different identity through each mount.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
    pub mount: u64,
}

impl Identity {
    fn of(found: &Statx) -> Self {
        Self {
            device: u64::from(found.stx_dev_major) << 32 | u64::from(found.stx_dev_minor),
            inode: found.stx_ino,
            mount: found.stx_mnt_id,
        }
    }

    pub fn is_on_mount_of(self, other: Self) -> bool {
        self.device == other.device && self.mount == other.mount
    }

    /// The identity in the form that the journal has, as the key of a handle.
    pub fn to_key(self) -> [u64; 3] {
        [self.device, self.inode, self.mount]
    }

    pub fn from_key([device, inode, mount]: [u64; 3]) -> Self {
        Self { device, inode, mount }
    }
}

/// What an entry of the handle table holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum HandleKind {
    Free,
    /// The handle is gone, but its place in the fd store may still hold a file.
    Closing,
    /// A file that was looked up, held with `O_PATH`. Its key is the file's identity, as is the key of a `File`
    /// or a `WritableFile`.
    Node,
    File,
    WritableFile,
    /// The description that holds one owner's locks. Its key is the node, the owner, and the open file through
    /// which the owner first locked.
    Lock,
    /// A second description of a file that is being synced. A successor syncs it to learn whether a
    /// writeback failed.
    ErrorCheck,
}

/// The file that a handle stands for.
pub struct HandleFile {
    pub file: Fd,
    pub kind: HandleKind,
    pub identity: Identity,
}

/// A file that a worker has looked up or made, and that has no handle yet.
pub struct FoundNode {
    pub file: Fd,
    pub identity: Identity,
    pub status: Status,
}

/// Reads a file's identity. It uses cached attributes only, so it never waits for a network filesystem's
/// server.
pub fn identify(file: impl AsFd) -> Result<Identity> {
    statx(
        file,
        "",
        AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
        StatxFlags::INO | StatxFlags::MNT_ID,
    )
    .map(|found| Identity::of(&found))
}

pub fn examine(file: &Fd) -> Result<(Identity, Status)> {
    let found = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
    let status = Status {
        inode: found.stx_ino,
        size: found.stx_size,
        blocks: found.stx_blocks,
        times: [found.stx_atime, found.stx_mtime, found.stx_ctime]
            .map(|time| Time { seconds: time.tv_sec, nanos: time.tv_nsec }),
        mode: found.stx_mode.into(),
        links: found.stx_nlink,
        owner: Owner { uid: found.stx_uid, gid: found.stx_gid },
        device: (found.stx_rdev_major, found.stx_rdev_minor),
        block_bytes: found.stx_blksize,
        is_mount: false,
    };
    Ok((Identity::of(&found), status))
}

/// The tenant's open flags that the host honours. `O_APPEND` is not among them, since the tenant may write a
/// mapped page back through any open file.
pub fn open_flags(asked: u32) -> OFlags {
    OFlags::from_bits_retain(asked) & (OFlags::ACCMODE | OFlags::SYNC)
}

/// Opens a node for I/O. Anything but a regular file or a directory is refused, since opening it would reach
/// a driver or a process of the host.
pub fn open_file(node: &Fd, flags: u32) -> Result<Fd> {
    let mode =
        statx(node, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?.stx_mode;
    match FileType::from_raw_mode(mode.into()) {
        FileType::RegularFile | FileType::Directory => reopen(
            node,
            open_flags(flags)
                | OFlags::from_bits_retain(flags) & (OFlags::DIRECTORY | OFlags::NONBLOCK),
        ),
        _ => Err(Errno::INVAL),
    }
}

/// Opens a new description of the file. The caller must know that the file is harmless to open.
pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<Fd> {
    openat2(CWD, path_of(file), flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::empty())
        .map(Fd::from)
}

/// The descriptor's number, which is a path to its file from the tender's working directory.
pub fn path_of(file: impl AsFd) -> CString {
    CString::new(file.as_fd().as_raw_fd().to_string()).expect("a number has no zero byte")
}

pub fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
