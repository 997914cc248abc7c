//! Noticing a fault, and then: stop, fence, restore, replay.

use std::time::Duration;

use bulkhead_abi::MAX_IN_FLIGHT;
use bulkhead_host::clock;
use bulkhead_recovery::detection::{Detector, Verdict};
use bulkhead_recovery::escalation::{Fault, Plan};
use bulkhead_recovery::rejuvenation::GenerationUsage;
use bulkhead_recovery::{Cause, Failpoint};

use super::component::{Component, Start};
use super::data_path::Generation;
use super::ports::Endpoint;
use super::post_mortem::PostMortem;
use super::requests::{InFlight, RequestOwner};
use super::service::Service;
use super::stall::Outage;
use super::{RecoveryPhase, Tender, TenderError};
use crate::shared::state::RecoveryRecord;

/// Ending a generation.
impl<C: Component> Tender<C> {
    /// Starts a recovery if the component has exited, and returns whether it has.
    pub(super) fn notice_exit(&mut self) -> bool {
        // Look only while a generation runs. A standby's component may have died while idle, and its recovery must
        // not start before the fence is passed.
        if self.path.is_running()
            && let Some(cause) = self.component.exit()
        {
            self.fault(cause, None);
            return true;
        }
        false
    }

    pub(super) fn examine(&mut self, now: Duration) {
        match self.component.examine(&mut self.path, now) {
            Verdict::Fine => self.rejuvenate_if_due(now),
            Verdict::SendProbe => self.component.send_probe(now),
            Verdict::Fault(cause) => self.fault(cause, None),
        }
    }

    fn rejuvenate_if_due(&mut self, now: Duration) {
        let path = &self.path;
        let usage = GenerationUsage {
            age: now.saturating_sub(self.recovery.started_at),
            requests: path.shared.completed.get().wrapping_sub(self.recovery.completed_at_start),
            heap_bytes: self.component.heap_used(),
        };
        let is_undisturbed = path.escalation.is_healthy()
            && path.generation == Generation::Serving
            && !path.injector.is_active();
        if is_undisturbed && let Some(limit) = self.policy.rejuvenation.reached(usage) {
            self.rejuvenate(limit, now);
        }
    }

    pub(super) fn rejuvenate(&mut self, reason: &str, now: Duration) {
        self.component.stop();
        self.end_generation(PostMortem::new(Cause::Rejuvenation, reason, None, now), Plan::RESTORE);
    }

    pub(super) fn fault(&mut self, cause: Cause, message: Option<String>) {
        let now = clock::now();
        let requests = &self.path.requests;
        let oldest = requests.oldest_unanswered().map(|(_, since)| since);
        let owed_since =
            oldest.into_iter().chain(self.component.probe().map(|probe| probe.since)).min();
        let began = match cause {
            Cause::LostRequest => oldest,
            _ => owed_since.map(|since| since.max(self.path.detector.last_answer())),
        };
        let panic_message = self.component.stop();
        let in_flight = || requests.iter().map(|(_, request)| request);
        let lone =
            in_flight().find(|request| requests.at_component() == 1 && request.is_at_component());
        let fault = Fault { cause, lone_request: lone.map(|request| request.serial), at: now };
        let plan = self.path.escalation.on_fault(fault, in_flight().map(|request| request.serial));
        self.path.shared.faults.add(1);
        let message = message.unwrap_or(panic_message);
        self.end_generation(PostMortem::new(cause, &message, began, now), plan);
    }

    /// Takes every request back from a component that has been stopped.
    fn end_generation(&mut self, mut post_mortem: PostMortem, plan: Plan) {
        post_mortem.record.step = plan.step;
        post_mortem.list(&self.path.requests, self.path.ports.device().header_bytes);
        let not_before = post_mortem.detected_at + plan.delay;
        self.recovery.phase = RecoveryPhase::Stopped { plan, not_before };
        self.path.generation = Generation::Stopped;
        self.recovery.is_down = !plan.delay.is_zero();
        self.recovery.outage.get_or_insert(Outage::new(post_mortem.began()));
        self.watch_outage(post_mortem.detected_at);
        // If this generation failed before it answered a probe, the previous post-mortem is still unpublished.
        if let Some(earlier) = self.recovery.post_mortem.replace(post_mortem) {
            self.publish_post_mortem(&earlier);
            self.path.shared.announce();
        }
        for slot in self.path.requests.select(InFlight::is_at_component) {
            self.path.requests.set_owner(slot, RequestOwner::Tender);
        }
        self.withdraw_calls(|_| true);
    }

