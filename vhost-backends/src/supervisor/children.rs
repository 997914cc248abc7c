//! Keeping a tender, a standby and a deputy alive.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_host::process::Process;
use bulkhead_host::{clock, describe, locked};
use bulkhead_recovery::Cause;

use super::backend::SupervisedBackend;
use super::error::BackendError;
use super::fs::SupervisedShare;
use super::release::{ReleaseStore, Releases};
use super::spares::Spares;
use super::spawn::PendingChild;
use super::state::SupervisorState;
use super::stop::StoppableLock;
use crate::shared::control::State;
use crate::shared::handles::Role;

/// How long a killed process gets to exit when the backend stops.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How many starts in a row make a crash loop. They count only if no request completes between them, and each is
/// within `QUIET_PERIOD` of the last.
const CRASH_LOOP_STARTS: u32 = 20;
const QUIET_PERIOD: Duration = Duration::from_secs(5);
/// The time between starts in a crash loop.
const BACKOFF: Duration = Duration::from_secs(1);

/// What one round of [`Children::fill_roles`] remembers for the next.
#[derive(Default)]
struct Restarts {
    /// Since when a standby has failed to take the place of a dead tender.
    vacant_since: Option<Duration>,
    last_start: Duration,
    completed_at_last_start: u64,
    starts_without_progress: u32,
}

impl Restarts {
    /// Whether a process may start now, in which case the start is counted. In a crash loop it must wait for
    /// `BACKOFF`.
    fn may_start(&mut self, completed: u64) -> bool {
        let since_last = clock::now() - self.last_start;
        if completed != self.completed_at_last_start || since_last > QUIET_PERIOD {
            self.starts_without_progress = 0;
        }
        if self.starts_without_progress >= CRASH_LOOP_STARTS && since_last < BACKOFF {
            return false;
        }
        self.last_start = clock::now();
        self.completed_at_last_start = completed;
        self.starts_without_progress += 1;
        true
    }
}

/// Starts and replaces the tender, the standby and the deputy.
pub struct Children {
    backend: Arc<SupervisedBackend>,
    /// What each new deputy is sent.
    deputy_state: Arc<SupervisorState>,
    releases: Arc<ReleaseStore>,
    spares: Arc<Spares>,
    share: Option<Arc<SupervisedShare>>,
    /// Held while a role is being filled.
    restarts: StoppableLock<Restarts>,
    /// Why the last attempt to start a process failed, until every role is filled.
    start_error: Mutex<Option<String>>,
}

impl Children {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        deputy_state: Arc<SupervisorState>,
        releases: Arc<ReleaseStore>,
        spares: Arc<Spares>,
        share: Option<Arc<SupervisedShare>>,
    ) -> Self {
        Self {
            backend,
            deputy_state,
            releases,
            spares,
            share,
            restarts: StoppableLock::default(),
            start_error: Mutex::default(),
        }
    }

    /// Like [`Self::fill_roles`], but keeps a failure for the status and the log.
    pub fn maintain(&self) -> bool {
        let filled = self.fill_roles();
        if !matches!(filled, Ok(false)) {
            *locked(&self.start_error) = filled.as_ref().err().map(|error| describe(error));
            self.backend.shared.announce();
        }
        matches!(filled, Ok(true))
    }

    pub fn start_error(&self) -> Option<String> {
        locked(&self.start_error).clone()
    }

    /// Starts a process for each empty role, and returns whether every role was filled already.
    pub fn fill_roles(&self) -> Result<bool, BackendError> {
        let SupervisedBackend { handles, shared } = &*self.backend;
        let mut restarts = self.restarts.lock()?;
        let [tender, standby, deputy] =
            [Role::Tender, Role::Standby, Role::Deputy].map(|role| handles.roles.pid(role));
        restarts.vacant_since = (tender.is_none() && standby.is_some())
            .then(|| restarts.vacant_since.unwrap_or_else(clock::now));
        let stuck_after = handles.config.policy.stuck_after;
        if restarts.vacant_since.take_if(|since| clock::now() > *since + stuck_after).is_some() {
            self.kill_standby();
        }
        if standby.is_some() && deputy.is_some() {
            return Ok(tender.is_some() && tender != standby);
        }
        if shared.state() == State::Stopped || !restarts.may_start(shared.completed.get()) {
            return Ok(false);
        }
        // A deputy that cannot start must not hold up the standby, so its error is returned last.
        let deputy_started = match deputy {
            Some(_) => Ok(()),
            None => PendingChild::start_deputy(&self.deputy_state),
        };
        if standby.is_none() {
            self.prepare_current()?.enlist()?;
        }
        shared.announce();
        deputy_started.map(|()| false)
    }

    /// Starts a tender of the committed release. It has no role yet.
    pub fn prepare_current(&self) -> Result<PendingChild, BackendError> {
        self.prepare_standby(self.releases.get())
    }

    /// Starts a tender of `releases.current`. It has no role yet.
    pub fn prepare_standby(&self, releases: Releases) -> Result<PendingChild, BackendError> {
        self.restarts.check()?;
        let Releases { current, previous, .. } = releases;
        let image = Some(current.readiness.image);
        let (child, _) = PendingChild::prepare(
            &self.backend.handles,
            current.binary,
            image,
            previous.as_ref(),
            current.revision,
        )?;
        Ok(child)
    }

    pub fn replace_standby(&self, child: PendingChild) -> Result<Process, BackendError> {
        let _restarts = self.restarts.lock()?;
        self.kill_standby();
        child.enlist()
    }

    fn kill_standby(&self) {
        if let Some(standby) = self.backend.handles.roles.holder(Role::Standby) {
            standby.kill();
        }
    }

    /// Refuses to fill any role from here on, and waits for a start that is under way.
    pub fn stop(&self) {
        self.restarts.stop();
    }

    /// Kills the deputy and the standby before the tender, so that nobody takes over.
    pub fn kill_all(&self) {
        let holders = [Role::Deputy, Role::Standby, Role::Tender]
            .map(|role| self.backend.handles.roles.holder(role));
        for child in holders.iter().flatten() {
            child.kill();
            child.ends_within(EXIT_TIMEOUT);
        }
    }

    /// Kills the tender, so that the standby takes over. A planned replacement is a kill too, so
    /// that it exercises the same path as a crash.
    pub fn replace_tender(&self, tender: &Process, cause: Cause, out_of_service_since: Duration) {
        if !cause.is_fault()
            && let Some(share) = &self.share
        {
            share.drain();
        }
        self.backend.shared.takeover_since.set_time(out_of_service_since);
        self.backend.shared.takeover_cause.set(cause as u8);
        tender.kill();
    }

    /// Waits until `tender` has lost its role and the count of recoveries has moved past `recoveries`.
    pub fn await_successor(&self, tender: &Process, recoveries: u64, timeout: Duration) -> bool {
        let has_left = || self.backend.handles.roles.pid(Role::Tender) != Some(tender.pid());
        self.backend
            .poll_until(timeout, || self.backend.shared.records.count() != recoveries && has_left())
    }

    /// Waits for a tender and a standby, and for a spare domain if one is kept.
    pub fn await_pair(&self, timeout: Duration) -> Option<[Process; 2]> {
        let mut pair = None;
        self.backend.poll_until(timeout, || {
            let [tender, standby] =
                [Role::Tender, Role::Standby].map(|role| self.backend.handles.roles.holder(role));
            pair = tender
                .zip(standby)
                .filter(|(tender, standby)| {
                    tender.pid() != standby.pid() && !self.spares.lacks_spare()
                })
                .map(Into::into);
            pair.is_some()
        });
        pair
    }
}
