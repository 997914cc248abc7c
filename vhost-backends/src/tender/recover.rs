//! Noticing a fault, and then: stop, fence, restore, replay.

use std::time::Duration;

use bulkhead_abi::MAX_IN_FLIGHT;
use bulkhead_host::clock;
use bulkhead_recovery::detection::{Detector, Verdict};
use bulkhead_recovery::escalation::{Fault, Plan};
use bulkhead_recovery::rejuvenation::Wear;
use bulkhead_recovery::{Cause, Failpoint, takeover};

use super::component::{Component, Start};
use super::{Life, Tender, TenderError};
use crate::services::blk::DiskCalls;
use crate::services::fs::Share;
use crate::shared::state::{ListedRequest, Record, Text};
use crate::tender::requests::{Requests, Turn};
use crate::vhost_user::Direction;

pub struct PostMortem {
    record: Record,
    detected_at: Duration,
}

impl PostMortem {
    fn new(cause: Cause, message: &str, began: Option<Duration>, detected_at: Duration) -> Self {
        let record = Record {
            unix_micros: clock::since_epoch().as_micros() as u64,
            detect_nanos: began
                .map_or(0, |began| detected_at.saturating_sub(began).as_nanos().max(1) as u64),
            cause: cause as u8,
            message: Text::new(message),
            ..Record::blank()
        };
        Self { record, detected_at }
    }

    /// The last sign of health, as far as that is known.
    fn began(&self) -> Duration {
        self.detected_at.saturating_sub(Duration::from_nanos(self.record.detect_nanos))
    }

    /// Lists those that awaited a command first, as the likely culprits.
    fn list(&mut self, requests: &Requests, header_bytes: usize) {
        let mut slots = requests.select(|_| true);
        slots.sort_by_key(|&slot| !requests[slot].is_at_component());
        for (listed, request) in
            self.record.requests.iter_mut().zip(slots.into_iter().map(|slot| &requests[slot]))
        {
            *listed = ListedRequest {
                port: request.port,
                queue: request.queue,
                descriptor: request.head,
                readable: request.chain.len(Direction::Readable),
                writable: request.chain.len(Direction::Writable),
                at_component: request.is_at_component().into(),
                header: [0; 16],
            };
            request.chain.read(0, &mut listed.header[..header_bytes]);
            self.record.listed += 1;
        }
    }
}

impl<C: Component> Tender<C> {
    pub(super) fn owes_answer(&mut self) -> bool {
        self.component.probe().is_some() || self.requests.at_component() > 0
    }

    pub(super) fn notice_exit(&mut self) -> bool {
        // A standby's component may have died idle. Its recovery must not overtake the fence.
        let cause = matches!(self.life, Life::Running).then(|| self.component.exit()).flatten();
        cause.map(|cause| self.fault(cause, None)).is_some()
    }

    pub(super) fn examine(&mut self, now: Duration) {
        match C::examine(self, now) {
            Verdict::Fine => self.rejuvenate_if_due(now),
            Verdict::SendProbe => self.component.send_probe(now),
            Verdict::Fault(cause) => self.fault(cause, None),
        }
    }

    fn rejuvenate_if_due(&mut self, now: Duration) {
        let (born, completed) = self.birth;
        let requests = self.shared.completed.get().wrapping_sub(completed);
        let wear = Wear {
            age: now.saturating_sub(born),
            requests,
            heap_bytes: self.component.heap_used(),
        };
        let is_calm =
            self.escalation.is_healthy() && self.post_mortem.is_none() && self.injection.is_none();
        if let Some(limit) = self.policy.rejuvenation.reached(wear).filter(|_| is_calm) {
            self.rejuvenate(limit, now);
        }
    }

    pub(super) fn rejuvenate(&mut self, why: &str, now: Duration) {
        self.component.stop();
        self.end_generation(PostMortem::new(Cause::Rejuvenation, why, None, now), Plan::RESTORE);
    }

