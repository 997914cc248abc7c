//! Replacing the tender and its component under load.
//!
//! A rollout is a takeover by a standby of the new release. During its probation the next standby
//! is of the old release, so a rollback is a takeover too, and needs nobody's cooperation.

use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::Fd;
use bulkhead_host::locked;
use bulkhead_host::process::Process;
use bulkhead_recovery::Cause;

use super::children::PendingChild;
use super::release::{Binary, Release, Releases, read_image};
use super::status::recovery;
use super::{BackendError, Supervisor};
use crate::shared::control::Rollout;
use crate::shared::handles::Role;
use crate::shared::state::KEPT_RECORDS;

/// A slow disk can hold up the fence for this long.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_PROBATION: Duration = Duration::from_secs(3600);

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
}

/// The release on probation, if any.
#[derive(Default)]
pub struct Trial {
    pub release: Option<Release>,
    undone: bool,
}

impl Supervisor {
    pub(super) fn roll(&self, rollout: Rollout) -> Result<(), RolloutError> {
        if matches!(rollout, Rollout::Undo { .. }) && self.end_probation() {
            drop(locked(&self.rolling));
            return Ok(());
        }
        let _turn = self.rolling.try_lock().map_err(|_| RolloutError::Busy)?;
        let Releases { current, previous, previous_digest } = locked(&self.releases).clone();
        self.renew_spare()?;
        match rollout {
            Rollout::Restart => {
                // The last standby is not spent unless another can be made.
                drop(self.prepare_current()?);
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

    /// Returns whether there was one.
    fn end_probation(&self) -> bool {
        let mut trial = locked(&self.trial);
        trial.undone = trial.release.is_some();
        trial.undone
    }

    /// Lets the standby take over, and waits until it serves and has a standby of its own.
    fn hand_over(&self, cause: Cause) -> Result<(), RolloutError> {
        let [tender, _] = self.await_pair(TAKEOVER_TIMEOUT).ok_or(RolloutError::Stalled)?;
        let recoveries = self.shared.records.count();
        self.replace_tender(&tender, cause, clock::now());
        let whole = self.await_successor(&tender, recoveries, TAKEOVER_TIMEOUT)
            && self.await_pair(TAKEOVER_TIMEOUT).is_some();
        whole.then_some(()).ok_or(RolloutError::Stalled)
    }

    /// Needs neither a tender nor a standby of the present release, which may be the trouble.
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
            self.handles(),
            binary,
            image,
            Some(&current),
            current.revision + 1,
        )?;
        let (recoveries, old_tender) =
            (self.shared.records.count(), self.handles().roles.holder(Role::Tender));
        let candidate = self.replace_standby(child)?;
        *locked(&self.trial) = Trial { release: Some(release.clone()), undone: false };
        // With no tender, the takeover that is about to be counted is the old release's fault.
        let faults = self.shared.faults.get().saturating_add(old_tender.is_none().into());
        let started = old_tender.is_none_or(|old_tender| {
            self.replace_tender(&old_tender, Cause::Upgrade, clock::now());
            self.await_successor(&old_tender, recoveries, TAKEOVER_TIMEOUT)
        });
        let has_failed =
            || self.shared.faults.get() > faults || candidate.ends_within(Duration::ZERO);
        let failed =
            !started || self.await_that(probation, || has_failed() || locked(&self.trial).undone);

        let mut trial = locked(&self.trial);
        let failure = match (std::mem::take(&mut *trial).undone, failed) {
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
        drop(trial);
        self.roll_back(&candidate)?;
        Err(RolloutError::RolledBack(failure))
    }

    fn replace_standby(&self, child: PendingChild) -> Result<Process, BackendError> {
        let _crew = locked(&self.children);
        self.kill(Role::Standby);
        child.enlist()
    }

    fn commit(&self, releases: Releases) -> Result<(), BackendError> {
        let standby = self.prepare_standby(releases.clone())?;
        self.inherited.releases.store(&releases)?;
        *locked(&self.releases) = releases;
        // If this fails, the next standby comes from the new release all the same.
        let _ = self.replace_standby(standby);
        Ok(())
    }

    fn roll_back(&self, candidate: &Process) -> Result<(), RolloutError> {
        let [tender, _] = self.await_pair(TAKEOVER_TIMEOUT).ok_or(RolloutError::Stalled)?;
        if tender.pid() == candidate.pid() {
            return self.hand_over(Cause::Rollback);
        }
        // It has died, or has never left the standby's place.
        candidate.kill();
        Ok(())
    }

    fn first_fault_since(&self, recoveries: u64) -> String {
        /// A fault is counted when it is noticed, and recorded when the next generation answers.
        const RECORD_TIMEOUT: Duration = Duration::from_millis(500);
        let mut fault = None;
        self.shared.await_that(RECORD_TIMEOUT, || {
            let end = self.shared.records.count();
            let kept = recoveries.max(end.saturating_sub(KEPT_RECORDS))..end;
            fault = kept
                .filter_map(|index| recovery(&self.shared.record(index)?))
                .find(|recovery| recovery.cause.is_fault());
            fault.is_some()
        });
        fault.map_or("it did not stay up".into(), |fault| match fault.message {
            Some(message) => format!("{}: {message}", fault.cause),
            None => fault.cause.to_string(),
        })
    }

    /// A supervisor may die in the middle of a rollout. Its deputy goes back to the stored release.
    pub(super) fn abandon_rollout(&self) {
        let Ok(standby) = self.prepare_current().and_then(|child| self.replace_standby(child))
        else {
            return;
        };
        let tender = self
            .handles()
            .roles
            .holder(Role::Tender)
            .filter(|tender| tender.pid() != standby.pid());
        if let Some(tender) =
            tender.filter(|_| self.shared.revision.get() != locked(&self.releases).current.revision)
        {
            self.replace_tender(&tender, Cause::Rollback, clock::now());
        }
    }
}
