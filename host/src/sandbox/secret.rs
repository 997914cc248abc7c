//! Keeping keys and passphrases out of swap and core dumps.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::io::{self, Read};
use std::ops::Range;

use rustix::fs::{SealFlags, fcntl_add_seals};
use rustix::mm::{Advice, madvise, mlock, munlock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vm_memory::MmapRegion;

use crate::ipc::Fd;
use crate::memory::{self, PAGE_BYTES, Sharing};

/// The wanted limit on locked memory. It is Linux's own default, and several times what any Bulkhead process locks.
const WANTED_LIMIT: u64 = 8 << 20;
/// How much stack the work of [`on_locked_stack`] may use.
const STACK_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot lock memory to keep the key out of swap; raise RLIMIT_MEMLOCK (ulimit -l) to 1 MiB or more"
)]
struct LockError(#[source] io::Error);

/// Raises a low limit on locked memory as far as this process may. Call it before dropping privileges.
pub fn raise_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    if current.is_some_and(|current| current < WANTED_LIMIT) {
        let raised = maximum.map(|maximum| maximum.max(WANTED_LIMIT));
        // Ignore a failure: if the limit stays too low, locking memory later fails with a clear error.
        let _ =
            setrlimit(Resource::Memlock, Rlimit { current: Some(WANTED_LIMIT), maximum: raised })
                .or_else(|_| setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum }));
    }
}

fn whole_pages(addresses: Range<usize>) -> (*mut std::ffi::c_void, usize) {
    let start = addresses.start - addresses.start % PAGE_BYTES;
    (start as *mut _, addresses.end.next_multiple_of(PAGE_BYTES) - start)
}

/// Locks the pages at these addresses of the caller, until they are unmapped.
pub fn lock_addresses(addresses: Range<usize>) -> io::Result<()> {
    let (start, len) = whole_pages(addresses);
    // SAFETY: neither call changes what memory holds, and both fail where nothing is mapped.
    unsafe { mlock(start, len).and_then(|()| madvise(start, len, Advice::LinuxDontDump)) }
        .map_err(|errno| io::Error::other(LockError(errno.into())))
}

/// Locks a range of a mapping in memory. Shared pages stay there for every process, for as long as this
/// mapping lasts.
pub fn lock(mapping: &MmapRegion, range: Range<usize>) -> io::Result<()> {
    assert!(range.end <= mapping.size());
    let base = mapping.as_ptr() as usize;
    lock_addresses(base + range.start..base + range.end)
}

/// Overwrites a part of a mapping with zeros.
pub fn wipe(mapping: &MmapRegion, range: Range<usize>) {
    assert!(range.end <= mapping.size());
    // SAFETY: the range lies in the mapping, and the call is one that is never optimized away.
    unsafe { libc::explicit_bzero(mapping.as_ptr().add(range.start).cast(), range.len()) };
}

/// Runs work that keeps secrets in its local variables, and wipes them afterwards.
pub fn on_locked_stack<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    #[inline(never)]
    fn wipe_stack() -> Range<usize> {
        let mut bytes = [0u8; STACK_BYTES];
        let start = black_box(&mut bytes).as_ptr() as usize;
        start..start + STACK_BYTES
    }
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    // The first wipe also makes Linux map that much of the stack.
    let stack = wipe_stack();
    lock_addresses(stack.clone())?;
    let result = in_own_frame(work);
    wipe_stack();
    let (start, len) = whole_pages(stack);
    // SAFETY: neither call changes what memory holds.
    let _ = unsafe { munlock(start, len).and_then(|()| madvise(start, len, Advice::LinuxDoDump)) };
    Ok(result)
}

/// Bytes in locked memory, which are wiped when this is dropped.
pub struct Secret {
    mapping: MmapRegion,
    file: Fd,
    len: usize,
}

impl Secret {
    /// An empty secret with room for this many bytes.
    pub fn with_capacity(bytes: usize) -> io::Result<Self> {
        raise_limit();
        let file = memory::anonymous_file("bulkhead-key", bytes)?;
        let mapping = memory::map(&file, 0, bytes, Sharing::Shared)?;
        fcntl_add_seals(&file, SealFlags::FUTURE_WRITE)?;
        lock(&mapping, 0..bytes)?;
        Ok(Self { mapping, file, len: 0 })
    }

    /// Reads until the source ends or there is no more room. The source must be unbuffered, since a buffer would
    /// keep a copy of the secret.
    pub fn fill_from(&mut self, mut source: impl Read) -> io::Result<()> {
        // SAFETY: the mapping lives as long as `self`, and the seal makes it the only way to write the file.
        let room =
            unsafe { std::slice::from_raw_parts_mut(self.mapping.as_ptr(), self.mapping.size()) };
        loop {
            match source.read(&mut room[self.len..]) {
                Ok(0) => return Ok(()),
                Ok(read) => self.len += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`, and only `&mut self` can write to it.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr(), self.len) }
    }

    /// A file that begins with the secret's bytes, for another process to read while this value lives.
    pub fn file(&self) -> &Fd {
        &self.file
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        wipe(&self.mapping, 0..self.len);
    }
}
