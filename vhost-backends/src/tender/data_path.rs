//! A request's way: from the ring to the component, to the host, and back to the ring.

use std::time::Duration;

use bulkhead_abi::MAX_IN_FLIGHT;
use bulkhead_recovery::forwarding;

use super::component::Component;
use super::switching::origin;
use super::{Life, Tender};
use crate::services::fs;
use crate::shared::config::Limits;
use crate::tender::grant::Grant;
use crate::tender::ports::Link;
use crate::tender::requests::{Requests, Turn};
use crate::vhost_user::{Chain, Direction};

/// Small enough that the tenant, the component and the host all work at once.
pub const BATCH: usize = 32;

/// The time that a disk's request takes out of its limits. What cannot be paid for yet stays in the
/// tenant's ring, where no detector sees it.
fn price(limits: Limits, chain: &Chain) -> Duration {
    let bytes =
        u64::from(chain.len(Direction::Readable)) + u64::from(chain.len(Direction::Writable));
    let share = |amount: u64, rate| (amount * 1_000_000_000).checked_div(rate).unwrap_or(0);
    Duration::from_nanos(share(1, limits.requests).max(share(bytes, limits.bytes)))
}

impl<C: Component> Tender<C> {
    /// One batch at each stage. Returns whether anything moved.
    pub(super) fn move_requests(&mut self, now: Duration) -> bool {
        if matches!(self.life, Life::Inheriting { .. }) {
            return false;
        }
        self.last_look = now;
        let moved = self.take(BATCH, now) | C::exchange(self, now);
        self.links.iter().filter_map(Link::port).for_each(|port| port.notify());
        moved
    }

    pub(super) fn takes_new_requests(&self) -> bool {
        let is_paused = self.stopping || self.escalation.is_isolating();
        matches!(self.life, Life::Running) && !is_paused && !self.requests.is_full()
    }

    /// Ports take turns.
    pub(super) fn take(&mut self, limit: usize, now: Duration) -> bool {
        let limit = limit.min(MAX_IN_FLIGHT - self.requests.len());
        let quota =
            if self.takes_new_requests() { self.links.quota(self.requests.len()) } else { 0 };
        let (first, waited, mut popped) = (self.next_port, self.waiting.len(), 0);
        let limits = Some(self.limits).filter(|&limits| limits != Limits::default());
        let keeps_order = matches!(self.grant, Grant::Switch);
        for port in (first..self.links.limit()).chain(0..first) {
            let Some(link) = self.links.get(port).filter(|_| popped < limit) else { continue };
            let (before, new) = (self.waiting.len(), link.allowance(quota, now));
            // A request's price is known once it has been taken.
            let new = limits.map_or(new, |_| new.min(1));
            let accept = |taken| self.waiting.push_back(self.requests.insert(port, taken, now));
            let count = link.pop(limit - popped, new, accept);
            for (limits, &slot) in limits.into_iter().cycle().zip(self.waiting.range(before..)) {
                link.pace.spend(price(limits, &self.requests[slot].chain), now);
            }
            if count > 0 {
                (popped, self.next_port) = (popped + count, port + 1);
                link.order.extend(self.waiting.range(before..).filter(|_| keeps_order));
            }
        }
        let took = popped > 0;
        if took && self.share.is_some() {
            self.receive_requests(self.waiting.len() - waited, now);
        }
        if took && self.polling.request_arrived(now, self.requests.len()) {
            self.announce_polling();
        }
        took
    }

    /// Fails a request that is waiting, without the component.
    pub(super) fn fail(&mut self, slot: usize) {
        self.waiting.retain(|&waiting| waiting != slot);
        let chain = &self.requests[slot].chain;
        let status = chain.len(Direction::Writable).checked_sub(1).zip(self.device.failure_status);
        if let Some((last_byte, status)) = status {
            chain.write(last_byte, &[status]);
        }
        let written = if matches!(self.grant, Grant::Share { .. }) {
            fs::fail(chain)
        } else {
            status.is_some().into()
        };
        self.release(slot, Some(written));
    }

    /// Leaves requests to the ledger, now or at their next move. Returns whether any is gone.
    pub(super) fn abandon(&mut self, slots: &[usize]) -> bool {
        slots.iter().for_each(|&slot| self.requests[slot].orphaned = true);
        self.withdraw_calls(|requests, slot| requests[slot].orphaned);
        self.waiting.retain(|&slot| !self.requests[slot].orphaned);
        let gone = self
            .requests
            .select(|request| request.orphaned && matches!(request.turn(), Turn::Waiting));
        gone.iter().for_each(|&slot| self.release(slot, None));
        !gone.is_empty()
    }

    /// Takes back chosen commands that have had no effect and that the kernel does not have.
    pub(super) fn withdraw_calls(&mut self, chosen: impl Fn(&Requests, usize) -> bool) {
        let is_chosen = |slot| chosen(&self.requests, slot);
        let slots = match (&mut self.disk, &mut self.share) {
            (Some(disk), _) => disk.withdraw(is_chosen),
            (_, Some(share)) => share.withdraw(is_chosen),
            (None, None) => {
                let decided = self
                    .requests
                    .iter()
                    .filter(|(_, request)| matches!(request.turn(), Turn::Host(_)));
                decided.map(|(slot, _)| slot).filter(|&slot| is_chosen(slot)).collect()
            }
        };
        for slot in slots {
            self.requests.pass_turn(slot, Turn::Waiting);
        }
    }

    /// Completes the request if there is a length to report, and forgets it either way.
    pub(super) fn release(&mut self, slot: usize, written: Option<u32>) {
        let request = &self.requests[slot];
        if let Some(storage) = self.storage.as_mut().filter(|_| written.is_none()) {
            storage.has_forsaken |= request.commands > 0;
        }
        // What was read from vanished memory was zeros, so its result means nothing.
        let written = written.filter(|_| !request.chain.was_truncated());
        let link = self.links.get(request.port).expect("a port stays while it has requests");
        let mut hand_back = || link.release(slot, request.queue, request.head, written);
        match self.grant {
            Grant::Switch => forwarding::release(&**self.shared, origin(request), hand_back),
            Grant::Disk(_) | Grant::Share { .. } => hand_back(),
        }
        if let Some(written) = written {
            let measures = &link.state.measures;
            let latency = self.last_look.saturating_sub(request.taken_at);
            self.polling.completed(latency);
            measures.latency.observe(latency);
            measures.readable_bytes.add(request.chain.len(Direction::Readable).into());
            measures.written_bytes.add(written.into());
        }
        let serial = request.serial;
        self.share.iter_mut().for_each(|share| share.release(slot, written.is_some()));
        self.requests.remove(slot);
        self.switching.scratch_owner.take_if(|owner| *owner == slot);
        self.shared.completed.add(written.is_some().into());
        self.escalation.on_settled(serial);
        self.injection_settled(serial);
    }
}
