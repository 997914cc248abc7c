//! The frames that a port's tenant has had no buffer for yet.
//!
//! A few segmented frames fill a guest's ring, and every recovery ends in a burst. Waiting for the
//! receiver would hold up the sender's other traffic, so frames wait here, in memory that outlives
//! the tender. One word says where they are, so a death at any point leaves them whole.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use bulkhead_abi::net::HEADER_BYTES;
use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, PAGE_BYTES, Sharing};
use rustix::fs::{FallocateFlags, fallocate};
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::frame::Frame;

/// The size of the ring: as much as a Linux guest lets one connection have in flight.
const CAPACITY: usize = 4 << 20;
/// The bytes of the ring that only short frames may use, so that bulk traffic cannot crowd out acknowledgements
/// and the like.
const KEPT_FOR_SHORT_FRAMES: usize = CAPACITY / 8;
const SHORT_FRAME_BYTES: usize = 512;
const KEEP_PAGES_FOR: Duration = Duration::from_secs(1);

/// What precedes each frame in the ring.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct FrameLabel {
    arrived_nanos: u64,
    needs: u64,
    len: u32,
    flow: u32,
    header: [u8; HEADER_BYTES],
    padding: [u8; 6],
}

/// One port's ring of waiting frames.
pub struct Backlog {
    file: Fd,
    /// A page for the word that holds `start` and `len`, and then the ring.
    mapping: MmapRegion,
    start: usize,
    len: usize,
    /// When a frame was last pushed. None once the ring's pages have been freed.
    last_used: Option<Duration>,
}

impl Backlog {
    pub fn create() -> io::Result<Fd> {
        memory::anonymous_file("bulkhead-backlog", PAGE_BYTES + CAPACITY)
    }

    pub fn open(file: Fd) -> io::Result<Self> {
        let mapping = memory::map(&file, 0, PAGE_BYTES + CAPACITY, Sharing::Shared)?;
        let word: u64 = mapping.as_volatile_slice().load(0, Acquire).map_err(io::Error::other)?;
        let start = word as u32 as usize % CAPACITY;
        let len = CAPACITY.min((word >> 32) as usize);
        Ok(Self { file, mapping, start, len, last_used: Some(Duration::ZERO) })
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes in use. Every push and every pop changes this, which shows a successor whether one took
    /// place.
    pub fn bytes(&self) -> u32 {
        self.len as u32
    }

    /// Appends a frame. Returns false if there is no room for it.
    pub fn push(&mut self, frame: &Frame, now: Duration) -> bool {
        let &Frame { header, needs, flow, .. } = frame;
        let len = frame.len();
        let limit = CAPACITY - if len > SHORT_FRAME_BYTES { KEPT_FOR_SHORT_FRAMES } else { 0 };
        let size = size_of::<FrameLabel>() + len;
        if self.len + size > limit {
            return false;
        }
        let arrived_nanos = now.as_nanos() as u64;
        let mut label =
            FrameLabel { arrived_nanos, needs, len: len as u32, flow, header, padding: [0; 6] };
        frame.copy_to(label.as_mut_bytes(), self.slices(self.len, size).into_iter());
        self.commit(self.start, self.len + size);
        self.last_used = Some(now);
        true
    }

    /// The oldest frame, and for how long it has waited.
    pub fn front(&self, now: Duration) -> Option<(Frame<'_>, Duration)> {
        let rest = self.len.checked_sub(size_of::<FrameLabel>())?;
        let mut label = FrameLabel::new_zeroed();
        let [first, second] = self.slices(0, size_of::<FrameLabel>());
        let copied = first.copy_to(label.as_mut_bytes());
        second.copy_to(&mut label.as_mut_bytes()[copied..]);
        let FrameLabel { header, needs, flow, .. } = label;
        let parts = self
            .slices(size_of::<FrameLabel>(), rest.min(label.len as usize))
            .into_iter()
            .collect();
        let waited = now.saturating_sub(Duration::from_nanos(label.arrived_nanos));
        Some((Frame { header, needs, flow, parts }, waited))
    }

    /// Removes the oldest frame. `frame_len` must be that frame's length.
    pub fn pop(&mut self, frame_len: usize) {
        match size_of::<FrameLabel>() + frame_len {
            // When the ring empties, go back to its start, so that a backlog that is mostly empty touches only
            // its first pages.
            size if size >= self.len => self.commit(0, 0),
            size => self.commit((self.start + size) % CAPACITY, self.len - size),
        }
    }

    pub fn give_back_unused_pages(&mut self, now: Duration) {
        if self.is_empty() && self.last_used.take_if(|used| now > *used + KEEP_PAGES_FOR).is_some()
        {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, punch, PAGE_BYTES as u64, CAPACITY as u64);
        }
    }

    fn commit(&mut self, start: usize, len: usize) {
        (self.start, self.len) = (start, len);
        let word = (len as u64) << 32 | start as u64;
        self.mapping.as_volatile_slice().store(word, 0, Release).expect("the word is aligned");
    }

    /// A range that begins `offset` after the oldest frame, as its parts before and after the ring wraps.
    fn slices(&self, offset: usize, len: usize) -> [VolatileSlice<'_>; 2] {
        let start = (self.start + offset) % CAPACITY;
        let first = len.min(CAPACITY - start);
        [(start, first), (0, len - first)].map(|(start, len)| {
            self.mapping.get_slice(PAGE_BYTES + start, len).expect("the range is in the ring")
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn push(backlog: &mut Backlog, bytes: &mut [u8]) -> bool {
        let parts = [bytes.into()].into_iter().collect();
        backlog.push(&Frame { header: [7; HEADER_BYTES], needs: 2, flow: 3, parts }, Duration::ZERO)
    }

    #[test]
    fn frames_come_out_whole_across_laps_and_reopenings() {
        let (file, mut expected) = (Backlog::create().unwrap(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let mut backlog = Backlog::open(file.clone()).unwrap();
            loop {
                let mut bytes = vec![0; random.usize(600..60_000)];
                random.fill(&mut bytes);
                if !push(&mut backlog, &mut bytes) {
                    break;
                }
                expected.push_back(bytes);
            }
            assert!(push(&mut backlog, &mut [1; 64]));
            expected.push_back(vec![1; 64]);
            for bytes in expected.drain(..expected.len() / 2) {
                let (frame, waited) = backlog.front(KEEP_PAGES_FOR).unwrap();
                let mut found = vec![0; frame.len()];
                frame.copy_to(&mut [], [found.as_mut_slice().into()].into_iter());
                assert!(
                    found == bytes
                        && waited == KEEP_PAGES_FOR
                        && (frame.needs, frame.flow) == (2, 3)
                );
                drop(frame);
                backlog.pop(bytes.len());
            }
        }
    }
}
