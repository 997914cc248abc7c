//! The side of a queue that serves requests. It does not trust its [`super::Driver`].

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use zerocopy::IntoBytes;

use super::{
    AVAILABLE, BlockHeader, Descriptor, NOTE_BYTES, NOTES, PARTS, Parts, ProtocolViolation, SIZE,
    SLOTS, TAG, USED, descriptors_of, index, wants_signal,
};
use crate::window::Area;

/// A chain that the device has taken from the queue.
#[derive(Debug, Clone)]
pub struct QueuedRequest {
    /// Below [`SLOTS`].
    pub slot: usize,
    pub tag: u64,
    pub parts: Parts,
}

/// The private state of the side that serves requests.
pub struct Device {
    area: Area,
    is_taken: [bool; SLOTS],
    next_available: u16,
    next_used: u16,
    last_signalled: u16,
}

impl Device {
    pub fn new(area: Area) -> Self {
        Self { area, is_taken: [false; SLOTS], next_available: 0, next_used: 0, last_signalled: 0 }
    }

    pub fn area(&self) -> &Area {
        &self.area
    }

    pub fn pop(&mut self) -> Result<Option<QueuedRequest>, ProtocolViolation> {
        match usize::from(
            index(&self.area, AVAILABLE).load(Acquire).wrapping_sub(self.next_available),
        ) {
            0 => return Ok(None),
            1..=SLOTS => {}
            _ => return Err(ProtocolViolation::Index),
        }
        let entry = AVAILABLE + 4 + usize::from(self.next_available % SIZE) * 2;
        let slot = usize::from(self.area.atomic::<AtomicU16>(entry).load(Relaxed)) / PARTS;
        if self.is_taken.get(slot) != Some(&false) {
            return Err(ProtocolViolation::Descriptor);
        }
        let mut table = <[Descriptor; PARTS]>::default();
        self.area.slice(descriptors_of(slot)).copy_to(table.as_mut_bytes());
        let [header, readable, writable, status] =
            table.map(|Descriptor { address, len, .. }| {
                let end =
                    address.checked_add(len.into()).filter(|&end| end <= self.area.bytes() as u64);
                end.map(|end| address as usize..end as usize).ok_or(ProtocolViolation::Descriptor)
            });
        let parts =
            Parts { header: header?, readable: readable?, writable: writable?, status: status? };
        (self.is_taken[slot], self.next_available) = (true, self.next_available.wrapping_add(1));
        let tag = self.area.atomic::<AtomicU64>(NOTES + slot * NOTE_BYTES + TAG).load(Relaxed);
        Ok(Some(QueuedRequest { slot, tag, parts }))
    }

    pub fn block_header(&self, job: &QueuedRequest) -> BlockHeader {
        let mut header = BlockHeader::default();
        self.area.slice(job.parts.header.clone()).copy_to(header.as_mut_bytes());
        header
    }

    pub fn push(&mut self, job: &QueuedRequest, written: u32) {
        let entry = USED + 4 + usize::from(self.next_used % SIZE) * 8;
        self.area.atomic::<AtomicU32>(entry).store((job.slot * PARTS) as u32, Relaxed);
        self.area.atomic::<AtomicU32>(entry + 4).store(written, Relaxed);
        (self.is_taken[job.slot], self.next_used) = (false, self.next_used.wrapping_add(1));
        index(&self.area, USED).store(self.next_used, Release);
    }

    /// Completes a disk's request, whose data has been written already.
    pub fn push_status(&mut self, job: &QueuedRequest, status: u8) {
        self.area.slice(job.parts.status.clone()).copy_from(&[status]);
        self.push(job, (job.parts.writable.len() + job.parts.status.len()) as u32);
    }

    /// Whether the driver has to be told of what was pushed since the last call.
    pub fn needs_signal(&mut self) -> bool {
        std::mem::replace(&mut self.last_signalled, self.next_used) != self.next_used
            && wants_signal(&self.area, AVAILABLE)
    }
}
