//! The side of a queue that makes requests. It trusts nothing that it reads from the queue.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use range_alloc::RangeAllocator;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use zerocopy::IntoBytes;

use super::{
    AVAILABLE, DATA, Descriptor, HEADER_BYTES, NOTE_BYTES, NOTES, PAGE_BYTES, PARTS, Parts,
    ProtocolViolation, QUIET, SIZE, SLOTS, STATUS, TAG, USED, descriptors_of, flags, index,
    wants_signal,
};
use crate::window::Area;

/// The buffers that a chain has besides its header.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub readable: u32,
    pub writable: u32,
    pub has_status: bool,
}

impl Shape {
    pub fn block(readable: u32, writable: u32) -> Self {
        Self { readable, writable, has_status: true }
    }
}

struct Flight {
    parts: Parts,
    pages: Range<usize>,
    is_submitted: bool,
}

/// The private state of the side that makes requests.
pub struct Driver {
    area: Area,
    flights: Vec<Option<Flight>>,
    free: Vec<usize>,
    pages: RangeAllocator<usize>,
    next_available: u16,
    last_kicked: u16,
    next_used: u16,
}

impl Driver {
    /// Makes the driver of a queue in `area`, which must not have been used before.
    pub fn new(area: Area) -> Self {
        Self {
            flights: Vec::from_iter((0..SLOTS).map(|_| None)),
            free: (0..SLOTS).rev().collect(),
            pages: RangeAllocator::new(DATA / PAGE_BYTES..area.bytes() / PAGE_BYTES),
            area,
            next_available: 0,
            last_kicked: 0,
            next_used: 0,
        }
    }

    pub fn area(&self) -> &Area {
        &self.area
    }

    /// Reserves a slot and buffers for a chain, or returns `None` if there is no room just now. The buffers are aligned
    /// for direct I/O.
    pub fn reserve(&mut self, shape: Shape) -> Option<usize> {
        let [readable, writable] = [shape.readable, shape.writable].map(|len| len as usize);
        let slot = *self.free.last()?;
        let first_pages = readable.div_ceil(PAGE_BYTES);
        let pages = match first_pages + writable.div_ceil(PAGE_BYTES) {
            0 => 0..0,
            count => self.pages.allocate_range(count).ok()?,
        };
        let (note, run) =
            (NOTES + slot * NOTE_BYTES, |start: usize, len: usize| start..start + len);
        let parts = Parts {
            header: run(note, HEADER_BYTES),
            readable: run(pages.start * PAGE_BYTES, readable),
            writable: run((pages.start + first_pages) * PAGE_BYTES, writable),
            status: run(note + STATUS, shape.has_status.into()),
        };
        self.area.slice(parts.status.clone()).copy_from(&[u8::MAX]);
        self.flights[slot] = Some(Flight { parts, pages, is_submitted: false });
        self.free.pop()
    }

    pub fn parts(&self, slot: usize) -> Parts {
        self.flights[slot].as_ref().expect("the slot is reserved").parts.clone()
    }

    pub fn set_header(&self, slot: usize, header: &[u8]) {
        self.area.slice(self.parts(slot).header).copy_from(header);
    }

    /// The status byte, if the chain has one.
    pub fn status(&self, slot: usize) -> Option<u8> {
        let mut status = [0];
        (self.area.slice(self.parts(slot).status).copy_to(&mut status) > 0).then_some(status[0])
    }

    /// Makes the chain available. The tag is stored beside it, where only [`super::Device`] looks.
    pub fn submit(&mut self, slot: usize, tag: u64) {
        let flight = self.flights[slot].as_mut().expect("the slot is reserved");
        flight.is_submitted = true;
        let (Parts { header, readable, writable, status }, head) =
            (&flight.parts, (slot * PARTS) as u16);
        let mut table = <[Descriptor; PARTS]>::default();
        let mut next = None;
        for (place, part) in [header, readable, writable, status].into_iter().enumerate().rev() {
            if !part.is_empty() {
                let flags = if place >= 2 { VRING_DESC_F_WRITE } else { 0 }
                    | next.map_or(0, |_| VRING_DESC_F_NEXT);
                let address = part.start as u64;
                let len = part.len() as u32;
                table[place] =
                    Descriptor { address, len, flags: flags as u16, next: next.unwrap_or(0) };
                next = Some(head + place as u16);
            }
        }
        self.area.slice(descriptors_of(slot)).copy_from(table.as_bytes());
        self.area.atomic::<AtomicU64>(NOTES + slot * NOTE_BYTES + TAG).store(tag, Relaxed);
        let entry = AVAILABLE + 4 + usize::from(self.next_available % SIZE) * 2;
        self.area.atomic::<AtomicU16>(entry).store(head, Relaxed);
        self.next_available = self.next_available.wrapping_add(1);
        index(&self.area, AVAILABLE).store(self.next_available, Release);
    }

    /// Whether the device has to be told of what was submitted since the last call.
    pub fn needs_kick(&mut self) -> bool {
        std::mem::replace(&mut self.last_kicked, self.next_available) != self.next_available
            && wants_signal(&self.area, USED)
    }

    /// Returns a slot that the device has handed back, and how much it wrote. The slot stays
    /// reserved.
    pub fn reap(&mut self) -> Result<Option<(usize, u32)>, ProtocolViolation> {
        let news = index(&self.area, USED).load(Acquire).wrapping_sub(self.next_used);
        if news == 0 {
            return Ok(None);
        }
        if news > self.next_available.wrapping_sub(self.next_used) {
            return Err(ProtocolViolation::Index);
        }
        let entry = USED + 4 + usize::from(self.next_used % SIZE) * 8;
        let [head, written] =
            [0, 4].map(|field| self.area.atomic::<AtomicU32>(entry + field).load(Relaxed));
        let slot = head as usize / PARTS;
        let flight = self.flights.get_mut(slot).and_then(Option::as_mut);
        let flight = flight
            .filter(|flight| flight.is_submitted && slot * PARTS == head as usize)
            .ok_or(ProtocolViolation::NotInFlight)?;
        // Some engines count a write's data in `written`. So a chain with a status byte, which is a disk's, may also
        // claim its readable length. Its status decides whether it has succeeded.
        let Parts { readable, writable, status, .. } = &flight.parts;
        if written as usize > writable.len() + status.len() + readable.len() * status.len() {
            return Err(ProtocolViolation::Length);
        }
        (flight.is_submitted, self.next_used) = (false, self.next_used.wrapping_add(1));
        Ok(Some((slot, written)))
    }

    pub fn free(&mut self, slot: usize) {
        let Flight { pages, .. } = self.flights[slot].take().expect("the slot is reserved");
        if !pages.is_empty() {
            self.pages.free_range(pages);
        }
        self.free.push(slot);
    }

    /// Asks for a signal with the next reply, and returns whether one has arrived already.
    pub fn expect_signal(&self) -> bool {
        flags(&self.area, AVAILABLE).store(0, Relaxed);
        fence(SeqCst);
        index(&self.area, USED).load(Relaxed) != self.next_used
    }

    pub fn decline_signal(&self) {
        flags(&self.area, AVAILABLE).store(QUIET, Relaxed);
    }
}
