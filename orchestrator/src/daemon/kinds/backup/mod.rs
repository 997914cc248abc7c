//! A backup's pass has a worker make it, and lasts for as long as that takes. Deleting a backup deletes its record in
//! the repository.

mod job;
pub mod stored;
pub mod subject;

use std::time::{Duration, Instant};

use bulkhead_proto::{
    BackupSpec, BackupStatus, ConditionType, Invalid, Object, Phase, RepositoryStatus, Severity,
};
use bulkhead_repository::{Job, ListedBackup, Location, Reason, Report, run_job};
use prost::Message;

use super::controller::{Admission, Controller};
use super::repository;
use crate::daemon::conditions::{Unmet, percent};
use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::store::{StoreError, StoreState};
use crate::daemon::timers::{HEARTBEAT, IDLE_HEARTBEAT};

/// A backup fails for good after this many tries have. With the pauses between them, they span half a minute.
const MAX_FAILURES: u32 = 6;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const DELETION_RETRY: Duration = Duration::from_secs(5);
const WAITING_FOR_REPOSITORY: &str = "WaitingForRepository";
const QUEUED: &str = "Queued";

/// The controller of backups.
pub struct Backups;

impl Controller for Backups {
    fn complete(
        &self,
        _: &Daemon,
        _: &StoreState,
        new: &mut Object,
        old: Option<&Object>,
    ) -> Result<(), Invalid> {
        let schedule = old.map(|old| old.spec::<BackupSpec>().schedule).unwrap_or_default();
        new.spec = BackupSpec { schedule, ..new.spec() }.encode_to_vec();
        Ok(())
    }

    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        match admission.old {
            Some(_) => Err(Invalid::new("spec", "cannot change; make another backup")),
            None => subject::check(admission, &admission.new.spec()),
        }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let before: BackupStatus = pass.object.status();
        if before.stored || pass.object.phase() == Some(Phase::Failed) {
            return Ok(None);
        }
        let generation = pass.object.meta().generation;
        if let pause @ 1.. = pass.timers.backoff(generation).as_millis() {
            return Ok(Some(Duration::from_millis(pause as u64 + 1)));
        }
        let why = match make(pass) {
            Ok(listed) => return Ok(report_stored(pass, &listed).map(|()| None)?),
            Err(_) if !pass.is_current() => return Ok(Some(Duration::ZERO)),
            Err(why) => why,
        };
        let waits =
            [QUEUED, WAITING_FOR_REPOSITORY, job::WAITING_FOR_VOLUME, Reason::VolumeBusy.into()];
        let is_waiting = waits.contains(&why.0);
        let failures = before.failures + u32::from(!is_waiting);
        let is_hopeless = [Reason::NameTaken.into(), "NoVolume", "NotGranted"].contains(&why.0);
        let has_failed = is_hopeless || failures >= MAX_FAILURES;
        if !is_waiting {
            pass.timers.start(generation);
            // The repository's status should show its trouble too.
            pass.daemon
                .repository_jobs
                .forget_listing(&pass.object.spec::<BackupSpec>().repository);
            pass.derive_event(Severity::Warning, why.0, why.1.clone(), 1);
        }
        let pause = if why.0 == QUEUED { IDLE_HEARTBEAT / 2 } else { HEARTBEAT / 4 };
        let phase = if has_failed { Phase::Failed } else { Phase::Pending };
        let common = pass.common(phase, &[(ConditionType::Ready, Err(why))]);
        pass.report(&common, &BackupStatus { failures, ..Default::default() })?;
        Ok((!has_failed).then_some(pause))
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let daemon = pass.daemon;
        // A rollback to this backup has yet to record that it needs it.
        if daemon.busy.is_busy(&pass.key) {
            return Ok(Some(HEARTBEAT));
        }
        let key = repository::key(&pass.object.spec::<BackupSpec>().repository);
        let Some(repository) = daemon.store.get(&key) else { return Ok(None) };
        let status: BackupStatus = pass.object.status();
        // A worker may have stored the record just before it was cancelled.
        let id =
            if status.stored { status.id.clone() } else { job::record_id(daemon, &pass.object) };
        let job = Job::Delete(stored::name_of(&pass.key), id);
        match run_job(&Location::of(&repository), job, |_| true) {
            Err(failure) if status.stored => {
                let ready = Err(repository::unmet(failure));
                let common = pass.common(Phase::Terminating, &[(ConditionType::Ready, ready)]);
                pass.report(
                    &common,
                    &BackupStatus { phase: String::new(), conditions: Vec::new(), ..status },
                )?;
                Ok(Some(DELETION_RETRY))
            }
            _ => {
                daemon.repository_jobs.forget_listing(&key.name);
                Ok(None)
            }
        }
    }
}

/// Tries once to make the backup.
fn make(pass: &mut Pass) -> Result<ListedBackup, Unmet> {
    let daemon = pass.daemon;
    let name = pass.object.spec::<BackupSpec>().repository;
    let repository =
        daemon.store.read(|state| repository::granted(state, &name, &pass.key.namespace));
    let repository = repository.map_err(|problem| ("NotGranted", problem))?;
    if repository.status::<RepositoryStatus>().id.is_empty() {
        return Err(match repository.condition(ConditionType::Ready) {
            Some(ready) => (Reason::RepositoryUnavailable.into(), ready.message),
            None => (WAITING_FOR_REPOSITORY, format!("{} is not ready", repository.key())),
        });
    }
    let subject = subject::key(&pass.key.namespace, &pass.object.spec());
    let waiter = (pass.object.meta().created_version, &pass.key);
    let permit = daemon.repository_jobs.permit(&daemon.store.queue, &subject, Some(waiter));
    let _permit = permit.ok_or((QUEUED, "it waits for other backups to end".into()))?;
    let job = job::prepare(daemon, &pass.object)?;
    let mut listed = None;
    let mut counts = (0, 0);
    let mut reported_at = Instant::now();
    let hear = |report| {
        match report {
            Some(Report::Found(backup)) => listed = Some(*backup),
            Some(Report::Reading { read_bytes, planned_bytes }) => {
                counts = (read_bytes, planned_bytes)
            }
            _ => {}
        }
        if reported_at.elapsed() > PROGRESS_INTERVAL {
            // Progress that cannot be reported is no reason to give up.
            let _ = report_progress(pass, counts);
            reported_at = Instant::now();
        }
        pass.is_current()
    };
    run_job(&Location::of(&repository), Job::Back(job.into()), hear).map_err(repository::unmet)?;
    let status = BackupStatus { read_bytes: counts.0, ..pass.object.status() };
    pass.object = Object { status: status.encode_to_vec(), ..Object::clone(&pass.object) }.into();
    listed.ok_or((Reason::WorkerFailed.into(), "the worker has reported no backup".into()))
}

fn report_progress(
    pass: &mut Pass,
    (read_bytes, planned_bytes): (u64, u64),
) -> Result<bool, StoreError> {
    let copying = Err(("Copying", "it is being copied to the repository".into()));
    let own = BackupStatus {
        progress: percent(read_bytes, planned_bytes),
        read_bytes,
        planned_bytes,
        failures: pass.object.status::<BackupStatus>().failures,
        ..Default::default()
    };
    pass.report(&pass.common(Phase::Pending, &[(ConditionType::Ready, copying)]), &own)
}

fn report_stored(pass: &mut Pass, listed: &ListedBackup) -> Result<(), StoreError> {
    let was_there = listed.record.id != job::record_id(pass.daemon, &pass.object);
    pass.store_status(stored::status(&pass.object, listed, was_there)).map(drop)
}
