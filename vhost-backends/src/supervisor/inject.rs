//! Causing faults on an operator's request, and waiting for the recovery.

use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::locked;
use bulkhead_recovery::{Cause, Failpoint};
use rustix::process::Signal;

use super::Supervisor;
use crate::shared::control::{Fault, SLOW_DISK_DELAY, SLOW_DISK_DURATION};

const RECOVERY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_SLOWNESS: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub enum InjectError {
    #[error("{0} can damage data, so it needs a backend started with --allow-chaos")]
    NotAllowed(Fault),
    #[error("no request arrived to be poisoned; put the backend under load")]
    NoRequest,
    #[error("the backend has no tender and standby to spare")]
    NoPair,
    #[error("the backend has not recovered after two minutes; see its status")]
    NotRecovered,
    #[error("a slow disk's delay and duration can each be an hour at most")]
    TooSlow,
    #[error("{0} does not apply to this kind of component")]
    NotForThis(Fault),
    #[error("this backend has no disk whose calls its tender makes")]
    NoDisk,
}

impl Supervisor {
    pub(super) fn inject(&self, fault: Fault) -> Result<(), InjectError> {
        if fault.can_damage_data() && !self.handles().config.policy.allow_chaos {
            return Err(InjectError::NotAllowed(fault));
        }
        let domain = self.handles().config.domain.as_ref();
        match (fault, domain.map(|domain| domain.vm.is_some())) {
            (Fault::Leak | Fault::BitFlip, Some(_)) | (Fault::PanicKernel, None | Some(false)) => {
                return Err(InjectError::NotForThis(fault));
            }
            _ => {}
        }
        let _turn = locked(&self.injecting);
        // So that the stall is the one that a lone fault would cause.
        domain.map(|_| self.await_pair(RECOVERY_TIMEOUT).ok_or(InjectError::NoPair)).transpose()?;
        match fault {
            Fault::Crash
            | Fault::Hang
            | Fault::DropRequest
            | Fault::Poison
            | Fault::Leak
            | Fault::PanicKernel
            | Fault::BitFlip => self.inject_into_component(fault),
            Fault::KillTender | Fault::StopTender | Fault::KillStandby => {
                self.inject_into_pair(fault)
            }
            Fault::SlowDisk => self.slow_disk(SLOW_DISK_DELAY, SLOW_DISK_DURATION),
        }
    }

    fn inject_into_component(&self, fault: Fault) -> Result<(), InjectError> {
        let shared = &self.shared;
        let number = shared.injection.get().wrapping_add(1);
        shared.injection_kind.set(fault as u8);
        shared.injection.set(number);
        self.handles().ring_bell();
        if !shared.await_that(RECOVERY_TIMEOUT, || shared.injection_done.get() == number) {
            // Withdrawn, so that it does not strike long after the operator has given up.
            shared.injection_kind.set(0u8);
            return Err(InjectError::NotRecovered);
        }
        if shared.injection_missed.get() == number { Err(InjectError::NoRequest) } else { Ok(()) }
    }

    fn inject_into_pair(&self, fault: Fault) -> Result<(), InjectError> {
        let [tender, standby] = self.await_pair(RECOVERY_TIMEOUT).ok_or(InjectError::NoPair)?;
        let recoveries = self.shared.records.count();
        let healed = if fault == Fault::KillStandby {
            standby.kill();
            standby.ends_within(RECOVERY_TIMEOUT) && self.await_pair(RECOVERY_TIMEOUT).is_some()
        } else {
            match fault {
                Fault::StopTender => tender.signal(Signal::STOP),
                _ => self.replace_tender(&tender, Cause::TenderDied, clock::now()),
            }
            self.await_successor(&tender, recoveries, RECOVERY_TIMEOUT)
                && self.await_pair(RECOVERY_TIMEOUT).is_some()
        };
        healed.then_some(()).ok_or(InjectError::NotRecovered)
    }

    pub(super) fn slow_disk(&self, delay: Duration, duration: Duration) -> Result<(), InjectError> {
        let Some(state) = &self.disk_state else { return Err(InjectError::NoDisk) };
        if self.handles().config.domain.as_ref().is_some_and(|domain| domain.vm.is_none()) {
            return Err(InjectError::NoDisk);
        }
        if delay.max(duration) > MAX_SLOWNESS {
            return Err(InjectError::TooSlow);
        }
        state.slow_disk_delay.set_time(delay);
        state.slow_disk_until.set_time(clock::now() + duration);
        Ok(())
    }

    pub(super) fn set_failpoint(&self, at: Failpoint, skip: u64) -> Result<(), InjectError> {
        self.await_pair(RECOVERY_TIMEOUT).ok_or(InjectError::NoPair)?;
        self.shared.failpoint_skips.set(skip);
        self.shared.failpoint.set(at as u8);
        Ok(())
    }
}
