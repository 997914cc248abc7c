//! Signalling an eventfd that belongs to someone else.
//!
//! The eventfd's owner can make a plain write block, by filling the counter and clearing `O_NONBLOCK`. The kernel's
//! own signal at the end of an AIO request never blocks, so this module submits an AIO request that completes at
//! once.
#![allow(unsafe_code)]

pub(crate) mod aio;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use self::aio::{Context, Request};
use crate::ipc::Fd;

/// Signals eventfds without ever blocking.
pub struct Signaller {
    context: Context,
    always_writable: OwnedFd,
}

impl Signaller {
    /// Create it before confining the process; it works afterwards.
    pub fn new() -> io::Result<Self> {
        Ok(Self { context: Context::new()?, always_writable: eventfd(0, EventfdFlags::CLOEXEC)? })
    }

    /// Adds one to the eventfd's counter. Fails if the descriptor is not an eventfd.
    pub fn signal(&self, eventfd: &Fd) -> io::Result<()> {
        let request = Request::default();
        let polled = self.always_writable.as_fd();
        aio::prepare(&request, aio::POLL, polled, libc::POLLOUT as u64, 0, Some(eventfd.as_fd()));
        // SAFETY: a poll has no buffer, and one for what is ready is over at once.
        let submit = || unsafe { self.context.submit(&request) };
        match submit() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                while self.context.collect()?.is_some() {}
                submit()
            }
            result => result,
        }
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
