//! A request's way: from the ring to the component, to the host, and back to the ring.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulkhead_abi::net::INSPECTED_BYTES;
use bulkhead_abi::{Command, Event, HostError, MAX_IN_FLIGHT, Request};
use bulkhead_recovery::{Cause, Failpoint};

use super::{Life, Tender};
use crate::disk::{DiskCalls, Progress};
use crate::grant::{Action, Grant, Granted, Violation};
use crate::links::Link;
use crate::port::Direction;
use crate::requests::{Requests, Turn};
use crate::share;

/// Small enough that the tenant, the component and the host all work at once.
const BATCH: usize = 32;
/// What fits a request's event.
const HEAD_BYTES: usize = 32;

impl Tender {
    /// One batch at each stage. Returns whether anything moved.
    pub(super) fn move_requests(&mut self, now: Duration) -> bool {
        if matches!(self.life, Life::Inheriting { .. }) {
            return false;
        }
        self.last_look = now;
        let mut moved = self.take(BATCH, now);
        if matches!(self.life, Life::Running) {
            moved |= self.offer(now);
            self.component.signal();
            moved |= self.obey(now);
        }
        moved |= match self.grant {
            Grant::Disk { .. } => self.move_calls(now),
            Grant::Share { .. } => self.move_orders(now),
            Grant::Switch => {
                self.links.iter().fold(false, |moved, link| link.catch_up(now) | moved)
                    | self.switch_frames(now)
            }
        };
        self.component.signal();
        self.links.iter().filter_map(Link::port).for_each(|port| port.notify());
        moved
    }

    fn move_calls(&mut self, now: Duration) -> bool {
        let mut moved = self.disk.as_mut().is_some_and(|disk| disk.submit(now));
        while let Some((slot, progress)) = self.disk.as_mut().and_then(|disk| disk.next_report(now))
        {
            moved = true;
            match (progress, self.requests[slot].turn()) {
                (Progress::Finished(result), Turn::Host(command)) => {
                    self.conclude(slot, command, result, now)
                }
                // Between generations a held call is withdrawn, and its request stays a suspect.
                _ if !matches!(self.life, Life::Running) => {}
                _ => self.escalation.on_settled(self.requests[slot].serial),
            }
        }
        moved || self.disk.as_mut().is_some_and(DiskCalls::has_unsubmitted)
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
        let keeps_order = matches!(self.grant, Grant::Switch);
        for port in (first..self.links.limit()).chain(0..first) {
            let Some(link) = self.links.get(port).filter(|_| popped < limit) else { continue };
            let (before, new) = (self.waiting.len(), link.allowance(quota, now));
            let accept = |taken| self.waiting.push_back(self.requests.insert(port, taken, now));
            let count = link.pop(limit - popped, new, accept);
            if count > 0 {
                (popped, self.next_port) = (popped + count, port + 1);
                link.order.extend(self.waiting.range(before..).filter(|_| keeps_order));
            }
        }
        let took = popped > 0;
        if took && self.share.is_some() {
            self.receive_requests(self.waiting.len() - waited, now);
        }
        if took && self.polling.request_arrived(now) {
            self.announce_polling();
        }
        took
    }

