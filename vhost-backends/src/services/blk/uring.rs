//! A disk's io_uring, which moves bytes straight between the image and tenant memory.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::rc::Rc;

use bulkhead_abi::MAX_IN_FLIGHT;
use bulkhead_host::ipc::Fd;
use io_uring::register::Restriction;
use io_uring::types::FsyncFlags;
use io_uring::{IoUring, opcode, squeue, types};
use rustix::fs::{FileType, fstat, fstatfs};
use rustix::io::Errno;
use smallvec::{SmallVec, smallvec};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::host_call::{DiskOp, HostCall};
use super::image::DiskHandle;
use crate::vhost_user::{Chain, Direction};

/// The most that one step moves through a bounce buffer.
const BOUNCE_BYTES: u32 = 128 << 10;

/// Longer transfers go to the kernel's threads even when cached, since a batch of them could otherwise make
/// the tender look stuck.
const MAX_INLINE_BYTES: u32 = 1 << 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4096))]
struct BouncePage([u8; 4096]);

/// A call in the kernel, with everything that the kernel may touch for it.
struct KernelCall {
    call: HostCall,
    chain: Rc<Chain>,
    /// The call's buffers. The kernel is given this array's address only if there are several. They are then on
    /// the heap, so the address stays valid when this struct moves.
    vectors: SmallVec<[libc::iovec; 1]>,
    bounce: Option<Box<[BouncePage]>>,
}

/// The kernel's result for a call: a count of bytes, which may fall short.
pub struct Completion {
    pub slot: usize,
    pub call: HostCall,
    pub chain: Rc<Chain>,
    pub result: Result<u32, Errno>,
}

/// Transfers that the I/O thread makes itself, with `preadv` and `pwritev`.
#[derive(Default)]
struct InlineTransfers {
    due: Vec<usize>,
    /// The slot and the result of each finished transfer. As in io_uring, a result is a count or a negated
    /// errno.
    done: VecDeque<(usize, i32)>,
}

/// The ring, and the calls that are in it, by slot.
pub struct Uring {
    ring: IoUring,
    pub handle: DiskHandle,
    backing: Vec<Fd>,
    /// While set, a flush goes through this description of the file instead.
    pub flush_through: Option<Fd>,
    alignment: usize,
    /// Set for an image on tmpfs, where the I/O thread makes transfers itself. No device can delay them there,
    /// but io_uring would still hand each to a kernel thread.
    inline: Option<InlineTransfers>,
    kernel_calls: Vec<Option<KernelCall>>,
    in_kernel: usize,
    changes_in_kernel: usize,
    changing_bytes: u64,
}

impl Uring {
    /// Creates the ring. The file is not registered with it, since a registered file would hold the fence until
    /// the kernel has torn the ring down.
    pub fn new(handle: DiskHandle, backing: Vec<Fd>, alignment: u32) -> io::Result<Self> {
        let ring = restricted_ring()?;
        let is_in_memory = fstatfs(&handle.file)?.f_type == libc::TMPFS_MAGIC
            && FileType::from_raw_mode(fstat(&handle.file)?.st_mode).is_file();
        Ok(Self {
            inline: is_in_memory.then(InlineTransfers::default),
            ring,
            handle,
            backing,
            flush_through: None,
            alignment: alignment as usize,
            kernel_calls: Vec::new(),
            in_kernel: 0,
            changes_in_kernel: 0,
            changing_bytes: 0,
        })
    }

    pub fn in_kernel(&self) -> usize {
        self.in_kernel
    }

    pub fn is_changing_disk(&self) -> bool {
        self.changes_in_kernel > 0
    }

    /// The length of the calls in the kernel that may take room on the disk.
    pub fn changing_bytes(&self) -> u64 {
        self.changing_bytes
    }

