//! Taking a volume's snapshot.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_backends::control::{self, ControlError, Request};
use bulkhead_proto::{
    CommonStatus, ConditionType, Invalid, Key, Kind, Object, Phase, Resource, TakeSnapshotRequest,
    VolumeSnapshotSpec, VolumeSnapshotStatus, VolumeSpec, VolumeStatus, quantity, rules,
};
use prost::Message;
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::{failed, invalid};
use super::operation::{BusyGuard, Cancellation};
use super::read::find;
use super::write;
use crate::daemon::conditions::{self, Unmet};
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backend::handle;
use crate::daemon::kinds::snapshot::COPYING;
use crate::daemon::kinds::{namespace, share};
use crate::daemon::store::Transaction;
use crate::daemon::{disks, origin};

/// How long an object may stay pending. Copying a large image takes minutes.
const READY_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long a backend that has just died is given to come back.
const RESTART_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_millis(20);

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

fn pause(cancellation: &Cancellation) -> Result<(), Status> {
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
            // Accept a volume whose file has been removed, since a snapshot is the way to save its data.
            (Some(Phase::Ready), _) | (Some(Phase::Degraded), "FileMissing") => return Ok(object),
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
    let volume = await_ready(daemon, caller, volume_key, cancellation)?;
    let spec = VolumeSnapshotSpec { temporary: name.is_none(), ..spec_for(caller, &volume)? };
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
        let now = find(transaction, caller, volume_key)?;
        if now.is_being_deleted() || now.meta().created_version != volume.meta().created_version {
            return Err(Status::aborted(format!("{volume_key} was deleted")));
        }
        let copying = Err((COPYING, "the volume is being copied".into()));
        let pending = store(transaction, caller, Object::new(&key, &spec), copying, held)?;
        share::quota::check_unreported(daemon, transaction, &key, &pending, None)
            .map_err(no_room)?;
        Ok((pending, BusyGuard::begin(daemon, &key)))
    })?;
    match copy(daemon, caller, &volume, &pending, cancellation) {
        Ok(snapshot) => Ok((snapshot, job)),
        Err(error) => {
            drop(job);
            // Wait until the snapshot's name and quota are free, since the caller may try again at
            // once.
            await_removal(daemon, &key, cancellation)?;
            Err(error)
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

fn no_room(Invalid { problem, .. }: Invalid) -> Status {
    Status::resource_exhausted(format!("there is no room for a snapshot: {problem}"))
}

fn spec_for(caller: &Caller, volume: &Object) -> Result<VolumeSnapshotSpec, Status> {
    let key = volume.key();
    let spec = volume.spec::<VolumeSpec>();
    if spec.socket.is_some() || !spec.host_path.is_empty() {
        caller.require_operator(&format!("copy {key}, which is theirs"))?;
    }
    // Until the change takes effect, the backend may be serving the file in another format than the
    // spec's.
    if !spec.host_path.is_empty() && !volume.has_condition(ConditionType::UpToDate) {
        return Err(Status::failed_precondition(format!(
            "a change of {key} has yet to take effect"
        )));
    }
    let format = disks::format_of(&spec).to_string();
    let size = volume.status::<VolumeStatus>().size;
    let VolumeSpec { source, backing, encryption, isolation, .. } = spec;
    Ok(VolumeSnapshotSpec {
        volume: key.name,
        size,
        format,
        source,
        backing,
        encryption,
        isolation,
        temporary: false,
    })
}

/// Stores the snapshot with its status, if the quota has room for what it declares and holds.
fn store(
    transaction: &mut Transaction,
    caller: &Caller,
    snapshot: Object,
    ready: Result<(), Unmet>,
    held: String,
) -> Result<Arc<Object>, Status> {
    let namespace = Key::of_namespace(&snapshot.meta().namespace);
    let before = transaction.usage(&namespace.name);
    // Store the spec first, since that sets the generation which the status must name.
    let mut snapshot = Object::clone(&transaction.put(snapshot));
    let phase = if ready.is_ok() { Phase::Ready } else { Phase::Pending };
    snapshot.status =
        conditions::common(&snapshot, phase, &[(ConditionType::Ready, ready)]).encode_to_vec();
    snapshot.status.extend(VolumeSnapshotStatus { held, ..Default::default() }.encode_to_vec());
    let snapshot = transaction.put(snapshot);
    write::check_may_change(caller, &snapshot)?;
    let after = transaction.usage(&namespace.name);
    namespace::check_quota(&*find(transaction, caller, &namespace)?, before, after)
        .map_err(no_room)?;
    Ok(snapshot)
}

/// Has the backend copy the volume to an incoming file. That file is renamed to the snapshot's path only if the
/// snapshot is still wanted.
fn copy(
    daemon: &Daemon,
    caller: &Caller,
    volume: &Object,
    pending: &Object,
    cancellation: &Cancellation,
) -> Result<Arc<Object>, Status> {
    let incoming = daemon.layout.incoming_file(pending);
    let file = daemon.layout.snapshot_file(&pending.key());
    fs::create_dir_all(daemon.layout.volumes_dir()).map_err(failed)?;
    let is_wanted =
        || cancellation.is_wanted() && daemon.still_has(pending) && daemon.still_has(volume);
    let backend = handle::control(daemon, &volume.key());
    let began = Instant::now();
    let status = loop {
        match backend.ask_while(&Request::Snapshot(incoming.clone()), &is_wanted) {
            _ if !is_wanted() => return Err(Status::aborted("it or its volume was deleted")),
            Ok(status) => break status,
            Err(ControlError::Refused(reason)) if reason == control::BUSY => {}
            Err(ControlError::Refused(reason)) => return Err(Status::failed_precondition(reason)),
            Err(ControlError::Connect(..)) if began.elapsed() < RESTART_TIMEOUT => {}
            Err(_) => {
                let key = volume.key();
                return Err(Status::unavailable(format!("the backend of {key} does not answer")));
            }
        }
        pause(cancellation)?;
    };
    // Measure again, since the volume may have grown or filled since the snapshot was first stored.
    let bytes = status.disk.map_or(0, |disk| disk.bytes);
    let spec = VolumeSnapshotSpec { size: quantity::format(bytes), ..pending.spec() };
    let held = disks::held_beyond(&incoming, bytes);
    let update = |ready: Result<(), Unmet>, transaction: &mut Transaction| {
        let now = transaction.get(&pending.key()).filter(|now| !now.is_being_deleted());
        let now = now.ok_or(Status::aborted("it was deleted"))?;
        let snapshot = Object { spec: spec.encode_to_vec(), ..Object::clone(now) };
        store(transaction, caller, snapshot, ready, held.clone())
    };
    let copying = Err((COPYING, "the volume is being copied".into()));
    let measured = daemon.store.transact(|transaction| update(copying, transaction))?;
    let claimed = origin::claim(daemon, &measured, &file).map_err(failed)?;
    claimed.map_err(|(_, message)| Status::already_exists(message))?;
    disks::take_incoming(daemon, &measured, &file).map_err(failed)?;
    // Claim again, so that the origin records the file's inode.
    let _ = origin::claim(daemon, &measured, &file);
    daemon.store.record(|transaction| update(Ok(()), transaction))
}
