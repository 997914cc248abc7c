//! A single-producer, single-consumer ring whose other end may be hostile.
//!
//! Each side keeps its own position in private memory, and copies an entry out before looking at
//! it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::FromBytes;

use crate::Line;

pub const RING_ENTRIES: usize = 1024;

/// The producer publishes after this many entries. Publishing costs both sides a cache miss, but
/// lets the consumer begin.
const PUBLISH_EVERY: u32 = 8;

/// An encoded event or command, which fills one cache line.
pub type RingEntry = [u64; 8];

/// The shared part of a ring.
#[derive(FromBytes)]
#[repr(C)]
pub struct Ring {
    produced: Line,
    consumed: Line,
    entries: [[AtomicU64; 8]; RING_ENTRIES],
}

/// The other side's position is impossible, or it has stopped consuming.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RingError;

impl Ring {
    /// Empties the ring. Call it only while the other side is stopped.
    pub(crate) fn reset(&self) {
        self.produced.store(0, Relaxed);
        self.consumed.store(0, Relaxed);
    }

    fn entry(&self, position: u32) -> &[AtomicU64; 8] {
        &self.entries[position as usize % RING_ENTRIES]
    }
}

/// The private state of the side that pushes.
#[derive(Debug, Default)]
pub struct Producer {
    position: u32,
    consumed: u32,
}

impl Producer {
    /// Appends an entry. The consumer might not see it until [`Self::publish`] is called.
    #[inline]
    pub fn push(&mut self, ring: &Ring, entry: RingEntry) -> Result<(), RingError> {
        if self.is_full() {
            self.consumed = ring.consumed.load(Acquire);
            if self.is_full() {
                return Err(RingError);
            }
        }
        for (word, value) in ring.entry(self.position).iter().zip(entry) {
            word.store(value, Relaxed);
        }
        self.position = self.position.wrapping_add(1);
        if self.position.is_multiple_of(PUBLISH_EVERY) {
            self.publish(ring);
        }
        Ok(())
    }

    #[inline]
    pub fn publish(&self, ring: &Ring) {
        ring.produced.store(self.position, Release);
    }

    fn is_full(&self) -> bool {
        self.position.wrapping_sub(self.consumed) as usize >= RING_ENTRIES
    }
}

/// The private state of the side that pops.
#[derive(Debug, Default)]
pub struct Consumer {
    position: u32,
    produced: u32,
}

impl Consumer {
    #[inline]
    pub fn pop(&mut self, ring: &Ring) -> Result<Option<RingEntry>, RingError> {
        if self.position == self.produced {
            let produced = ring.produced.load(Acquire);
            match produced.wrapping_sub(self.position) as usize {
                0 => return Ok(None),
                1..=RING_ENTRIES => self.produced = produced,
                _ => return Err(RingError),
            }
        }
        let entry = ring.entry(self.position).each_ref().map(|word| word.load(Relaxed));
        self.position = self.position.wrapping_add(1);
        ring.consumed.store(self.position, Release);
        Ok(Some(entry))
    }

    pub fn is_empty(&self, ring: &Ring) -> bool {
        ring.produced.load(Acquire) == self.position
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn entries_come_out_in_order_across_many_laps() {
        let ring = Ring::new_zeroed();
        let mut producer = Producer::default();
        let mut consumer = Consumer::default();
        for lap in 0..3 {
            for n in 0..RING_ENTRIES as u64 {
                producer.push(&ring, [lap + n; 8]).unwrap();
            }
            assert_eq!(producer.push(&ring, [0; 8]), Err(RingError));
            for n in 0..RING_ENTRIES as u64 {
                assert_eq!(consumer.pop(&ring), Ok(Some([lap + n; 8])));
            }
            assert_eq!(consumer.pop(&ring), Ok(None));
        }
    }

    #[test]
    fn an_impossible_producer_position_is_refused() {
        let ring = Ring::new_zeroed();
        for position in [RING_ENTRIES as u32 + 1, u32::MAX] {
            ring.produced.store(position, Relaxed);
            assert_eq!(Consumer::default().pop(&ring), Err(RingError));
        }
    }
}
