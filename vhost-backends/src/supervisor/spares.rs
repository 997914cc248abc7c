//! Starting a Linux component's domains: ahead of need if a spare is kept, and else when the tender asks.

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use bulkhead_host::process::Process;
use bulkhead_host::{clock, describe, locked};
use bulkhead_linux_abi::offer::Offer;
use bulkhead_vmms::domain::{DomainSnapshot, remove_scratch};

use super::children::PendingChild;
use super::users::Users;
use super::{BackendError, Supervisor};
use crate::domain::Spare;
use crate::domain::runner::{self, Ready, RunnerInit};
use crate::handles::BackendHandles;

use crate::shared::config::Keep;
use crate::shared::control::{DomainStatus, State};

const RECHECK: Duration = Duration::from_millis(250);
const BACKOFF: Duration = Duration::from_secs(1);
/// Starting a domain takes a processor that a recovery needs first.
const RECOVERY_GRACE: Duration = Duration::from_millis(100);

/// What one start leaves for the next, and for the status.
#[derive(Clone, Default)]
pub struct Lineage {
    snapshot: Option<DomainSnapshot>,
    origin: Option<Keep>,
    remark: Option<String>,
    failure: Option<String>,
    starting: Option<Process>,
    /// The runner and the pid of the last spare. A tender can write to the descriptor slot, so they are not read from there.
    spare: Option<(Process, i32)>,
}

/// Starts a domain and puts it in the descriptor slot, in place of any that is there. Returns its daemon's offer.
pub fn start_domain(
    handles: &BackendHandles,
    users: &Users,
    lineage: &Mutex<Lineage>,
) -> Result<Offer, BackendError> {
    let Some((domains, domain)) = handles.domain.as_ref().zip(handles.config.domain.clone()) else {
        return Ok(Offer::default());
    };
    let runner_init = RunnerInit {
        config: handles.config.clone(),
        domain,
        account: users.domain(),
        disk: handles.disk.clone(),
        fence: domains.journal.clone(),
        offer: domains.offer.clone(),
        snapshot: locked(lineage).snapshot.clone(),
    };
    let started = PendingChild::start_runner(handles, &runner_init, |runner| {
        locked(lineage).starting = runner
    });
    let (ready, runner, lifeline) = started.inspect_err(|_| {
        let scratch = runner_init
            .domain
            .vm
            .as_ref()
            .map_or(Path::new(runner::HOST_SCRATCH), |vm| &vm.snapshots);
        locked(lineage)
            .starting
            .take()
            .iter()
            .for_each(|runner| remove_scratch(scratch, runner.pid()));
    })?;
    let Ready { wiring, pid, offer, snapshot, origin, remark } = ready;
    if let Some(remark) = &remark {
        tracing::warn!(
            "{remark}; the domain started {}",
            if origin == Keep::Nothing { "cold" } else { "from an earlier one" }
        );
    }
    let snapshot_bytes = snapshot.as_ref().map_or(0, |snapshot| snapshot.bytes);
    let spare = Some((runner.clone(), pid));
    domains.spares.discard();
    domains.spares.put(&Spare { wiring, lifeline, runner, pid, snapshot_bytes })?;
    let remark = remark.or(locked(lineage).remark.take());
    *locked(lineage) =
        Lineage { snapshot, origin: Some(origin), remark, failure: None, starting: None, spare };
    Ok(offer)
}

impl Supervisor {
    /// Of a spare that is alive and unclaimed. A deputy knows of none, and so starts its own.
    fn spare_pid(&self) -> Option<i32> {
        let is_unclaimed = !self.handles().domain.as_ref()?.spares.is_empty();
        let (runner, pid) = locked(&self.lineage).spare.clone()?;
        (is_unclaimed && !runner.ends_within(Duration::ZERO)).then_some(pid)
    }

    pub(super) fn provide_domains(&self) {
        let Some((domains, config)) =
            self.handles().domain.as_ref().zip(self.handles().config.domain.as_ref())
        else {
            return;
        };
        let Some(state) = &self.domain_state else { return };
        let (shared, mut needed_since) = (&self.shared, None);
        loop {
            let lacks_one = self.spare_pid().is_none();
            needed_since = (lacks_one && config.keep == Keep::Spare)
                .then(|| needed_since.unwrap_or_else(clock::now));
            let usual = if config.vm.is_some() { RECOVERY_GRACE } else { RECOVERY_GRACE / 10 };
            let grace = if shared.state() == State::Serving { usual } else { BACKOFF };
            if lacks_one && state.wants_domain.is_set()
                || needed_since.is_some_and(|since| clock::now() >= since + grace)
            {
                if self.renew_spare().is_err() {
                    std::thread::sleep(BACKOFF);
                }
                needed_since = None;
                continue;
            }
            let timeout = needed_since.map_or(RECHECK, |_| usual / 4);
            shared.await_that(timeout, || {
                domains.spares.is_empty() && (state.wants_domain.is_set() || !lacks_one)
            });
        }
    }

    /// The new one has the image and the daemon that are installed now.
    pub(super) fn renew_spare(&self) -> Result<(), BackendError> {
        let _turn = locked(&self.starting_domain);
        let started = start_domain(self.handles(), &self.inherited.users, &self.lineage).map(drop);
        if let Err(error) = &started
            && locked(&self.lineage).failure.replace(describe(error)) != Some(describe(error))
        {
            tracing::warn!("no domain can start: {}", describe(error));
        }
        if let Some(state) = &self.domain_state {
            state.lacks_domain.set(started.is_err());
        }
        self.shared.announce();
        started
    }

    pub(super) fn lacks_spare(&self) -> bool {
        let is_kept =
            self.handles().config.domain.as_ref().is_some_and(|domain| domain.keep == Keep::Spare);
        is_kept && self.spare_pid().is_none()
    }

    /// For good.
    pub(super) fn dismiss_domains(&self) {
        while self.starting_domain.try_lock().map(std::mem::forget).is_err() {
            locked(&self.lineage).starting.iter().for_each(Process::kill);
            std::thread::sleep(Duration::from_millis(1));
        }
        self.handles().domain.iter().for_each(|domains| domains.spares.discard());
    }

    pub(super) fn domain_status(&self) -> Option<DomainStatus> {
        let (config, lineage) =
            (self.handles().config.domain.as_ref()?, locked(&self.lineage).clone());
        Some(DomainStatus {
            engine: config.engine,
            vmm: config.vm.as_ref().map(|vm| vm.vmm),
            volume: self
                .handles()
                .config
                .service
                .files()
                .filter(|_| config.vm.is_some())
                .map(|files| files.source.clone()),
            keep: config.keep,
            spare_pid: self.spare_pid(),
            started_from: lineage.origin,
            snapshot_error: lineage.remark,
            start_error: lineage.failure,
            waits_for: self.domain_state.as_ref()?.domain_waits.last(),
        })
    }
}
