//! Linux AIO, for requests that are over by the time that `io_submit` returns.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

pub const PWRITEV: u16 = 8;
pub const POLL: u16 = 5;
const FLAG_RESFD: u64 = 1;
const EVENTS: usize = 32;

/// A `struct iocb`, word by word.
pub type Request = [AtomicU64; 8];

/// The word with `aio_key`, which the kernel sets to zero as it starts on the request.
pub const KEY_WORD: usize = 1;

/// Fills in every field of the request but its key. The completion signals `eventfd`, if there is one.
pub fn prepare(
    request: &Request,
    opcode: u16,
    fd: BorrowedFd,
    buffer: u64,
    count: u64,
    eventfd: Option<BorrowedFd>,
) {
    let high = |fd: BorrowedFd| (fd.as_raw_fd() as u64) << 32;
    let flags = eventfd.map_or(0, |eventfd| FLAG_RESFD | high(eventfd));
    let words = [u64::from(opcode) | high(fd), buffer, count, 0, 0, flags];
    for (word, value) in request[KEY_WORD + 1..].iter().zip(words) {
        word.store(value, Release);
    }
}

/// An AIO context. It is never destroyed, and lasts as long as the process.
pub struct Context(u64);

impl Context {
    /// Creates a context for one request, which is all that the host's `fs.aio-max-nr` is charged. Linux still
    /// makes room for a page of results.
    pub fn new() -> io::Result<Self> {
        let mut context = 0u64;
        // SAFETY: the kernel writes one word.
        nix::Error::result(unsafe { libc::syscall(libc::SYS_io_setup, 1usize, &mut context) })?;
        Ok(Self(context))
    }

    /// Submits the request. Fails with `WouldBlock` when too many results are uncollected.
    ///
    /// # Safety
    /// The request must be over when the call returns, and its buffers valid until then.
    pub unsafe fn submit(&self, request: &Request) -> io::Result<()> {
        // SAFETY: the kernel writes only the key, which is atomic. The caller vouches for the rest.
        let submitted =
            unsafe { libc::syscall(libc::SYS_io_submit, self.0, 1usize, &[request.as_ptr()]) };
        Ok(nix::Error::result(submitted).map(drop)?)
    }

    /// Takes a batch of results without waiting, and returns the last: a count, or a negated errno.
    pub fn collect(&self) -> io::Result<Option<i64>> {
        let mut events = [[0i64; 4]; EVENTS];
        let no_timeout = std::ptr::null::<libc::timespec>();
        // SAFETY: there is room for as many events as are asked for, and none is waited for.
        let collected = match nix::Error::result(unsafe {
            libc::syscall(libc::SYS_io_getevents, self.0, 0usize, EVENTS, &mut events, no_timeout)
        }) {
            // Linux returns `EINTR` in place of zero while a signal or an io_uring completion is pending.
            Err(nix::Error::EINTR) => 0,
            collected => collected?,
        };
        Ok(events[..collected as usize].last().map(|&[_, _, result, _]| result))
    }
}
