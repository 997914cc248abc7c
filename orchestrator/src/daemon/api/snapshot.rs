//! Taking a volume's snapshot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_proto::{
    CommonStatus, ConditionType, Key, Kind, Object, Phase, Resource, TakeSnapshotRequest,
    VolumeSnapshotSpec, VolumeSpec, quantity, rules,
};
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::invalid;
use super::operation::{BusyGuard, Cancellation};
use super::read::find;
use super::write;
use crate::daemon::context::Daemon;
use crate::daemon::disks;
use crate::daemon::kinds::snapshot::COPYING;
use crate::daemon::kinds::snapshot::copy::{self, RECHECK, RESTART_TIMEOUT};

/// How long an object may stay pending. Copying a large image takes minutes.
const READY_TIMEOUT: Duration = Duration::from_secs(1800);

pub fn take_snapshot(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    request: TakeSnapshotRequest,
    cancellation: &Cancellation,
) -> Result<Resource, Status> {
    let volume = caller.key_of_kind(request.volume.as_ref(), Kind::Volume, AccessMode::Write)?;
    rules::check_name("name", &request.name).map_err(invalid)?;
    let (snapshot, _job) = take(daemon, caller, &volume, Some(&request.name), cancellation)?;
    Ok(caller.show(&snapshot))
}

pub fn pause(cancellation: &Cancellation) -> Result<(), Status> {
    std::thread::sleep(RECHECK);
    if cancellation.is_wanted() { Ok(()) } else { Err(Status::cancelled("the caller has gone")) }
}

/// Waits while the object is on its way to Ready, and returns it. Fails if it is in any other state, or on a timeout.
pub fn await_ready(
    daemon: &Daemon,
    caller: &Caller,
    key: &Key,
    cancellation: &Cancellation,
) -> Result<Arc<Object>, Status> {
    let deadline = Instant::now() + READY_TIMEOUT;
    loop {
        let object = daemon.store.read(|state| find(state, caller, key))?;
        let status: CommonStatus = object.status();
        let ready = status.conditions.iter().find(|condition| condition.is(ConditionType::Ready));
        let (reason, message) = ready.map_or(("", ""), |ready| (&ready.reason, &ready.message));
        let refuse = |why: &str| Status::failed_precondition(format!("{key} is not ready: {why}"));
        let is_current = status.observed_generation == object.meta().generation;
        match (object.phase(), reason) {
            _ if object.is_being_deleted() => return Err(refuse("it is being deleted")),
            _ if Instant::now() > deadline => return Err(refuse(message)),
            _ if !is_current => {}
            (Some(Phase::Pending), "RepositoryUnavailable") => return Err(refuse(message)),
            // Accept a volume whose file has been removed, since a snapshot is the way to save its data.
            (Some(Phase::Ready), _) | (Some(Phase::Degraded), "FileMissing" | "") => {
                return Ok(object);
            }
            (Some(Phase::Pending), disks::WAITING_FOR_SOURCE)
                if !disks::is_source_coming(daemon, &object) =>
            {
                return Err(refuse(message));
            }
            (Some(Phase::Pending), _) => {}
            _ => return Err(refuse(message)),
        }
        pause(cancellation)?;
    }
}

/// As [`await_ready`], and then waits for as long as the volume's restore makes progress.
fn await_restored(
    daemon: &Daemon,
    caller: &Caller,
    key: &Key,
    cancellation: &Cancellation,
) -> Result<Arc<Object>, Status> {
    loop {
        let volume = await_ready(daemon, caller, key, cancellation)?;
        match volume.condition(ConditionType::Restored) {
            _ if !disks::is_being_restored(&volume) => return Ok(volume),
            Some(stalled) if volume.phase() != Some(Phase::Ready) => {
                return Err(Status::failed_precondition(format!(
                    "{key} has not been restored: {}",
                    stalled.message
                )));
            }
            _ => pause(cancellation)?,
        }
    }
}

/// Takes a snapshot. With no name it is temporary, and is deleted once the returned guard is
/// dropped.
pub fn take(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    volume_key: &Key,
    name: Option<&str>,
    cancellation: &Cancellation,
) -> Result<(Arc<Object>, BusyGuard), Status> {
    let temporary_name = format!("export-{:08x}", fastrand::u32(..));
    let key =
        Key::new(Kind::VolumeSnapshot, &volume_key.namespace, name.unwrap_or(&temporary_name));
    let volume = await_restored(daemon, caller, volume_key, cancellation)?;
    let theirs = volume.spec::<VolumeSpec>();
    if theirs.socket.is_some() || !theirs.host_path.is_empty() {
        caller.require_operator(&format!("copy {volume_key}, which is theirs"))?;
    }
    let spec = VolumeSnapshotSpec { temporary: name.is_none(), ..copy::spec_for(&volume)? };
    let snapshot = Object::new(&key, &spec);
    write::check_may_change(caller, &snapshot)?;
    let held = disks::held_beyond(&disks::file_of(daemon, &volume), quantity::bytes(&spec.size));
    let is_path_taken = daemon.layout.snapshot_file(&key).symlink_metadata().is_ok();
    await_removal(daemon, &key, cancellation)?;
    let (pending, job) = daemon.store.transact(|transaction| {
        if transaction.get(&key).is_some() {
            return Err(Status::already_exists(format!("{key} exists already")));
        }
        if is_path_taken {
            return Err(Status::already_exists(format!(
                "a file that is no snapshot's is where {key} would go"
            )));
        }
        let pending = copy::begin(daemon, transaction, &volume, snapshot, held)?;
        Ok((pending, BusyGuard::begin(daemon, &key)))
    })?;
    match copy::copy(daemon, &volume, &pending, &|| cancellation.is_wanted()) {
        Ok(snapshot) => Ok((snapshot, job)),
        Err(error) => {
            drop(job);
            // Wait until the snapshot's name and quota are free, since the caller may try again at
            // once.
            await_removal(daemon, &key, cancellation)?;
            Err(error.into())
        }
    }
}

/// If an abandoned snapshot has this name, waits until the reconciler has removed it. A snapshot is abandoned if its
/// copy ended without producing a file.
fn await_removal(daemon: &Daemon, key: &Key, cancellation: &Cancellation) -> Result<(), Status> {
    let deadline = Instant::now() + RESTART_TIMEOUT;
    let is_given_up =
        |old: Arc<Object>| old.unready_reason() == COPYING && !daemon.busy.is_busy(key);
    while daemon.store.get(key).is_some_and(is_given_up) && Instant::now() < deadline {
        pause(cancellation)?;
    }
    Ok(())
}