    /// Queues a call. A slot has one at a time.
    pub fn launch(&mut self, slot: usize, call: HostCall, chain: Rc<Chain>) {
        if self.kernel_calls.len() <= slot {
            self.kernel_calls.resize_with(slot + 1, || None);
        }
        assert!(self.kernel_calls[slot].is_none());
        let (file, alignment) = match (usize::from(call.layer).checked_sub(1), &self.handle.durable)
        {
            (Some(index), _) => (&*self.backing[index], 1),
            (None, Some(durable)) if call.op == DiskOp::Commit => (durable, self.alignment),
            (None, _) => (&self.handle.file, self.alignment),
        };
        let fd = types::Fd(file.as_raw_fd());
        let kernel_call = self.kernel_calls[slot].insert(KernelCall {
            call,
            chain,
            vectors: SmallVec::new(),
            bounce: None,
        });
        self.in_kernel += 1;
        self.changes_in_kernel += usize::from(call.op.changes_disk());
        self.changing_bytes += call.growth();
        let allocate = |mode| {
            opcode::Fallocate::new(fd, call.len.into())
                .offset(call.offset)
                .mode(mode | libc::FALLOC_FL_KEEP_SIZE)
        };
        let entry = match call.op {
            DiskOp::Flush => {
                let fd =
                    self.flush_through.as_ref().map_or(fd, |other| types::Fd(other.as_raw_fd()));
                opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build()
            }
            DiskOp::Punch => allocate(libc::FALLOC_FL_PUNCH_HOLE).build(),
            DiskOp::Zero => allocate(libc::FALLOC_FL_ZERO_RANGE).build(),
            DiskOp::Read | DiskOp::Write | DiskOp::Commit | DiskOp::Fill => {
                kernel_call.lay_out(alignment);
                match self.inline.as_mut().filter(|_| call.layer == 0) {
                    _ if call.len > MAX_INLINE_BYTES => {
                        kernel_call.transfer(fd).flags(squeue::Flags::ASYNC)
                    }
                    Some(inline) => return inline.due.push(slot),
                    None => kernel_call.transfer(fd),
                }
            }
        };
        // SAFETY: the entry points into the `KernelCall`'s heap allocations and into the mappings that its
        // chain keeps, and the `KernelCall` stays until the entry has completed.
        unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }
            .expect("the ring has an entry for each slot");
    }

    pub fn has_unsubmitted(&mut self) -> bool {
        !self.ring.submission().is_empty()
            || self.inline.as_ref().is_some_and(|inline| !inline.due.is_empty())
    }

    /// Submits the queued calls, and makes the inline transfers. Entries that the kernel cannot take now stay
    /// queued for the next time.
    pub fn submit(&mut self) {
        if !self.ring.submission().is_empty() {
            let _ = self.ring.submit();
        }
        if let Some(InlineTransfers { due, done }) = &mut self.inline {
            let kernel_call =
                |slot: usize| self.kernel_calls[slot].as_ref().expect("it has been launched");
            done.extend(
                due.drain(..)
                    .map(|slot| (slot, kernel_call(slot).transfer_now(self.handle.file.as_fd()))),
            );
        }
    }

    pub fn reap(&mut self) -> Option<Completion> {
        let own = self.inline.as_mut().and_then(|inline| inline.done.pop_front());
        let (slot, result) = own.or_else(|| {
            self.ring.completion().next().map(|entry| (entry.user_data() as usize, entry.result()))
        })?;
        let KernelCall { call, chain, bounce, .. } =
            self.kernel_calls[slot].take().expect("a completion has its call");
        self.in_kernel -= 1;
        self.changes_in_kernel -= usize::from(call.op.changes_disk());
        self.changing_bytes -= call.growth();
        let result = u32::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
        if let (DiskOp::Read, Some(bounce), Ok(len)) = (call.op, bounce, result) {
            chain.write(call.start, &bounce.as_bytes()[..len as usize]);
        }
        Some(Completion { slot, call, chain, result })
    }
}

/// Fails if this host does not let a tender use io_uring.
pub fn check_io_uring() -> io::Result<()> {
    restricted_ring().map(drop)
}

