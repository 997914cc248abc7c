//! Numbered places for open files, which outlive the process that fills them.
//!
//! A shelf is a table of descriptors that two clerks share, each ready to replace the other. A file
//! is safe once it has been sent there, since a socket's queue keeps it open too. A successor has
//! every shelf at once, and fetches each file when it needs it.

mod process;

use std::io;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

pub use self::process::{ClerkError, Commission, run_clerks};
use crate::ipc::{self, Fd, ParcelError};
use crate::{clock, locked};

/// A clerk's own descriptors come before the places.
const RESERVED: u32 = 16;
const PLACES_PER_ERRAND: usize = 1024;

/// One clerk keeps and fetches. The other clears, since a close may be slow.
const FRONT: usize = 0;
const BACK: usize = 1;

#[derive(Serialize, Deserialize)]
enum Errand {
    Keep(u32, Fd),
    /// These two are answered, with their number.
    Fetch(u64, Option<u32>),
    Clear(u64, Vec<u32>),
}

#[derive(Serialize, Deserialize)]
enum Word {
    Done(u64, Option<Fd>),
    /// The answer could not be sent, or may have died with a clerk.
    AskAgain,
}

/// The near ends of the lines to each shelf's clerks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lines {
    shelves: Vec<[Fd; 2]>,
    places_per_shelf: u32,
}

impl Lines {
    /// `descriptors` is how many a process may have. The far ends are for [`run_clerks`].
    pub fn create(shelves: u32, descriptors: u32) -> io::Result<(Self, Vec<[Fd; 2]>)> {
        let lines = |_| {
            let ((front, far_front), (back, far_back)) = (ipc::pair()?, ipc::pair()?);
            Ok(([front.into(), back.into()], [far_front.into(), far_back.into()]))
        };
        let (shelves, far_ends) = (0..shelves).map(lines).collect::<io::Result<_>>()?;
        Ok((Self { shelves, places_per_shelf: descriptors - RESERVED }, far_ends))
    }

    pub fn places(&self) -> u32 {
        self.shelves.len() as u32 * self.places_per_shelf
    }

    /// Whether both clerks of a shelf have died, and its files with them.
    pub fn has_lost_a_shelf(&self) -> bool {
        let mut lines: Vec<_> =
            self.shelves.iter().map(|[line, _]| PollFd::new(line, PollFlags::empty())).collect();
        poll(&mut lines, Some(&clock::timespec(Duration::ZERO))).is_ok_and(|ended| ended > 0)
    }

    /// The clerks end, as they do when the last process with these lines has.
    pub fn dismiss(&self) {
        self.shelves.iter().flatten().for_each(|line| _ = shutdown(line, Shutdown::Both));
    }
}

struct Line {
    socket: Fd,
    /// Of the last errand. Answers to a dead process's have other numbers.
    number: u64,
}

impl Line {
    fn ask(&mut self, errand: impl Fn(u64) -> Errand) -> Result<Option<Fd>, ParcelError> {
        loop {
            self.number += 1;
            ipc::send(&self.socket, &errand(self.number))?;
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
    fn catch_up(&mut self) -> Result<(), ParcelError> {
        self.ask(|number| Errand::Fetch(number, None)).map(drop)
    }
}

/// Only one process at a time may use them.
pub struct Shelves {
    lines: Vec<[Mutex<Line>; 2]>,
    places_per_shelf: u32,
}

impl Shelves {
    pub fn new(lines: &Lines) -> Self {
        let line = |socket| Mutex::new(Line { socket, number: clock::now().as_nanos() as u64 });
        Self {
            lines: lines.shelves.iter().map(|pair| pair.clone().map(line)).collect(),
            places_per_shelf: lines.places_per_shelf,
        }
    }

    fn line(&self, place: u32, side: usize) -> MutexGuard<'_, Line> {
        locked(&self.lines[(place / self.places_per_shelf) as usize][side])
    }

    pub fn put(&self, place: u32, file: &Fd) -> Result<(), ParcelError> {
        let (mut line, errand) =
            (self.line(place, FRONT), Errand::Keep(place % self.places_per_shelf, file.clone()));
        // The kernel limits the descriptors that one user has in all queues.
        ipc::send(line.socket.as_fd(), &errand)
            .or_else(|_| line.catch_up().and_then(|()| ipc::send(&line.socket, &errand)))
    }

    /// The file stays in its place. None if that is empty.
    pub fn get(&self, place: u32) -> Result<Option<Fd>, ParcelError> {
        self.line(place, FRONT)
            .ask(|number| Errand::Fetch(number, Some(place % self.places_per_shelf)))
    }

    /// Returns once they are closed, which may take long.
    pub fn clear(&self, places: &mut [u32]) -> Result<(), ParcelError> {
        let size = self.places_per_shelf;
        places.sort_unstable();
        for batch in places
            .chunk_by(|a, b| a / size == b / size)
            .flat_map(|shelf| shelf.chunks(PLACES_PER_ERRAND))
        {
            self.line(batch[0], FRONT).catch_up()?;
            self.line(batch[0], BACK).ask(|number| {
                Errand::Clear(number, batch.iter().map(|place| place % size).collect())
            })?;
        }
        Ok(())
    }
}
