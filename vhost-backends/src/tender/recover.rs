//! Noticing a fault, and then: stop, fence, restore, replay.

use std::time::Duration;

use bulkhead_abi::MAX_IN_FLIGHT;
use bulkhead_host::{clock, describe};
use bulkhead_recovery::detection::{Detector, Verdict, Vitals};
use bulkhead_recovery::escalation::{Fault, Plan};
use bulkhead_recovery::rejuvenation::Wear;
use bulkhead_recovery::{Cause, Failpoint, takeover};
use bulkhead_vmms::Exit;

use super::component::Component;
use super::{Life, Tender, TenderError};
use crate::board::{ListedRequest, Record, Text};
use crate::disk::DiskCalls;
use crate::port::Direction;
use crate::requests::{Requests, Turn};
use crate::share::Share;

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

struct Patient<'a>(&'a Component, &'a Requests);

impl Vitals for Patient<'_> {
    fn owes_answer(&self) -> bool {
        self.probe_is_out() || self.1.at_component() > 0
    }

    fn probe_is_out(&self) -> bool {
        self.0.probe.is_some()
    }

    fn oldest_unanswered(&self) -> Option<Duration> {
        self.1.oldest_unanswered().map(|(_, since)| since)
    }

    fn cpu_time(&self) -> Duration {
        self.0.sandbox.cpu_time()
    }
}

impl Tender {
    pub(super) fn owes_answer(&self) -> bool {
        Patient(&self.component, &self.requests).owes_answer()
    }

    pub(super) fn notice_exit(&mut self) -> bool {
        // A standby's component may have died idle. Its recovery must not overtake the fence.
        if !matches!(self.life, Life::Running) {
            return false;
        }
        match self.component.sandbox.exit() {
            None => return false,
            Some(Exit::Killed) => self.fault(Cause::Killed, None),
            Some(Exit::Crashed | Exit::Booted) => self.fault(Cause::Crash, None),
        }
        true
    }

    pub(super) fn examine(&mut self, now: Duration) {
        match self.detector.check(now, &Patient(&self.component, &self.requests)) {
            Verdict::Fine => self.rejuvenate_if_due(now),
            Verdict::SendProbe => self.component.send_probe(now),
            Verdict::Fault(cause) => self.fault(cause, None),
        }
    }

    fn rejuvenate_if_due(&mut self, now: Duration) {
        let (born, completed) = self.birth;
        let requests = self.board.completed.get().wrapping_sub(completed);
        let wear = Wear {
            age: now.saturating_sub(born),
            requests,
            heap_bytes: self.component.heap_used(),
        };
        let is_calm =
            self.escalation.is_healthy() && self.post_mortem.is_none() && self.injection.is_none();
        if let Some(limit) = self.policy.rejuvenation.reached(wear).filter(|_| is_calm) {
            self.component.stop();
            self.end_generation(
                PostMortem::new(Cause::Rejuvenation, limit, None, now),
                Plan::RESTORE,
            );
        }
    }

    pub(super) fn probe_answered(&mut self, event: u64, now: Duration) {
        if self.requests.oldest_unanswered().is_some_and(|(oldest, _)| oldest < event) {
            return self.fault(Cause::LostRequest, None);
        }
        self.component.probe = None;
        self.detector.answered(now);
        let Some(mut post_mortem) = self.post_mortem.take() else { return };
        post_mortem.record.restore_nanos =
            (clock::now() - post_mortem.detected_at).as_nanos().max(1) as u64;
        self.down = false;
        self.publish(&post_mortem);
        if let Some(poison) = self.escalation.on_started(now) {
            self.board.poisoned.add(1);
            for slot in self.requests.select(|request| request.serial == poison.request) {
                if let Some(link) = self.links.get(self.requests[slot].port) {
                    link.pace.paused_until = link.pace.paused_until.max(now + poison.throttle);
                }
                self.fail(slot);
            }
        }
        self.show();
        self.injection_recovered();
        self.board.announce();
    }

    pub(super) fn fault(&mut self, cause: Cause, message: Option<String>) {
        let now = clock::now();
        let oldest = self.requests.oldest_unanswered().map(|(_, since)| since);
        let owed_since =
            oldest.into_iter().chain(self.component.probe.map(|probe| probe.since)).min();
        let began = match cause {
            Cause::LostRequest => oldest,
            _ => owed_since.map(|since| since.max(self.detector.last_answer())),
        };
        self.component.stop();
        let message = message.unwrap_or_else(|| self.component.sandbox.panic_message());
        let lone = self
            .requests
            .iter()
            .find(|(_, request)| self.requests.at_component() == 1 && request.is_at_component());
        let fault = Fault { cause, lone_request: lone.map(|(_, request)| request.serial), at: now };
        let plan = self
            .escalation
            .on_fault(fault, self.requests.iter().map(|(_, request)| request.serial));
        self.board.faults.add(1);
        self.end_generation(PostMortem::new(cause, &message, began, now), plan);
    }