    fn offer(&mut self, now: Duration) -> bool {
        let waited = self.waiting.len();
        let shown = if matches!(self.grant, Grant::Switch) { INSPECTED_BYTES } else { HEAD_BYTES };
        while let Some(slot) =
            self.waiting.pop_front_if(|slot| self.escalation.admits(self.requests[*slot].serial))
        {
            self.inject_before(self.requests[slot].serial);
            self.lay_desk(slot);
            let request = self.requests.offer(slot, self.component.next_event(), now);
            request.features = self.links.get(request.port).map_or(0, |link| link.features());
            request.chain.read(0, &mut request.inspected[..shown]);
            let annex = self.component.sandbox.window().annex(request.id);
            for (word, bytes) in
                annex.iter().zip(request.inspected[HEAD_BYTES..shown].as_chunks().0)
            {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
            self.post_request(slot, false);
        }
        self.waiting.len() != waited
    }

    pub(super) fn post_request(&mut self, slot: usize, in_scratch: bool) {
        let request = &self.requests[slot];
        self.component.post(Event::Request(Request {
            id: request.id,
            port: request.port,
            queue: request.queue,
            features: request.features,
            readable: request.chain.len(Direction::Readable),
            writable: request.chain.len(Direction::Writable),
            head: std::array::from_fn(|index| request.inspected[index]),
            in_scratch,
        }));
    }

    fn obey(&mut self, now: Duration) -> bool {
        for obeyed in 0..BATCH {
            match self.obey_one(now) {
                Ok(true) if matches!(self.life, Life::Running) => {}
                Ok(true) => break,
                Ok(false) => return obeyed > 0,
                Err(violation) => {
                    self.fault(Cause::BadCommand, Some(violation.to_string()));
                    break;
                }
            }
        }
        true
    }

    fn obey_one(&mut self, now: Duration) -> Result<bool, Violation> {
        let Some(command) = self.component.next_command()? else { return Ok(false) };
        match self.grant.check(&command, &self.requests)? {
            Granted::Alive(event)
                if self.component.probe.is_some_and(|probe| probe.event == event) =>
            {
                self.probe_answered(event, now);
            }
            Granted::Alive(_) => return Err(Violation::NoSuchProbe),
            Granted::Move { event, .. }
                if self.component.probe.is_some_and(|probe| probe.event < event) =>
            {
                self.fault(Cause::MissedHeartbeat, None);
            }
            Granted::Move { slot, action, .. } => {
                self.detector.answered(now);
                self.requests[slot].commands += 1;
                match action {
                    _ if self.requests[slot].orphaned => self.release(slot, None),
                    Action::Reply => self.conclude(slot, command, Ok(()), now),
                    Action::Forward => self.requests.pass_turn(slot, Turn::Host(command)),
                    Action::Order { read_only } => {
                        self.obey_order(slot, command, read_only, now)?
                    }
                    Action::Call(call) => {
                        self.requests.pass_turn(slot, Turn::Host(command));
                        let disk = self.disk.as_mut().expect("only a disk's grant allows a call");
                        disk.start(slot, call, Rc::clone(&self.requests[slot].chain), now);
                    }
                }
            }
        }
        Ok(true)
    }

    /// Carries out the rest of a command once its call is over. A call that completes its request
    /// still does so after its generation has ended, which spares a slow disk the replay.
    fn conclude(
        &mut self,
        slot: usize,
        Command { call, reply }: Command,
        result: Result<(), HostError>,
        now: Duration,
    ) {
        let request = &self.requests[slot];
        if request.orphaned {
            return self.release(slot, None);
        }
        if result.is_ok() {
            request.chain.write(reply.at, &reply.bytes[..reply.len.into()]);
            self.board.pass(Failpoint::ReplyWritten);
        }
        if result.is_ok() && call.completes != 0 {
            self.release(slot, Some(reply.written));
        } else if matches!(self.life, Life::Running) {
            self.requests.pass_turn(
                slot,
                Turn::Component { event: self.component.next_event(), since: now },
            );
            self.component.post(Event::Outcome(call, result));
        } else {
            self.requests.pass_turn(slot, Turn::Waiting);
        }
    }

    /// Fails a request that is waiting, without the component.
    pub(super) fn fail(&mut self, slot: usize) {
        self.waiting.retain(|&waiting| waiting != slot);
        let chain = &self.requests[slot].chain;
        let status = chain.len(Direction::Writable).checked_sub(1).zip(self.device.failure_status);
        if let Some((last_byte, status)) = status {
            chain.write(last_byte, &[status]);
        }
        let written =
            if self.share.is_some() { share::fail(chain) } else { status.is_some().into() };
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
        let request = self.requests.remove(slot);
        // What was read from vanished memory was zeros, so its result means nothing.
        let written = written.filter(|_| !request.chain.was_truncated());
        let link = self.links.get(request.port).expect("a port stays while it has requests");
        link.release(slot, request.queue, request.head, written);
        if let Some(written) = written {
            let measures = &link.seat.measures;
            measures.latency.observe(self.last_look.saturating_sub(request.taken_at));
            measures.readable_bytes.add(request.chain.len(Direction::Readable).into());
            measures.written_bytes.add(written.into());
        }
        self.share.iter_mut().for_each(|share| share.release(slot, written.is_some()));
        self.switching.scratch_owner.take_if(|owner| *owner == slot);
        self.board.completed.add(written.is_some().into());
        self.escalation.on_settled(request.serial);
        self.injection_settled(request.serial);
    }
}