    pub(super) fn probe_answered(&mut self, now: Duration) {
        *self.component.probe() = None;
        self.detector.answered(now);
        self.down = false;
        let Some(mut post_mortem) = self.post_mortem.take() else { return };
        let restored_at = clock::now();
        post_mortem.record.restore_nanos =
            (restored_at - post_mortem.detected_at).as_nanos().max(1) as u64;
        self.end_outage(restored_at);
        self.publish(&post_mortem);
        if let Some(poison) = self.escalation.on_started(now) {
            self.shared.poisoned.add(1);
            for slot in self.requests.select(|request| request.serial == poison.request) {
                if let Some(link) = self.links.get(self.requests[slot].port) {
                    link.pace.paused_until = link.pace.paused_until.max(now + poison.throttle);
                }
                self.fail(slot);
            }
        }
        self.show();
        self.injection_recovered();
        self.shared.announce();
    }

    pub(super) fn fault(&mut self, cause: Cause, message: Option<String>) {
        let now = clock::now();
        let oldest = self.requests.oldest_unanswered().map(|(_, since)| since);
        let owed_since =
            oldest.into_iter().chain(self.component.probe().map(|probe| probe.since)).min();
        let began = match cause {
            Cause::LostRequest => oldest,
            _ => owed_since.map(|since| since.max(self.detector.last_answer())),
        };
        let last_words = self.component.stop();
        let message = message.unwrap_or(last_words);
        let lone = self
            .requests
            .iter()
            .find(|(_, request)| self.requests.at_component() == 1 && request.is_at_component());
        let fault = Fault { cause, lone_request: lone.map(|(_, request)| request.serial), at: now };
        let plan = self
            .escalation
            .on_fault(fault, self.requests.iter().map(|(_, request)| request.serial));
        self.shared.faults.add(1);
        self.end_generation(PostMortem::new(cause, &message, began, now), plan);
    }

    /// The component has been stopped.
    fn end_generation(&mut self, mut post_mortem: PostMortem, plan: Plan) {
        post_mortem.record.step = plan.step;
        post_mortem.list(&self.requests, self.device.header_bytes);
        self.life = Life::Stopped { plan, not_before: post_mortem.detected_at + plan.delay };
        self.down = !plan.delay.is_zero();
        self.begin_outage(post_mortem.began());
        self.watch_outage(post_mortem.detected_at);
        if let Some(stillborn) = self.post_mortem.replace(post_mortem) {
            self.publish(&stillborn);
            self.shared.announce();
        }
        for slot in self.requests.select(|request| request.is_at_component()) {
            self.requests.pass_turn(slot, Turn::Waiting);
        }
        self.withdraw_calls(|_, _| true);
        self.switching.scratch_owner = None;
    }

    fn publish(&self, post_mortem: &PostMortem) {
        self.shared.push_record(&Record {
            generation: self.shared.generation.get(),
            ..post_mortem.record
        });
    }

    /// The first thing that an elected tender does.
    pub(super) fn inherit(&mut self) -> Result<(), TenderError> {
        let now = clock::now();
        self.life = Life::Inheriting { since: now };
        self.shared.in_host_call.set(false);
        let cause =
            Cause::from_repr(self.shared.takeover_cause.take() as u8).unwrap_or(Cause::TenderDied);
        let since = Some(Duration::from_nanos(self.shared.takeover_since.take()))
            .filter(|since| !since.is_zero());
        if self.shared.generation.is_set() {
            self.disk.iter_mut().for_each(DiskCalls::doubt_earlier_flushes);
            self.shared.faults.add(cause.is_fault().into());
            self.post_mortem = Some(PostMortem::new(
                cause,
                &self.shared.take_last_words().unwrap_or_default(),
                since,
                now,
            ));
            self.begin_outage(since.unwrap_or(now));
        }
        self.share.iter_mut().for_each(Share::inherit);
        self.inherit_disk();
        self.follow_disk();
        Ok(self.links.follow_port_table()?)
    }

