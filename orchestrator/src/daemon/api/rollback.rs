//! Rolling a volume back, and flattening it. A call prepares the files, and the volume's pass does the rest.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_backends::config::{DiskConfig, Format};
use bulkhead_backends::image_job::ImageJobKind;
use bulkhead_host::space::Allowance;
use bulkhead_host::{clock, describe, staging};
use bulkhead_proto::{
    ConditionType, FlattenRequest, Key, Kind, Object, Phase, Resource, RollbackRequest,
    VolumeLayout, VolumeSnapshotSpec, VolumeSpec, VolumeStatus, quantity,
};
use bulkhead_repository::{BackupName, FetchStatus, Job, Location, run_job};
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::{failed, invalid};
use super::operation::{BusyGuard, Cancellation};
use super::read::find;
use super::reservation::StorageReservation;
use super::snapshot::{await_ready, pause};
use super::{backup, write};
use crate::daemon::context::Daemon;
use crate::daemon::disks::{self, DisksError};
use crate::daemon::kinds::volume::rollback::check_unused;
use crate::daemon::kinds::volume::work_dir::{WorkDir, new_layout, stored_bytes};
use crate::daemon::kinds::volume::{check_restore, check_source_is_one};
use crate::daemon::origin;

/// How much of a snapshot is copied between two looks at the caller and at the free space.
const COPY_BYTES: u64 = 16 << 20;

/// Finds a volume whose file Bulkhead has made, and that the caller may change. A new one is waited for.
fn find_own(
    daemon: &Daemon,
    caller: &Caller,
    key: &Key,
    action: &str,
    cancellation: &Cancellation,
) -> Result<Arc<Object>, Status> {
    let volume = daemon.store.read(|state| find(state, caller, key))?;
    write::check_may_change(caller, &volume)?;
    let spec: VolumeSpec = volume.spec();
    let obstacle = if volume.is_being_deleted() {
        "it is being deleted"
    } else if !spec.host_path.is_empty() {
        "its file is the operator's hostPath"
    } else if spec.read_only {
        "it is read-only"
    } else if volume.status::<VolumeStatus>().size.is_empty() {
        return await_ready(daemon, caller, key, cancellation);
    } else {
        return Ok(volume);
    };
    Err(Status::failed_precondition(format!("{key} cannot be {action}: {obstacle}")))
}

pub fn flatten(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    request: FlattenRequest,
    cancellation: &Cancellation,
) -> Result<Resource, Status> {
    let key = caller.key_of_kind(request.volume.as_ref(), Kind::Volume, AccessMode::Write)?;
    let _job = BusyGuard::begin(daemon, &key);
    let volume = find_own(daemon, caller, &key, "flattened", cancellation)?;
    let is_clone = disks::present_spec(&volume).source.is_some();
    if !is_clone && volume.status::<VolumeStatus>().layout.is_none() {
        return Err(Status::failed_precondition(format!("{key} is no clone")));
    }
    WorkDir::of(daemon, &key).ask_flatten(is_clone && !request.cancel).map_err(failed)?;
    Ok(caller.show(&volume))
}

pub fn rollback(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    request: RollbackRequest,
    cancellation: &Cancellation,
) -> Result<Resource, Status> {
    let key = caller.key_of_kind(request.volume.as_ref(), Kind::Volume, AccessMode::Write)?;
    let refuse =
        |why: String| Status::failed_precondition(format!("{key} cannot be rolled back: {why}"));
    let to = request.to.unwrap_or_default();
    check_source_is_one("to", &to).map_err(invalid)?;
    if !to.image.is_empty() {
        return Err(Status::invalid_argument("to: must name a snapshot or a backup"));
    }
    // The guards keep the volume's pass from sweeping what is prepared here, and the source from being removed.
    let source_key = disks::source_key(&key.namespace, &to);
    let jobs = [&key, &source_key].map(|key| BusyGuard::begin(daemon, key));
    let volume = find_own(daemon, caller, &key, "rolled back", cancellation)?;
    check_unused(daemon, &key).map_err(refuse)?;
    let ownership = origin::ownership(daemon, &volume, &daemon.layout.volume_file(&key));
    if ownership.map_err(failed)? != origin::Ownership::Own {
        return Err(refuse("another file has taken the place of its own".into()));
    }
    let work = WorkDir::of(daemon, &key);
    let namespace = key.namespace.clone();
    let mut reservation = StorageReservation { daemon: Arc::clone(daemon), namespace, bytes: 0 };
    let is_wanted = || cancellation.is_wanted() && daemon.still_has(&volume);
    let layout = if to.backup.is_empty() {
        let snapshot = await_ready(daemon, caller, &source_key, cancellation)?;
        check_snapshot(&volume, &snapshot).map_err(refuse)?;
        write::check_may_change(caller, &snapshot)?;
        copy_snapshot(daemon, &snapshot, &work, &mut reservation, &is_wanted)?
    } else {
        let checked = daemon
            .store
            .read(|state| check_restore(state, &key, &volume.spec(), &to, !caller.is_operator()));
        let restore = checked.map_err(refuse)?;
        let repository = backup::repository_of(daemon, caller, &source_key)?;
        let layers = restore.volume.iter().flat_map(|stored| &stored.layers);
        reservation.cover(stored_bytes(layers))?;
        let layout = work.prepare_restore(&to, restore).map_err(failed)?;
        fetch_whole(&repository, &key, &work, &layout, &is_wanted).map_err(refuse)?;
        layout
    };
    // The volume's data is given up only for files that are whole, and that its key opens.
    check_opens(daemon, &volume, &work, &layout, &is_wanted)
        .map_err(|error| refuse(format!("{source_key} does not open: {}", describe(&error))))?;
    work.ask_rollback(&volume, &layout).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => refuse("another rollback is under way".into()),
        _ => failed(error),
    })?;
    daemon.store.queue.add(key.clone(), Duration::ZERO);
    // From here on the rollback takes place even if the caller goes away.
    while work.asked_rollback(&volume).is_some() && daemon.still_has(&volume) {
        let _ = pause(cancellation);
    }
    drop(jobs);
    let now = daemon.store.read(|state| find(state, caller, &key))?;
    if now.status::<VolumeStatus>().layout.is_none_or(|now| now.id != layout.id) {
        return Err(refuse("it has come into use, or has been rolled back again".into()));
    }
    Ok(caller.show(&*await_ready(daemon, caller, &key, cancellation)?))
}

