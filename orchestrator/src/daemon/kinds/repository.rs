//! A repository's pass mirrors the backups that it has as Backup objects, and frees the chunks of deleted ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::{
    BackupSpec, BackupStatus, ConditionType, DEFAULT_NAMESPACE, Invalid, Key, Kind, Object, Phase,
    RepositorySpec, RepositoryStatus, quoted, rules,
};
use bulkhead_repository::{BackupName, Failure, Job, ListedBackup, Location, Report, run_job};

use super::backup::stored;
use super::controller::{Admission, Controller, check_file};
use super::host_paths::check_not_deletable;
use super::volume::restore::is_abandoned;
use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::repository_jobs::ListingScope;
use crate::daemon::store::{StoreError, StoreState, Transaction};
use crate::daemon::timers::HEARTBEAT;

/// How soon another host's backups are seen.
const LISTING_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const EVERY_NAMESPACE: &str = "*";

/// The controller of repositories.
pub struct Repositories;

pub fn key(name: &str) -> Key {
    Key::new(Kind::Repository, "", name)
}

pub fn unmet(failure: Failure) -> Unmet {
    (failure.reason.into(), failure.message)
}

fn grants(spec: &RepositorySpec, namespace: &str) -> bool {
    spec.namespaces.iter().any(|granted| [EVERY_NAMESPACE, namespace].contains(&granted.as_str()))
        || spec.namespaces.is_empty() && namespace == DEFAULT_NAMESPACE
}

/// The repository, if this namespace may use it.
pub fn granted(state: &StoreState, name: &str, namespace: &str) -> Result<Arc<Object>, String> {
    let key = key(name);
    match state.get(&key) {
        None => Err(format!("there is no {key}")),
        Some(found) if grants(&found.spec(), namespace) => Ok(Arc::clone(found)),
        Some(_) => Err(format!("{key} is not granted to the namespace {namespace}")),
    }
}

/// The Backup objects that stand for what the repository has.
fn stored_in<'a>(state: &'a StoreState, name: &'a str) -> impl Iterator<Item = &'a Arc<Object>> {
    state.range(Kind::Backup, None, None).map(|(_, backup)| backup).filter(move |backup| {
        backup.spec::<BackupSpec>().repository == name && backup.status::<BackupStatus>().stored
    })
}

/// A volume that is being restored from the repository.
fn reader(state: &StoreState, name: &str) -> Option<Key> {
    stored_in(state, name).find_map(|backup| state.dependents(&backup.key()).next().cloned())
}

impl Controller for Repositories {
    fn admit(&self, Admission { daemon, state, key, new, .. }: &Admission) -> Result<(), Invalid> {
        let spec: RepositorySpec = new.spec();
        let is_namespace = |name: &&String| rules::is_name(name) || *name == EVERY_NAMESPACE;
        if let Some(other) = spec.namespaces.iter().find(|name| !is_namespace(name)) {
            let problem = format!("{} is neither a name nor \"*\"", quoted(other));
            return Err(Invalid::new("spec.namespaces", problem));
        }
        match (&spec.s3, spec.path.as_str()) {
            (Some(s3), "") => {
                Location::check(s3)?;
                let field = "spec.s3.credentialsFile";
                check_file(field, &s3.credentials_file, |kind| kind.is_file(), "a regular file")
            }
            (None, "") | (Some(_), _) => Err(Invalid::new("spec", "must have either a path or s3")),
            (None, path) => {
                check_file("spec.path", path, |kind| kind.is_dir(), "a directory")?;
                (daemon.layout.check_outside(path))
                    .and_then(|()| check_not_deletable(state, key, path))
                    .map_err(|refusal| Invalid::new("spec.path", refusal.problem))
            }
        }
    }

    fn check_deletion(&self, daemon: &Daemon, key: &Key) -> Result<(), String> {
        let is_going =
            |volume: &Key| daemon.store.get(volume).is_none_or(|it| it.is_being_deleted());
        match daemon.store.read(|state| reader(state, &key.name)).filter(|it| !is_going(it)) {
            Some(volume) => Err(format!(
                "{volume} in the namespace {} is being restored from it",
                volume.namespace
            )),
            None => Ok(()),
        }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let spec: RepositorySpec = pass.object.spec();
        let namespaces: BTreeSet<_> = pass.daemon.store.read(|state| {
            let all = state.range(Kind::Namespace, None, None).map(|(key, _)| key.name.clone());
            all.filter(|name| grants(&spec, name)).collect()
        });
        let meta = pass.object.meta();
        let scope = ListingScope {
            created_version: meta.created_version,
            generation: meta.generation,
            namespaces: namespaces.clone(),
        };
        let is_well = [ConditionType::Ready, ConditionType::Collected]
            .into_iter()
            .all(|condition| pass.object.has_condition(condition));
        let interval = if is_well { LISTING_INTERVAL } else { RETRY_INTERVAL };
        if pass.daemon.repository_jobs.is_listing_due(&pass.key.name, scope, interval) {
            list_and_collect(pass, namespaces)?;
        }
        Ok(Some(HEARTBEAT * 2))
    }