    /// Starts the next generation once nothing of the last one can land. Returns whether it did.
    pub(super) fn revive(&mut self, now: Duration) -> Result<bool, TenderError> {
        match self.life {
            Life::Running => return Ok(false),
            // A call or a delivery that is in doubt must be settled before any other, so every port must be there.
            Life::Inheriting { .. } if self.disk_state.is_none() && self.links.is_behind() => {
                return Ok(false);
            }
            Life::Inheriting { .. } => {
                let passed = match &mut self.disk {
                    Some(disk) => takeover::try_pass(disk.fence())?,
                    None => self.component.pass_fence()?,
                };
                let Some(fenced) = passed else { return Ok(false) };
                self.shared.pass(Failpoint::FenceCleared);
                self.links.pass_fence(fenced)?;
                self.follow_frontends();
                self.take(MAX_IN_FLIGHT, now);
                if let Some(post_mortem) = &mut self.post_mortem {
                    post_mortem.list(&self.requests, self.device.header_bytes);
                }
                self.life = Life::Settling;
                self.inherit_outage();
                if self.share.as_ref().is_none_or(Share::is_quiet) {
                    self.await_start(Plan::RESTORE, now);
                }
            }
            Life::Settling if !self.share.as_ref().is_none_or(Share::is_quiet) => return Ok(false),
            Life::Settling => {
                self.waiting =
                    self.requests.select(|request| matches!(request.turn(), Turn::Waiting)).into();
                self.await_start(Plan::RESTORE, now);
            }
            Life::Starting(plan) => return Ok(self.await_start(plan, now)),
            Life::Stopped { plan, not_before } => {
                // A call that found the disk full meanwhile would be tried again for ever.
                self.withdraw_calls(|_, _| true);
                let is_quiet = self.disk.as_ref().is_none_or(DiskCalls::is_quiet)
                    && self.share.as_ref().is_none_or(Share::is_quiet)
                    && self.component.is_quiet(now);
                if !is_quiet || now < not_before {
                    return Ok(false);
                }
                self.abandon(&[]);
                self.waiting =
                    self.requests.select(|request| matches!(request.turn(), Turn::Waiting)).into();
                self.shared.replayed.add(self.waiting.len() as u64);
                // Making a VM or a process can wait for the kernel, as it would in a successor.
                self.shared.in_host_call.set(true);
                let restarted = self.component.restart(plan);
                self.shared.in_host_call.set(false);
                match restarted? {
                    Ok(()) => _ = self.await_start(plan, now),
                    Err(message) => self.fail_to_start(plan, message),
                }
            }
        }
        Ok(true)
    }

    /// Returns whether the wait is over.
    fn await_start(&mut self, plan: Plan, now: Duration) -> bool {
        self.life = Life::Starting(plan);
        match self.component.advance(now) {
            Start::Pending => {}
            Start::Held => self.down = true,
            Start::Ready => self.begin_generation(plan),
            Start::Failed(message) => self.fail_to_start(plan, message),
        }
        !matches!(self.life, Life::Starting(_))
    }

    fn fail_to_start(&mut self, plan: Plan, message: String) {
        self.begin_generation(plan);
        self.fault(Cause::Killed, Some(message));
    }

    fn begin_generation(&mut self, plan: Plan) {
        let now = clock::now();
        self.life = Life::Running;
        self.birth = (now, self.shared.completed.get());
        self.detector = Detector::new(self.policy.hang_budget * plan.budget_factor, now);
        C::show_ports(self);
        self.links.acknowledge_port_table();
        self.component.set_time(now);
        self.announce_polling();
        self.component.send_probe(now);
        self.shared.generation.add(1);
        C::begin(self, plan, now);
        if let Some(post_mortem) = &mut self.post_mortem {
            post_mortem.record.replayed = self.waiting.len() as u32;
        }
    }
}
