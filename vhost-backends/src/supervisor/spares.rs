//! Starting a Linux component's domains: ahead of need if a spare is kept, and otherwise when the
//! tender asks.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_host::process::Process;
use bulkhead_host::sandbox::confine::Account;
use bulkhead_host::{clock, describe, locked};
use bulkhead_linux_abi::offer::Offer;
use bulkhead_vmms::domain::{DomainSnapshot, remove_scratch};

use super::backend::SupervisedBackend;
use super::error::BackendError;
use super::spawn::PendingChild;
use super::stop::StoppableLock;
use crate::domain::runner::{self, Ready, RunnerInit};
use crate::domain::{DomainHandles, SharedDomain, Spare};
use crate::handles::BackendHandles;
use crate::shared::config::Keep;
use crate::shared::control::{DomainStatus, State};

const RECHECK: Duration = Duration::from_millis(250);
const BACKOFF: Duration = Duration::from_secs(1);
/// The pause before a new spare is started, since a recovery needs the processor first.
const RECOVERY_GRACE: Duration = Duration::from_millis(100);

/// What one start leaves for the next, and for the status.
#[derive(Clone, Default)]
pub struct StartHistory {
    snapshot: Option<DomainSnapshot>,
    /// What the last domain was started from.
    origin: Option<Keep>,
    /// Why a snapshot could not be made or used.
    snapshot_error: Option<String>,
    /// Why the last start failed.
    failure: Option<String>,
    /// The runner of a start that is under way.
    starting: Option<Process>,
    /// The runner and the pid of the last spare. A tender can write to the descriptor slot, so
    /// they are not read from there.
    spare: Option<(Process, i32)>,
}

/// Starts the backend's first domain, if its component is a Linux one.
pub fn start_first_domain(
    handles: &BackendHandles,
    account: Option<Account>,
) -> Result<(Offer, StartHistory), BackendError> {
    let history = Mutex::default();
    let offer = start_domain(handles, account, &history)?;
    let history = locked(&history).clone();
    Ok((offer, history))
}

/// Starts a domain and puts it in the descriptor slot, in place of any that is there. Returns its engine's offer.
fn start_domain(
    handles: &BackendHandles,
    account: Option<Account>,
    history: &Mutex<StartHistory>,
) -> Result<Offer, BackendError> {
    let Some((domains, domain)) = handles.domain.as_ref().zip(handles.config.domain.clone()) else {
        return Ok(Offer::default());
    };
    let runner_init = RunnerInit {
        config: handles.config.clone(),
        domain,
        account,
        disk: handles.disk.clone(),
        fence: domains.journal.clone(),
        offer: domains.offer.clone(),
        snapshot: locked(history).snapshot.clone(),
    };
    let started = PendingChild::start_runner(handles, &runner_init, |runner| {
        locked(history).starting = runner
    });
    let (ready, runner, runner_socket) = started.inspect_err(|_| {
        let scratch = runner_init
            .domain
            .vm
            .as_ref()
            .map_or(Path::new(runner::HOST_SCRATCH), |vm| &vm.snapshots);
        if let Some(runner) = locked(history).starting.take() {
            remove_scratch(scratch, runner.pid());
        }
    })?;
    let Ready { channels, pid, offer, snapshot, origin, snapshot_error } = ready;
    if let Some(snapshot_error) = &snapshot_error {
        tracing::warn!(
            "{snapshot_error}; the domain started {}",
            if origin == Keep::Nothing { "cold" } else { "from an earlier one" }
        );
    }
    let snapshot_bytes = snapshot.as_ref().map_or(0, |snapshot| snapshot.bytes);
    let spare = Some((runner.clone(), pid));
    domains.spares.discard();
    // The lock is taken first, so that no status shows this spare with the history of the one before.
    let mut history = locked(history);
    domains.spares.put(&Spare { channels, runner_socket, runner, pid, snapshot_bytes })?;
    let snapshot_error = snapshot_error.or(history.snapshot_error.take());
    *history = StartHistory {
        snapshot,
        origin: Some(origin),
        snapshot_error,
        failure: None,
        starting: None,
        spare,
    };
    Ok(offer)
}

