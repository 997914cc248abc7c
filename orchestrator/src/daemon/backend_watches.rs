//! Connections to idle backends. A backend closes its connection when its status changes or when it dies, which wakes
//! its object. Polling each backend every second would cost more than all else that an idle backend does.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Instant;

use bulkhead_host::locked;
use bulkhead_proto::Key;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::queue::WorkQueue;

struct WatchConnection {
    key: Key,
    /// The earliest time for the next pass. This limits the rate, since a backend in trouble has news all the time.
    not_before: Instant,
    _socket: UnixStream,
}

/// The open watch connections, and the epoll instance that waits for them to close.
pub struct BackendWatches {
    poller: OwnedFd,
    /// Keyed by the object's `created_version`.
    open: Mutex<HashMap<u64, WatchConnection>>,
}

impl BackendWatches {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poller: epoll::create(CreateFlags::CLOEXEC)?, open: Mutex::default() })
    }

    /// Queues a pass for the object when `socket` is closed. Replaces the object's previous
    /// connection.
    pub fn hold(
        &self,
        id: u64,
        key: Key,
        socket: UnixStream,
        not_before: Instant,
    ) -> io::Result<()> {
        let mut open = locked(&self.open);
        epoll::add(
            &self.poller,
            &socket,
            EventData::new_u64(id),
            EventFlags::IN | EventFlags::ONESHOT,
        )?;
        open.insert(id, WatchConnection { key, not_before, _socket: socket });
        Ok(())
    }

    pub fn listen(&self, queue: &WorkQueue) {
        loop {
            let mut events = [MaybeUninit::uninit(); 32];
            let woken = epoll::wait(&self.poller, &mut events, None);
            for event in woken.iter().flat_map(|(events, _)| events.iter()) {
                let closed = locked(&self.open).remove(&event.data.u64());
                if let Some(WatchConnection { key, not_before, .. }) = closed {
                    queue.add(key, not_before.saturating_duration_since(Instant::now()));
                }
            }
        }
    }
}
