//! Taking a volume's snapshot, and moving images in and out.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_backends::config::{Cache, DiskConfig, Format};
use bulkhead_backends::control::Request;
use bulkhead_backends::tender::survey::Errand;
use bulkhead_host::process::await_readable;
use bulkhead_host::{describe, staging};
use bulkhead_proto::{
    ApplyRequest, ExportRequest, ImportRequest, Invalid, Key, Kind, Object, Piece, Resource,
    TakeSnapshotRequest, VolumeSnapshotSpec, VolumeSpec, VolumeStatus, quantity, resource, rules,
};
use tokio::task::{block_in_place, spawn_blocking};
use tonic::{Status, Streaming};

use super::caller::{Access, Caller};
use super::read::find;
use super::{Outbox, invalid, operate, write};
use crate::daemon::disks::DisksError;
use crate::daemon::kinds::namespace;
use crate::daemon::{Daemon, disks, reconcile};
use crate::pieces::{Cutter, Joiner, PieceError};

/// Beyond an eighth of the size: room for an image's tables and its LUKS header.
const OVERHEAD_BYTES: u64 = 16 << 20;
const PIECE_PATIENCE: Duration = Duration::from_secs(60);
const SURVEY_RECHECK: Duration = Duration::from_millis(20);
const MAX_EMITTED_BYTES: u64 = 1 << 20;

fn failed(error: impl std::error::Error + 'static) -> Status {
    Status::failed_precondition(describe(&error))
}

fn key_of(
    caller: &Caller,
    reference: Option<&bulkhead_proto::Reference>,
    kind: &str,
    access: Access,
) -> Result<Key, Status> {
    let key = caller.key(reference, access)?;
    let is_right = key.kind.name == kind;
    is_right
        .then_some(key)
        .ok_or_else(|| Status::invalid_argument(format!("the call needs a {kind}")))
}

pub fn take_snapshot(
    daemon: &Daemon,
    caller: &Caller,
    request: TakeSnapshotRequest,
) -> Result<Resource, Status> {
    let volume_key = key_of(caller, request.volume.as_ref(), "Volume", Access::Write)?;
    rules::check_name("name", &request.name).map_err(invalid)?;
    let key = Key::new(Kind::named("VolumeSnapshot"), &volume_key.namespace, &request.name);
    let file = daemon.layout.snapshot_file(&key);
    let taken = daemon.store.transact(|transaction| {
        let volume = find(transaction, caller, &volume_key)?;
        let (spec, size) = (volume.spec::<VolumeSpec>(), volume.status::<VolumeStatus>().size);
        if transaction.get(&key).is_some() || file.exists() {
            return Err(Status::already_exists(format!("{key} exists already")));
        }
        if spec.socket.is_some() || !spec.host_path.is_empty() {
            caller.require_operator(&format!("copy {volume_key}, which is theirs"))?;
        }
        if volume.is_being_deleted() || !volume.has_condition("Ready") {
            return Err(Status::failed_precondition(format!("{volume_key} is not ready")));
        }
        // Else the backend may be serving it in another format than the spec's.
        if !spec.host_path.is_empty() && !volume.has_condition("UpToDate") {
            return Err(Status::failed_precondition(format!(
                "a change of {volume_key} has yet to take effect"
            )));
        }
        let format = disks::format_of(&spec).to_string();
        let VolumeSpec { source, backing, encryption, isolation, .. } = spec;
        let spec = VolumeSnapshotSpec {
            volume: volume_key.name.clone(),
            size,
            format,
            source,
            backing,
            encryption,
            isolation,
        };
        let before = transaction.usage(&key.namespace);
        let snapshot = transaction.put(Object::new(&key, &spec));
        write::check_may_change(caller, &snapshot)?;
        let namespace =
            find(transaction, caller, &Key::new(Kind::named("Namespace"), "", &key.namespace))?;
        let fits = namespace::check_quota(&namespace, before, transaction.usage(&key.namespace));
        fits.map(|()| snapshot).map_err(|problem| Status::resource_exhausted(problem.to_string()))
    })?;
    let copied = fs::create_dir_all(file.with_file_name("")).map_err(failed);
    let copied = copied
        .and_then(|()| operate::ask(daemon, caller, &volume_key, &Request::Snapshot(file.clone())));
    let settled = daemon.store.transact(|transaction| {
        let is_it = |now: &&Arc<Object>| now.meta().created_version == taken.meta().created_version;
        let mut snapshot = Object::clone(
            transaction.get(&key).filter(is_it).ok_or(Status::aborted("it was deleted"))?,
        );
        match &copied {
            Ok(report) => {
                // The volume may have grown in between.
                let status: serde_json::Value =
                    serde_json::from_str(&report.status_json).map_err(failed)?;
                let size = quantity::format(status["disk"]["bytes"].as_u64().unwrap_or(0));
                snapshot.spec =
                    Object::new(&key, &VolumeSnapshotSpec { size, ..snapshot.spec() }).spec;
                snapshot = Object::clone(&transaction.put(snapshot));
                snapshot.status = prost::Message::encode_to_vec(&reconcile::common(
                    &snapshot,
                    "Ready",
                    &[("Ready", Ok(()))],
                ));
            }
            Err(_) if file.exists() || transaction.dependents(&key).next().is_some() => {}
            Err(_) => {
                transaction.remove(&key);
                return Ok(taken);
            }
        }
        Ok::<_, Status>(transaction.put(snapshot))
    })?;
    copied.map(|_| caller.show(&settled))
}

