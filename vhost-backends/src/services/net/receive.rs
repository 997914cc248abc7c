//! Delivering a frame into a network device's receive queue (virtio 1.2, section 5.1.6.4).
//!
//! A receive buffer is not a request. It is taken only when a frame fits, and handed back in the same
//! instant, so it is never in flight.

use std::time::Duration;

use bulkhead_abi::net::header_bytes;
use bulkhead_host::clock;
use bulkhead_recovery::forwarding::RingPosition;
use smallvec::SmallVec;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::frame::{Delivery, Frame};
use crate::shared::state::PortStateRef;
use crate::vhost_user::{Chain, Direction, PortError, Queue, QueueError, SocketPort};

/// A receive queue that gets no buffers for this long counts as stalled, and its frames go to another queue. A
/// port has only one backlog, so that queue would otherwise hold up the port's other queues.
const STALLED_AFTER: Duration = Duration::from_millis(50);

/// The most descriptors in one receive chain. Walking a receiver's chains delays every sender, so they may not
/// be long. Linux's have 19 descriptors at most, and the pointer to an indirect table counts too.
const MAX_DESCRIPTORS_PER_CHAIN: u32 = 64 + 1;
const BYTES_PER_FURTHER_DESCRIPTOR: u32 = 256;

/// Delivers a frame to its flow's receive queue, or to the next queue if that one has stalled. `announce` is
/// called right before the tenant can see the frame.
pub fn deliver(
    socket: &mut SocketPort,
    state: &PortStateRef,
    frame: &Frame,
    now: Duration,
    announce: impl Fn(RingPosition),
) -> Delivery {
    let features = socket.features();
    let count = socket.receive_queues().count();
    // The receiver has negotiated other features since the frame was checked.
    if count > 0 && frame.needs & !features != 0 {
        return Delivery::Unfit;
    }
    let own = ((u64::from(frame.flow) * count as u64) >> 32) as usize;
    let mut delivery = Delivery::Down;
    for place in (own..count).chain(0..own) {
        let Some(queue) = socket.receive_queues().nth(place) else { break };
        delivery = fill(queue, frame, features, &announce).unwrap_or_else(|error| {
            queue.broken = true;
            state.report_error(&PortError::Queue(queue.vring.index, error));
            Delivery::Down
        });
        if delivery != Delivery::NoRoom || now < queue.mark_starved(now) + STALLED_AFTER {
            break;
        }
    }
    delivery
}

/// When the next receive queue that has no room will count as stalled.
pub fn next_stall(socket: &mut SocketPort, now: Duration) -> Option<Duration> {
    let starved = socket.receive_queues().filter_map(|queue| queue.starved);
    starved.map(|(since, _)| since + STALLED_AFTER).filter(|&due| due > now).min()
}

/// Copies the frame into the queue's next buffers. Calls `announce` right before the tenant can see it.
fn fill(
    queue: &mut Queue,
    frame: &Frame,
    features: u64,
    announce: impl FnOnce(RingPosition),
) -> Result<Delivery, QueueError> {
    let header_bytes = header_bytes(features);
    let can_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
    let mut chains = SmallVec::<[Chain; 1]>::new();
    let mut used = SmallVec::<[(u16, u32); 8]>::new();
    let mut left = (header_bytes + frame.len()) as u32;
    let mut descriptors = 0;
    let budget = MAX_DESCRIPTORS_PER_CHAIN + left / BYTES_PER_FURTHER_DESCRIPTOR;
    while left > 0 {
        if used.len() == usize::from(queue.vring.size)
            || descriptors > budget
            || (!can_merge && !used.is_empty())
        {
            return Ok(Delivery::Unfit);
        }
        let Some(head) = queue.peek(used.len() as u16)? else { return Ok(Delivery::NoRoom) };
        let spans = &queue.vring.spans;
        let chain =
            match Chain::walk(&spans.memory, spans.descriptors, head, MAX_DESCRIPTORS_PER_CHAIN) {
                Ok(chain) => chain,
                Err(_) if clock::now() < queue.memory_changing_until => {
                    return Ok(Delivery::NoRoom);
                }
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
    chains.iter().for_each(|chain| queue.vring.mark_written(chain));
    announce(RingPosition { queue: queue.vring.index as u16, used: queue.next_used() });
    queue.pass_through(&used);
    Ok(Delivery::Done)
}
