//! Carrying out the orders of a file service.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulkhead_abi::fs::{Order, SHOWN_BYTES, store_bytes};
use bulkhead_abi::{Call, Chaos, Command, Event};
use bulkhead_recovery::Failpoint;

use super::component::Component;
use super::sealed::Sealed;
use super::{Life, Tender};
use crate::services::fs::{self, Past, Report};
use crate::tender::grant::Violation;
use crate::tender::ports::Link;
use crate::tender::requests::Turn;
use crate::vhost_user::Direction;

impl Tender<Sealed> {
    pub(super) fn fill_mailbox(&mut self, slot: usize) {
        let Some(share) = &mut self.share else { return };
        share.unstage(slot);
        let (request, mut bytes) = (&self.requests[slot], [0; SHOWN_BYTES]);
        let bytes = &mut bytes[..SHOWN_BYTES.min(request.chain.len(Direction::Readable) as usize)];
        request.chain.read(0, bytes);
        let mailbox = self.component.sandbox.window().mailbox(slot as u64);
        store_bytes(&mailbox.request, bytes);
        mailbox.options.store(share.options(request.port), Relaxed);
        self.crash_component_at(Failpoint::BeforeCall);
    }

    fn crash_component_at(&mut self, failpoint: Failpoint) {
        if self.shared.reaches(failpoint) {
            self.component.post(Event::Chaos(Chaos::Crash, 0));
        }
    }

    pub(super) fn obey_order(
        &mut self,
        slot: usize,
        command: Command,
        read_only: bool,
        now: Duration,
    ) -> Result<(), Violation> {
        let (request, share) = (
            &self.requests[slot],
            self.share.as_mut().expect("only a share's grant allows an order"),
        );
        let order = self
            .component
            .sandbox
            .window()
            .mailbox(request.id)
            .message
            .read()
            .ok_or(Violation::Unreadable)?;
        fs::check(&order, &request.chain, read_only)?;
        match order {
            Order::Call(call) => share.call(slot, call, now),
            Order::Begin(options) => share.begin(slot, options),
            Order::Interrupt(victim) => share.interrupt(slot, self.requests.find(victim)),
            Order::Stage { counts, next } => share.stage(slot, &counts, next),
            Order::Complete { reply, written, counts } => {
                request.chain.write(0, &reply);
                self.shared.pass(Failpoint::ReplyWritten);
                share.commit(slot, &counts, written);
                self.release(slot, Some(written));
                return Ok(());
            }
        }
        self.requests.pass_turn(slot, Turn::Host(command));
        Ok(())
    }

    /// Returns whether anything moved.
    pub(super) fn move_orders(&mut self, now: Duration) -> bool {
        let (is_running, mut moved) = (matches!(self.life, Life::Running), false);
        while let Some((slot, report)) =
            self.share.as_mut().and_then(|share| share.next_report(now))
        {
            moved |= matches!(report, Report::Finished(_));
            let request = &self.requests[slot];
            match report {
                Report::Waiting if is_running => self.escalation.on_settled(request.serial),
                Report::Waiting => {}
                Report::Finished(_) if request.orphaned => self.release(slot, None),
                Report::Finished(_) if !is_running => self.requests.pass_turn(slot, Turn::Waiting),
                // It was settled for a dead tender, and this component has yet to see it.
                Report::Finished(_) if request.id == 0 => {
                    self.requests.pass_turn(slot, Turn::Waiting);
                    self.waiting.push_back(slot);
                }
                Report::Finished(outcome) => {
                    let call = Call { request: request.id, ..Call::default() };
                    self.component
                        .sandbox
                        .window()
                        .mailbox(request.id)
                        .message
                        .write_bytes(&outcome);
                    self.crash_component_at(Failpoint::AfterCall);
                    self.requests.pass_turn(
                        slot,
                        Turn::Component { event: self.component.next_event(), since: now },
                    );
                    self.component.post(Event::Outcome(call, Ok(())));
                }
            }
        }
        let Some(share) = &mut self.share else { return moved };
        // A recovery comes first.
        if is_running && self.post_mortem.is_none() {
            moved |= share.tidy(now);
        }
        if share.is_inheriting() && self.links.inherited() == 0 {
            share.end_inheritance();
        }
        moved
    }
}

impl<C: Component> Tender<C> {
    /// Tells the share of the requests that have been taken, which are the last so many that wait.
    pub(super) fn receive_requests(&mut self, count: usize, now: Duration) {
        for slot in self.waiting.split_off(self.waiting.len() - count) {
            let past =
                self.share.as_mut().map(|share| share.receive(slot, &self.requests[slot], now));
            match past {
                Some(Past::Committed(written)) => self.release(slot, Some(written)),
                Some(Past::InDoubt) => {
                    self.requests.pass_turn(slot, Turn::Host(Command::default()))
                }
                Some(Past::Nothing) | None => self.waiting.push_back(slot),
            }
        }
    }

    /// Ports have come or gone, or their frontends have.
    pub(super) fn follow_frontends(&mut self) {
        if let Some(share) = &mut self.share {
            share.follow_ports(|port| self.links.get(port).map_or(0, |link| link.connection()));
        }
        C::follow_frontend(self);
        let has_left = |link: &mut Link| link.state.accepted.is_set() && link.connection() == 0;
        if self.policy.ends_with_frontend && self.links.iter().any(has_left) {
            self.shared.stop.set(true);
            self.next_housekeeping = Duration::ZERO;
        }
    }
}
