//! Gathering what a worker needs to make a backup: a connection to each volume's backend, and the files beneath it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use bulkhead_backends::config::BackingFile;
use bulkhead_backends::control::{self, ControlError};
use bulkhead_host::{describe, staging};
use bulkhead_proto::{
    BackupRecord, BackupSpec, BackupStatus, ConditionType, Key, Kind, Metadata, Object, Phase,
    StoredVolume, VolumeSpec, VolumeStatus,
};
use bulkhead_repository::{BackupJob, LowerFile, Reason, VolumeToBackUp};
use sha2::{Digest, Sha256};

use super::{stored, subject};
use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backend::handle;
use crate::daemon::store::StoreState;
use crate::daemon::{disks, origin};

/// The reason of a backup whose volume is starting, or is being restored. That does not count as a failure.
pub const WAITING_FOR_VOLUME: &str = "WaitingForVolume";

/// The id in the record that is made for this object.
pub fn record_id(daemon: &Daemon, backup: &Object) -> String {
    let Metadata { creation_timestamp, created_version, .. } = backup.meta();
    let birth = format!("{} {creation_timestamp} {created_version}", daemon.authority.host_id());
    format!("{:.32x}", Sha256::digest(birth))
}

pub fn prepare(daemon: &Daemon, backup: &Object) -> Result<BackupJob, Unmet> {
    let (key, spec) = (backup.key(), backup.spec::<BackupSpec>());
    let objects = daemon.store.read(|state| subject::objects(state, &key.namespace, &spec));
    let objects = objects.map_err(|problem| ("NoVolume", problem))?;
    let volumes = Vec::from_iter(objects.iter().filter(|object| object.kind() == Kind::Volume));
    volumes.iter().try_for_each(|volume| check_served(volume))?;
    let describe = |volume: &&Arc<Object>| StoredVolume {
        name: volume.meta().name.clone(),
        encrypted: volume.spec::<VolumeSpec>().encryption.is_some(),
        operators: subject::is_operators(&volume.spec()),
        ..Default::default()
    };
    let record = BackupRecord {
        id: record_id(daemon, backup),
        host: daemon.authority.host_id(),
        spec: Some(spec.clone()),
        volumes: volumes.iter().map(describe).collect(),
        manifests: objects.iter().map(|object| manifest(object).to_resource()).collect(),
        ..Default::default()
    };
    let volumes = volumes.iter().map(|volume| open(daemon, volume, &spec.repository));
    Ok(BackupJob {
        name: stored::name_of(&key),
        record,
        volumes: volumes.collect::<Result<_, _>>()?,
    })
}

/// The object as its user has declared it.
fn manifest(object: &Object) -> Object {
    let Metadata { name, namespace, labels, annotations, .. } = object.meta().clone();
    let metadata = Metadata { name, namespace, labels, annotations, ..Default::default() };
    Object { metadata: Some(metadata), status: Vec::new(), ..object.clone() }
}

fn check_served(volume: &Object) -> Result<(), Unmet> {
    let key = volume.key();
    let why = |condition| volume.condition(condition).map(|it| it.message).unwrap_or_default();
    match volume.phase() {
        Some(Phase::Failed) => Err((
            Reason::VolumeUnreadable.into(),
            format!("{key} is not ready: {}", why(ConditionType::Ready)),
        )),
        _ if disks::is_being_restored(volume) => {
            Err((WAITING_FOR_VOLUME, format!("{key} is still being restored")))
        }
        Some(Phase::Ready | Phase::Degraded) => Ok(()),
        _ => Err((WAITING_FOR_VOLUME, format!("{key} is not ready"))),
    }
}

fn open(daemon: &Daemon, volume: &Object, repository: &str) -> Result<VolumeToBackUp, Unmet> {
    let key = volume.key();
    let unreadable =
        |why: String| (Reason::VolumeUnreadable.into(), format!("{key} cannot be read: {why}"));
    // Chunks that are set aside go beside the daemon's own files, even those of a `hostPath`.
    let dir = daemon.layout.volumes_dir();
    std::fs::create_dir_all(&dir).map_err(|error| unreadable(error.to_string()))?;
    let connection = handle::control(daemon, &key).backup(&dir).map_err(|error| match error {
        ControlError::Refused(why) if why == control::BUSY => {
            (Reason::VolumeBusy.into(), format!("{key} is being copied or grown"))
        }
        ControlError::Refused(why) => unreadable(why),
        _ => unreadable("its backend does not answer".into()),
    })?;
    // The layout is read after the connection is made. A rollback that comes later ends that backend.
    let is_same = |now: &Arc<Object>| {
        let layout = |volume: &Object| volume.status::<VolumeStatus>().layout;
        daemon.still_has(volume) && now.spec == volume.spec && layout(now) == layout(volume)
    };
    let spec = disks::present_spec(volume);
    let has_other_format =
        !spec.host_path.is_empty() && !volume.has_condition(ConditionType::UpToDate);
    if !daemon.store.get(&key).is_some_and(|now| is_same(&now)) || has_other_format {
        return Err((WAITING_FOR_VOLUME, format!("a change of {key} has yet to take effect")));
    }
    let (backing, base) = daemon.store.read(|state| {
        let backing =
            disks::backing(daemon, state, &key.namespace, spec.source.as_ref(), &spec.backing);
        (backing, find_base(daemon, state, &key, repository))
    });
    let lower = backing.iter().map(|file| open_lower(daemon, file)).collect::<io::Result<_>>();
    Ok(VolumeToBackUp {
        connection: OwnedFd::from(connection).into(),
        format: disks::format_of(&spec).to_string(),
        lower: lower.map_err(|error| unreadable(describe(&error)))?,
        base,
    })
}

fn open_lower(
    daemon: &Daemon,
    BackingFile { path, format }: &BackingFile,
) -> io::Result<LowerFile> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // The lock keeps the file from being emptied, should the volume be flattened and its source deleted.
    file.try_lock_shared()?;
    let identity = origin::inode_of(&staging::path_of(&file), true);
    if origin::is_replaced(path) || identity != origin::inode_of(path, true) {
        return Err(io::Error::other("a file beneath it has been replaced"));
    }
    let is_image = path.starts_with(daemon.layout.images_dir());
    let never_changes = is_image || path.starts_with(daemon.layout.volumes_dir());
    let identity = never_changes.then(|| format!("{} {identity}", daemon.authority.host_id()));
    Ok(LowerFile {
        file: file.into(),
        format: format.to_string(),
        is_image,
        identity: identity.unwrap_or_default(),
    })
}

/// The newest sound backup of a volume of this name. One of this host goes first, since only with that can the
/// record of changes be used.
fn find_base(
    daemon: &Daemon,
    state: &StoreState,
    volume: &Key,
    repository: &str,
) -> Option<(String, String)> {
    let host = daemon.authority.host_id();
    let candidates =
        state.range(Kind::Backup, Some(&volume.namespace), None).filter_map(|(key, backup)| {
            let status: BackupStatus = backup.status();
            let is_usable = backup.phase() == Some(Phase::Ready)
                && !backup.is_being_deleted()
                && backup.spec::<BackupSpec>().repository == repository
                && status.volumes.iter().any(|stored| stored.name == volume.name);
            is_usable.then_some((status.host == host, status.time, &key.name))
        });
    candidates.max().map(|(.., name)| (name.clone(), volume.name.clone()))
}
