//! Anonymous files and their mappings.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;

pub use bulkhead_abi::AllAtomic;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, memfd_create};
use rustix::mm::{Advice, madvise};
use vm_memory::{FileOffset, MmapRegion};

use crate::ipc::Fd;

pub const PAGE_BYTES: usize = 4096;

/// A file of zeros whose size nobody can change, so that mapping it never faults.
pub fn anonymous_file(name: &str, len: usize) -> io::Result<Fd> {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file.into())
}

pub fn make_immutable(file: &File) -> io::Result<()> {
    Ok(fcntl_add_seals(file, SealFlags::WRITE | SealFlags::SEAL)?)
}

pub fn immutable_file(name: &str, content: &[u8]) -> io::Result<Fd> {
    let file = anonymous_file(name, content.len())?;
    file.write_all_at(content, 0)?;
    make_immutable(&file)?;
    Ok(file)
}

pub fn read_whole(file: &File) -> io::Result<Vec<u8>> {
    let mut content = vec![0; fstat(file)?.st_size as usize];
    file.read_exact_at(&mut content, 0)?;
    Ok(content)
}

/// Returns the heap's free pages to the kernel, such as those that a process needed only to start.
pub fn trim_heap() {
    // SAFETY: it releases only what is free.
    unsafe { libc::malloc_trim(0) };
}

/// Whether writes to a mapping reach its file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Sharing {
    Shared,
    CopyOnWrite,
}

impl Sharing {
    pub fn mmap_flags(self) -> i32 {
        libc::MAP_NORESERVE
            | match self {
                Self::Shared => libc::MAP_SHARED,
                Self::CopyOnWrite => libc::MAP_PRIVATE,
            }
    }
}

pub fn map(file: &Fd, offset: u64, len: usize, sharing: Sharing) -> io::Result<MmapRegion> {
    let source = FileOffset::from_arc(file.shared(), offset);
    MmapRegion::build(Some(source), len, libc::PROT_READ | libc::PROT_WRITE, sharing.mmap_flags())
        .map_err(io::Error::other)
}

/// Whether a writeback of the file has failed since this description last reported one. It starts no I/O,
/// but unlike [`crate::writeback::has_failed`] it waits for the writeback under way.
pub fn has_lost_writes(file: &File) -> bool {
    // SAFETY: the call takes only numbers.
    unsafe {
        libc::sync_file_range(
            std::os::fd::AsRawFd::as_raw_fd(file),
            0,
            0,
            libc::SYNC_FILE_RANGE_WAIT_BEFORE,
        ) != 0
    }
}

/// Returns part of a copy-on-write mapping to the content of its file.
pub fn revert(mapping: &MmapRegion, range: Range<usize>) -> io::Result<()> {
    assert!(range.end <= mapping.size());
    // SAFETY: the range lies in the mapping, which is only ever reached by volatile access.
    Ok(unsafe {
        madvise(mapping.as_ptr().add(range.start).cast(), range.len(), Advice::LinuxDontNeed)
    }?)
}

/// A `T` in memory that other processes map too.
pub struct Shared<T> {
    mapping: MmapRegion,
    file: Fd,
    content: PhantomData<T>,
}

impl<T: AllAtomic> Shared<T> {
    pub fn create(name: &str) -> io::Result<Self> {
        Self::open(anonymous_file(name, size_of::<T>())?)
    }

    pub fn open(file: Fd) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= PAGE_BYTES) };
        let sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || fstat(&file)?.st_size as usize != size_of::<T>() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "not a sealed file of the expected size",
            ));
        }
        Ok(Self {
            mapping: map(&file, 0, size_of::<T>(), Sharing::Shared)?,
            file,
            content: PhantomData,
        })
    }

    pub fn file(&self) -> &Fd {
        &self.file
    }

    pub fn mapping(&self) -> &MmapRegion {
        &self.mapping
    }
}

impl<T: AllAtomic> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned, large enough, cannot shrink and lives as long as `self`.
        // Any bytes are a valid `T`, and other processes change only atomics.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}
