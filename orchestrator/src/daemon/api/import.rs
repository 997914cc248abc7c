//! Making a volume from an image that arrives through the API.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_backends::config::{Cache, DiskConfig, Format};
use bulkhead_backends::image_job::ImageJobKind;
use bulkhead_host::process::await_readable;
use bulkhead_host::space::Allowance;
use bulkhead_host::staging::{self, StagedFile};
use bulkhead_host::{clock, describe};
use bulkhead_proto::piece::Content;
use bulkhead_proto::{
    ApplyRequest, ImportProgress, ImportRequest, Invalid, Object, Piece, Resource, Volume,
    VolumeSpec, VolumeStatus, quantity, resource,
};
use prost::Message;
use tokio::task::{block_in_place, spawn_blocking};
use tonic::{Status, Streaming};

use super::caller::Caller;
use super::error::{failed, invalid};
use super::operation::Cancellation;
use super::reservation::{StorageReservation, check_quota};
use super::stream::ResponseSender;
use super::write;
use crate::convert::{self, Conversion, ConvertError, MAX_DISK_BYTES, Progress};
use crate::daemon::context::Daemon;
use crate::daemon::disks::{self, DisksError};
use crate::daemon::store::Transaction;
use crate::pieces::{self, Ending, Joiner, PieceError};

/// The size with which a volume that has none is admitted, before its image has arrived.
const LEAST_SIZE: &str = "1Mi";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const PIECE_TIMEOUT: Duration = Duration::from_secs(60);
const IMAGE_JOB_RECHECK: Duration = Duration::from_millis(20);

pub async fn import(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    mut messages: Streaming<ImportRequest>,
    progress: Option<ResponseSender<ImportProgress>>,
) -> Result<Resource, Status> {
    let _permit = caller.import_permit()?;
    let mut next = async || {
        let message = tokio::time::timeout(PIECE_TIMEOUT, messages.message()).await;
        message.map_err(|_| Status::deadline_exceeded("no more of the image has come"))?
    };
    let ImportRequest { volume, mut piece } = next().await?.unwrap_or_default();
    let volume = volume.ok_or(invalid(Invalid::new("volume", "is required")))?;
    let mut spec = volume.spec.clone().unwrap_or_default();
    let with_spec = |spec: &VolumeSpec| Resource {
        kind: Some(resource::Kind::Volume(Volume { spec: Some(spec.clone()), ..volume.clone() })),
    };
    let has_size = !spec.size.is_empty();
    if !has_size && spec.host_path.is_empty() {
        spec.size = LEAST_SIZE.into();
    }
    let admitted = block_in_place(|| create(daemon, caller, &with_spec(&spec), None))?;
    let admitted = Object::from_resource(&admitted).map_err(invalid)?;
    if spec.source.is_some() || !spec.host_path.is_empty() {
        return Err(Status::invalid_argument(
            "an imported volume has neither a source nor a hostPath",
        ));
    }

    let namespace = admitted.meta().namespace.clone();
    let mut reservation = StorageReservation { daemon: Arc::clone(daemon), namespace, bytes: 0 };
    block_in_place(|| reservation.cover(quantity::bytes(&spec.size)))?;
    let most_disk_bytes = if has_size { quantity::bytes(&spec.size) } else { MAX_DISK_BYTES };
    let is_verbatim = spec.format == "raw";
    let most_bytes = if is_verbatim && spec.encryption.is_none() {
        most_disk_bytes
    } else {
        convert::most_file_bytes(most_disk_bytes)
    };
    let dir = daemon.layout.volumes_dir();
    let stage = || fs::create_dir_all(&dir).and_then(|()| staging::stage(&dir));
    let mut file = block_in_place(stage).map_err(failed)?;
    let mut joiner = Joiner::new(&*file, most_bytes);
    let mut allowance = Allowance::default();
    let mut data_bytes = 0;
    let mut receive = |piece: Piece| {
        if let Some(Content::Data(data)) = &piece.content {
            data_bytes += data.len() as u64;
            if !allowance.take(&*file, data.len() as u64, 0, clock::now()) {
                return Err(Status::resource_exhausted("the host's disk is full"));
            }
        }
        let ending = joiner.push(piece).map_err(refuse)?;
        reservation.cover(data_bytes).map(|()| ending)
    };
    let ending = loop {
        if let Some(ending) = piece.map_or(Ok(None), |piece| block_in_place(|| receive(piece)))? {
            break ending;
        }
        piece = next().await?.ok_or(PieceError::CutShort).map_err(refuse)?.piece;
    };
    if let Ending::Sha256(said) = ending {
        check_sha256(file.try_clone().map_err(failed)?, said).await?;
    }

    if !is_verbatim {
        let format;
        (file, format, reservation) = convert(file, most_bytes, reservation, progress).await?;
        take_format(&mut spec, format)?;
    }
    let format = disks::format_of(&spec);
    let bytes = block_in_place(|| pieces::volume_bytes(&file, format == Format::Qcow2));
    let bytes = bytes.map_err(failed)?;
    if format == Format::Raw && bytes > most_disk_bytes {
        return Err(refuse(PieceError::TooLong(most_disk_bytes)));
    }
    if !has_size {
        spec.size = quantity::format(bytes);
        block_in_place(|| reservation.cover(bytes))?;
    }
    verify(daemon, &file, &spec).await?;
    let synced = file.try_clone().map_err(failed)?;
    spawn_blocking(move || synced.sync_all()).await.map_err(failed)?.map_err(failed)?;
    block_in_place(|| {
        drop(reservation);
        create(daemon, caller, &with_spec(&spec), Some(&file))
    })
}