/// Creates a ring that allows only the operations that a disk needs, since a ring's operations bypass seccomp.
fn restricted_ring() -> io::Result<IoUring> {
    // Cooperative task running: a completion need not interrupt the tender, since the tender enters the kernel
    // anyway in each turn of its loop while it awaits one.
    let ring = IoUring::builder()
        .setup_r_disabled()
        .setup_coop_taskrun()
        .build(MAX_IN_FLIGHT.next_power_of_two() as u32)?;
    let allowed = [
        opcode::Read::CODE,
        opcode::Readv::CODE,
        opcode::Write::CODE,
        opcode::Writev::CODE,
        opcode::Fsync::CODE,
        opcode::Fallocate::CODE,
    ];
    let mut restrictions = Vec::from(allowed.map(Restriction::sqe_op));
    restrictions.push(Restriction::sqe_flags_allowed(squeue::Flags::ASYNC.bits()));
    ring.submitter().register_restrictions(&mut restrictions)?;
    ring.submitter().register_enable_rings()?;
    Ok(ring)
}

impl KernelCall {
    /// Builds the vectors: for the request's buffers, or for a bounce buffer if those are misaligned or the
    /// call writes zeros.
    fn lay_out(&mut self, alignment: usize) {
        let HostCall { op, start, len, .. } = self.call;
        for slice in
            op.payload().into_iter().flat_map(|direction| self.chain.slices(direction, start, len))
        {
            self.vectors.push(libc::iovec {
                iov_base: slice.ptr_guard_mut().as_ptr().cast(),
                iov_len: slice.len(),
            });
        }
        let misaligned = |vector: &libc::iovec| {
            (vector.iov_base as usize | vector.iov_len) & (alignment - 1) != 0
        };
        if op == DiskOp::Fill || self.vectors.iter().any(misaligned) {
            let len = len.min(BOUNCE_BYTES) as usize;
            let pages =
                <[BouncePage]>::new_box_zeroed_with_elems(len.div_ceil(size_of::<BouncePage>()));
            let bounce =
                &mut self.bounce.insert(pages.expect("memory for a bounce buffer")).as_mut_bytes()
                    [..len];
            if op.payload() == Some(Direction::Readable) {
                self.chain.read(start, bounce);
            }
            // Tenant memory that has vanished reads as zeros. Transfer nothing, so that those zeros do not
            // reach the disk.
            let len = if self.chain.was_truncated() { 0 } else { len };
            self.vectors =
                smallvec![libc::iovec { iov_base: bounce.as_mut_ptr().cast(), iov_len: len }];
        }
    }

    fn transfer_now(&self, file: BorrowedFd) -> i32 {
        let transfer = if self.call.op == DiskOp::Read { libc::preadv } else { libc::pwritev };
        // SAFETY: the vectors point into the bounce buffer, or into the mappings that the chain keeps.
        let done = unsafe {
            transfer(
                file.as_raw_fd(),
                self.vectors.as_ptr(),
                self.vectors.len() as i32,
                self.call.offset as i64,
            )
        };
        if done < 0 { -nix::errno::Errno::last_raw() } else { done as i32 }
    }

    fn transfer(&self, fd: types::Fd) -> squeue::Entry {
        let HostCall { op, offset, .. } = self.call;
        let (vectors, count) = (self.vectors.as_ptr(), self.vectors.len() as u32);
        match (op == DiskOp::Read, self.vectors.first().filter(|_| count == 1)) {
            (true, Some(one)) => opcode::Read::new(fd, one.iov_base.cast(), one.iov_len as u32)
                .offset(offset)
                .build(),
            (false, Some(one)) => opcode::Write::new(fd, one.iov_base.cast(), one.iov_len as u32)
                .offset(offset)
                .build(),
            (true, None) => opcode::Readv::new(fd, vectors, count).offset(offset).build(),
            (false, None) => opcode::Writev::new(fd, vectors, count).offset(offset).build(),
        }
    }
}

/// Readable while completions wait.
impl AsFd for Uring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns the descriptor for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        // Leak the buffers and mappings, since the kernel may still be using them.
        self.kernel_calls.drain(..).for_each(std::mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_refuses_other_operations() {
        let mut ring = restricted_ring().unwrap();
        // SAFETY: the operation refers to no memory.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(ring.completion().next().unwrap().result(), -libc::EACCES);
    }
}
