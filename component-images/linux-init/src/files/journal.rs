//! The state of a FUSE session that outlives a domain: bytes that the tender keeps and never reads.
//!
//! Changes are gathered, and committed all or none. A commit is first written whole to the log, and
//! the next domain applies the log again, so a death between two of its writes does no harm.

use bulkhead_host::describe;
use bulkhead_linux_abi::queue::{BlockHeader, Driver, Shape};
use bulkhead_linux_abi::window::{Death, JOURNAL_BYTES, Queue};
use rustix::io::Errno;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bytes::get;
use crate::link::Link;

const MEBIBYTE: u64 = 1 << 20;
const LOG: u64 = 0;
pub const SESSION: u64 = 4 * MEBIBYTE;
pub const HANDLES: u64 = 8 * MEBIBYTE;
pub const NODES: u64 = 64 * MEBIBYTE;
pub const NOTES: u64 = 256 * MEBIBYTE;
pub const PLACES: u64 = 512 * MEBIBYTE;
/// The most nodes, and the most open files.
pub const MAX_ROWS: usize = 1 << 20;
const CHUNK_BYTES: usize = 1 << 20;
const _: () = assert!(PLACES + (MAX_ROWS as u64) * 1024 <= JOURNAL_BYTES);

/// The init's access to the journal, through the window's journal queue.
pub struct SessionJournal {
    link: Link,
    queue: Driver,
    in_flight: usize,
    /// The changes that are not yet committed, each as an offset, a length and the bytes.
    changes: Vec<u8>,
}

impl SessionJournal {
    pub fn open(link: &Link) -> Self {
        let queue = Driver::new(link.window.area(Queue::Journal));
        let mut journal = Self { link: link.clone(), queue, in_flight: 0, changes: Vec::new() };
        let [len, checksum] = journal.read::<[u32; 2]>(LOG);
        let mut log = vec![0; (len as usize).min((SESSION - LOG) as usize)];
        journal.read_into(LOG + 8, &mut log);
        // If the log is torn, its commit was never applied, so the log can be ignored.
        if crc32fast::hash(&log) == checksum {
            journal.apply(&log);
        }
        journal
    }

    /// Reads a committed value. Changes that await their commit do not show.
    pub fn read<T: FromBytes + IntoBytes>(&mut self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        self.read_into(offset, value.as_mut_bytes());
        value
    }

    fn read_into(&mut self, offset: u64, bytes: &mut [u8]) {
        for (chunk, offset) in bytes.chunks_mut(CHUNK_BYTES).zip((offset..).step_by(CHUNK_BYTES)) {
            let slot = self.post(VIRTIO_BLK_T_IN, offset, &[], chunk.len());
            let data = self.queue.parts(slot).writable;
            self.settle();
            self.queue.area().slice(data).copy_to(chunk);
        }
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        self.changes.extend([[offset, bytes.len() as u64].as_bytes(), bytes].concat());
    }

    pub fn commit(&mut self) {
        let changes = std::mem::take(&mut self.changes);
        if !changes.is_empty() {
            let header = [changes.len() as u32, crc32fast::hash(&changes)];
            self.post(VIRTIO_BLK_T_OUT, LOG, &[header.as_bytes(), &changes].concat(), 0);
            self.apply(&changes);
        }
    }

    fn apply(&mut self, mut changes: &[u8]) {
        while let Ok([offset, len]) = get::<[u64; 2]>(changes, 0) {
            let Some((bytes, rest)) = changes[16..].split_at_checked(len as usize) else { break };
            self.post(VIRTIO_BLK_T_OUT, offset, bytes, 0);
            changes = rest;
        }
        self.settle();
    }

