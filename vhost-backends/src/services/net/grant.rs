//! The check of a switch's commands. The component is granted the receive queues and the journal of every port.

use std::sync::atomic::Ordering::Relaxed;

use bulkhead_abi::MAX_PORTS;
use bulkhead_abi::net::{
    Discard, Forward, MAX_REWRITTEN_FRAMES, OP_FORWARD, RECORDS_PER_PORT, SCRATCH_IN_BYTES,
    SCRATCH_OUT_BYTES, SCRATCH_OUT_IN_WINDOW,
};
use smallvec::smallvec;
use vm_memory::VolatileSlice;

use super::frame::Frame;
use crate::tender::grant::{Violation, require};
use crate::vhost_user::{Chain, Direction};

/// Checks a command to forward a frame. Naming a port that has gone meanwhile is no violation: that port is
/// skipped when the frame is delivered.
#[inline]
pub fn check(forward: &Forward, chain: &Chain) -> Result<(), Violation> {
    require(forward.op == OP_FORWARD, Violation::UnknownOp(forward.op))?;
    let is_port = |port: u16| usize::from(port) < MAX_PORTS;
    require(is_port(forward.to) || forward.to >= Forward::MANY, Violation::NoSuchResource)?;
    let fits = chain.len(Direction::Readable) as usize <= SCRATCH_IN_BYTES;
    require(fits || forward.to == Forward::NOBODY, Violation::BeyondScratch)?;
    require(forward.rewritten as usize <= SCRATCH_OUT_BYTES, Violation::BeyondScratch)?;
    let is_reason = forward.discard == 0 || Discard::from_repr(forward.discard).is_some();
    require(is_reason, Violation::UnknownOp(forward.discard))?;
    let mut keys = forward.records().map(|(key, _)| key);
    let in_journal = keys.all(|key| is_port(key.port) && usize::from(key.index) < RECORDS_PER_PORT);
    require(in_journal, Violation::BeyondJournal)
}

/// The frames that the component has left in the outgoing scratch. Each is preceded by its length, which the
/// component wrote and which is checked here.
pub fn rewritten_frames<'a>(
    window: VolatileSlice<'a>,
    forward: &Forward,
) -> Result<Vec<Frame<'a>>, Violation> {
    let beyond = |_| Violation::BeyondScratch;
    let scratch = window.subslice(SCRATCH_OUT_IN_WINDOW, forward.rewritten as usize);
    let mut rest = scratch.map_err(beyond)?;
    let mut frames = Vec::new();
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
