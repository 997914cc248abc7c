//! The checks on a volume that the schema's rules cannot express.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use bulkhead_abi::blk::{Format, MAX_LAYERS, SECTOR_BYTES};
use bulkhead_backends::config::SocketConfig;
use bulkhead_proto::{
    ImageSpec, ImageStatus, Invalid, Key, Object, Restore, Socket, Source, VolumeSnapshotSpec,
    VolumeSpec, VolumeStatus, quantity,
};
use prost::Message;

use crate::daemon::context::Daemon;
use crate::daemon::kinds::backend::admission::check_scheduling;
use crate::daemon::kinds::backend::engine::EngineSpec;
use crate::daemon::kinds::backup::stored::find_restore;
use crate::daemon::kinds::controller::{Admission, check_file};
use crate::daemon::kinds::host_paths::check_not_deletable;
use crate::daemon::store::StoreState;
use crate::daemon::{disks, origin};
use crate::settings;

/// Gives a volume that is restored from a backup its size, and one that the store has lost its layout.
pub fn complete(
    daemon: &Daemon,
    state: &StoreState,
    new: &mut Object,
    old: Option<&Object>,
) -> Result<(), Invalid> {
    let (key, mut spec) = (new.key(), new.spec::<VolumeSpec>());
    let mut size = old.map(|old| old.spec::<VolumeSpec>().size);
    if old.is_none()
        && spec.host_path.is_empty()
        && let Some((had, layout)) = origin::lost_volume(&daemon.layout.volume_file(&key))
    {
        new.status = VolumeStatus { layout: Some(layout), ..Default::default() }.encode_to_vec();
        size = Some(had);
    }
    if let Some(source) = spec.source.as_ref().filter(|source| !source.backup.is_empty())
        && spec.size.is_empty()
    {
        spec.size = match size {
            Some(size) => size,
            None => {
                let restore = find_restore(state, &key, source)
                    .map_err(|problem| Invalid::new("spec.source", problem))?;
                quantity::format(restore.volume.unwrap_or_default().least_size())
            }
        };
        new.spec = spec.encode_to_vec();
    }
    Ok(())
}

pub fn check_source_is_one(field: &str, source: &Source) -> Result<(), Invalid> {
    match [&source.image, &source.snapshot, &source.backup]
        .iter()
        .filter(|name| !name.is_empty())
        .count()
    {
        1 if source.volume.is_empty() || !source.backup.is_empty() => Ok(()),
        1 => Err(Invalid::new(format!("{field}.volume"), "can only go with a backup")),
        _ => Err(Invalid::new(field, "must name either an image, a snapshot or a backup")),
    }
}

/// Finds what a volume with this spec gets from a backup, if it can be served from that.
pub fn check_restore(
    state: &StoreState,
    key: &Key,
    spec: &VolumeSpec,
    source: &Source,
    by_tenant: bool,
) -> Result<Restore, String> {
    let restore = find_restore(state, key, source)?;
    let stored = restore.volume.clone().unwrap_or_default();
    let problem = match spec.encryption.is_some() {
        _ if stored.operators && by_tenant => {
            "is of a volume that only the operator may copy".into()
        }
        false if stored.encrypted => {
            "is encrypted, so the volume needs its key as spec.encryption".into()
        }
        true if !stored.encrypted => "is not encrypted, so the volume cannot be".into(),
        _ if stored.bytes > quantity::bytes(&spec.size) => {
            format!("has {}, which is more than spec.size", quantity::format(stored.bytes))
        }
        _ if !spec.engine.is_empty() => {
            "cannot be restored under an engine; set that afterwards".into()
        }
        _ if spec.read_only => "cannot be restored read-only; set that afterwards".into(),
        _ => return Ok(restore),
    };
    Err(format!("{} {problem}", disks::source_key(&key.namespace, source)))
}

