//! Numbered places for open files, which outlive the process that fills them.
//!
//! An fd store is a table of descriptors that two store processes share, each ready to replace the other. A file
//! is safe once it has been sent there, since a socket's queue keeps it open too. A successor has
//! every fd store at once, and fetches each file when it needs it.

mod process;

use std::io;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

pub use self::process::{FdStoreError, FdStoreInit, run_fd_store};
use crate::ipc::{self, Fd, IpcError};
use crate::{clock, locked};

/// A store process's own descriptors come before the places.
const RESERVED: u32 = 16;
const PLACES_PER_REQUEST: usize = 1024;

/// One store process keeps and fetches. The other clears, since a close may be slow.
const FRONT: usize = 0;
const BACK: usize = 1;

#[derive(Serialize, Deserialize)]
enum StoreRequest {
    Keep(u32, Fd),
    /// These two are answered, with their number.
    Fetch(u64, Option<u32>),
    Clear(u64, Vec<u32>),
}

#[derive(Serialize, Deserialize)]
enum Word {
    Done(u64, Option<Fd>),
    /// The answer could not be sent, or may have died with a store process.
    AskAgain,
}

/// The near ends of the lines to each fd store's store processes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FdStoreSockets {
    fd_store: Vec<[Fd; 2]>,
    places_per_shard: u32,
}

impl FdStoreSockets {
    /// `descriptors` is how many a process may have. The far ends are for [`run_fd_store`].
    pub fn create(fd_store: u32, descriptors: u32) -> io::Result<(Self, Vec<[Fd; 2]>)> {
        let lines = |_| {
            let ((front, far_front), (back, far_back)) = (ipc::pair()?, ipc::pair()?);
            Ok(([front.into(), back.into()], [far_front.into(), far_back.into()]))
        };
        let (fd_store, far_ends) = (0..fd_store).map(lines).collect::<io::Result<_>>()?;
        Ok((Self { fd_store, places_per_shard: descriptors - RESERVED }, far_ends))
    }

    pub fn places(&self) -> u32 {
        self.fd_store.len() as u32 * self.places_per_shard
    }

    /// Whether both store processes of an fd store have died, and its files with them.
    pub fn has_lost_a_shard(&self) -> bool {
        let mut lines: Vec<_> =
            self.fd_store.iter().map(|[line, _]| PollFd::new(line, PollFlags::empty())).collect();
        poll(&mut lines, Some(&clock::timespec(Duration::ZERO))).is_ok_and(|ended| ended > 0)
    }

    /// The store processes end, as they do when the last process with these lines has.
    pub fn shut_down(&self) {
        self.fd_store.iter().flatten().for_each(|line| _ = shutdown(line, Shutdown::Both));
    }
}

struct Line {
    socket: Fd,
    /// Of the last errand. Answers to a dead process's have other numbers.
    number: u64,
}

impl Line {
    fn ask(&mut self, request: impl Fn(u64) -> StoreRequest) -> Result<Option<Fd>, IpcError> {
        loop {
            self.number += 1;
            ipc::send(&self.socket, &request(self.number))?;
            loop {
                match ipc::receive(&self.socket)? {
                    Word::Done(number, file) if number == self.number => return Ok(file),
                    Word::Done(..) => {}
                    Word::AskAgain => break,
                }
            }
        }
    }

    /// Returns once all that was sent before has been put in its place.
    fn catch_up(&mut self) -> Result<(), IpcError> {
        self.ask(|number| StoreRequest::Fetch(number, None)).map(drop)
    }
}

/// Only one process at a time may use them.
pub struct FdStore {
    lines: Vec<[Mutex<Line>; 2]>,
    places_per_shard: u32,
}

impl FdStore {
    pub fn new(lines: &FdStoreSockets) -> Self {
        let line = |socket| Mutex::new(Line { socket, number: clock::now().as_nanos() as u64 });
        Self {
            lines: lines.fd_store.iter().map(|pair| pair.clone().map(line)).collect(),
            places_per_shard: lines.places_per_shard,
        }
    }

    fn line(&self, place: u32, side: usize) -> MutexGuard<'_, Line> {
        locked(&self.lines[(place / self.places_per_shard) as usize][side])
    }

    pub fn put(&self, place: u32, file: &Fd) -> Result<(), IpcError> {
        let (mut line, request) = (
            self.line(place, FRONT),
            StoreRequest::Keep(place % self.places_per_shard, file.clone()),
        );
        // The kernel limits the descriptors that one user has in all queues.
        ipc::send(line.socket.as_fd(), &request)
            .or_else(|_| line.catch_up().and_then(|()| ipc::send(&line.socket, &request)))
    }

    /// The file stays in its place. None if that is empty.
    pub fn get(&self, place: u32) -> Result<Option<Fd>, IpcError> {
        self.line(place, FRONT)
            .ask(|number| StoreRequest::Fetch(number, Some(place % self.places_per_shard)))
    }

    /// Returns once they are closed, which may take long.
    pub fn clear(&self, places: &mut [u32]) -> Result<(), IpcError> {
        let size = self.places_per_shard;
        places.sort_unstable();
        for batch in places
            .chunk_by(|a, b| a / size == b / size)
            .flat_map(|shard| shard.chunks(PLACES_PER_REQUEST))
        {
            self.line(batch[0], FRONT).catch_up()?;
            self.line(batch[0], BACK).ask(|number| {
                StoreRequest::Clear(number, batch.iter().map(|place| place % size).collect())
            })?;
        }
        Ok(())
    }
}
