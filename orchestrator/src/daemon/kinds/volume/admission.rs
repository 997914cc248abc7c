//! The checks on a volume that the schema's rules cannot express.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use bulkhead_abi::blk::{Format, MAX_LAYERS, SECTOR_BYTES};
use bulkhead_backends::config::SocketConfig;
use bulkhead_proto::{
    ImageSpec, ImageStatus, Invalid, Object, Socket, Source, VolumeSnapshotSpec, VolumeSpec,
    VolumeStatus, quantity,
};

use crate::daemon::context::Daemon;
use crate::daemon::disks;
use crate::daemon::kinds::backend::admission::check_scheduling;
use crate::daemon::kinds::backend::engine::EngineSpec;
use crate::daemon::kinds::controller::{Admission, check_file};
use crate::daemon::kinds::host_paths::check_not_deletable;
use crate::settings;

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
    let format = disks::format_of(spec);
    let is_ours = spec.host_path.is_empty();
    // The format, the source and the use of encryption cannot change, or a guest's data could be read as an image's
    // header.
    let layout = |spec: &VolumeSpec| {
        (disks::format_of(spec), spec.source.clone(), spec.encryption.is_some())
    };
    let (field, problem) = match format {
        _ if is_ours && old.is_some_and(|old| layout(old) != layout(spec)) => {
            ("spec.format", "cannot change, and nor can the source or whether it is encrypted")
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
            let problem =
                spec.source.as_ref().and_then(|source| source_problem(admission, spec, source));
            return problem.map_or(Ok(()), |problem| Err(Invalid::new("spec.source", problem)));
        }
    };
    Err(Invalid::new(field, problem))
}

fn source_problem(
    Admission { daemon, state, key, .. }: &Admission,
    spec: &VolumeSpec,
    source: &Source,
) -> Option<String> {
    if source.image.is_empty() == source.snapshot.is_empty() {
        return Some("must name either an image or a snapshot".into());
    }
    let base_key = disks::source_key(&key.namespace, source);
    let base = state.get(&base_key)?;
    let size = if source.image.is_empty() {
        let snapshot: VolumeSnapshotSpec = base.spec();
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
    (depth >= MAX_LAYERS)
        .then(|| format!("{base_key} has {depth} layers already; export it, and import that"))
}