/// Unpacks and converts the file within the namespace's quota. The conversion is cancelled when the call ends.
async fn convert(
    file: StagedFile,
    most_bytes: u64,
    mut reservation: StorageReservation,
    responses: Option<ResponseSender<ImportProgress>>,
) -> Result<(StagedFile, Format, StorageReservation), Status> {
    let (cancellation, _guard) = Cancellation::new();
    let work = move || {
        let dir = &reservation.daemon.layout.volumes_dir();
        let mut last_sent: Option<(String, Duration)> = None;
        let watch = &mut |Progress { step, done_bytes, total_bytes, file_bytes }: Progress| {
            if !cancellation.is_wanted() {
                return Err(ConvertError::Cancelled);
            }
            let now = clock::now();
            if let Some(responses) = &responses
                && last_sent.as_ref().is_none_or(|(last, due)| last != step || now >= *due)
            {
                // A caller that reads slowly misses some reports.
                let report =
                    ImportProgress { step: step.into(), done_bytes, total_bytes, volume: None };
                let _ = responses.0.try_send(Ok(report));
                last_sent = Some((step.into(), now + PROGRESS_INTERVAL));
            }
            reservation.cover(file_bytes).map_err(|full| ConvertError::Quota(full.message().into()))
        };
        let converted = Conversion { dir, most_bytes, watch }.run(file);
        converted.map(|(file, format)| (file, format, reservation))
    };
    spawn_blocking(work).await.map_err(failed)?.map_err(|error| match error {
        ConvertError::Quota(_) | ConvertError::DiskFull => {
            Status::resource_exhausted(error.to_string())
        }
        ConvertError::NoTool { .. }
        | ConvertError::Killed(_)
        | ConvertError::User(_)
        | ConvertError::Io(_) => failed(error),
        _ => refuse_image(describe(&error)),
    })
}

/// Records in the spec the format that the image was found to have, unless the spec contradicts that.
fn take_format(spec: &mut VolumeSpec, found: Format) -> Result<(), Status> {
    match found {
        Format::Qcow2 => spec.format = found.to_string(),
        _ if !spec.format.is_empty() => {
            return Err(refuse_image(format!("it is not in the format {}", spec.format)));
        }
        Format::Luks if spec.encryption.is_none() => return Err(refuse_image(ConvertError::NoKey)),
        Format::Raw | Format::Luks => {}
    }
    Ok(())
}

fn refuse_image(reason: impl Display) -> Status {
    Status::invalid_argument(format!("the image is refused: {reason}"))
}

