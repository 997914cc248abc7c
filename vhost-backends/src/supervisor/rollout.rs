//! Replacing the tender and its component under load.
//!
//! A rollout is a takeover by a standby of the new release. During its probation the next standby
//! is of the old release, so a rollback is a takeover too, and needs nobody's cooperation.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_host::process::Process;
use bulkhead_host::{clock, locked};
use bulkhead_recovery::Cause;

use super::backend::SupervisedBackend;
use super::children::Children;
use super::error::BackendError;
use super::recoveries::recoveries;
use super::release::{Binary, Release, ReleaseStore, Releases, read_image};
use super::spares::Spares;
use super::spawn::PendingChild;
use super::stop::{StoppableLock, Stopping};
use crate::shared::control::{ReleaseStatus, Rollout};
use crate::shared::handles::Role;

/// How long to wait for a takeover. It is long because a slow disk can hold up the fence.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_PROBATION: Duration = Duration::from_secs(3600);

/// Why a rollout was refused or did not last.
#[derive(Debug, thiserror::Error)]
pub enum RolloutError {
    #[error("another rollout is under way")]
    Busy,
    #[error("there is no earlier revision to go back to")]
    NothingToUndo,
    #[error("the earlier revision's binary has been overwritten")]
    Overwritten,
    #[error("a probation can last an hour at most")]
    LongProbation,
    #[error("the new release was refused, and nothing has changed")]
    Refused(#[from] BackendError),
    #[error("the new release failed ({0}), and was rolled back")]
    RolledBack(String),
    #[error("there is no new tender and standby after two minutes; see the status")]
    Stalled,
    #[error(transparent)]
    Stopping(#[from] Stopping),
}

/// The release on probation, if any.
#[derive(Default)]
struct Probation {
    release: Option<Release>,
    /// An operator has asked to undo the release.
    undone: bool,
}

/// Carries out restarts, upgrades and undos, one at a time.
pub struct Rollouts {
    backend: Arc<SupervisedBackend>,
    children: Arc<Children>,
    releases: Arc<ReleaseStore>,
    spares: Arc<Spares>,
    /// Held for the whole of a rollout.
    rolling: StoppableLock,
    probation: Mutex<Probation>,
}

impl Rollouts {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        children: Arc<Children>,
        releases: Arc<ReleaseStore>,
        spares: Arc<Spares>,
    ) -> Self {
        Self {
            backend,
            children,
            releases,
            spares,
            rolling: StoppableLock::default(),
            probation: Mutex::default(),
        }
    }

    /// Refuses new rollouts. One that is under way is not waited for, since a probation can be long.
    pub fn stop(&self) {
        self.rolling.stop_without_waiting();
    }

    /// The release on probation, or else the committed one.
    pub fn status(&self) -> ReleaseStatus {
        let candidate = locked(&self.probation).release.clone();
        let on_probation = candidate.is_some();
        let release = candidate.unwrap_or_else(|| self.releases.get().current);
        ReleaseStatus {
            revision: release.revision,
            version: release.readiness.version,
            image_sha256: release.readiness.image_digest,
            on_probation,
            on_previous_image: self.backend.shared.on_previous_image.is_set(),
        }
    }

    /// Returns once the rollout is over, probation included.
    pub fn roll(&self, rollout: Rollout) -> Result<(), RolloutError> {
        if matches!(rollout, Rollout::Undo { .. }) && self.end_probation() {
            // The thread of the upgrade rolls back. Wait for it.
            drop(self.rolling.lock()?);
            return Ok(());
        }
        let _rolling = self.rolling.try_lock()?.ok_or(RolloutError::Busy)?;
        let Releases { current, previous, previous_digest } = self.releases.get();
        self.spares.renew()?;
        match rollout {
            Rollout::Restart => {
                // Start a trial tender and discard it. The standby is used up only if a replacement can be started.
                drop(self.children.prepare_current()?);
                self.hand_over(Cause::Restart)
            }
            Rollout::Upgrade { binary, image, probation } => {
                let binary = binary
                    .map_or_else(|| Ok(current.binary.clone()), |path| Binary::open(&path))?;
                self.upgrade(
                    current,
                    binary,
                    image.as_deref().map(read_image).transpose()?,
                    probation,
                )
            }
            Rollout::Undo { probation } => {
                let Release { binary, readiness, .. } =
                    previous.ok_or(RolloutError::NothingToUndo)?;
                if binary.digest().map_err(BackendError::from)? != previous_digest {
                    return Err(RolloutError::Overwritten);
                }
                self.upgrade(current, binary, Some(readiness.image), probation)
            }
        }
    }

    /// Marks the release on probation as undone, and returns whether there was such a release.
    fn end_probation(&self) -> bool {
        let mut state = locked(&self.probation);
        state.undone = state.release.is_some();
        state.undone
    }

    /// Lets the standby take over, and waits until it serves and has a standby of its own.
    fn hand_over(&self, cause: Cause) -> Result<(), RolloutError> {
        let [tender, _] =
            self.children.await_pair(TAKEOVER_TIMEOUT).ok_or(RolloutError::Stalled)?;
        let recoveries = self.backend.shared.records.count();
        self.children.replace_tender(&tender, cause, clock::now());
        let has_recovered = self.children.await_successor(&tender, recoveries, TAKEOVER_TIMEOUT)
            && self.children.await_pair(TAKEOVER_TIMEOUT).is_some();
        has_recovered.then_some(()).ok_or(RolloutError::Stalled)
    }

    /// Moves to a new release, and commits it after the probation or else rolls back. This needs neither a tender
    /// nor a standby of the present release, since that release may be broken.
    fn upgrade(
        &self,
        current: Release,
        binary: Binary,
        image: Option<Fd>,
        probation: Duration,
    ) -> Result<(), RolloutError> {
        if probation > MAX_PROBATION {
            return Err(RolloutError::LongProbation);
        }
        let previous_digest = current.binary.digest().map_err(BackendError::from)?;
        let (child, release) = PendingChild::prepare(
            &self.backend.handles,
            binary,
            image,
            Some(&current),
            current.revision + 1,
        )?;
        let recoveries = self.backend.shared.records.count();
        let old_tender = self.backend.handles.roles.holder(Role::Tender);
        let candidate = self.children.replace_standby(child)?;
        *locked(&self.probation) = Probation { release: Some(release.clone()), undone: false };
        // If there is no tender, the coming takeover will be counted as a fault. That fault is the old release's,
        // so do not hold it against the new release.
        let faults = self.backend.shared.faults.get().saturating_add(old_tender.is_none().into());
        let started = old_tender.is_none_or(|old_tender| {
            self.children.replace_tender(&old_tender, Cause::Upgrade, clock::now());
            self.children.await_successor(&old_tender, recoveries, TAKEOVER_TIMEOUT)
        });
        let has_failed =
            || self.backend.shared.faults.get() > faults || candidate.ends_within(Duration::ZERO);
        let failed = !started
            || self
                .backend
                .poll_until(probation, || has_failed() || locked(&self.probation).undone);

        let mut state = locked(&self.probation);
        let failure = match (std::mem::take(&mut *state).undone, failed) {
            (true, _) => "it was undone".into(),
            (false, true) => self.first_fault_since(recoveries),
            (false, false) => match self.commit(Releases {
                current: release,
                previous: Some(current),
                previous_digest,
            }) {
                Ok(()) => return Ok(()),
                Err(error) => bulkhead_host::describe(&error),
            },
        };
        drop(state);
        self.roll_back(&candidate)?;
        Err(RolloutError::RolledBack(failure))
    }

    fn commit(&self, releases: Releases) -> Result<(), BackendError> {
        let standby = self.children.prepare_standby(releases.clone())?;
        self.releases.commit(releases)?;
        // If this fails, the next standby comes from the new release all the same.
        let _ = self.children.replace_standby(standby);
        Ok(())
    }

    fn roll_back(&self, candidate: &Process) -> Result<(), RolloutError> {
        let [tender, _] =
            self.children.await_pair(TAKEOVER_TIMEOUT).ok_or(RolloutError::Stalled)?;
        if tender.pid() == candidate.pid() {
            return self.hand_over(Cause::Rollback);
        }
        // The candidate has died, or is still the standby.
        candidate.kill();
        Ok(())
    }

    fn first_fault_since(&self, first: u64) -> String {
        /// How long to wait for a fault's record. A fault is counted when it is noticed, but recorded only when the
        /// next generation answers.
        const RECORD_TIMEOUT: Duration = Duration::from_millis(500);
        let mut fault = None;
        self.backend.shared.await_that(RECORD_TIMEOUT, || {
            let end = self.backend.shared.records.count();
            fault = recoveries(&self.backend.shared, first..end)
                .find(|recovery| recovery.cause.is_fault());
            fault.is_some()
        });
        fault.map_or("it did not stay up".into(), |fault| match fault.message {
            Some(message) => format!("{}: {message}", fault.cause),
            None => fault.cause.to_string(),
        })
    }

    /// Goes back to the committed release. A deputy calls this as it takes over, since the supervisor may have died
    /// in the middle of a rollout.
    pub fn abandon(&self) {
        let Ok(standby) =
            self.children.prepare_current().and_then(|child| self.children.replace_standby(child))
        else {
            return;
        };
        let tender = self
            .backend
            .handles
            .roles
            .holder(Role::Tender)
            .filter(|tender| tender.pid() != standby.pid());
        if let Some(tender) = tender
            .filter(|_| self.backend.shared.revision.get() != self.releases.get().current.revision)
        {
            self.children.replace_tender(&tender, Cause::Rollback, clock::now());
        }
    }
}