    /// The component has been stopped.
    fn end_generation(&mut self, mut post_mortem: PostMortem, plan: Plan) {
        post_mortem.record.step = plan.step;
        post_mortem.list(&self.requests, self.device.header_bytes);
        self.life = Life::Stopped { plan, not_before: post_mortem.detected_at + plan.delay };
        self.down = !plan.delay.is_zero();
        if let Some(stillborn) = self.post_mortem.replace(post_mortem) {
            self.publish(&stillborn);
            self.board.announce();
        }
        for slot in self.requests.select(|request| request.is_at_component()) {
            self.requests.pass_turn(slot, Turn::Waiting);
        }
        self.withdraw_calls(|_, _| true);
        self.switching.scratch_owner = None;
    }

    fn publish(&self, post_mortem: &PostMortem) {
        self.board
            .push_record(&Record { generation: self.board.generation.get(), ..post_mortem.record });
    }

    /// The first thing that an elected tender does.
    pub(super) fn inherit(&mut self) -> Result<(), TenderError> {
        let now = clock::now();
        self.life = Life::Inheriting { since: now };
        self.board.in_host_call.set(false);
        let cause =
            Cause::from_repr(self.board.takeover_cause.take() as u8).unwrap_or(Cause::TenderDied);
        let since = Some(Duration::from_nanos(self.board.takeover_since.take()))
            .filter(|since| !since.is_zero());
        if self.board.generation.is_set() {
            self.disk.iter_mut().for_each(DiskCalls::doubt_earlier_flushes);
            self.board.faults.add(cause.is_fault().into());
            self.post_mortem = Some(PostMortem::new(
                cause,
                &self.board.take_last_words().unwrap_or_default(),
                since,
                now,
            ));
        }
        self.share.iter_mut().for_each(Share::inherit);
        Ok(self.links.follow_roster()?)
    }

    /// Starts the next generation once nothing of the last one can land. Returns whether it did.
    pub(super) fn revive(&mut self, now: Duration) -> Result<bool, TenderError> {
        match self.life {
            Life::Running => return Ok(false),
            // A call that is in doubt must be settled before any other, so every port must be there.
            Life::Inheriting { .. } if self.share.is_some() && self.links.is_behind() => {
                return Ok(false);
            }
            Life::Inheriting { .. } => {
                let passed = match &mut self.disk {
                    Some(disk) => takeover::try_pass(disk.fence())?,
                    None => takeover::try_pass(&mut takeover::NoLateCalls)?,
                };
                let Some(fenced) = passed else { return Ok(false) };
                self.board.pass(Failpoint::FenceCleared);
                self.links.pass_fence(fenced)?;
                self.follow_frontends();
                self.take(MAX_IN_FLIGHT, now);
                if let Some(post_mortem) = &mut self.post_mortem {
                    post_mortem.list(&self.requests, self.device.header_bytes);
                }
                if self.share.as_ref().is_none_or(Share::is_quiet) {
                    self.begin_generation(Plan::RESTORE);
                } else {
                    self.life = Life::Settling;
                }
            }
            Life::Settling if !self.share.as_ref().is_none_or(Share::is_quiet) => return Ok(false),
            Life::Settling => {
                self.waiting =
                    self.requests.select(|request| matches!(request.turn(), Turn::Waiting)).into();
                self.begin_generation(Plan::RESTORE);
            }
            Life::Stopped { plan, not_before } => {
                // A call that found the disk full meanwhile would be tried again for ever.
                self.withdraw_calls(|_, _| true);
                let is_quiet = self.disk.as_ref().is_none_or(DiskCalls::is_quiet)
                    && self.share.as_ref().is_none_or(Share::is_quiet);
                if !is_quiet || now < not_before {
                    return Ok(false);
                }
                self.abandon(&[]);
                self.waiting =
                    self.requests.select(|request| matches!(request.turn(), Turn::Waiting)).into();
                self.board.replayed.add(self.waiting.len() as u64);
                // A cold boot has deadlines of its own, which are longer than the watchdog's.
                self.board.in_host_call.set(true);
                let restarted = self.component.restart(plan);
                self.board.in_host_call.set(false);
                self.begin_generation(plan);
                match restarted {
                    Ok(()) => {}
                    Err(_) if !self.component.monitor.is_usable() => {
                        return Err(TenderError::LauncherDied);
                    }
                    Err(error) => self.fault(Cause::Killed, Some(describe(&error))),
                }
            }
        }
        Ok(true)
    }

    fn begin_generation(&mut self, plan: Plan) {
        let now = clock::now();
        self.life = Life::Running;
        self.birth = (now, self.board.completed.get());
        self.detector = Detector::new(self.policy.hang_budget * plan.budget_factor, now);
        self.links.show_in(self.component.sandbox.window());
        self.links.acknowledge_roster();
        self.component.set_time(now);
        self.announce_polling();
        self.component.send_probe(now);
        self.board.generation.add(1);
        self.board.snapshot_bytes.set(self.component.snapshot_bytes());
        self.board.on_previous_image.set(self.component.on_previous_image);
        self.board.component_pid.set(self.component.sandbox.pid().unwrap_or(0) as u32);
        if let Some(post_mortem) = &mut self.post_mortem {
            post_mortem.record.replayed = self.waiting.len() as u32;
        }
    }
}