    /// Queues a read or a write. The tender carries them out in order.
    fn post(&mut self, kind: u32, offset: u64, bytes: &[u8], room: usize) -> usize {
        let shape = Shape::block(bytes.len() as u32, room as u32);
        let slot = self.queue.reserve(shape).unwrap_or_else(|| {
            self.settle();
            self.queue.reserve(shape).expect("a commit fits the empty queue")
        });
        self.queue.set_header(slot, BlockHeader { kind, priority: 0, sector: offset }.as_bytes());
        self.queue.area().slice(self.queue.parts(slot).readable).copy_from(bytes);
        self.queue.submit(slot, 0);
        self.in_flight += 1;
        slot
    }

    fn settle(&mut self) {
        if self.queue.needs_kick() {
            self.link.ring();
        }
        while self.in_flight > 0 {
            match self.queue.reap() {
                Ok(Some((slot, _))) if self.queue.status(slot) == Some(0) => {
                    self.queue.free(slot);
                    self.in_flight -= 1;
                }
                Ok(None) => self.link.journal.wait(),
                Ok(Some(_)) => {
                    self.link.die(Death::Killed, "the host has no memory for the journal")
                }
                Err(error) => self.link.die(Death::Crashed, &describe(&error)),
            }
        }
    }
}

/// A table in the journal, with a copy in memory. A row's id combines its slot and the slot's stamp, so a later row in
/// the same slot has another id.
pub struct Table<T> {
    base: u64,
    slots: Vec<(Stamp, T)>,
    free: Vec<usize>,
}

/// Counts how often a slot has been taken or freed. It is odd while the slot is in use.
type Stamp = u64;

pub fn slot_of(id: u64) -> usize {
    id as u32 as usize
}

impl<T: FromBytes + IntoBytes + Immutable + Copy> Table<T> {
    const STRIDE: usize = size_of::<Stamp>() + size_of::<T>();

    pub fn load(journal: &mut SessionJournal, base: u64) -> Self {
        let mut bytes = vec![0; (journal.read::<u64>(base) as usize).min(MAX_ROWS) * Self::STRIDE];
        journal.read_into(base + 8, &mut bytes);
        let read =
            |bytes: &[u8]| (get(bytes, 0).unwrap_or(0), get(bytes, 8).unwrap_or(T::new_zeroed()));
        let slots: Vec<(Stamp, T)> = bytes.chunks(Self::STRIDE).map(read).collect();
        let free = (0..slots.len()).rev().filter(|&slot| slots[slot].0.is_multiple_of(2)).collect();
        Self { base, slots, free }
    }

    pub fn clear(&mut self, journal: &mut SessionJournal) {
        (self.slots, self.free) = Default::default();
        journal.write(self.base, 0u64.as_bytes());
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty() && self.slots.len() == MAX_ROWS
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        let used = (0..).zip(&self.slots).filter(|(_, (stamp, _))| !stamp.is_multiple_of(2));
        used.map(|(slot, (stamp, row))| (stamp << 32 | slot, row))
    }

    pub fn get(&self, id: u64) -> Option<T> {
        self.slots
            .get(slot_of(id))
            .filter(|(stamp, _)| *stamp == id >> 32 && !stamp.is_multiple_of(2))
            .map(|(_, row)| *row)
    }

    pub fn insert(&mut self, journal: &mut SessionJournal, row: T) -> Result<u64, Errno> {
        if self.is_full() {
            return Err(Errno::NFILE);
        }
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0, row));
            journal.write(self.base, (self.slots.len() as u64).as_bytes());
            self.slots.len() - 1
        });
        let id = (self.slots[slot].0 + 1) << 32 | slot as u64;
        self.set(journal, id, row);
        Ok(id)
    }

    pub fn set(&mut self, journal: &mut SessionJournal, id: u64, row: T) {
        self.slots[slot_of(id)] = (id >> 32, row);
        let place = self.base + 8 + (slot_of(id) * Self::STRIDE) as u64;
        journal.write(place, &[(id >> 32).as_bytes(), row.as_bytes()].concat());
    }

    pub fn remove(&mut self, journal: &mut SessionJournal, id: u64) {
        self.set(journal, id.wrapping_add(1 << 32), T::new_zeroed());
        self.free.push(slot_of(id));
    }
}
