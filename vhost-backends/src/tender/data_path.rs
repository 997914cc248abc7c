//! A request's way: from the ring to the component, to the host, and back to the ring.

use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::{Command, Event, HostError, MAX_IN_FLIGHT, Request};
use bulkhead_recovery::{Cause, Failpoint};

use super::{Life, Tender};
use crate::disk::Progress;
use crate::grant::{Granted, Violation};
use crate::port::{Direction, Taken};
use crate::requests::{Requests, Turn};

/// Small enough that the tenant, the component and the host all work at once.
const BATCH: usize = 32;

impl Tender {
    /// One batch at each stage. Returns whether anything moved.
    pub(super) fn move_requests(&mut self, now: Duration) -> bool {
        let mut moved = self.take(BATCH, now);
        if matches!(self.life, Life::Running) {
            moved |= self.offer(now);
            self.component.signal();
            moved |= self.obey(now);
        }
        moved |= self.disk.submit(now);
        while let Some((slot, progress)) = self.disk.next_report(now) {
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
        self.component.signal();
        self.port.notify();
        moved || self.disk.has_unsubmitted()
    }

    pub(super) fn takes_new_requests(&self, now: Duration) -> bool {
        let is_paused =
            self.stopping || self.escalation.is_isolating() || now < self.throttled_until;
        matches!(self.life, Life::Running) && !is_paused && !self.requests.is_full()
    }

    pub(super) fn take(&mut self, limit: usize, now: Duration) -> bool {
        let (limit, take_new) =
            (limit.min(MAX_IN_FLIGHT - self.requests.len()), self.takes_new_requests(now));
        let accept = |Taken { queue, head, chain }| {
            self.waiting.push_back(self.requests.insert(queue, head, chain))
        };
        let took = self.port.pop(limit, take_new, accept) > 0;
        if took && self.polling.request_arrived(now) {
            self.component.set_polling(self.polling.window());
        }
        took
    }

    fn offer(&mut self, now: Duration) -> bool {
        let waited = self.waiting.len();
        while let Some(slot) =
            self.waiting.pop_front_if(|slot| self.escalation.admits(self.requests[*slot].serial))
        {
            self.inject_before(self.requests[slot].serial);
            let request = self.requests.offer(slot, self.component.next_event(), now);
            let mut head = [0; 32];
            request.chain.read(0, &mut head);
            self.component.post(Event::Request(Request {
                id: request.id,
                port: 0,
                queue: request.queue,
                features: self.port.features(),
                readable: request.chain.len(Direction::Readable),
                writable: request.chain.len(Direction::Writable),
                head,
            }));
        }
        self.waiting.len() != waited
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
            Granted::Move { slot, call, .. } => {
                self.detector.answered(now);
                self.requests[slot].commands += 1;
                match call.filter(|_| !self.requests[slot].orphaned) {
                    None => self.conclude(slot, command, Ok(()), now),
                    Some(call) => {
                        self.requests.pass_turn(slot, Turn::Host(command));
                        self.disk.start(slot, call, Rc::clone(&self.requests[slot].chain), now);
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
        let last_byte = chain.len(Direction::Writable).checked_sub(1);
        if let Some(last_byte) = last_byte {
            chain.write(last_byte, &[self.device.failure_status]);
        }
        self.release(slot, Some(last_byte.is_some().into()));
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

    /// Takes back chosen calls that the kernel does not have.
    pub(super) fn withdraw_calls(&mut self, chosen: impl Fn(&Requests, usize) -> bool) {
        for slot in self.disk.withdraw(|slot| chosen(&self.requests, slot)) {
            self.requests.pass_turn(slot, Turn::Waiting);
        }
    }

    /// Completes the request if there is a length to report, and forgets it either way.
    fn release(&mut self, slot: usize, written: Option<u32>) {
        let request = self.requests.remove(slot);
        // What was read from vanished memory was zeros, so its result means nothing.
        let written = written.filter(|_| !request.chain.was_truncated());
        self.port.release(request.queue, request.head, written);
        self.board.completed.add(written.is_some().into());
        self.escalation.on_settled(request.serial);
        self.injection_settled(request.serial);
    }
}
