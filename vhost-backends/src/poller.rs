//! What wakes a sleeping tender.
//!
//! Everything is edge-triggered and no eventfd is ever read, so a descriptor that a tenant chose
//! can neither block the tender nor keep it awake by staying ready.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::parcel::Fd;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

#[derive(Clone, Copy)]
pub enum Source {
    /// A ring of any kind has news, which the loop finds by looking.
    Ring,
    /// A socket or a signal, which takes a system call to look at.
    Socket,
}

#[derive(Clone)]
pub struct Poller(Rc<OwnedFd>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Rc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    pub fn watch_forever(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        Ok(epoll::add(
            &*self.0,
            fd,
            EventData::new_u64(source as u64),
            EventFlags::IN | EventFlags::ET,
        )?)
    }

    pub fn watch(&self, fd: &Fd, source: Source) -> io::Result<Watch> {
        self.watch_forever(fd, source)?;
        Ok(Watch { poller: self.clone(), fd: fd.clone() })
    }

    /// Returns whether a `Source::Socket` has news.
    pub fn wait(&self, patience: Duration) -> bool {
        let mut events = [MaybeUninit::uninit(); 16];
        epoll::wait(&*self.0, &mut events, Some(&clock::timespec(patience))).is_ok_and(
            |(events, _)| events.iter().any(|event| event.data.u64() == Source::Socket as u64),
        )
    }
}

/// Closing a descriptor does not end its watch while the vault or the frontend has a copy.
pub struct Watch {
    poller: Poller,
    fd: Fd,
}

impl Watch {
    pub fn fd(&self) -> &Fd {
        &self.fd
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = epoll::delete(&*self.poller.0, &self.fd);
    }
}
