//! The ports and the requests in flight: the part of a tender that its service and its component work on.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::Chaos;
use bulkhead_recovery::detection::Detector;
use bulkhead_recovery::escalation::Escalation;

use super::injection::Injector;
use super::polling::Polling;
use super::ports::{Endpoint, Ports};
use super::requests::{RequestOwner, Requests};
use crate::shared::state::SharedState;
use crate::vhost_user::Direction;

/// How many requests move in one step while a vCPU polls. It is small, so that the tenant, the component and the host
/// all work at once.
pub const POLLING_BATCH: usize = 32;
/// The same otherwise, when each step costs an exit or a wake-up.
const BATCH: usize = 256;

/// What the component's present generation can be trusted with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    /// No generation runs. Host calls may still finish, but nothing is offered.
    Stopped,
    /// The generation replaces an earlier one, and has not answered its first probe yet.
    Recovering,
    Serving,
}

/// Requests between being taken from a ring and being handed back.
pub struct DataPath<E> {
    pub shared: Rc<SharedState>,
    pub ports: Ports<E>,
    pub requests: Requests,
    /// The slots that are yet to be offered to the component, in submission order.
    pub waiting: VecDeque<usize>,
    pub generation: Generation,
    pub detector: Detector,
    pub escalation: Escalation,
    pub polling: Polling,
    pub(super) injector: Injector,
    /// When this turn of the loop began. Reading the clock for each request would cost too much.
    pub turn_began: Duration,
}

impl<E: Endpoint> DataPath<E> {
    /// How many requests move in one step.
    #[inline]
    pub fn batch(&self) -> usize {
        if self.polling.component_polls() { POLLING_BATCH } else { BATCH }
    }

    pub fn is_running(&self) -> bool {
        self.generation != Generation::Stopped
    }

    /// Whether no recovery is under way, so that a new fault would be blamed on the right request.
    pub(super) fn is_calm(&self) -> bool {
        self.generation == Generation::Serving && !self.escalation.is_isolating()
    }

    /// The slot of the next request that may be offered. It stays in `waiting`.
    #[inline]
    pub fn next_to_offer(&self) -> Option<usize> {
        let slot = *self.waiting.front()?;
        self.escalation.admits(self.requests[slot].serial).then_some(slot)
    }

    /// The injected fault that the component must be given before this request, if any.
    #[inline]
    pub fn fault_before(&mut self, slot: usize) -> Option<Chaos> {
        if !self.injector.is_active() {
            return None;
        }
        self.injector.before_offer(self.requests[slot].serial, self.is_calm())
    }

    /// Stops suspecting a request of making the component fail. Call it when the request waits for a slow
    /// host call. The component got as far as ordering that call, so the request did it no harm.
    pub fn clear_suspect(&mut self, slot: usize) {
        // Between generations the call is withdrawn instead, so its request stays a suspect.
        if self.is_running() {
            self.escalation.on_settled(self.requests[slot].serial);
        }
    }

    /// Returns a request to its port. With a length in `written` it completes, and otherwise it stays in the
    /// ledger.
    #[inline]
    pub fn hand_back(&mut self, slot: usize, written: Option<u32>) {
        let request = &self.requests[slot];
        let port = self.ports.get(request.port).expect("a port stays while it has requests");
        if let Some(socket) = port.endpoint.socket() {
            socket.mark_written(request.queue, &request.chain);
        }
        port.release(request.queue, request.head, written);
        if let Some(written) = written {
            let measures = &port.state.measures;
            let latency = self.turn_began.saturating_sub(request.taken_at);
            self.polling.completed(latency);
            measures.latency.observe(latency);
            measures.readable_bytes.add(request.chain.len(Direction::Readable).into());
            measures.written_bytes.add(written.into());
        }
    }

    /// Frees the slot of a request that has been handed back.
    #[inline]
    pub(super) fn forget(&mut self, slot: usize, was_completed: bool) {
        let serial = self.requests[slot].serial;
        self.requests.remove(slot);
        self.shared.completed.add(was_completed.into());
        self.escalation.on_settled(serial);
        self.injector.on_settled(serial);
    }

    /// Queues every request that is with neither the component nor the host, for replay.
    pub(super) fn requeue(&mut self) {
        self.waiting =
            self.requests.select(|request| matches!(request.owner(), RequestOwner::Tender)).into();
    }
}
