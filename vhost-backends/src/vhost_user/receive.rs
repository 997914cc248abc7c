//! Delivering a frame into a network device's receive queue (virtio 1.2, section 5.1.6.4).
//!
//! A receive buffer is no request. It is taken only when a frame fits, and handed back in the same
//! instant, so it is never in flight.

use bulkhead_abi::net::header_bytes;
use bulkhead_host::clock;
use bulkhead_recovery::forwarding::Ring;
use smallvec::SmallVec;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::chain::{Chain, Direction};
use super::queue::{Queue, QueueError};
use crate::services::net::{Delivery, Frame};

/// Every sender pays for walking the receiver's chains, so they may not be long. Linux's have 19
/// descriptors at most, and the pointer to an indirect table counts too.
const MAX_DESCRIPTORS_PER_CHAIN: u32 = 64 + 1;
const BYTES_PER_FURTHER_DESCRIPTOR: u32 = 256;

impl Queue {
    /// Calls `announce` right before the tenant can see the frame.
    pub fn receive(
        &mut self,
        frame: &Frame,
        features: u64,
        announce: impl FnOnce(Ring),
    ) -> Result<Delivery, QueueError> {
        let header_bytes = header_bytes(features);
        let can_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        let (mut chains, mut used) =
            (SmallVec::<[Chain; 1]>::new(), SmallVec::<[(u16, u32); 8]>::new());
        let (mut left, mut descriptors) = ((header_bytes + frame.len()) as u32, 0);
        let budget = MAX_DESCRIPTORS_PER_CHAIN + left / BYTES_PER_FURTHER_DESCRIPTOR;
        while left > 0 {
            if used.len() == usize::from(self.vring.size)
                || descriptors > budget
                || (!can_merge && !used.is_empty())
            {
                return Ok(Delivery::Unfit);
            }
            let Some(head) = self.peek(used.len() as u16)? else { return Ok(Delivery::NoRoom) };
            let placement = &self.vring.placement;
            let chain = match Chain::walk(
                &placement.memory,
                placement.descriptors,
                head,
                MAX_DESCRIPTORS_PER_CHAIN,
            ) {
                Ok(chain) => chain,
                Err(_) if clock::now() < self.memory_in_flux_until => return Ok(Delivery::NoRoom),
                Err(bad) => return Err(bad.defect.into()),
            };
            let room = chain.len(Direction::Writable);
            descriptors += chain.descriptors;
            if (room as usize) < header_bytes {
                return Err(QueueError::TinyBuffers);
            }
            used.push((head, room.min(left)));
            chains.push(chain);
            left = left.saturating_sub(room);
        }
        let room = chains.iter().flat_map(|chain| chain.slices(Direction::Writable, 0, u32::MAX));
        frame.copy_to(&mut frame.full_header(used.len() as u16)[..header_bytes], room);
        announce(Ring { queue: self.vring.index as u16, used: self.next_used() });
        self.pass_through(&used);
        Ok(Delivery::Done)
    }
}