    fn publish_post_mortem(&self, post_mortem: &PostMortem) {
        let shared = &self.path.shared;
        shared.push_record(&RecoveryRecord {
            generation: shared.generation.get(),
            ..post_mortem.record
        });
    }
}

/// Starting the next generation.
impl<C: Component> Tender<C> {
    /// Begins the takeover: notes why the last tender ended, and opens the ports. An elected tender calls this
    /// first.
    pub(super) fn inherit(&mut self) -> Result<(), TenderError> {
        let now = clock::now();
        let shared = &self.path.shared;
        self.recovery.phase = RecoveryPhase::Inheriting { since: now };
        shared.in_host_call.set(false);
        let cause =
            Cause::from_repr(shared.takeover_cause.take() as u8).unwrap_or(Cause::TenderDied);
        let since = Some(Duration::from_nanos(shared.takeover_since.take()))
            .filter(|since| !since.is_zero());
        if shared.generation.is_set() {
            shared.faults.add(cause.is_fault().into());
            let message = shared.take_exit_message().unwrap_or_default();
            self.recovery.post_mortem = Some(PostMortem::new(cause, &message, since, now));
            self.recovery.outage = Some(Outage::new(since.unwrap_or(now)));
        }
        self.service.on_elected(&mut self.path);
        Ok(self.follow_port_table()?)
    }

    /// Takes the next step towards a running generation. Returns whether there was one to take.
    pub(super) fn advance_recovery(&mut self, now: Duration) -> Result<bool, TenderError> {
        match self.recovery.phase {
            RecoveryPhase::Running => Ok(false),
            RecoveryPhase::Inheriting { .. } => self.try_take_over(now),
            RecoveryPhase::Settling => Ok(self.try_end_settling(now)),
            RecoveryPhase::Starting(plan) => Ok(self.await_start(plan, now)),
            RecoveryPhase::Stopped { plan, not_before } => {
                // Withdraw calls again. A call that has found the disk full meanwhile would otherwise be retried
                // for ever.
                self.withdraw_calls(|_| true);
                if !self.service.is_quiet(now) || now < not_before {
                    return Ok(false);
                }
                self.restart(plan, now).map(|()| true)
            }
        }
    }

    /// Takes up the last tender's requests, once its host calls are over.
    fn try_take_over(&mut self, now: Duration) -> Result<bool, TenderError> {
        // Wait until every port is open. The last tender may have left a call or a delivery in doubt on any port,
        // and that must be settled before any other is made.
        if self.path.ports.is_behind() {
            return Ok(false);
        }
        let Some(fenced) = self.service.try_pass_fence()? else { return Ok(false) };
        self.path.shared.pass(Failpoint::FenceCleared);
        self.path.ports.pass_fence(fenced)?;
        self.service.on_fence_passed(&mut self.path);
        self.follow_frontends();
        self.take(MAX_IN_FLIGHT, now);
        if let Some(post_mortem) = &mut self.recovery.post_mortem {
            post_mortem.list(&self.path.requests, self.path.ports.device().header_bytes);
        }
        self.recovery.phase = RecoveryPhase::Settling;
        // Nobody watched the rings while there was no tender, so a request in them counts as waiting since the
        // outage began.
        if let Some(Outage { began, .. }) = self.recovery.outage {
            let first_wait = self.first_wait(began).map(|_| began);
            self.recovery.outage = Some(Outage { began, first_wait });
        }
        self.try_end_settling(now);
        Ok(true)
    }

    fn try_end_settling(&mut self, now: Duration) -> bool {
        let is_settled = self.service.is_quiet(now);
        if is_settled {
            self.path.requeue();
            self.await_start(Plan::RESTORE, now);
        }
        is_settled
    }

