//! Having a volume's backend make the file of a snapshot.

use std::fs::{self, File};
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_backends::control::{self, ControlError, Request};
use bulkhead_blk::qcow2;
use bulkhead_proto::{
    ConditionType, Invalid, Key, Object, Phase, VolumeSnapshotSpec, VolumeSnapshotStatus,
    VolumeSpec, VolumeStatus, quantity,
};
use prost::Message;

use super::COPYING;
use crate::daemon::conditions::{self, Unmet};
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backend::handle;
use crate::daemon::kinds::{namespace, share};
use crate::daemon::store::{StoreError, Transaction};
use crate::daemon::{disks, origin};

/// How long a backend that has just died is given to come back.
pub const RESTART_TIMEOUT: Duration = Duration::from_secs(10);
pub const RECHECK: Duration = Duration::from_millis(20);

/// Why a snapshot has not been taken.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("{0}")]
    Aborted(&'static str),
    #[error("{0}")]
    Refused(String),
    #[error("the backend of {0} does not answer")]
    NoAnswer(Key),
    #[error("there is no room for a snapshot: {}", .0.problem)]
    NoRoom(Invalid),
    #[error("{0}")]
    PathTaken(String),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The spec of a snapshot that is taken of the volume now.
pub fn spec_for(volume: &Object) -> Result<VolumeSnapshotSpec, SnapshotError> {
    let key = volume.key();
    let spec = disks::present_spec(volume);
    // Until the change takes effect, the backend may be serving the file in another format than the
    // spec's.
    if !spec.host_path.is_empty() && !volume.has_condition(ConditionType::UpToDate) {
        return Err(SnapshotError::Refused(format!("a change of {key} has yet to take effect")));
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

/// Stores a snapshot whose copy is about to begin. `held` is what the volume's file holds beyond its size.
pub fn begin(
    daemon: &Daemon,
    transaction: &mut Transaction,
    volume: &Object,
    snapshot: Object,
    held: String,
) -> Result<Arc<Object>, SnapshotError> {
    let layout = |volume: &Object| volume.status::<VolumeStatus>().layout;
    let is_same = |now: &Arc<Object>| {
        !now.is_being_deleted() && now.meta().created_version == volume.meta().created_version
    };
    match transaction.get(&volume.key()).filter(|now| is_same(now)) {
        None => return Err(SnapshotError::Aborted("its volume was deleted")),
        Some(now) if layout(now) != layout(volume) => {
            return Err(SnapshotError::Aborted(
                "its volume has just been rolled back or flattened; try again",
            ));
        }
        Some(_) => {}
    }
    let pending = store(transaction, snapshot, copying(), held)?;
    share::quota::check_unreported(daemon, transaction, &pending.key(), &pending, None)
        .map_err(SnapshotError::NoRoom)?;
    Ok(pending)
}

fn copying() -> Result<(), Unmet> {
    Err((COPYING, "the volume is being copied".into()))
}

/// Stores the snapshot with its status, if the quota has room for what it declares and holds.
fn store(
    transaction: &mut Transaction,
    snapshot: Object,
    ready: Result<(), Unmet>,
    held: String,
) -> Result<Arc<Object>, SnapshotError> {
    let namespace = Key::of_namespace(&snapshot.meta().namespace);
    let before = transaction.usage(&namespace.name);
    // Store the spec first, since that sets the generation which the status must name.
    let mut snapshot = Object::clone(&transaction.put(snapshot));
    let declared = ready.is_err() && snapshot.status::<VolumeSnapshotStatus>().declared;
    let phase = if ready.is_ok() { Phase::Ready } else { Phase::Pending };
    snapshot.status =
        conditions::common(&snapshot, phase, &[(ConditionType::Ready, ready)]).encode_to_vec();
    snapshot
        .status
        .extend(VolumeSnapshotStatus { held, declared, ..Default::default() }.encode_to_vec());
    let snapshot = transaction.put(snapshot);
    let after = transaction.usage(&namespace.name);
    if let Some(namespace) = transaction.get(&namespace) {
        namespace::check_quota(namespace, before, after).map_err(SnapshotError::NoRoom)?;
    }
    Ok(snapshot)
}

/// Has the backend copy the volume to an incoming file. That file is renamed to the snapshot's path only if the
/// snapshot is still wanted.
pub fn copy(
    daemon: &Daemon,
    volume: &Object,
    pending: &Object,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Arc<Object>, SnapshotError> {
    let incoming = daemon.layout.incoming_file(pending);
    let file = daemon.layout.snapshot_file(&pending.key());
    fs::create_dir_all(daemon.layout.volumes_dir())?;
    let is_wanted = || is_wanted() && daemon.still_has(pending) && daemon.still_has(volume);
    let backend = handle::control(daemon, &volume.key());
    let began = Instant::now();
    let status = loop {
        match backend.ask_while(&Request::Snapshot(incoming.clone()), &is_wanted) {
            _ if !is_wanted() => {
                return Err(SnapshotError::Aborted("it or its volume was deleted"));
            }
            Ok(status) => break status,
            Err(ControlError::Refused(reason)) if reason == control::BUSY => {}
            Err(ControlError::Refused(reason)) => return Err(SnapshotError::Refused(reason)),
            Err(ControlError::Connect(..)) if began.elapsed() < RESTART_TIMEOUT => {}
            Err(_) => return Err(SnapshotError::NoAnswer(volume.key())),
        }
        std::thread::sleep(RECHECK);
    };
    let layout_id = |volume: &Object| volume.status::<VolumeStatus>().layout.unwrap_or_default().id;
    if daemon.store.get(&volume.key()).is_some_and(|now| layout_id(&now) != layout_id(volume)) {
        return Err(SnapshotError::Aborted("its volume was rolled back"));
    }
    // Measure again, since the volume may have grown, filled or been flattened since the snapshot was first stored.
    let bytes = status.disk.map_or(0, |disk| disk.bytes);
    let mut spec = VolumeSnapshotSpec { size: quantity::format(bytes), ..pending.spec() };
    let mut header = Vec::new();
    File::open(&incoming)?.take(512).read_to_end(&mut header)?;
    spec.source = spec.source.filter(|_| qcow2::names_backing(&header));
    let held = disks::held_beyond(&incoming, bytes);
    let update = |ready: Result<(), Unmet>, transaction: &mut Transaction| {
        let now = transaction.get(&pending.key()).filter(|now| !now.is_being_deleted());
        let now = now.ok_or(SnapshotError::Aborted("it was deleted"))?;
        let snapshot = Object { spec: spec.encode_to_vec(), ..Object::clone(now) };
        store(transaction, snapshot, ready, held.clone())
    };
    let measured = daemon.store.transact(|transaction| update(copying(), transaction))?;
    origin::claim(daemon, &measured, &file)?
        .map_err(|(_, message)| SnapshotError::PathTaken(message))?;
    disks::take_incoming(daemon, &measured, &file)?;
    // Claim again, so that the origin records the file's inode.
    let _ = origin::claim(daemon, &measured, &file);
    daemon.store.record(|transaction| update(Ok(()), transaction))
}
