//! Causing faults on an operator's request, and waiting for the recovery.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_recovery::{Cause, Failpoint};
use rustix::process::Signal;

use super::backend::SupervisedBackend;
use super::blk::SupervisedDisk;
use super::children::Children;
use super::stop::{StoppableLock, Stopping};
use crate::shared::control::{Fault, SLOW_DISK_DELAY, SLOW_DISK_DURATION};

const RECOVERY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_SLOWNESS: Duration = Duration::from_secs(3600);

/// Why a fault was not injected, or the backend did not recover from it.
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
    #[error(transparent)]
    Stopping(#[from] Stopping),
}

/// Injects faults, one at a time.
pub struct InjectionControl {
    backend: Arc<SupervisedBackend>,
    children: Arc<Children>,
    disk: Option<Arc<SupervisedDisk>>,
    /// Held from an injection until its recovery.
    injecting: StoppableLock,
}

impl InjectionControl {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        children: Arc<Children>,
        disk: Option<Arc<SupervisedDisk>>,
    ) -> Self {
        Self { backend, children, disk, injecting: StoppableLock::default() }
    }

    /// Refuses new injections.
    pub fn stop(&self) {
        self.injecting.stop_without_waiting();
    }

    /// Returns once the backend has recovered.
    pub fn inject(&self, fault: Fault) -> Result<(), InjectError> {
        if fault.can_damage_data() && !self.backend.handles.config.policy.allow_chaos {
            return Err(InjectError::NotAllowed(fault));
        }
        let domain = self.backend.handles.config.domain.as_ref();
        match (fault, domain.map(|domain| domain.vm.is_some())) {
            (Fault::Leak | Fault::BitFlip, Some(_)) | (Fault::PanicKernel, None | Some(false)) => {
                return Err(InjectError::NotForThis(fault));
            }
            _ => {}
        }
        let _injecting = self.injecting.lock()?;
        // Wait for a spare domain first, so that the stall is what a single fault would cause.
        if domain.is_some() {
            self.children.await_pair(RECOVERY_TIMEOUT).ok_or(InjectError::NoPair)?;
        }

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
        let shared = &self.backend.shared;
        let number = shared.injection.get().wrapping_add(1);
        shared.injection_kind.set(fault as u8);
        shared.injection.set(number);
        self.backend.handles.ring_bell();
        if !shared.await_that(RECOVERY_TIMEOUT, || shared.injection_done.get() == number) {
            // Withdraw the fault, so that it does not strike long after the operator has given up.
            shared.injection_kind.set(0u8);
            return Err(InjectError::NotRecovered);
        }
        if shared.injection_missed.get() == number { Err(InjectError::NoRequest) } else { Ok(()) }
    }

    fn inject_into_pair(&self, fault: Fault) -> Result<(), InjectError> {
        let [tender, standby] =
            self.children.await_pair(RECOVERY_TIMEOUT).ok_or(InjectError::NoPair)?;
        let recoveries = self.backend.shared.records.count();
        let has_recovered = if fault == Fault::KillStandby {
            standby.kill();
            standby.ends_within(RECOVERY_TIMEOUT)
                && self.children.await_pair(RECOVERY_TIMEOUT).is_some()
        } else {
            match fault {
                Fault::StopTender => tender.signal(Signal::STOP),
                _ => self.children.replace_tender(&tender, Cause::TenderDied, clock::now()),
            }
            self.children.await_successor(&tender, recoveries, RECOVERY_TIMEOUT)
                && self.children.await_pair(RECOVERY_TIMEOUT).is_some()
        };
        has_recovered.then_some(()).ok_or(InjectError::NotRecovered)
    }

    pub fn slow_disk(&self, delay: Duration, duration: Duration) -> Result<(), InjectError> {
        let disk =
            self.disk.as_ref().filter(|disk| !disk.bypasses_tender()).ok_or(InjectError::NoDisk)?;

        if delay.max(duration) > MAX_SLOWNESS {
            return Err(InjectError::TooSlow);
        }
        disk.slow_down(delay, duration);

        Ok(())
    }

    pub fn clear_failpoint(&self) {
        self.backend.shared.failpoint.set(0u8);
    }

    pub fn set_failpoint(&self, at: Failpoint, skip: u64) -> Result<(), InjectError> {
        self.children.await_pair(RECOVERY_TIMEOUT).ok_or(InjectError::NoPair)?;
        self.backend.shared.failpoint_skips.set(skip);
        self.backend.shared.failpoint.set(at as u8);
        Ok(())
    }
}
