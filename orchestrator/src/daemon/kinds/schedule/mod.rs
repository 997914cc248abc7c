//! A schedule makes Backup objects, and deletes its old ones. It keeps no state but those objects, whose names say when
//! and on which host each was begun.

mod retention;

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bulkhead_proto::{
    BackupScheduleSpec, BackupScheduleStatus, BackupSpec, ConditionType, Invalid, Key, Kind,
    Object, Phase, Severity, duration, rules, timestamp,
};

use super::backup::subject;
use super::controller::{Admission, Controller};
use super::namespace;
use crate::daemon::conditions::Unmet;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::store::{StoreError, StoreState, Transaction};
use crate::daemon::timers::{HEARTBEAT, IDLE_HEARTBEAT};
use crate::daemon::usage::QuotaUsage;

pub const LATE: &str = "Late";
/// After a backup has failed, another is begun this soon, if the next is not due earlier.
const RETRY_SECONDS: u64 = 300;
/// A backup is late once half its interval has passed since it was due, and at least this long.
const LEAST_GRACE_SECONDS: u64 = 60;
/// Backups that are dated further ahead were made while the clock was wrong. They are neither counted nor deleted.
const CLOCK_SLACK_SECONDS: u64 = 60;
const MAX_LISTED: usize = 100;

/// The controller of backup schedules.
pub struct Schedules;

fn seconds(typed: &str) -> u64 {
    duration::parse(typed).unwrap_or_default().as_secs()
}

fn spell(time: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time)).to_string()
}

