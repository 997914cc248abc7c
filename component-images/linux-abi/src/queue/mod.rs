//! A split virtqueue whose buffers lie in the same memory as its rings, so that its device needs no other memory.
//!
//! Any virtio device can serve it. Its chains have one fixed shape, which is what stock daemons expect: a header,
//! readable data, writable data and a status byte, each in a descriptor of its own and each left out if it is empty.
//! Each chain has a *slot*, which owns four fixed descriptors.

mod device;
mod driver;

use std::ops::Range;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::device::{Device, QueuedRequest};
pub use self::driver::{Driver, Shape};
use crate::window::Area;

pub const SIZE: u16 = 1024;
pub const SLOTS: usize = SIZE as usize / PARTS;
pub const HEADER_BYTES: usize = 16;

const PARTS: usize = 4;
const PAGE_BYTES: usize = 4096;
pub const DESCRIPTORS: usize = 0;
pub const AVAILABLE: usize = 4 * PAGE_BYTES;
pub const USED: usize = 5 * PAGE_BYTES;
/// The offset of the slots' small fields: for each slot a header, a status and a tag.
const NOTES: usize = 8 * PAGE_BYTES;
const NOTE_BYTES: usize = 64;
const STATUS: usize = HEADER_BYTES;
const TAG: usize = 32;
const DATA: usize = NOTES + SLOTS * NOTE_BYTES;

/// In the flags of either ring: the side that writes this ring is polling the other, and needs no
/// signal.
const QUIET: u16 = 1;

/// How the other side has broken the rules of a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolViolation {
    #[error("a ring's index has run beyond what is in flight")]
    Index,
    #[error("a chain that is not in flight was handed back")]
    NotInFlight,
    #[error("a reply is longer than its buffer")]
    Length,
    #[error("a reply has no valid status")]
    Status,
    #[error("a request reaches beyond its queue's memory")]
    Descriptor,
    #[error("a request is of no known kind, or reaches beyond what was granted")]
    Request,
}

/// The places of a chain's buffers in its area.
#[derive(Debug, Clone, Default)]
pub struct Parts {
    pub header: Range<usize>,
    pub readable: Range<usize>,
    pub writable: Range<usize>,
    pub status: Range<usize>,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

/// How a virtio-blk request begins.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BlockHeader {
    pub kind: u32,
    pub priority: u32,
    pub sector: u64,
}

/// The data of a discard.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BlockRange {
    pub sector: u64,
    pub sectors: u32,
    pub flags: u32,
}

fn flags(area: &Area, ring: usize) -> &AtomicU16 {
    area.atomic(ring)
}

fn index(area: &Area, ring: usize) -> &AtomicU16 {
    area.atomic(ring + 2)
}

fn descriptors_of(slot: usize) -> Range<usize> {
    let bytes = PARTS * size_of::<Descriptor>();
    DESCRIPTORS + slot * bytes..DESCRIPTORS + (slot + 1) * bytes
}

/// Whether the side that writes `ring` wants a signal. Call it after adding to the other ring.
fn wants_signal(area: &Area, ring: usize) -> bool {
    fence(SeqCst);
    flags(area, ring).load(Relaxed) & QUIET == 0
}

/// How many chains have been made available and how many used, each modulo 65,536.
pub fn counts(area: &Area) -> [u16; 2] {
    [AVAILABLE, USED].map(|ring| index(area, ring).load(SeqCst))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;
    use crate::window::{MAX_REQUEST_BYTES, Queue, Window};

    fn queue() -> (Driver, Device, Area) {
        let area = Window::create().unwrap().1.area(Queue::Requests);
        (Driver::new(area.clone()), Device::new(area.clone()), area)
    }

    #[test]
    fn chains_pass_in_any_order_for_longer_than_an_index_counts() {
        let (mut driver, mut device, area) = queue();
        for round in 0..40_000u32 {
            let slots = [Shape::block(0, 512), Shape::block(4, 0)]
                .map(|shape| driver.reserve(shape).unwrap());
            area.slice(driver.parts(slots[1]).readable).copy_from(&round.to_ne_bytes());
            slots.iter().for_each(|&slot| driver.submit(slot, round.into()));
            let [read, write] = [(); 2].map(|()| device.pop().unwrap().unwrap());
            assert_eq!(
                (read.tag, read.parts.writable.len(), read.parts.readable.len()),
                (round.into(), 512, 0)
            );
            assert_eq!(area.atomic::<AtomicU32>(write.parts.readable.start).load(Relaxed), round);
            device.push(&write, 1);
            device.push(&read, 513);
            assert_eq!(
                [(); 3].map(|()| driver.reap().unwrap()),
                [Some((slots[1], 1)), Some((slots[0], 513)), None]
            );
            slots.iter().for_each(|&slot| driver.free(slot));
        }
    }

    #[test]
    fn the_largest_request_fits_once_the_others_have_gone() {
        let (mut driver, ..) = queue();
        let slots = Vec::from_iter(std::iter::from_fn(|| driver.reserve(Shape::block(1, 300_000))));
        let largest = Shape::block(1, MAX_REQUEST_BYTES as u32 - 1);
        assert!(slots.len() > 200 && driver.reserve(largest).is_none());
        slots.into_iter().for_each(|slot| driver.free(slot));
        assert!(driver.reserve(largest).is_some());
    }

    #[test]
    fn protocol_violation_from_either_side_is_named() {
        let scribbled = |offset: usize, value: u32| {
            let (mut driver, mut device, area) = queue();
            let slot = driver.reserve(Shape::block(0, 512)).unwrap();
            driver.submit(slot, 0);
            let job = device.pop().unwrap().unwrap();
            device.push(&job, 513);
            area.atomic::<AtomicU32>(offset).store(value, Relaxed);
            (driver.reap().err(), Device::new(area).pop().err())
        };
        assert_eq!(scribbled(USED, 9 << 16).0, Some(ProtocolViolation::Index));
        assert_eq!(scribbled(USED + 4, 4).0, Some(ProtocolViolation::NotInFlight));
        assert_eq!(scribbled(USED + 4, u32::MAX).0, Some(ProtocolViolation::NotInFlight));
        assert_eq!(scribbled(USED + 8, 514).0, Some(ProtocolViolation::Length));
        assert_eq!(scribbled(AVAILABLE, 999 << 16).1, Some(ProtocolViolation::Index));
        assert_eq!(scribbled(AVAILABLE + 4, 4000).1, Some(ProtocolViolation::Descriptor));
        assert_eq!(scribbled(DESCRIPTORS + 4, u32::MAX).1, Some(ProtocolViolation::Descriptor));
    }
}