/// Starts the domains of a Linux component. For a sealed component it does nothing.
pub struct Spares {
    backend: Arc<SupervisedBackend>,
    /// The user that domains run as.
    account: Option<Account>,
    state: Option<SharedDomain>,
    /// Held while a domain starts.
    starting: StoppableLock,
    history: Mutex<StartHistory>,
}

impl Spares {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        account: Option<Account>,
        history: StartHistory,
    ) -> io::Result<Self> {
        let state = backend.handles.domain.as_ref().map(DomainHandles::state).transpose()?;
        Ok(Self {
            backend,
            account,
            state,
            starting: StoppableLock::default(),
            history: Mutex::new(history),
        })
    }

    /// The pid of a spare that is alive and unclaimed. A deputy that has taken over knows of no spare, and so
    /// starts a new one.
    fn spare_pid(&self) -> Option<i32> {
        let is_unclaimed = !self.backend.handles.domain.as_ref()?.spares.is_empty();
        let (runner, pid) = locked(&self.history).spare.clone()?;
        (is_unclaimed && !runner.ends_within(Duration::ZERO)).then_some(pid)
    }

    /// Starts a domain whenever one is needed, until the backend stops. Runs on its own thread.
    pub fn run(&self) {
        let Some((domains, config)) =
            self.backend.handles.domain.as_ref().zip(self.backend.handles.config.domain.as_ref())
        else {
            return;
        };
        let Some(state) = &self.state else { return };
        let shared = &self.backend.shared;
        let mut needed_since = None;
        loop {
            let lacks_one = self.spare_pid().is_none();
            needed_since = (lacks_one && config.keep == Keep::Spare)
                .then(|| needed_since.unwrap_or_else(clock::now));
            let usual = if config.vm.is_some() { RECOVERY_GRACE } else { RECOVERY_GRACE / 10 };
            let grace = if shared.state() == State::Serving { usual } else { BACKOFF };
            if lacks_one && state.wants_domain.is_set()
                || needed_since.is_some_and(|since| clock::now() >= since + grace)
            {
                match self.renew() {
                    Ok(()) => {}
                    Err(BackendError::Stopping(_)) => return,
                    Err(_) => std::thread::sleep(BACKOFF),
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

    /// Replaces the spare by a domain with the image and the engine that are installed now.
    pub fn renew(&self) -> Result<(), BackendError> {
        let _starting = self.starting.lock()?;
        let started = start_domain(&self.backend.handles, self.account, &self.history).map(drop);
        if let Err(error) = &started
            && locked(&self.history).failure.replace(describe(error)) != Some(describe(error))
        {
            tracing::warn!("no domain can start: {}", describe(error));
        }
        if let Some(state) = &self.state {
            state.lacks_domain.set(started.is_err());
        }
        self.backend.shared.announce();
        started
    }

    /// Whether a spare should be kept and none is ready.
    pub fn lacks_spare(&self) -> bool {
        let is_kept = self
            .backend
            .handles
            .config
            .domain
            .as_ref()
            .is_some_and(|domain| domain.keep == Keep::Spare);
        is_kept && self.spare_pid().is_none()
    }

    /// Kills a domain that is starting, discards the spare, and refuses to start another.
    pub fn stop(&self) {
        self.starting.stop_interrupting(|| {
            if let Some(runner) = &locked(&self.history).starting {
                runner.kill();
            }
        });
        if let Some(domains) = &self.backend.handles.domain {
            domains.spares.discard();
        }
    }

    pub fn status(&self) -> Option<DomainStatus> {
        let config = self.backend.handles.config.domain.as_ref()?;
        let spare_pid = self.spare_pid();
        let history = locked(&self.history).clone();

        Some(DomainStatus {
            engine: config.engine,
            vmm: config.vm.as_ref().map(|vm| vm.vmm),
            volume: self
                .backend
                .handles
                .config
                .service
                .virtiofsd()
                .filter(|_| config.vm.is_some())
                .map(|files| files.source.clone()),
            keep: config.keep,
            spare_pid,
            started_from: history.origin,
            snapshot_error: history.snapshot_error,
            start_error: history.failure,
            waits_for: self.state.as_ref()?.domain_waits.last(),
        })
    }
}
