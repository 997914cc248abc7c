//! Signalling an eventfd that belongs to someone else.
//!
//! A write can be made to block, by filling the counter and clearing `O_NONBLOCK`. The signal that
//! ends an asynchronous request cannot, so this submits one that is over at once.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::parcel::Fd;

/// The host's `fs.aio-max-nr` is charged with this.
const CAPACITY: usize = 32;
const IOCB_CMD_POLL: u16 = 5;
const IOCB_FLAG_RESFD: u32 = 1;

/// A `struct iocb`.
#[derive(Default)]
#[repr(C)]
struct Request {
    unused: [u64; 2],
    opcode: u16,
    priority: i16,
    fd: i32,
    events: u64,
    also_unused: [u64; 3],
    flags: u32,
    signalled: i32,
}

pub struct Signaller {
    context: u64,
    always_writable: OwnedFd,
    uncollected: Cell<usize>,
}

impl Signaller {
    pub fn new() -> io::Result<Self> {
        let mut context = 0u64;
        // SAFETY: the kernel writes one word. The context lasts as long as the process.
        nix::Error::result(unsafe { libc::syscall(libc::SYS_io_setup, CAPACITY, &mut context) })?;
        let always_writable = eventfd(0, EventfdFlags::CLOEXEC)?;
        Ok(Self { context, always_writable, uncollected: Cell::new(0) })
    }

    /// Fails if it is not an eventfd.
    pub fn signal(&self, eventfd: &Fd) -> io::Result<()> {
        if self.uncollected.get() == CAPACITY {
            let (mut events, no_timeout) =
                ([[0u64; 4]; CAPACITY], std::ptr::null::<libc::timespec>());
            // SAFETY: there is room for as many events as are asked for, and none is waited for.
            let collected = unsafe {
                libc::syscall(
                    libc::SYS_io_getevents,
                    self.context,
                    0usize,
                    CAPACITY,
                    &mut events,
                    no_timeout,
                )
            };
            self.uncollected.set(CAPACITY - nix::Error::result(collected)? as usize);
        }
        let mut request = Request {
            opcode: IOCB_CMD_POLL,
            fd: self.always_writable.as_raw_fd(),
            events: libc::POLLOUT as u64,
            flags: IOCB_FLAG_RESFD,
            signalled: eventfd.as_raw_fd(),
            ..Request::default()
        };
        // SAFETY: a poll has no buffer, and the kernel is done with the request when the call returns.
        nix::Error::result(unsafe {
            libc::syscall(libc::SYS_io_submit, self.context, 1usize, &[&raw mut request])
        })?;
        self.uncollected.set(self.uncollected.get() + 1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_counter_does_not_block_and_every_signal_counts() {
        let (signaller, mut count) = (Signaller::new().unwrap(), [0; 8]);
        let call = Fd::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        (0..1000).for_each(|_| signaller.signal(&call).unwrap());
        rustix::io::read(&call, &mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 1000);

        rustix::io::write(&call, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        signaller.signal(&call).unwrap();
        assert!(signaller.signal(&io::pipe().unwrap().1.into()).is_err());
    }
}
