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
use bulkhead_host::ipc::Fd;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use smallvec::SmallVec;

const EVENTS: usize = 32;

/// What kind of descriptor woke the tender.
#[derive(Clone, Copy)]
pub enum Source {
    /// A virtqueue, the window or an io_uring. They need not be told apart, since the loop looks at all of them
    /// anyway.
    Ring,
    /// The eventfd on which the supervisor announces an order, or a signal.
    Orders,
    /// The socket or the tap of this port. Checking it takes a system call, so the loop does that only after
    /// this event.
    Port(u16),
}

impl Source {
    fn encode(self) -> u64 {
        match self {
            Self::Ring => u64::MAX,
            Self::Orders => u64::MAX - 1,
            Self::Port(number) => number.into(),
        }
    }

    fn decode(data: u64) -> Self {
        let other = if data == Self::Orders.encode() { Self::Orders } else { Self::Ring };
        data.try_into().map_or(other, Self::Port)
    }
}

/// The tender's epoll instance.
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
            EventData::new_u64(source.encode()),
            EventFlags::IN | EventFlags::ET,
        )?)
    }

    pub fn watch(&self, fd: &Fd, source: Source) -> io::Result<Watch> {
        self.watch_forever(fd, source)?;
        Ok(Watch { poller: self.clone(), fd: fd.clone() })
    }

    /// Sleeps until a descriptor is ready or the time is up, and returns the sources that are ready.
    pub fn wait(&self, timeout: Duration) -> SmallVec<[Source; EVENTS]> {
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let woken = epoll::wait(&*self.0, &mut events, Some(&clock::timespec(timeout)));
        let events = woken.iter().flat_map(|(events, _)| events.iter());
        events.map(|event| Source::decode(event.data.u64())).collect()
    }
}

/// Removes a descriptor from the poller when dropped. Closing the descriptor would not remove it, as long as
/// the descriptor slot or the frontend has a copy.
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
