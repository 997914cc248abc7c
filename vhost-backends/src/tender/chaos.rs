//! Handing an operator's fault to the component, at a moment when it hits a request.

use std::time::Duration;

use bulkhead_abi::Chaos;

use super::component::Component;
use super::{Life, Tender};
use crate::shared::control::Fault;

/// With no request for this long, the fault strikes a heartbeat instead.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(100);
/// Poison needs a request.
const POISON_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Armed(Chaos),
    Delivered,
    AwaitingVictim,
    /// The component is made to crash each time that it gets this request.
    Poisoning(u64),
}

#[derive(Debug, Clone, Copy)]
pub struct Injection {
    number: u64,
    since: Duration,
    stage: Stage,
}

impl<C: Component> Tender<C> {
    pub(super) fn read_injection(&mut self, now: Duration) {
        // While requests go one at a time, a fault would count against an innocent one.
        if !matches!(self.life, Life::Running)
            || self.escalation.is_isolating()
            || self.post_mortem.is_some()
        {
            return;
        }
        let number = self.shared.injection.get();
        match self.injection {
            None if number != self.shared.injection_done.get() => {
                self.accept_injection(number, now)
            }
            Some(Injection { stage: Stage::Armed(chaos), since, .. })
                if now > since + REQUEST_TIMEOUT && self.component.probe().is_none() =>
            {
                self.deliver(chaos, Stage::Delivered);
                self.component.send_probe(now);
            }
            Some(Injection { stage: Stage::AwaitingVictim, since, number })
                if now > since + POISON_TIMEOUT =>
            {
                self.shared.injection_missed.set(number);
                self.end_injection(number);
            }
            _ => {}
        }
    }

    fn accept_injection(&mut self, number: u64, now: Duration) {
        let stage = match Fault::from_repr(self.shared.injection_kind.get() as u8) {
            Some(Fault::Crash) => Stage::Armed(Chaos::Crash),
            Some(Fault::Hang) => Stage::Armed(Chaos::Hang),
            Some(Fault::DropRequest) => Stage::Armed(Chaos::Drop),
            Some(Fault::PanicKernel) => Stage::Armed(Chaos::PanicKernel),
            Some(Fault::Poison) => Stage::AwaitingVictim,
            other => {
                match other {
                    Some(Fault::Leak) => self.component.commit(Chaos::Leak, 0),
                    Some(Fault::BitFlip) => {
                        self.component.commit(Chaos::BitFlip, fastrand::u64(..))
                    }
                    _ => {}
                }
                return self.end_injection(number);
            }
        };
        self.injection = Some(Injection { number, since: now, stage });
    }

    pub(super) fn inject_before(&mut self, request: u64) {
        let Some(injection) = self.injection else { return };
        let is_calm = !self.escalation.is_isolating() && self.post_mortem.is_none();
        match injection.stage {
            Stage::Armed(chaos) if is_calm => self.deliver(chaos, Stage::Delivered),
            Stage::AwaitingVictim if is_calm => {
                self.deliver(Chaos::Crash, Stage::Poisoning(request))
            }
            Stage::Poisoning(victim) if victim == request => {
                self.deliver(Chaos::Crash, injection.stage)
            }
            _ => {}
        }
    }

    fn deliver(&mut self, chaos: Chaos, stage: Stage) {
        self.component.commit(chaos, 0);
        self.injection = self.injection.map(|injection| Injection { stage, ..injection });
    }

    pub(super) fn injection_recovered(&mut self) {
        self.end_injection_at(Stage::Delivered);
    }

    pub(super) fn injection_settled(&mut self, request: u64) {
        self.end_injection_at(Stage::Poisoning(request));
    }

    fn end_injection_at(&mut self, stage: Stage) {
        if let Some(injection) = self.injection.filter(|injection| injection.stage == stage) {
            self.end_injection(injection.number);
        }
    }

    fn end_injection(&mut self, number: u64) {
        self.injection = None;
        self.shared.injection_done.set(number);
        self.shared.announce();
    }
}
