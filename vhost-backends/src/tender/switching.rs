//! Carrying out a switch's commands.
//!
//! Each port's are carried out in the order of its frames, so a frame that the component is slow
//! with, or has lost, is not overtaken. A command does all of its deliveries or none, so a
//! component's fault duplicates nothing. Nor does a tender's death: see [`forwarding`].

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulkhead_abi::net::{Forward, MAX_REWRITTEN_FRAMES, PortSet, header_bytes};
use bulkhead_abi::{SCRATCH_IN_BYTES, Window};
use bulkhead_host::clock;
use bulkhead_recovery::forwarding::{self, Origin, Step};
use bulkhead_recovery::{Cause, Failpoint};
use smallvec::{SmallVec, smallvec};
use vm_memory::VolatileSlice;

use super::Tender;
use super::sealed::Sealed;
use crate::services::net::Frame;
use crate::tender::grant::Violation;
use crate::tender::requests::{InFlight, Turn};
use crate::vhost_user::Direction;

#[derive(Default)]
pub struct Switching {
    /// The slot of the request that is in scratch.
    pub scratch_owner: Option<usize>,
    /// Ports take turns with the scratch.
    first_port: u16,
}

impl Tender<Sealed> {
    /// Returns whether anything moved.
    pub(super) fn switch_frames(&mut self, now: Duration) -> bool {
        let (mut moved, first, limit) = (false, self.switching.first_port, self.links.limit());
        for port in (first..limit).chain(0..first) {
            while let Some(slot) = self.links.get(port).and_then(|link| link.order.front().copied())
                && let Turn::Host(command) = self.requests[slot].turn()
            {
                let had_scratch = self.switching.scratch_owner == Some(slot);
                match self.forward(slot, command.into(), now) {
                    // Or else this port's next frame would have it before any other port's.
                    Ok(true) if had_scratch => {
                        moved = true;
                        break;
                    }
                    Ok(true) => moved = true,
                    Ok(false) => break,
                    Err(violation) => {
                        // So that the fault counts against this frame.
                        self.requests.pass_turn(slot, Turn::Component { event: 0, since: now });
                        self.fault(Cause::BadCommand, Some(violation.to_string()));
                        return true;
                    }
                }
            }
        }
        moved
    }

    /// Returns false if the frame has to wait for the scratch.
    fn forward(&mut self, slot: usize, forward: Forward, now: Duration) -> Result<bool, Violation> {
        let receivers = self.receivers(&forward);
        if self.switching.scratch_owner != Some(slot)
            && forward.needs != 0
            && receivers
                .iter()
                .any(|&port| self.links.get(port).is_some_and(|link| link.lacks(forward.needs)))
        {
            return Ok(self.offer_in_scratch(slot, now));
        }
        let (request, window) = (&self.requests[slot], self.component.sandbox.window());
        let rewritten = match self.switching.scratch_owner == Some(slot) {
            true => rewritten_frames(self.component.sandbox.window_bytes(), &forward)?,
            false => Vec::new(),
        };
        for (key, value) in forward.records() {
            if let Some(link) = self.links.get(key.port) {
                link.state.journal[usize::from(key.index)].set(value);
                window.ports[usize::from(key.port)].records[usize::from(key.index)]
                    .store(value, Relaxed);
            }
        }

        let sender = self.links.get(request.port).expect("a port stays while it has requests");
        let (start, mut inspected) = (header_bytes(request.features), request.inspected);
        let parts = parts(request, &mut inspected, start);
        let frame =
            Frame { header: forward.header, needs: forward.needs, flow: forward.flow, parts };
        sender.pace.charge(Duration::from_nanos(forward.cost_nanos.into()), frame.len(), now);
        sender.state.count_sent(frame.len(), forward.discard);
        let first_step = forwarding::begin(&**self.shared, origin(request));
        for &receiver in &receivers {
            let Some(link) = self.links.get(receiver) else { continue };
            let is_rewritten = link.lacks(frame.needs);
            let segments = if is_rewritten { &rewritten[..] } else { std::slice::from_ref(&frame) };
            for (segment, frame) in (0..).zip(segments) {
                let step = Step { receiver, segment };
                if step >= first_step {
                    link.receive(frame, step, now);
                    self.shared.pass(Failpoint::FrameDelivered);
                }
            }
            if is_rewritten {
                // A thousand segments for every port take long, and are no sign of being stuck.
                self.shared.beat.set_time(clock::now());
            }
        }
        drop((frame, rewritten));
        self.release(slot, Some(0));
        Ok(true)
    }

    fn receivers(&self, forward: &Forward) -> SmallVec<[u16; 8]> {
        match forward.to {
            Forward::NOBODY => SmallVec::new(),
            Forward::MANY => {
                let inline_data = self.component.sandbox.window().inline_data(forward.request);
                let set: PortSet = std::array::from_fn(|index| inline_data[index].load(Relaxed));
                let is_in = |port: &u16| set[usize::from(port / 64)] & 1 << (port % 64) != 0;
                (0..self.links.limit()).filter(is_in).collect()
            }
            port => smallvec![port],
        }
    }

    /// Returns false if another request has the scratch.
    fn offer_in_scratch(&mut self, slot: usize, now: Duration) -> bool {
        if *self.switching.scratch_owner.get_or_insert(slot) != slot {
            return false;
        }
        let request = &self.requests[slot];
        self.switching.first_port = request.port + 1;
        let window = self.component.sandbox.window_bytes();
        let scratch = window.subslice(offset_of!(Window, scratch_in), SCRATCH_IN_BYTES);
        let mut inspected = request.inspected;
        Frame::plain(parts(request, &mut inspected, 0), 0).copy_to(&mut [], scratch.into_iter());
        self.requests
            .pass_turn(slot, Turn::Component { event: self.component.next_event(), since: now });
        self.post_request(slot, true);
        true
    }
}

pub(super) fn origin(request: &InFlight) -> Origin {
    Origin { port: request.port, queue: request.queue, head: request.head }
}

/// A request's bytes from `start`. Those that the component saw come from a copy, since the tenant
/// can rewrite its own.
#[inline(always)]
fn parts<'a>(
    request: &'a InFlight,
    inspected: &'a mut [u8],
    start: usize,
) -> SmallVec<[VolatileSlice<'a>; 4]> {
    let seen = inspected.len().min(request.chain.len(Direction::Readable) as usize);
    let rest = request.chain.slices(Direction::Readable, seen as u32, u32::MAX);
    let mut parts = SmallVec::new();
    parts.push((&mut inspected[start.min(seen)..seen]).into());
    rest.for_each(|slice| parts.push(slice));
    parts
}

pub fn rewritten_frames<'a>(
    window: VolatileSlice<'a>,
    forward: &Forward,
) -> Result<Vec<Frame<'a>>, Violation> {
    let beyond = |_| Violation::BeyondScratch;
    let scratch = window.subslice(offset_of!(Window, scratch_out), forward.rewritten as usize);
    let (mut rest, mut frames) = (scratch.map_err(beyond)?, Vec::new());
    while !rest.is_empty() {
        if frames.len() == MAX_REWRITTEN_FRAMES {
            return Err(Violation::BeyondScratch);
        }
        let len = vm_memory::Bytes::load::<u64>(&rest, 0, Relaxed).map_err(beyond)? as usize;
        frames.push(Frame::plain(smallvec![rest.subslice(8, len).map_err(beyond)?], forward.flow));
        rest = rest.offset(8 + len.next_multiple_of(8)).map_err(beyond)?;
    }
    Ok(frames)
}
