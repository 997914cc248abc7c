//! A request's buffers, lent to a worker so that a file's bytes go straight to and from the tenant.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;

use bulkhead_abi::fs::Payload;
use rustix::io::{Errno, Result};
use vm_memory::VolatileSlice;

use crate::services::fs::file::errno_of;
use crate::vhost_user::{Chain, Direction};

/// A part of a request's buffers, as vectors that can be sent to a worker.
pub struct Buffers(Vec<libc::iovec>);

// SAFETY: the memory is reached only by the kernel and by volatile access, and its lease keeps it mapped.
unsafe impl Send for Buffers {}

/// Keeps lent [`Buffers`] mapped. If it is dropped without [`Self::end`], the mapping leaks, since a worker
/// may still use it.
pub struct BufferLease(ManuallyDrop<Rc<Chain>>);

impl BufferLease {
    pub fn end(self, _returned: Buffers) {
        ManuallyDrop::into_inner(self.0);
    }
}

impl Buffers {
    pub fn lend(
        chain: &Rc<Chain>,
        direction: Direction,
        Payload { start, len }: Payload,
    ) -> (Self, BufferLease) {
        let vector = |slice: VolatileSlice| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        (
            Self(chain.slices(direction, start, len).map(vector).collect()),
            BufferLease(ManuallyDrop::new(Rc::clone(chain))),
        )
    }

    pub fn len(&self) -> u64 {
        self.0.iter().map(|vector| vector.iov_len as u64).sum()
    }

    /// Reads until the buffers are full or the file ends, since a tenant takes a short read for the end of
    /// the file.
    pub fn read(&self, file: impl AsFd, offset: u64) -> Result<u64> {
        self.transfer(0, |vectors, done| {
            let offset = position(offset, done)?;
            // SAFETY: the vectors are mapped while they are lent.
            Ok(unsafe {
                libc::preadv(
                    file.as_fd().as_raw_fd(),
                    vectors.as_ptr(),
                    vectors.len() as i32,
                    offset,
                )
            })
        })
    }

    /// Writes all but the first `skipped` bytes, which are still included in the returned count. Without an
    /// offset it appends, and leaves the description's position where its bytes end.
    pub fn write(&self, file: impl AsFd, offset: Option<u64>, skipped: u64) -> Result<u64> {
        self.transfer(skipped, |vectors, done| {
            let (offset, flags) = match offset {
                Some(offset) => (position(offset, done)?, 0),
                None => (-1, libc::RWF_APPEND),
            };
            // SAFETY: the vectors are mapped while they are lent.
            Ok(unsafe {
                libc::pwritev2(
                    file.as_fd().as_raw_fd(),
                    vectors.as_ptr(),
                    vectors.len() as i32,
                    offset,
                    flags,
                )
            })
        })
    }

    fn transfer(
        &self,
        mut done: u64,
        step: impl Fn(&[libc::iovec], u64) -> Result<isize>,
    ) -> Result<u64> {
        while done < self.len() {
            match step(&self.after(done), done)? {
                0 => break,
                moved @ 1.. => done += moved as u64,
                _ => match errno_of(std::io::Error::last_os_error()) {
                    Errno::INTR => {}
                    // Report a short write. The tenant's next write gets the error.
                    Errno::NOSPC | Errno::DQUOT | Errno::FBIG if done > 0 => break,
                    errno => return Err(errno),
                },
            }
        }
        Ok(done)
    }

    fn after(&self, mut skipped: u64) -> Vec<libc::iovec> {
        let rest = self.0.iter().filter_map(|vector| {
            let cut = vector.iov_len.min(skipped as usize);
            skipped -= cut as u64;
            (cut < vector.iov_len).then(|| libc::iovec {
                iov_base: vector.iov_base.wrapping_byte_add(cut),
                iov_len: vector.iov_len - cut,
            })
        });
        rest.collect()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len() as usize];
        let mut rest = &mut bytes[..];
        for vector in &self.0 {
            // SAFETY: the vector is mapped while it is lent.
            let copied =
                unsafe { VolatileSlice::new(vector.iov_base.cast(), vector.iov_len) }.copy_to(rest);
            rest = &mut rest[copied..];
        }
        bytes
    }
}

/// Adds the bytes done to the offset. It refuses a sum that would be negative as an `i64`, which Linux could
/// take to mean the description's own position.
fn position(offset: u64, done: u64) -> Result<i64> {
    offset.checked_add(done).and_then(|offset| offset.try_into().ok()).ok_or(Errno::INVAL)
}