fn refuse(error: PieceError) -> Status {
    match error {
        PieceError::Io(error) => failed(error),
        error => Status::invalid_argument(describe(&error)),
    }
}

/// Stores the volume; with no file this is a dry run. The file gets the volume's incoming path in
/// the same transaction, and the volume's first pass moves it into place. If the daemon dies before
/// the volume is stored, the next daemon removes the file.
fn create(
    daemon: &Daemon,
    caller: &Caller,
    volume: &Resource,
    file: Option<&StagedFile>,
) -> Result<Resource, Status> {
    let request = ApplyRequest { resources: vec![volume.clone()], dry_run: file.is_none() };
    let attach_file = |transaction: &mut Transaction, created: &[Arc<Object>]| {
        let [volume] = created else {
            return Err(Status::already_exists("the volume exists already"));
        };
        if daemon.layout.volume_file(&volume.key()).symlink_metadata().is_ok() {
            return Err(Status::already_exists(
                "the file of a volume of this name exists already; apply its manifest to get it back",
            ));
        }
        let Some(file) = file else { return Ok(()) };
        let declared = quantity::bytes(&volume.spec::<VolumeSpec>().size);
        let held = disks::held_by_volume(&staging::path_of(file), declared);
        let status = VolumeStatus { held, ..Default::default() }.encode_to_vec();
        let namespace = &volume.meta().namespace;
        let before = transaction.usage(&volume.meta().namespace);
        transaction.put(Object { status, ..Object::clone(volume) });
        check_quota(transaction, namespace, before, transaction.usage(namespace))?;
        staging::publish(file, &daemon.layout.incoming_file(volume)).map_err(failed)
    };
    let applied = write::apply_with(daemon, caller, request, attach_file)?;
    Ok(applied.results.into_iter().find_map(|result| result.resource).unwrap_or_default())
}

/// Checks the file against the SHA-256 that the client sent. Hashing a large file is slow, so it is cancelled when the
/// call ends.
async fn check_sha256(file: File, said: String) -> Result<(), Status> {
    let (cancellation, _guard) = Cancellation::new();
    let hash = move || {
        pieces::sha256_of(&file, |_| {
            if cancellation.is_wanted() { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        })
    };
    let found = spawn_blocking(hash).await.map_err(failed)?.map_err(failed)?;
    if said.eq_ignore_ascii_case(&found) { Ok(()) } else { Err(refuse(PieceError::Checksum)) }
}

/// Opens the image as its backend would, so that an accepted volume can start. The image job ends
/// with the call.
async fn verify(daemon: &Daemon, file: &File, spec: &VolumeSpec) -> Result<(), Status> {
    let format = disks::format_of(spec);
    if format == Format::Raw {
        return Ok(());
    }
    let config = DiskConfig {
        bytes: Some(quantity::bytes(&spec.size)),
        cache: if spec.cache == "direct" { Cache::Direct } else { Cache::Cached },
        key_file: spec.encryption.as_ref().map(|key| key.key_file.clone().into()),
        ..DiskConfig::new(staging::path_of(file), Some(format))
    };
    let refuse = |error: DisksError| refuse_image(describe(&error));
    let start = || {
        let image_job = disks::image_job(daemon, config, ImageJobKind::Verify, &spec.isolation)?;
        Ok((image_job.image.state()?, image_job.start()?))
    };
    let (state, job) = block_in_place(start).map_err(refuse)?;
    while !await_readable(&[job.as_fd()], Some(Duration::ZERO)) {
        tokio::time::sleep(IMAGE_JOB_RECHECK).await;
    }
    block_in_place(|| job.finish()).map_err(|error| refuse(error.into()))?;
    match state.layers.get(0).retained_bytes {
        0 => Ok(()),
        retained => block_in_place(|| disks::set_retained(file, retained)).map_err(|error| {
            Status::failed_precondition(format!(
                "cannot record what the image's snapshots and compressed clusters hold: {error}; \
                 flatten it with `qemu-img convert`"
            ))
        }),
    }
}
