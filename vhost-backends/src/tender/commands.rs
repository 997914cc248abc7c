//! Offering requests to a sealed component, and carrying out its commands.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulkhead_abi::net::INSPECTED_BYTES;
use bulkhead_abi::{Command, Event, HostError, Request};
use bulkhead_recovery::{Cause, Failpoint};

use super::data_path::BATCH;
use super::sealed::Sealed;
use super::{Life, Tender};
use crate::tender::grant::{Action, Grant, Granted, Violation};
use crate::tender::requests::Turn;
use crate::vhost_user::Direction;

/// What fits a request's event.
const HEAD_BYTES: usize = 32;

impl Tender<Sealed> {
    pub(super) fn exchange_commands(&mut self, now: Duration) -> bool {
        let mut moved = false;
        if matches!(self.life, Life::Running) {
            moved |= self.may_offer() && self.offer(now);
            self.signal();
            if self.obey(now) {
                moved = true;
                self.polling.answered();
            }
        }
        moved |= match self.grant {
            Grant::Disk(_) => self.move_calls(now),
            Grant::Share { .. } => self.move_orders(now),
            Grant::Switch => {
                self.links.iter().fold(false, |moved, link| link.catch_up(now) | moved)
                    | self.switch_frames(now)
            }
        };
        self.signal();
        moved
    }

    fn signal(&mut self) {
        if self.component.signal() {
            self.polling.woke_component();
        }
    }

    fn offer(&mut self, now: Duration) -> bool {
        let waited = self.waiting.len();
        let shown = if matches!(self.grant, Grant::Switch) { INSPECTED_BYTES } else { HEAD_BYTES };
        while let Some(slot) =
            self.waiting.pop_front_if(|slot| self.escalation.admits(self.requests[*slot].serial))
        {
            self.inject_before(self.requests[slot].serial);
            self.fill_mailbox(slot);
            let request = self.requests.offer(slot, self.component.next_event(), now);
            request.features = self.links.get(request.port).map_or(0, |link| link.features());
            request.chain.read(0, &mut request.inspected[..shown]);
            let inline_data = self.component.sandbox.window().inline_data(request.id);
            for (word, bytes) in
                inline_data.iter().zip(request.inspected[HEAD_BYTES..shown].as_chunks().0)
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
                match self.requests.oldest_unanswered() {
                    Some((oldest, _)) if oldest < event => self.fault(Cause::LostRequest, None),
                    _ => self.probe_answered(now),
                }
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
                    Action::Call(_)
                    | Action::ScratchCall(_)
                    | Action::Copy(_)
                    | Action::Clear
                    | Action::Wait
                    | Action::Note => self.obey_on_disk(slot, command, action, now),
                }
            }
        }
        Ok(true)
    }

    /// Carries out the rest of a command once its call is over. A call that completes its request
    /// still does so after its generation has ended, which spares a slow disk the replay.
    pub(super) fn conclude(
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
            self.shared.pass(Failpoint::ReplyWritten);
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
}
