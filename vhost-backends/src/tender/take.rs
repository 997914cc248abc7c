//! Taking requests from the ports, and leaving to the ledger those that cannot be finished.

use std::time::Duration;

use bulkhead_abi::MAX_IN_FLIGHT;

use super::Tender;
use super::component::Component;
use super::ports::{Endpoint, Port};
use super::requests::{InFlight, RequestOwner};
use super::service::Service;
use crate::vhost_user::Drain;

impl<C: Component> Tender<C> {
    pub(super) fn takes_new_requests(&self) -> bool {
        let is_paused = self.is_stopping || self.path.escalation.is_isolating();
        self.path.is_running() && !is_paused && !self.path.requests.is_full()
    }

    /// How many requests one port may have in flight. Among several tenants that is half of the free
    /// slots, so that busy ports share them and some are always left.
    pub(super) fn port_quota(&self) -> usize {
        if C::Service::HAS_SEVERAL_TENANTS {
            (MAX_IN_FLIGHT - self.path.requests.len()).div_ceil(2)
        } else {
            MAX_IN_FLIGHT
        }
    }

    /// Takes up to `limit` requests, and returns whether there were any. Those that an earlier
    /// tender left in a ledger are taken even while new ones are not.
    pub(super) fn take(&mut self, limit: usize, now: Duration) -> bool {
        let limit = limit.min(MAX_IN_FLIGHT - self.path.requests.len());
        let quota = if self.takes_new_requests() { self.port_quota() } else { 0 };
        let first = self.next_port;
        let mut taken = 0;
        for number in (first..self.path.ports.limit()).chain(0..first) {
            let path = &mut self.path;
            let Some(port) = path.ports.get(number).filter(|_| taken < limit) else { continue };
            let new = port.allowance(quota, now).min(self.service.max_taken_at_once());
            let accept = |chain| path.waiting.push_back(path.requests.insert(number, chain, now));
            let before = port.in_flight;
            let popped = port.pop(limit - taken, new, accept);
            // A malformed chain counts as popped, but has been failed already.
            let accepted = port.in_flight - before;
            if popped > 0 {
                taken += popped;
                self.next_port = number + 1;
                self.service.on_taken(path, number, accepted, now);
            }
        }
        if taken > 0 && self.path.polling.request_arrived(now, self.path.requests.len()) {
            self.announce_polling();
        }
        taken > 0
    }

    /// Abandons the port's requests that cannot drain, and returns whether there were any. A frontend waits without
    /// a timeout for a ring to stop, and a held request may never finish. So such requests stay in the ledger, and
    /// are replayed when the ring starts again.
    pub(super) fn abandon_what_cannot_drain(&mut self, number: u16) -> bool {
        let drain = self.path.ports.get(number).and_then(Port::drain);
        if drain.is_none() && !self.is_stopping {
            return false;
        }
        // If held requests fill every slot, the requests that the queue inherited cannot even be taken, so they are
        // left in the ledger too.
        let is_jammed = self.path.requests.is_full()
            && (self.recovery.is_down || self.held_for_room() == self.path.requests.len());
        let socket = self.path.ports.get(number).and_then(|port| port.endpoint.socket());
        let disowned = match (drain, socket) {
            (Some(Drain::Queue(queue)), Some(socket)) => {
                is_jammed && socket.disown_inherited(queue)
            }
            _ => false,
        };
        let all_are_held =
            self.holds_every_request() || self.component.waits_for_room(&self.service);
        let cannot_drain = |&(slot, request): &(usize, &InFlight)| {
            let is_awaited = self.is_stopping || drain == Some(Drain::Queue(request.queue));
            let is_held = || all_are_held || self.service.is_held(slot);
            request.port == number && (drain == Some(Drain::All) || is_awaited && is_held())
        };
        let slots: Vec<_> =
            self.path.requests.iter().filter(cannot_drain).map(|(slot, _)| slot).collect();
        for &slot in &slots {
            self.path.requests[slot].orphaned = true;
        }
        (!slots.is_empty() && self.release_orphans()) | disowned
    }

    /// Leaves to the ledger each orphaned request that neither the component nor the host works on, and returns
    /// whether there were any. The other orphans are released when they next come back to the tender.
    pub(super) fn release_orphans(&mut self) -> bool {
        self.withdraw_calls(|request| request.orphaned);
        let path = &mut self.path;
        path.waiting.retain(|&slot| !path.requests[slot].orphaned);
        let is_idle_orphan = |request: &InFlight| {
            request.orphaned && matches!(request.owner(), RequestOwner::Tender)
        };
        let orphans = path.requests.select(is_idle_orphan);
        for &slot in &orphans {
            self.service.release(path, slot, None);
        }
        !orphans.is_empty()
    }

    pub(super) fn withdraw_calls(&mut self, is_chosen: fn(&InFlight) -> bool) {
        for slot in self.service.withdraw(&self.path.requests, is_chosen) {
            self.path.requests.set_owner(slot, RequestOwner::Tender);
        }
    }

    pub(super) fn holds_every_request(&self) -> bool {
        self.recovery.is_down || self.service.holds_every_request(self.path.turn_began)
    }

    pub(super) fn held_for_room(&self) -> usize {
        if self.component.waits_for_room(&self.service) {
            self.path.requests.len().max(1)
        } else {
            self.service.held_for_room()
        }
    }

    /// When the oldest request in flight was taken. Requests that wait by the tenant's choice, as for a file lock,
    /// are left out.
    pub(super) fn oldest_taken(&self) -> Option<Duration> {
        let requests = self.path.requests.iter();
        let stalled = requests.filter(|&(slot, _)| !self.service.waits_by_choice(slot));
        stalled.map(|(_, request)| request.taken_at).min()
    }
}
