//! Socket calls that leave proof of having happened, even if the caller is killed as they return.
//!
//! `sendmmsg` and `recvmmsg` write the byte count into their argument before they leave the kernel.
//! With that argument in shared memory, a successor can tell whether the call took effect.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use zerocopy::FromBytes;

/// The `struct mmsghdr` of one call, word by word. It is *signed* once the kernel has written a byte count
/// into it.
#[derive(FromBytes)]
#[repr(C)]
pub struct Receipt([AtomicU64; 8]);

const FLAGS_WORD: usize = 6;
const COUNT_WORD: usize = 7;
const _: () = assert!(std::mem::offset_of!(libc::msghdr, msg_flags) == FLAGS_WORD * 8);
const _: () = assert!(size_of::<Receipt>() == size_of::<libc::mmsghdr>());
const _: () = assert!(std::mem::offset_of!(libc::mmsghdr, msg_len) == COUNT_WORD * 8);

/// A `struct cmsghdr` with one descriptor.
#[repr(C)]
struct OneRight {
    len: usize,
    level: i32,
    kind: i32,
    fd: i32,
}

impl Receipt {
    pub fn clear(&self) {
        self.0[COUNT_WORD].store(0, SeqCst);
    }

    pub fn is_signed(&self) -> bool {
        self.count() != 0
    }

    /// Whether descriptors were attached to the bytes that `discard` took. A peek cannot tell: it
    /// also reports those of later bytes.
    pub fn discarded_descriptors(&self) -> bool {
        self.0[FLAGS_WORD].load(SeqCst) as i32 & libc::MSG_CTRUNC != 0
    }

    /// Sends without blocking.
    pub fn send(&self, socket: BorrowedFd, bytes: &[u8], fd: Option<BorrowedFd>) -> io::Result<()> {
        let data = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let right = fd.map(|fd| OneRight {
            len: size_of::<libc::cmsghdr>() + size_of::<i32>(),
            level: libc::SOL_SOCKET,
            kind: libc::SCM_RIGHTS,
            fd: fd.as_raw_fd(),
        });
        let header = self.prepare(&data, right.as_ref());
        // SAFETY: the header points at `data` and `right`, which outlive the call and are only read.
        let result = unsafe {
            libc::sendmmsg(socket.as_raw_fd(), header, 1, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
        };
        self.check(result, bytes.len())
    }

    /// Removes `len` bytes, which were already peeked, from the socket, and drops their descriptors.
    pub fn discard(&self, socket: BorrowedFd, len: usize) -> io::Result<()> {
        let mut sink = vec![0u8; len];
        let data = libc::iovec { iov_base: sink.as_mut_ptr().cast(), iov_len: len };
        let header = self.prepare(&data, None);
        // SAFETY: the header points at `data`, which describes `sink`; both outlive the call.
        let result = unsafe {
            libc::recvmmsg(socket.as_raw_fd(), header, 1, libc::MSG_DONTWAIT, std::ptr::null_mut())
        };
        self.check(result, len)
    }

    fn prepare(&self, data: &libc::iovec, right: Option<&OneRight>) -> *mut libc::mmsghdr {
        let data = std::ptr::from_ref(data).expose_provenance();
        let (control, control_len) = right.map_or((0, 0), |right| {
            (std::ptr::from_ref(right).expose_provenance(), size_of::<OneRight>())
        });
        for (word, value) in self.0.iter().zip([0, 0, data, 1, control, control_len, 0]) {
            word.store(value as u64, SeqCst);
        }
        self.0.as_ptr().cast_mut().cast()
    }

    fn count(&self) -> usize {
        self.0[COUNT_WORD].load(SeqCst) as usize
    }

    fn check(&self, result: i32, expected: usize) -> io::Result<()> {
        match result {
            ..0 => Err(io::Error::last_os_error()),
            _ if self.count() == expected => Ok(()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use rustix::net::RecvFlags;
    use zerocopy::FromZeros;

    use super::*;
    use crate::ipc::receive_bytes;

    #[test]
    fn only_a_call_that_took_effect_signs() {
        let (near, far) = UnixStream::pair().unwrap();
        let receipt = Receipt::new_zeroed();
        assert!(receipt.discard(far.as_fd(), 2).is_err());
        assert!(!receipt.is_signed());
        receipt.send(near.as_fd(), b"ab", None).unwrap();
        assert!(receipt.is_signed());
        receipt.send(near.as_fd(), b"cdef", Some(near.as_fd())).unwrap();

        for (expected, attached) in [(b"ab", false), (b"cd", true), (b"ef", false)] {
            let mut bytes = [0; 2];
            let (_, fds) = receive_bytes(far.as_fd(), &mut bytes, RecvFlags::PEEK).unwrap();
            receipt.clear();
            receipt.discard(far.as_fd(), 2).unwrap();
            assert!(receipt.is_signed() && (!attached || fds.len() == 1));
            assert_eq!((&bytes, receipt.discarded_descriptors()), (expected, attached));
        }
    }
}