pub fn check(
    admission @ Admission { daemon, state, key, new, old, .. }: &Admission,
) -> Result<(), Invalid> {
    let served = old.map(|old| old.status::<VolumeStatus>().size).filter(|size| !size.is_empty());
    let holds_more = old.is_some_and(|old| !old.status::<VolumeStatus>().held.is_empty());
    let spec = new.spec::<VolumeSpec>();
    let old = old.map(Object::spec::<VolumeSpec>);
    match (spec.size.is_empty(), spec.host_path.is_empty()) {
        (true, true) => {
            return Err(Invalid::new("spec.size", "is required, unless there is a hostPath"));
        }
        (false, false) => {
            return Err(Invalid::new(
                "spec.size",
                "cannot go with a hostPath, which has a size of its own",
            ));
        }
        (false, true) if !quantity::bytes(&spec.size).is_multiple_of(SECTOR_BYTES) => {
            return Err(Invalid::new(
                "spec.size",
                "must be a multiple of 512 bytes; use a unit such as Mi or Gi",
            ));
        }
        (false, true) => {}
        (true, false) => {
            check_host_path(daemon, &spec.host_path)?;
            check_not_deletable(state, key, &spec.host_path)?;
        }
    }
    check_layers(admission, &spec, old.as_ref())?;
    if let Some(old) = old {
        if old.host_path != spec.host_path {
            return Err(Invalid::new("spec.hostPath", "cannot change; make another volume"));
        }
        // Until the volume has reported a size, the quota cannot tell how much of its file lies
        // beyond that size.
        if holds_more && served.is_none() && old.source.is_none() && old.size != spec.size {
            return Err(Invalid::new("spec.size", "can change once the volume has been ready"));
        }
        // The size may go back down to the size that is served, which cancels a growth that has not taken place.
        let least = served
            .filter(|size| quantity::bytes(size) < quantity::bytes(&old.size))
            .unwrap_or(old.size);
        if quantity::bytes(&spec.size) < quantity::bytes(&least) {
            return Err(Invalid::new("spec.size", format!("cannot shrink from {least}")));
        }
    }
    if let Some(socket) = &spec.socket {
        socket_config(socket)?;
        if socket.path.len() > 107 || !Path::new(&socket.path).parent().is_some_and(Path::is_dir) {
            return Err(Invalid::new(
                "spec.socket.path",
                "must have at most 107 bytes, and be in a directory that exists",
            ));
        }
        let has_it = |other: &Object| {
            other
                .spec::<VolumeSpec>()
                .socket
                .is_some_and(|other| Path::new(&other.path) == Path::new(&socket.path))
        };
        if let Some((other, _)) =
            state.range(key.kind, None, None).find(|(other, object)| other != key && has_it(object))
        {
            return Err(Invalid::new(
                "spec.socket.path",
                format!("is that of {other} in the namespace {}", other.namespace),
            ));
        }
        if let Some(user) = state.dependents(key).next() {
            return Err(Invalid::new(
                "spec.socket",
                format!("cannot be set while {user} uses the volume"),
            ));
        }
    }
    check_scheduling(spec.scheduling.as_ref())?;
    EngineSpec::from(&spec).check(daemon)
}

/// Looks up the owner of the operator's socket, and parses its mode.
pub fn socket_config(socket: &Socket) -> Result<SocketConfig, Invalid> {
    let owner = settings::owner(&socket.owner)
        .map_err(|problem| Invalid::new("spec.socket.owner", problem))?;
    let mode = settings::mode(&socket.mode)
        .map_err(|problem| Invalid::new("spec.socket.mode", problem))?;
    Ok(SocketConfig { path: socket.path.clone().into(), mode, uid: owner.uid, gid: owner.gid })
}

fn check_host_path(daemon: &Daemon, path: &str) -> Result<(), Invalid> {
    check_file(
        "spec.hostPath",
        path,
        |kind| kind.is_file() || kind.is_block_device(),
        "a regular file or a block device",
    )?;
    daemon.layout.check_outside(path)
}

