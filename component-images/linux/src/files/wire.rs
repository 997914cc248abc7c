//! As much of FUSE as it takes to translate its numbers (linux/fuse.h, 7.31).

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const ROOT: u64 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Op {
    Lookup = 1,
    Forget,
    Getattr,
    Setattr,
    Readlink,
    Symlink,
    Mknod = 8,
    Mkdir,
    Unlink,
    Rmdir,
    Rename,
    Link,
    Open,
    Read,
    Write,
    Statfs,
    Release,
    Fsync = 20,
    Setxattr,
    Getxattr,
    Listxattr,
    Removexattr,
    Flush,
    Init,
    Opendir,
    Readdir,
    Releasedir,
    Fsyncdir,
    Access = 34,
    Create,
    Interrupt,
    Destroy = 38,
    BatchForget = 42,
    Fallocate,
    Rename2 = 45,
    Lseek,
    CopyFileRange,
    Syncfs = 50,
}

#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct InHeader {
    pub len: u32,
    pub op: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
    pub padding: u32,
}

#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct OutHeader {
    pub len: u32,
    pub error: i32,
    pub unique: u64,
}

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attributes {
    pub inode: u64,
    pub size: u64,
    blocks_and_times: [u32; 11],
    pub mode: u32,
    pub links: u32,
    rest: [u32; 5],
}

impl Attributes {
    pub fn is_directory(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }
}

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    pub node: u64,
    generation_and_validity: [u64; 4],
    pub attributes: Attributes,
}

/// Where the attributes are in the reply to a getattr or a setattr.
pub const ATTRIBUTES_AT: usize = 16;
pub const GETATTR_HAS_HANDLE: u32 = 1;
pub const SETATTR_HAS_MODE: u32 = 1;
pub const SETATTR_HAS_HANDLE: u32 = 1 << 6;
pub const SETATTR_BYTES: usize = 88;
pub const SETATTR_MODE_AT: usize = 68;
pub const WRITE_OFFSET_AT: usize = 8;
pub const WRITE_IS_FROM_CACHE_AT: usize = 20;
pub const WRITE_FLAGS_AT: usize = 32;

/// ASYNC_READ, BIG_WRITES, AUTO_INVAL_DATA, ASYNC_DIO, PARALLEL_DIROPS and MAX_PAGES. The others would
/// keep completed writes in the tenant, or make state that the journal has no record for.
pub const FEATURES: u32 = 1 | 1 << 5 | 1 << 12 | 1 << 15 | 1 << 18 | 1 << 22;
pub const INIT_FEATURES_AT: usize = 12;

pub fn get<T: FromBytes>(bytes: &[u8], at: usize) -> Result<T, Errno> {
    Ok(T::read_from_prefix(bytes.get(at..).ok_or(Errno::INVAL)?).map_err(|_| Errno::INVAL)?.0)
}

pub fn put<T: IntoBytes + Immutable>(bytes: &mut [u8], at: usize, value: T) -> Result<(), Errno> {
    value.write_to_prefix(bytes.get_mut(at..).ok_or(Errno::INVAL)?).map_err(|_| Errno::INVAL)
}

/// Up to its zero byte.
pub fn text(bytes: &[u8], at: usize) -> Result<&[u8], Errno> {
    let rest = bytes.get(at..).ok_or(Errno::INVAL)?;
    Ok(&rest[..rest.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?])
}

/// Each entry of a listing: its name, its offset, and all its bytes.
pub fn listed(mut listing: &[u8]) -> impl Iterator<Item = (&[u8], u64, &[u8])> {
    std::iter::from_fn(move || {
        let (offset, len) = (get(listing, 8).ok()?, get::<u32>(listing, 16).ok()? as usize);
        let (entry, rest) = listing.split_at_checked((24 + len).next_multiple_of(8))?;
        listing = rest;
        Some((&entry[24..24 + len], offset, entry))
    })
}