    fn restart(&mut self, plan: Plan, now: Duration) -> Result<(), TenderError> {
        self.release_orphans();
        self.path.requeue();
        let shared = &self.path.shared;
        shared.replayed.add(self.path.waiting.len() as u64);
        // Tell the watchdog that this may block. Making a VM or a process can wait for the kernel, and a successor
        // would wait just as long.
        shared.in_host_call.set(true);
        let restarted = self.component.restart(plan);
        shared.in_host_call.set(false);
        match restarted? {
            Ok(()) => _ = self.await_start(plan, now),
            Err(message) => self.fail_to_start(plan, message),
        }
        Ok(())
    }

    /// Lets the new generation's start advance. Returns whether the start is over, in success or failure.
    fn await_start(&mut self, plan: Plan, now: Duration) -> bool {
        self.recovery.phase = RecoveryPhase::Starting(plan);
        match self.component.advance(&mut self.service, now) {
            Start::Pending => {}
            Start::Held => self.recovery.is_down = true,
            Start::Ready => self.begin_generation(plan),
            Start::Failed(message) => self.fail_to_start(plan, message),
        }
        !matches!(self.recovery.phase, RecoveryPhase::Starting(_))
    }

    /// A start that fails counts as a generation, so that the escalation sees it.
    fn fail_to_start(&mut self, plan: Plan, message: String) {
        self.begin_generation(plan);
        self.fault(Cause::Killed, Some(message));
    }

    fn begin_generation(&mut self, plan: Plan) {
        let now = clock::now();
        self.recovery.phase = RecoveryPhase::Running;
        self.recovery.started_at = now;
        self.recovery.completed_at_start = self.path.shared.completed.get();
        self.path.generation = match self.recovery.post_mortem {
            Some(_) => Generation::Recovering,
            None => Generation::Serving,
        };
        self.path.detector = Detector::new(self.policy.hang_budget * plan.budget_factor, now);
        self.show_ports();
        self.component.housekeeping();
        self.announce_polling();
        self.component.send_probe(now);
        self.path.shared.generation.add(1);
        self.component.begin(&mut self.service, &mut self.path, plan, now);
        if let Some(post_mortem) = &mut self.recovery.post_mortem {
            post_mortem.record.replayed = self.path.waiting.len() as u32;
        }
    }

    /// The first answer of a new generation ends its recovery.
    pub(super) fn on_probe_answered(&mut self, now: Duration) {
        self.path.detector.answered(now);
        self.path.generation = Generation::Serving;
        self.recovery.is_down = false;
        let Some(mut post_mortem) = self.recovery.post_mortem.take() else { return };
        let restored_at = clock::now();
        post_mortem.record.restore_nanos =
            (restored_at - post_mortem.detected_at).as_nanos().max(1) as u64;
        self.watch_outage(restored_at);
        if let Some(stall) =
            self.recovery.outage.take().and_then(|outage| outage.stall(restored_at))
        {
            self.path.shared.recoveries.stall.observe(stall);
        }
        self.publish_post_mortem(&post_mortem);
        if let Some(poison) = self.path.escalation.on_started(now) {
            self.path.shared.poisoned.add(1);
            for slot in self.path.requests.select(|request| request.serial == poison.request) {
                if let Some(port) = self.path.ports.get(self.path.requests[slot].port) {
                    port.pace.pause_until(now + poison.throttle);
                }
                self.service.fail(&mut self.path, slot);
            }
        }
        self.publish_state();
        self.path.injector.on_recovered();
        self.path.shared.announce();
    }

    /// Records when a request first waits in an outage.
    pub(super) fn watch_outage(&mut self, now: Duration) {
        if let Some(Outage { began, first_wait: None }) = self.recovery.outage
            && self.recovery.has_passed_fence()
        {
            self.recovery.outage = Some(Outage { began, first_wait: self.first_wait(now) });
        }
    }

    /// Since when a request has waited, if any waits. A request that is still in its ring is taken to have come at
    /// `arrived`.
    fn first_wait(&mut self, arrived: Duration) -> Option<Duration> {
        self.oldest_taken().or_else(|| {
            // Every port is asked, since that also makes it wake the tender with its next request.
            let ports = self.path.ports.iter();
            ports.fold(false, |found, port| port.endpoint.has_requests() | found).then_some(arrived)
        })
    }
}