/// The seconds since 1970 of a time in RFC 3339.
pub fn parse_time(time: &str) -> Option<u64> {
    Some(humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

fn backup_spec(schedule: &Object) -> BackupSpec {
    let BackupScheduleSpec { repository, volume, machine, .. } = schedule.spec();
    BackupSpec { repository, volume, machine, schedule: schedule.meta().name.clone() }
}

impl Controller for Schedules {
    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        if admission.by_tenant {
            rules::check_tenants_schedule(admission.new)?;
        }
        subject::check(admission, &backup_spec(admission.new))
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let schedule = Schedule {
            object: Arc::clone(&pass.object),
            spec: pass.object.spec(),
            name_start: format!("{:.41}-", pass.key.name),
            name_end: format!("-{:.4}", pass.daemon.authority.host_id()),
            now: now.as_secs(),
        };
        let (refusal, backups) = pass.daemon.store.record(|transaction| {
            let mut refusal = None;
            if !schedule.spec.suspend {
                schedule.prune(transaction);
                refusal = schedule.begin_if_due(transaction).err();
            }
            Ok::<_, StoreError>((refusal, schedule.backups(transaction)))
        })?;
        schedule.report(pass, &backups, refusal)?;
        let until_next = Duration::from_secs(schedule.slot_after(schedule.now)) - now;
        let is_busy = backups.iter().any(OwnBackup::is_under_way);
        Ok(Some(until_next.min(if is_busy { HEARTBEAT / 2 } else { IDLE_HEARTBEAT })))
    }
}

/// A backup that the schedule has begun on this host.
struct OwnBackup {
    begun: u64,
    object: Arc<Object>,
}

impl OwnBackup {
    fn is_in(&self, phase: Phase) -> bool {
        self.object.phase() == Some(phase) && !self.object.is_being_deleted()
    }

    fn is_under_way(&self) -> bool {
        self.object.phase().is_none_or(|phase| phase == Phase::Pending)
    }
}

/// One schedule at one time.
struct Schedule {
    object: Arc<Object>,
    spec: BackupScheduleSpec,
    /// What its backups' names have before and after their time.
    name_start: String,
    name_end: String,
    now: u64,
}

impl Schedule {
    fn every(&self) -> u64 {
        seconds(&self.spec.every).max(1)
    }

    fn slot_after(&self, time: u64) -> u64 {
        let offset = seconds(&self.spec.offset) % self.every();
        time + self.every() - (time + self.every() - offset) % self.every()
    }

    fn key_at(&self, time: u64) -> Key {
        let digits = spell(time).replace(['-', ':', 'Z'], "").replace('T', "-");
        let name = format!("{}{digits}{}", self.name_start, self.name_end);
        Key::new(Kind::Backup, &self.object.meta().namespace, &name)
    }

    fn time_of(&self, name: &str) -> Option<u64> {
        let digits = name.strip_prefix(&self.name_start)?.strip_suffix(&self.name_end)?;
        let parts = [0..4, 4..6, 6..8, 9..11, 11..13, 13..15].map(|range| digits.get(range));
        let [year, month, day, hour, minute, second] = parts.map(Option::unwrap_or_default);
        parse_time(&format!("{year}-{month}-{day}T{hour}:{minute}:{second}Z"))
    }

    /// Its backups, the newest first.
    fn backups(&self, state: &StoreState) -> Vec<OwnBackup> {
        let namespace = &self.object.meta().namespace;
        let first = Key::new(Kind::Backup, namespace, &self.name_start);
        let spec = backup_spec(&self.object);
        let mut backups: Vec<_> = (state.range(Kind::Backup, Some(namespace), Some(first)))
            .take_while(|(key, _)| key.name.starts_with(&self.name_start))
            .filter(|(_, backup)| backup.spec::<BackupSpec>() == spec)
            .filter_map(|(key, backup)| {
                Some(OwnBackup { begun: self.time_of(&key.name)?, object: Arc::clone(backup) })
            })
            .filter(|backup| backup.begun <= self.now + CLOCK_SLACK_SECONDS)
            .collect();
        backups.reverse();
        backups
    }

    /// Deletes the whole backups that are not kept, the damaged ones that are older than all of those that are, and the
    /// failed ones but for the latest try.
    fn prune(&self, transaction: &mut Transaction) {
        let backups = self.backups(transaction);
        let whole = backups.iter().filter(|backup| backup.is_in(Phase::Ready));
        let times = Vec::from_iter(whole.map(|backup| backup.begun));
        let flags = retention::kept(&times, self.spec.keep);
        let kept = Vec::from_iter(times.into_iter().zip(flags).filter(|it| it.1).map(|it| it.0));
        let latest_ended = backups.iter().position(|backup| !backup.is_under_way());
        for (index, backup) in backups.iter().enumerate() {
            let is_spent = backup.is_in(Phase::Ready) && !kept.contains(&backup.begun)
                || backup.is_in(Phase::Degraded) && kept.last() > Some(&backup.begun)
                || backup.is_in(Phase::Failed) && Some(index) != latest_ended;
            if is_spent && transaction.dependents(&backup.object.key()).next().is_none() {
                let mut spent = Object::clone(&backup.object);
                spent.meta_mut().deletion_timestamp = timestamp();
                transaction.put(spent);
            }
        }
    }

    fn begin_if_due(&self, transaction: &mut Transaction) -> Result<(), Unmet> {
        let is_due = self.backups(transaction).first().is_none_or(|last| {
            let retries = last.is_in(Phase::Failed) && self.now >= last.begun + RETRY_SECONDS;
            !last.is_under_way() && (retries || self.now >= self.slot_after(last.begun))
        });
        let key = self.key_at(self.now);
        if !is_due || transaction.get(&key).is_some() {
            return Ok(());
        }
        let backup = Object::new(&key, &backup_spec(&self.object));
        // A backup that takes the place of an old one may pass the quota until it is whole.
        let whole = self.backups(transaction).into_iter().filter(|it| it.is_in(Phase::Ready));
        let times = Vec::from_iter([self.now].into_iter().chain(whole.map(|it| it.begun)));
        let replaces = retention::kept(&times, self.spec.keep).contains(&false);
        let mut before = transaction.usage(&key.namespace);
        before.backups -= u64::from(replaces);
        let after = before.combine(QuotaUsage::of(&backup), u64::saturating_add);
        if let Some(namespace) = transaction.get(&Key::of_namespace(&key.namespace)) {
            namespace::check_quota(namespace, before, after)
                .map_err(|refusal| ("QuotaExceeded", refusal.problem))?;
        }
        transaction.put(backup);
        Ok(())
    }

    fn readiness(
        &self,
        backups: &[OwnBackup],
        refusal: Option<Unmet>,
    ) -> (Phase, Result<(), Unmet>) {
        let last_whole = backups.iter().find(|backup| backup.is_in(Phase::Ready));
        let due = match last_whole {
            Some(last) => self.slot_after(last.begun),
            None => parse_time(&self.object.meta().creation_timestamp).unwrap_or(self.now),
        };
        let latest_ended = backups.iter().find(|backup| !backup.is_under_way());
        let failure = latest_ended
            .filter(|it| it.is_in(Phase::Failed) || it.is_in(Phase::Degraded))
            .map(|failed| {
                let why = failed.object.condition(ConditionType::Ready).unwrap_or_default().message;
                ("BackupFailed", format!("{} has failed: {why}", failed.object.key()))
            });
        let is_late = self.now > due + LEAST_GRACE_SECONDS.max(self.every() / 2);
        let lateness = is_late
            .then(|| (LATE, format!("the backup that was due at {} is not whole", spell(due))));
        match refusal.or(failure).or(lateness) {
            _ if self.spec.suspend => (Phase::Ready, Ok(())),
            Some(why) => (Phase::Degraded, Err(why)),
            None if last_whole.is_some() => (Phase::Ready, Ok(())),
            None => (Phase::Pending, Err(("NoBackup", "its first backup is under way".into()))),
        }
    }

    fn report(
        &self,
        pass: &mut Pass,
        backups: &[OwnBackup],
        refusal: Option<Unmet>,
    ) -> Result<(), StoreError> {
        let (phase, ready) = self.readiness(backups, refusal);
        if let Err((reason, message)) = &ready
            && phase == Phase::Degraded
            && *reason != self.object.unready_reason()
        {
            pass.derive_event(Severity::Warning, reason, message.clone(), 1);
        }
        let whole = Vec::from_iter(backups.iter().filter(|backup| backup.is_in(Phase::Ready)));
        let name = |backup: &&OwnBackup| backup.object.meta().name.clone();
        let own = BackupScheduleStatus {
            last_backup: whole.first().map(name).unwrap_or_default(),
            last_time: whole.first().map(|last| spell(last.begun)).unwrap_or_default(),
            next_time: if self.spec.suspend {
                String::new()
            } else {
                spell(self.slot_after(self.now))
            },
            backups: whole.iter().take(MAX_LISTED).map(name).collect(),
            ..Default::default()
        };
        pass.report(&pass.common(phase, &[(ConditionType::Ready, ready)]), &own).map(drop)
    }
}