pub async fn import(
    daemon: &Daemon,
    caller: &Caller,
    mut messages: Streaming<ImportRequest>,
) -> Result<Resource, Status> {
    let _turn = caller.import_turn()?;
    let mut next = async || {
        let message = tokio::time::timeout(PIECE_PATIENCE, messages.message()).await;
        message.map_err(|_| Status::deadline_exceeded("no more of the image has come"))?
    };
    let ImportRequest { volume, mut piece } = next().await?.unwrap_or_default();
    let volume = Resource {
        kind: Some(resource::Kind::Volume(
            volume.ok_or(invalid(Invalid::new("volume", "is required")))?,
        )),
    };
    let create = |dry_run, last: &dyn Fn() -> Result<(), Status>| {
        let request = ApplyRequest { resources: vec![volume.clone()], dry_run };
        let is_new = |is_new| {
            if is_new { last() } else { Err(Status::already_exists("the volume exists already")) }
        };
        let applied = write::apply_with(daemon, caller, request, is_new)?;
        Ok::<_, Status>(
            applied.results.into_iter().find_map(|result| result.resource).unwrap_or_default(),
        )
    };
    let admitted =
        Object::from_resource(&block_in_place(|| create(true, &|| Ok(())))?).map_err(invalid)?;
    let (spec, path) = (admitted.spec::<VolumeSpec>(), daemon.layout.volume_file(&admitted.key()));
    if spec.source.is_some() || !spec.host_path.is_empty() {
        return Err(Status::invalid_argument(
            "an imported volume has neither a source nor a hostPath",
        ));
    }
    let (size, format) = (quantity::bytes(&spec.size), disks::format_of(&spec));
    let dir = path.ancestors().nth(2).unwrap_or(&path);
    let file = fs::create_dir_all(dir).and_then(|()| staging::stage(dir)).map_err(failed)?;
    let mut joiner = Joiner::new(
        &file,
        if format == Format::Raw { size } else { size + size / 8 + OVERHEAD_BYTES },
    );
    let refuse = |error: PieceError| Status::invalid_argument(describe(&error));
    while piece
        .map_or(Ok(None), |piece| block_in_place(|| joiner.push(piece)))
        .map_err(refuse)?
        .is_none()
    {
        piece = next().await?.ok_or(PieceError::CutShort).map_err(refuse)?.piece;
    }
    verify_import(daemon, &file, &spec).await?;
    block_in_place(|| {
        file.sync_all().map_err(failed)?;
        let publish = || {
            fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| staging::publish(&file, &path))
        };
        let created = create(false, &|| publish().map_err(failed));
        // Else a later volume of that name would take it for its own.
        if created.is_err() && file.metadata().is_ok_and(|file| file.nlink() > 0) {
            let _ = fs::remove_file(&path);
        }
        created
    })
}

