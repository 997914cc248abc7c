//! The side of an fd store that puts files in and fetches them.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use super::protocol::{BACK, FRONT, RESERVED, StoreReply, StoreRequest};
use crate::ipc::{self, Fd, IpcError};
use crate::{clock, locked};

const PLACES_PER_REQUEST: usize = 1024;

/// The client's ends of the sockets to the two store processes of each shard.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FdStoreSockets {
    shards: Vec<[Fd; 2]>,
    places_per_shard: u32,
}

impl FdStoreSockets {
    /// Creates the sockets, and also returns their far ends, for [`super::run_fd_store`]. `descriptors` is the most
    /// descriptors that one process may have open.
    pub fn create(shards: u32, descriptors: u32) -> io::Result<(Self, Vec<[Fd; 2]>)> {
        let sockets = |_| {
            let ((front, far_front), (back, far_back)) = (ipc::pair()?, ipc::pair()?);
            Ok(([front.into(), back.into()], [far_front.into(), far_back.into()]))
        };
        let (shards, far_ends) = (0..shards).map(sockets).collect::<io::Result<_>>()?;
        Ok((Self { shards, places_per_shard: descriptors - RESERVED }, far_ends))
    }

    pub fn places(&self) -> u32 {
        self.shards.len() as u32 * self.places_per_shard
    }

    /// Whether both store processes of a shard have died, which loses its files.
    pub fn has_lost_a_shard(&self) -> bool {
        let mut sockets: Vec<_> =
            self.shards.iter().map(|[socket, _]| PollFd::new(socket, PollFlags::empty())).collect();
        poll(&mut sockets, Some(&clock::timespec(Duration::ZERO))).is_ok_and(|ended| ended > 0)
    }

    /// Makes the store processes exit. They also do so once no process has these sockets any more.
    pub fn shut_down(&self) {
        self.shards.iter().flatten().for_each(|socket| _ = shutdown(socket, Shutdown::Both));
    }
}

struct StoreSocket {
    socket: Fd,
    /// The number of the last request. It starts from the clock, so replies to a dead process's requests
    /// have other numbers.
    number: u64,
}

impl StoreSocket {
    fn ask(&mut self, request: impl Fn(u64) -> StoreRequest) -> Result<Option<Fd>, IpcError> {
        loop {
            self.number += 1;
            ipc::send(&self.socket, &request(self.number))?;
            loop {
                match ipc::receive(&self.socket)? {
                    StoreReply::Done(number, file) if number == self.number => return Ok(file),
                    StoreReply::Done(..) => {}
                    StoreReply::AskAgain => break,
                }
            }
        }
    }

    /// Returns once the store process has carried out every earlier request on this socket.
    fn catch_up(&mut self) -> Result<(), IpcError> {
        self.ask(|number| StoreRequest::Fetch(number, None)).map(drop)
    }
}

/// A client of an fd store. Only one process at a time may use the store, from any number of threads.
pub struct FdStore {
    sockets: Vec<[Mutex<StoreSocket>; 2]>,
    places_per_shard: u32,
}

impl FdStore {
    pub fn new(sockets: &FdStoreSockets) -> Self {
        let socket =
            |socket| Mutex::new(StoreSocket { socket, number: clock::now().as_nanos() as u64 });
        Self {
            sockets: sockets.shards.iter().map(|pair| pair.clone().map(socket)).collect(),
            places_per_shard: sockets.places_per_shard,
        }
    }

    fn socket(&self, place: u32, side: usize) -> MutexGuard<'_, StoreSocket> {
        locked(&self.sockets[(place / self.places_per_shard) as usize][side])
    }

    /// Stores a copy of the descriptor, in place of any other, and waits for no reply.
    pub fn put(&self, place: u32, file: &Fd) -> Result<(), IpcError> {
        let mut socket = self.socket(place, FRONT);
        let request = StoreRequest::Put(place % self.places_per_shard, file.clone());
        // The kernel limits how many descriptors one user has in all socket queues. If the send fails, let
        // the queue drain and try again.
        ipc::send(socket.socket.as_fd(), &request)
            .or_else(|_| socket.catch_up().and_then(|()| ipc::send(&socket.socket, &request)))
    }

    /// Fetches a copy of the descriptor at this place. None if the place is empty.
    pub fn get(&self, place: u32) -> Result<Option<Fd>, IpcError> {
        self.socket(place, FRONT)
            .ask(|number| StoreRequest::Fetch(number, Some(place % self.places_per_shard)))
    }

    /// Closes the files at these places, and waits until that is done, which may take long.
    pub fn clear(&self, places: &mut [u32]) -> Result<(), IpcError> {
        let size = self.places_per_shard;
        places.sort_unstable();
        for batch in places
            .chunk_by(|a, b| a / size == b / size)
            .flat_map(|shard| shard.chunks(PLACES_PER_REQUEST))
        {
            self.socket(batch[0], FRONT).catch_up()?;
            self.socket(batch[0], BACK).ask(|number| {
                StoreRequest::Clear(number, batch.iter().map(|place| place % size).collect())
            })?;
        }
        Ok(())
    }
}