fn check_layers(
    admission: &Admission,
    spec: &VolumeSpec,
    old: Option<&VolumeSpec>,
) -> Result<(), Invalid> {
    let has_layout = admission.new.status::<VolumeStatus>().layout.is_some();
    let is_restoring = disks::is_being_restored(admission.new);
    let format = disks::format_of(&disks::present_spec(admission.new));
    let is_ours = spec.host_path.is_empty();
    // The format, the source and the use of encryption cannot change, or a guest's data could be read as an image's
    // header. A volume with a layout no longer goes by the first two, so they may be left out.
    let layout = |spec: &VolumeSpec| {
        (disks::format_of(spec), spec.source.clone(), spec.encryption.is_some())
    };
    let changes = |old: &VolumeSpec| match spec.source {
        None if has_layout && (spec.format.is_empty() || spec.format == old.format) => {
            old.encryption.is_some() != spec.encryption.is_some()
        }
        _ => layout(old) != layout(spec),
    };
    let (field, problem) = match format {
        _ if is_ours && old.is_some_and(changes) => {
            ("spec.format", "cannot change, and nor can the source or whether it is encrypted")
        }
        _ if is_restoring && (spec.read_only || !spec.engine.is_empty()) => {
            ("spec", "can have readOnly or an engine once the volume has been restored")
        }
        _ if spec.source.as_ref().is_some_and(|source| !source.backup.is_empty())
            && (!is_ours || !spec.format.is_empty()) =>
        {
            (
                "spec.source",
                "makes a file in the backup's format, so it cannot go with a hostPath or a format",
            )
        }
        _ if spec.source.is_some() && (!is_ours || spec.format == "raw") => (
            "spec.source",
            "makes a file in qcow2, so it cannot go with a hostPath or the format raw",
        ),
        _ if !spec.backing.is_empty() && (is_ours || format != Format::Qcow2) => {
            ("spec.backing", "needs a hostPath in the format qcow2")
        }
        Format::Qcow2 | Format::Luks if !spec.engine.is_empty() => {
            ("spec.engine", "serves only raw volumes that are not encrypted")
        }
        Format::Qcow2 | Format::Luks
            if is_ours && spec.read_only && old.is_none_or(|old| old.size != spec.size) =>
        {
            ("spec.readOnly", "can be set only once the volume has been made at its size")
        }
        _ => {
            if let Some(key) = &spec.encryption {
                check_file(
                    "spec.encryption.keyFile",
                    &key.key_file,
                    |kind| kind.is_file(),
                    "a regular file",
                )?;
            }
            let source = spec.source.as_ref().filter(|_| !has_layout);
            source.map_or(Ok(()), |source| check_source_is_one("spec.source", source))?;
            let problem = source.and_then(|source| source_problem(admission, spec, source));
            return problem.map_or(Ok(()), |problem| Err(Invalid::new("spec.source", problem)));
        }
    };
    Err(Invalid::new(field, problem))
}

fn source_problem(
    Admission { daemon, state, key, by_tenant, .. }: &Admission,
    spec: &VolumeSpec,
    source: &Source,
) -> Option<String> {
    if !source.backup.is_empty() {
        return check_restore(state, key, spec, source, *by_tenant).err();
    }
    let base_key = disks::source_key(&key.namespace, source);
    let base = state.get(&base_key)?;
    let size = if source.image.is_empty() {
        let snapshot: VolumeSnapshotSpec = base.spec();
        if snapshot.size.is_empty() {
            return Some(format!("{base_key} has yet to be taken"));
        }
        if snapshot.temporary {
            return Some(format!("{base_key} goes when its export ends"));
        }
        if snapshot.encryption.is_some() && spec.encryption.is_none() {
            return Some(format!(
                "{base_key} is encrypted, so the volume needs its key as spec.encryption"
            ));
        }
        snapshot.size
    } else if base.spec::<ImageSpec>().disk.is_empty() {
        return Some(format!("{base_key} has no disk"));
    } else {
        base.status::<ImageStatus>().size
    };
    if quantity::bytes(&size) > quantity::bytes(&spec.size) {
        return Some(format!("{base_key} has {size}, which is more than spec.size"));
    }
    let depth = disks::backing(daemon, state, &key.namespace, Some(source), &[]).len();
    (depth >= MAX_LAYERS).then(|| {
        format!("{base_key} has {depth} layers already; flatten its volume, and take another")
    })
}