    /// Forgets the repository's backups, which stay in it.
    fn finalize(&self, pass: &mut Pass) -> Next {
        let name = &pass.key.name;
        pass.daemon.repository_jobs.forget_listing(name);
        Ok(pass.daemon.store.record(|transaction| {
            if reader(transaction, name).is_some() {
                return Ok::<_, StoreError>(Some(HEARTBEAT));
            }
            let backups = Vec::from_iter(stored_in(transaction, name).map(|backup| backup.key()));
            backups.iter().for_each(|backup| transaction.remove(backup));
            Ok(None)
        })?)
    }
}

/// What a worker has found in a repository.
#[derive(Default)]
struct Listing {
    id: String,
    found: Vec<ListedBackup>,
    gone: Vec<BackupName>,
    pins: Vec<BackupName>,
    has_garbage: bool,
}

/// Runs a job, which is cancelled if the repository's spec changes.
fn run(pass: &Pass, job: Job) -> Result<Listing, Unmet> {
    let mut listing = Listing::default();
    let hear = |report| {
        match report {
            Some(Report::Identified(id)) => listing.id = id,
            Some(Report::Found(backup)) => listing.found.push(*backup),
            Some(Report::Gone(name)) => listing.gone.push(name),
            Some(Report::Pinned(pin)) => listing.pins.push(pin),
            Some(Report::HasGarbage) => listing.has_garbage = true,
            _ => {}
        }
        pass.is_current()
    };
    run_job(&Location::of(&pass.object), job, hear).map(|()| listing).map_err(unmet)
}

fn list_and_collect(pass: &mut Pass, namespaces: BTreeSet<String>) -> Result<(), StoreError> {
    let name = pass.key.name.clone();
    let known: BTreeMap<_, _> = pass.daemon.store.read(|state| {
        let entry = |backup: &Arc<Object>| {
            (stored::name_of(&backup.key()), backup.status::<BackupStatus>().record_tag)
        };
        stored_in(state, &name).map(entry).collect()
    });
    let listed = run(pass, Job::List { namespaces, known: known.clone().into_iter().collect() });
    if !pass.is_current() {
        return Ok(());
    }
    let listing = match listed {
        Ok(listing) => listing,
        Err(why) => {
            if pass.object.phase() != Some(Phase::Failed) {
                pass.warn(why.0, &why.1)?;
            }
            let own = RepositoryStatus {
                id: pass.object.status::<RepositoryStatus>().id,
                ..Default::default()
            };
            let common = pass.common(Phase::Failed, &[(ConditionType::Ready, Err(why))]);
            return pass.report(&common, &own).map(drop);
        }
    };
    let hidden = pass
        .daemon
        .store
        .record(|transaction| Ok::<_, StoreError>(mirror(transaction, &name, &known, &listing)))?;
    if let Some(backup) = hidden {
        let message =
            format!("its backup {backup} is not shown, since another repository's has that name");
        pass.warn("NameTaken", &message)?;
    }
    let own = RepositoryStatus { id: listing.id, ..Default::default() };
    let report = |pass: &mut Pass, collected| {
        let conditions = [(ConditionType::Ready, Ok(())), (ConditionType::Collected, collected)];
        pass.report(&pass.common(Phase::Ready, &conditions), &own).map(drop)
    };
    let mut abandoned = listing.pins;
    abandoned.retain(|pin| is_abandoned(pass.daemon, pin));
    if !listing.has_garbage && abandoned.is_empty() {
        return report(pass, Ok(()));
    }
    report(pass, Err(("Collecting", "the chunks of deleted backups are being freed".into())))?;
    let unpinned = abandoned.into_iter().try_for_each(|pin| run(pass, Job::Unpin(pin)).map(drop));
    let collected =
        unpinned.and_then(|()| run(pass, Job::Collect)).and_then(|left| match left.has_garbage {
            true => Err((
                "Waiting",
                "some chunks are freed once the backups under way have ended".into(),
            )),
            false => Ok(()),
        });
    report(pass, collected)
}

/// Makes and removes Backup objects to match the listing. Returns a backup whose name is that of another repository's.
fn mirror(
    transaction: &mut Transaction,
    repository: &str,
    known: &BTreeMap<BackupName, String>,
    listing: &Listing,
) -> Option<BackupName> {
    for name in &listing.gone {
        // A backup that was made again under the same name since the listing began has another tag.
        let key = stored::key_of(name);
        let tag = transaction.get(&key).map(|backup| backup.status::<BackupStatus>().record_tag);
        if tag.as_ref() == known.get(name) && transaction.dependents(&key).next().is_none() {
            transaction.remove(&key);
        }
    }
    let mut hidden = None;
    for listed in &listing.found {
        let key = stored::key_of(&listed.name);
        let namespace = transaction.get(&Key::of_namespace(&key.namespace));
        let is_open = namespace.is_some_and(|namespace| !namespace.is_being_deleted());
        let spec = listed.record.spec.clone().unwrap_or_default();
        let fresh = Object::new(&key, &BackupSpec { repository: repository.into(), ..spec });
        let backup = match transaction.get(&key) {
            None if is_open => fresh,
            Some(other) if other.spec::<BackupSpec>().repository != repository => {
                hidden = Some(listed.name.clone());
                continue;
            }
            Some(old) if known.contains_key(&listed.name) && !old.is_being_deleted() => {
                Object { spec: fresh.spec, ..Object::clone(old) }
            }
            // A backup under way is reported by its own pass.
            _ => continue,
        };
        let backup = transaction.put(backup);
        transaction.put(Object {
            status: stored::status(&backup, listed, true),
            ..Object::clone(&backup)
        });
    }
    hidden
}