/// Fills in all the files of a layout that is restored from a backup.
fn fetch_whole(
    repository: &Object,
    volume: &Key,
    work: &WorkDir,
    layout: &VolumeLayout,
    is_wanted: &dyn Fn() -> bool,
) -> Result<(), String> {
    let pin = BackupName { namespace: volume.namespace.clone(), name: String::new() };
    let job = work.fetch_job(repository, pin, layout, work.next_file(layout));
    let status = || FetchStatus::read(&work.dir_of(layout)).unwrap_or_default();
    let goes_on = |_| is_wanted() && status().damage.is_none();
    let ended = run_job(&Location::of(repository), Job::Fetch(job.into()), goes_on);
    match status() {
        FetchStatus { is_whole: true, .. } => Ok(()),
        FetchStatus { damage: Some(damage), .. } => Err(damage),
        FetchStatus { trouble, .. } => {
            Err(ended.err().or(trouble).map_or("not all has arrived".into(), |it| it.message))
        }
    }
}

fn check_opens(
    daemon: &Daemon,
    volume: &Object,
    work: &WorkDir,
    layout: &VolumeLayout,
    is_wanted: &dyn Fn() -> bool,
) -> Result<(), DisksError> {
    let spec: VolumeSpec = volume.spec();
    let backing = match layout.restore {
        Some(_) => work.lower_files(layout),
        None => daemon.store.read(|state| {
            disks::backing(daemon, state, &volume.meta().namespace, layout.source.as_ref(), &[])
        }),
    };
    let config = DiskConfig {
        is_flat: backing.is_empty(),
        backing,
        key_file: spec.encryption.map(|key| key.key_file.into()),
        ..DiskConfig::new(work.next_file(layout), Some(disks::format_named(&layout.format)))
    };
    if config.format() != Format::Raw {
        let check = disks::image_job(daemon, config, ImageJobKind::Check, &spec.isolation)?;
        check.start()?.finish_while(is_wanted)?;
    }
    Ok(())
}

fn check_snapshot(volume: &Object, snapshot: &Object) -> Result<(), String> {
    let (ours, theirs) = (volume.spec::<VolumeSpec>(), snapshot.spec::<VolumeSnapshotSpec>());
    let problem = if theirs.temporary {
        "goes when its export ends"
    } else if !theirs.backing.is_empty() {
        "has files of the operator's beneath it"
    } else if theirs.encryption.is_some() != ours.encryption.is_some() {
        "differs from it in its encryption"
    } else if quantity::bytes(&theirs.size) > quantity::bytes(&ours.size) {
        "is larger than it"
    } else if !ours.engine.is_empty() && theirs.format != "raw" {
        "is not raw, which its engine needs"
    } else if snapshot.phase() != Some(Phase::Ready)
        || !snapshot.has_condition(ConditionType::Ready)
    {
        "is not ready"
    } else {
        return Ok(());
    };
    Err(format!("{} {problem}", snapshot.key()))
}

/// Copies the snapshot's own file. The copy lies on what the snapshot lies on, so no rollback adds a layer.
fn copy_snapshot(
    daemon: &Daemon,
    snapshot: &Object,
    work: &WorkDir,
    reservation: &mut StorageReservation,
    is_wanted: &dyn Fn() -> bool,
) -> Result<VolumeLayout, Status> {
    let spec: VolumeSnapshotSpec = snapshot.spec();
    let path = daemon.layout.snapshot_file(&snapshot.key());
    let from = File::open(&path).map_err(failed)?;
    if origin::is_replaced(&path) {
        return Err(Status::failed_precondition(format!(
            "the file of {} has been replaced",
            snapshot.key()
        )));
    }
    let layout = new_layout(&spec.format, spec.source);
    fs::create_dir_all(work.dir_of(&layout)).map_err(failed)?;
    let to = staging::stage(&work.dir_of(&layout)).map_err(failed)?;
    let len = from.metadata().map_err(failed)?.len();
    to.set_len(len).map_err(failed)?;
    reservation.cover(disks::allocated_bytes(&path))?;
    let mut allowance = Allowance::default();
    let mut offset = staging::next_data(&from, 0).map_err(failed)?;
    while offset < len {
        if !is_wanted() {
            return Err(Status::aborted("it was cancelled, or the volume was deleted"));
        }
        let end = len.min(offset + COPY_BYTES);
        if !allowance.take(&*to, end - offset, 0, clock::now()) {
            return Err(Status::resource_exhausted("the host's disk is full"));
        }
        staging::copy_sparsely(&from, &to, offset..end).map_err(failed)?;
        offset = staging::next_data(&from, end).map_err(failed)?;
    }
    staging::publish(&to, &work.next_file(&layout)).map_err(failed)?;
    Ok(layout)
}
