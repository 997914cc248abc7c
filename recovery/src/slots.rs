//! The frames that have been read from a tap and not yet forwarded.
//!
//! A read takes a frame from the kernel for good, so it goes straight into a ring of slots that
//! outlives the tender. The slot is marked first. A successor that finds the mark overwritten knows
//! that the read took place, and asks the kernel for its length.

use crate::Failpoint;

// The first three words count frames.
const READ: u32 = 0;
const RELEASED: u32 = 1;
/// This word is one more than the word `READ` once the next slot has been marked.
const AWAITED: u32 = 2;
/// How many words come before the slots' lengths.
pub const HEADER_WORDS: u32 = 3;

/// The words, the slots and the device. Stores must become visible in program order.
pub trait Medium {
    /// A power of two, so that the counts can wrap.
    const SLOTS: u32;

    fn load(&self, word: u32) -> u32;
    fn store(&self, word: u32, value: u32);
    /// Writes a mark into the slot, for a read to overwrite. The mark must lie in the frame and not in its header,
    /// since the kernel writes the header first and may write nothing more.
    fn mark(&self, slot: u32);
    fn is_marked(&self, slot: u32) -> bool;
    /// Reads a frame from the device into the slot. Returns its length, or `None` if the device had no frame.
    fn read_into(&self, slot: u32) -> Option<u32>;
    fn reached(&self, _failpoint: Failpoint) {}
}

/// A frame in its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Filled {
    pub slot: u32,
    pub len: u32,
}

/// One tender's position in the ring.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Slots {
    taken: u32,
}

impl Slots {
    /// Finishes a read that an earlier tender did not live to record.
    pub fn resume<M: Medium>(medium: &M, last_read_len: impl FnOnce() -> u32) -> Self {
        let read = medium.load(READ);
        if medium.load(AWAITED) == read.wrapping_add(1) && !medium.is_marked(read % M::SLOTS) {
            record_read(medium, last_read_len());
        }
        Self { taken: medium.load(RELEASED) }
    }

    /// How many frames have been read and not taken by this tender.
    pub fn inherited(&self, medium: &impl Medium) -> u32 {
        medium.load(READ).wrapping_sub(self.taken)
    }

    /// The next frame: an inherited one, or else one from the device if that is allowed.
    pub fn take<M: Medium>(&mut self, medium: &M, may_read: bool) -> Option<Filled> {
        let slot = self.taken % M::SLOTS;
        if self.inherited(medium) == 0 {
            if !may_read || !has_room(medium) {
                return None;
            }
            medium.mark(slot);
            medium.store(AWAITED, self.taken.wrapping_add(1));
            let len = medium.read_into(slot)?;
            medium.reached(Failpoint::FrameRead);
            record_read(medium, len);
        }
        self.taken = self.taken.wrapping_add(1);
        Some(Filled { slot, len: medium.load(HEADER_WORDS + slot) })
    }
}

pub fn has_room<M: Medium>(medium: &M) -> bool {
    medium.load(READ).wrapping_sub(medium.load(RELEASED)) < M::SLOTS
}

/// The slot of the oldest frame that has not been released.
pub fn oldest<M: Medium>(medium: &M) -> Option<u32> {
    let released = medium.load(RELEASED);
    (medium.load(READ) != released).then_some(released % M::SLOTS)
}

/// Frees the oldest frame's slot.
pub fn release(medium: &impl Medium) {
    medium.store(RELEASED, medium.load(RELEASED).wrapping_add(1));
}

fn record_read<M: Medium>(medium: &M, len: u32) {
    let read = medium.load(READ);
    medium.store(HEADER_WORDS + read % M::SLOTS, len);
    medium.store(READ, read.wrapping_add(1));
}