/// As its backend would open it, so that what is accepted can start. The survey ends with the call.
async fn verify_import(daemon: &Daemon, file: &File, spec: &VolumeSpec) -> Result<(), Status> {
    let format = disks::format_of(spec);
    if format == Format::Raw {
        return match spec.format.is_empty() && bulkhead_backends::looks_like_qcow(file) {
            true => Err(invalid(Invalid::new(
                "spec.format",
                "the image looks like qcow2; set it to qcow2, or to raw for its bytes",
            ))),
            false => Ok(()),
        };
    }
    let config = DiskConfig {
        bytes: Some(quantity::bytes(&spec.size)),
        cache: if spec.cache == "direct" { Cache::Direct } else { Cache::Cached },
        key_file: spec.encryption.as_ref().map(|key| key.key_file.clone().into()),
        ..DiskConfig::new(staging::path_of(file), Some(format))
    };
    let refuse = |error: DisksError| {
        Status::invalid_argument(format!("the image is refused: {}", describe(&error)))
    };
    let start = || Ok(disks::survey(daemon, config, Errand::Verify, &spec.isolation)?.start()?);
    let surveyor = block_in_place(start).map_err(refuse)?;
    while !await_readable(&[surveyor.as_fd()], Some(Duration::ZERO)) {
        tokio::time::sleep(SURVEY_RECHECK).await;
    }
    block_in_place(|| surveyor.finish()).map_err(|error| refuse(error.into()))
}

pub struct Export {
    config: DiskConfig,
    isolation: String,
}

impl Export {
    pub fn open(daemon: &Daemon, caller: &Caller, request: ExportRequest) -> Result<Self, Status> {
        let key = key_of(caller, request.snapshot.as_ref(), "VolumeSnapshot", Access::Read)?;
        daemon.store.read(|state| {
            let snapshot = find(state, caller, &key)?;
            let spec: VolumeSnapshotSpec = snapshot.spec();
            if !snapshot.has_condition("Ready") {
                return Err(Status::failed_precondition(format!("{key} is not ready")));
            }
            if spec.encryption.is_some() {
                caller.require_operator("export what is encrypted")?;
                let refusal = Status::failed_precondition(
                    "it is encrypted, and its export is not; pass --decrypt",
                );
                request.decrypt.then_some(()).ok_or(refusal)?;
            }
            let config = DiskConfig {
                read_only: true,
                backing: disks::backing(
                    daemon,
                    state,
                    &key.namespace,
                    spec.source.as_ref(),
                    &spec.backing,
                ),
                key_file: spec.encryption.map(|key| key.key_file.into()),
                ..DiskConfig::new(
                    daemon.layout.snapshot_file(&key),
                    Some(disks::format_named(&spec.format)),
                )
            };
            Ok(Self { config, isolation: spec.isolation })
        })
    }

    pub async fn run(
        self,
        daemon: Arc<Daemon>,
        caller: Caller,
        outbox: Outbox<Piece>,
    ) -> Result<(), Status> {
        // It ends once this future has been dropped.
        let (sender, mut pieces) = tokio::sync::mpsc::channel(1);
        let send =
            move |piece| sender.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe.into());
        let cutting = spawn_blocking(move || self.cut(&daemon, Cutter::new(send)));
        while let Some(piece) = pieces.recv().await {
            outbox.send(piece).await?;
        }
        cutting.await.map_err(failed)?.map_err(|error| caller.censor(failed(error)))
    }

    fn cut(
        self,
        daemon: &Daemon,
        mut cutter: Cutter<impl FnMut(Piece) -> io::Result<()>>,
    ) -> Result<(), DisksError> {
        let (mut survey, (emitted, output)) =
            (disks::survey(daemon, self.config, Errand::Export, &self.isolation)?, io::pipe()?);
        survey.output = Some(output.into());
        let (state, surveyor) = (survey.image.state()?, survey.start()?);
        let (mut emitted, mut header) = (BufReader::new(emitted), [[0; 8]; 2]);
        let disordered = || io::Error::other("the component's pieces are out of order");
        while emitted.read_exact(header.as_flattened_mut()).is_ok() {
            let [offset, len] = header.map(u64::from_ne_bytes);
            cutter.skip(
                offset
                    .checked_sub(cutter.len)
                    .filter(|_| len <= MAX_EMITTED_BYTES)
                    .ok_or_else(disordered)?,
            )?;
            let mut data = vec![0; len as usize];
            emitted.read_exact(&mut data)?;
            cutter.push(&data)?;
        }
        surveyor.finish()?;
        cutter.skip(state.bytes.get().checked_sub(cutter.len).ok_or_else(disordered)?)?;
        Ok(cutter.finish().map(drop)?)
    }
}
