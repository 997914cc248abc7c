//! A frame on its way to a receiver. Its bytes stay where they are, in one or more slices, until it is
//! delivered.

use bulkhead_abi::net::HEADER_BYTES;
use smallvec::SmallVec;
use vm_memory::VolatileSlice;

/// A virtio-net header, and the slices that hold the frame's bytes.
pub struct Frame<'a> {
    pub header: [u8; HEADER_BYTES],
    /// The features that its receiver must have.
    pub needs: u64,
    /// A hash of the frame's flow, which picks the receive queue.
    pub flow: u32,
    pub parts: SmallVec<[VolatileSlice<'a>; 4]>,
}

/// What came of offering a frame to a receiver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Done,
    /// The receiver has too few buffers for now.
    NoRoom,
    /// The receiver could never take this frame.
    Unfit,
    /// The receiver has no running receive queue, or its tap is down.
    Down,
}

impl<'a> Frame<'a> {
    /// A frame with an empty header, which needs no feature.
    pub fn plain(parts: SmallVec<[VolatileSlice<'a>; 4]>, flow: u32) -> Self {
        Self { header: [0; HEADER_BYTES], needs: 0, flow, parts }
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(VolatileSlice::len).sum()
    }

    /// The header with its count of buffers.
    pub fn full_header(&self, buffers: u16) -> [u8; HEADER_BYTES + 2] {
        let mut header = [0; HEADER_BYTES + 2];
        header[..HEADER_BYTES].copy_from_slice(&self.header);
        header[HEADER_BYTES..].copy_from_slice(&buffers.to_le_bytes());
        header
    }

    /// Copies the prefix and then the frame, for as far as there is room.
    #[inline]
    pub fn copy_to<'b>(
        &self,
        prefix: &mut [u8],
        mut room: impl Iterator<Item = VolatileSlice<'b>>,
    ) {
        let mut to = VolatileSlice::from(&mut [][..]);
        for mut from in [prefix.into()].into_iter().chain(self.parts.iter().copied()) {
            while !from.is_empty() {
                if to.is_empty() {
                    let Some(next) = room.next() else { return };
                    to = next;
                }
                from.copy_to_volatile_slice(to);
                let copied = from.len().min(to.len());
                from = from.offset(copied).expect("it is that long");
                to = to.offset(copied).expect("it is that long");
            }
        }
    }
}
