//! Verifying backups, and reading their manifests.

use std::sync::Arc;

use bulkhead_proto::{
    BackupRecord, BackupSpec, BackupStatus, Key, Kind, Manifests, Object, Reference, Source,
    Verification, VolumeSpec,
};
use bulkhead_repository::{BackupName, Failure, Job, Location, Report, run_job};
use prost::Message;
use tokio::task::spawn_blocking;
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::failed;
use super::operation::Cancellation;
use super::read::find;
use super::stream::ResponseSender;
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backup::stored;
use crate::daemon::kinds::repository;

fn unavailable(failure: Failure) -> Status {
    Status::unavailable(failure.message)
}

/// The repository that has this backup.
pub fn repository_of(daemon: &Daemon, caller: &Caller, key: &Key) -> Result<Arc<Object>, Status> {
    daemon.store.read(|state| {
        let backup = find(state, caller, key)?;
        if !backup.status::<BackupStatus>().stored {
            return Err(Status::failed_precondition(format!("{key} is not whole")));
        }
        repository::granted(state, &backup.spec::<BackupSpec>().repository, &key.namespace)
            .map_err(Status::failed_precondition)
    })
}

fn read_record(
    daemon: &Daemon,
    caller: &Caller,
    key: &Key,
    cancellation: &Cancellation,
) -> Result<BackupRecord, Status> {
    let location = Location::of(&*repository_of(daemon, caller, key)?);
    let mut listed = None;
    let hear = |report| {
        if let Some(Report::Found(backup)) = report {
            listed = Some(backup);
        }
        cancellation.is_wanted()
    };
    run_job(&location, Job::Read(stored::name_of(key)), hear).map_err(unavailable)?;
    let listed = listed.ok_or(Status::unavailable("the worker has reported no backup"))?;
    listed.damage.map_or(Ok(listed.record), |damage| Err(Status::data_loss(damage)))
}

pub fn manifests(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    reference: Reference,
    cancellation: &Cancellation,
) -> Result<Manifests, Status> {
    let key = caller.key_of_kind(Some(&reference), Kind::Backup, AccessMode::Read)?;
    let record = read_record(daemon, caller, &key, cancellation)?;
    let objects =
        record.manifests.iter().filter_map(|resource| Object::from_resource(resource).ok());
    let may_apply = |object: &Object| caller.kind(&object.kind, AccessMode::Write).is_ok();
    let restoring = |mut object: Object| {
        if object.kind() == Kind::Volume {
            let volume = object.meta().name.clone();
            let spec: VolumeSpec = object.spec();
            // These settings cannot go with a restore. The size and the format come from the backup.
            let spec = VolumeSpec {
                source: Some(Source { backup: key.name.clone(), volume, ..Default::default() }),
                encryption: spec.encryption,
                limits: spec.limits,
                socket: spec.socket,
                cache: spec.cache,
                on_full: spec.on_full,
                isolation: spec.isolation,
                recovery: spec.recovery,
                scheduling: spec.scheduling,
                ..Default::default()
            };
            object.spec = spec.encode_to_vec();
        }
        caller.show(&object)
    };
    Ok(Manifests { resources: objects.filter(may_apply).map(restoring).collect() })
}

/// A verification that has been authorised.
pub struct Verifier {
    repository: Arc<Object>,
    only: Option<BackupName>,
}

impl Verifier {
    pub fn new(daemon: &Daemon, caller: &Caller, reference: Reference) -> Result<Self, Status> {
        let key = caller.key(Some(&reference), AccessMode::Read)?;
        if key.kind == Kind::Repository {
            caller.require_operator("verify a whole repository")?;
        }
        match key.kind {
            Kind::Backup => Ok(Self {
                repository: repository_of(daemon, caller, &key)?,
                only: Some(stored::name_of(&key)),
            }),
            Kind::Repository => Ok(Self {
                repository: daemon.store.read(|state| find(state, caller, &key))?,
                only: None,
            }),
            _ => Err(Status::invalid_argument("the call needs a Backup or a Repository")),
        }
    }

    pub async fn run(
        self,
        daemon: Arc<Daemon>,
        responses: ResponseSender<Verification>,
    ) -> Result<(), Status> {
        let (cancellation, _guard) = Cancellation::new();
        let (sender, mut messages) = tokio::sync::mpsc::unbounded_channel();
        let send = move |message| _ = sender.send(message);
        let verifying = spawn_blocking(move || self.verify(&daemon, send, &cancellation));
        while let Some(message) = messages.recv().await {
            responses.send(message).await?;
        }
        verifying.await.map_err(failed)?
    }

    fn verify(
        self,
        daemon: &Daemon,
        send: impl Fn(Verification),
        cancellation: &Cancellation,
    ) -> Result<(), Status> {
        let subject = self.only.as_ref().map_or(self.repository.key(), stored::key_of);
        let _permit = loop {
            match daemon.repository_jobs.permit(&daemon.store.queue, &subject, None) {
                Some(permit) => break permit,
                None => super::snapshot::pause(cancellation)?,
            }
        };
        let mut counts = Verification::default();
        let hear = |report| {
            match report {
                Some(Report::Checking { chunks, backups, total_backups }) => {
                    counts = Verification {
                        checked_chunks: chunks,
                        checked_backups: backups,
                        total_backups,
                        ..Default::default()
                    };
                    send(counts.clone());
                }
                Some(Report::Checked(name, problems)) => {
                    let _ = stored::set_damage(
                        daemon,
                        &self.repository.meta().name,
                        &name,
                        problems.first().cloned(),
                    );
                    for problem in problems {
                        send(Verification { problem, backup: name.to_string(), ..counts.clone() });
                    }
                }
                _ => {}
            }
            cancellation.is_wanted()
        };
        run_job(&Location::of(&self.repository), Job::Verify(self.only.clone()), hear)
            .map_err(unavailable)
    }
}
