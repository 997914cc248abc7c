//! Flattening an image while it is served. The tender gives the component one request of its own after the other, each
//! of which copies a little from the backing files. No ledger has them: after any fault the last one is just repeated.

use std::time::Duration;

use bulkhead_abi::Request;
use bulkhead_abi::blk::{FLATTEN_FAILED, FLATTEN_PORT, FLATTENED};

use super::state::DiskState;
use crate::tender::data_path::{DataPath, Generation};
use crate::tender::requests::InFlight;
use crate::vhost_user::SocketPort;

/// The queue that the tender's own request is said to be from. No port has it.
const OWN_QUEUE: u16 = u16::MAX;

pub fn is_own(request: &InFlight) -> bool {
    request.queue == OWN_QUEUE
}

/// Adds the next request, if the supervisor has asked for that and the time is right. Returns its slot.
pub fn begin_step(
    state: &DiskState,
    path: &mut DataPath<SocketPort>,
    now: Duration,
) -> Option<usize> {
    let is_due = state.flatten_asked.is_set()
        && ![FLATTENED, FLATTEN_FAILED].contains(&state.flattened.get())
        && path.generation == Generation::Serving
        && !path.escalation.is_isolating()
        && !path.requests.is_full()
        && !path.shared.stop.is_set()
        && !state.hold.is_set();
    let slot = is_due.then(|| path.requests.insert_own(OWN_QUEUE, now))?;
    path.waiting.push_back(slot);
    Some(slot)
}

pub fn describe(request: &InFlight, state: &DiskState) -> Request {
    let mut event = Request { id: request.id, port: FLATTEN_PORT, ..Request::default() };
    event.head[..8].copy_from_slice(&state.flattened.get().to_ne_bytes());
    event
}
