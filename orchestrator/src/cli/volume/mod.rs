//! The subcommands of `bulkhead volume`.

mod export;
mod import;

use std::fs::File;
use std::io::{self, Write};
use std::path::{self, Path};
use std::time::{Duration, Instant};

use bulkhead_backends::control::Request;
use bulkhead_client::Api;
use bulkhead_proto::{
    ApplyRequest, Condition, ConditionType, FlattenRequest, Kind, Object, Reference,
    RollbackRequest, Source, TakeSnapshotRequest, VolumeSpec, VolumeStatus, quantity,
};
use clap::Subcommand;

use self::export::Export;
use self::import::Import;
use super::progress::{follow, progress};
use super::session::{Target, backend_status};
use super::{CliError, Session, backup};
use crate::pieces;

/// What stands for standard input or output in place of a file.
const PIPE: &str = "-";
const TIMEOUT: Duration = Duration::from_secs(600);
const RECHECK: Duration = Duration::from_millis(100);

/// The subcommands of `bulkhead volume`.
#[derive(Subcommand)]
pub enum Volume {
    /// Create a volume from an image file in any format that qemu-img reads, which may be compressed
    Import(Import),
    /// Write a volume or a snapshot to a raw or qcow2 image; a volume is taken as it is at one instant
    Export(Export),
    /// Take a crash-consistent copy of a volume, which may be in use
    Snapshot {
        /// NAME, volume/NAME, or a backend's control socket
        volume: String,
        /// The snapshot's name, or with a socket its new file
        snapshot: String,
    },
    /// Back up a volume, which may be in use, and return when the backup is whole
    Backup(backup::Create),
    /// Return a volume to a snapshot or a backup; what it has now is lost, and its machine must be stopped
    Rollback {
        /// NAME or volume/NAME
        volume: String,
        /// NAME, snapshot/NAME or backup/NAME
        to: String,
        /// Which volume of a machine's backup [default: the one of the same name]
        #[arg(long, value_name = "VOLUME")]
        from_volume: Option<String>,
    },
    /// Free a clone, which may be in use, from its image or its snapshot
    Flatten {
        /// NAME or volume/NAME
        volume: String,
        /// Stop a flattening that is under way
        #[arg(long)]
        cancel: bool,
    },
    /// Grow a volume, which may be in use
    Resize {
        /// NAME, volume/NAME, or a backend's control socket
        volume: String,
        #[arg(value_parser = quantity::parse)]
        size: u64,
    },
    /// Accept that the host has lost writes to a volume, so that its flushes succeed again
    ///
    /// Writes that were not flushed before the failure may be gone. From here on the volume has what is
    /// on the host's disk, so mend the disk first, and have the guest check its filesystem afterwards.
    Acknowledge {
        /// NAME, volume/NAME, or a backend's control socket
        volume: String,
    },
}

impl Volume {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let done = match self {
            Self::Import(import) => import.run(session).await?,
            Self::Export(export) => return export.run(session).await,
            Self::Backup(create) => create.run(session).await?,
            Self::Rollback { volume, to, from_volume } => {
                roll_back(session, &volume, &to, from_volume.unwrap_or_default()).await?
            }
            Self::Flatten { volume, cancel } => flatten(session, &volume, cancel).await?,
            Self::Snapshot { volume, snapshot } => match target(session, &volume).await? {
                Target::Socket(client) => {
                    client.ask(&Request::Snapshot(path::absolute(&snapshot)?))?;
                    format!("wrote {snapshot}")
                }
                Target::Object(mut api, volume) => {
                    format!("{} created", take_snapshot(&mut api, volume, snapshot).await?.key())
                }
            },
            Self::Acknowledge { volume } => {
                let before = match target(session, &volume).await? {
                    Target::Socket(client) => {
                        let before = client.ask(&Request::Ping)?;
                        client.ask(&Request::AcknowledgeLoss).map(|_| before)?
                    }
                    Target::Object(mut api, volume) => {
                        let volume = volume.unwrap_or_default();
                        let before = backend_status(api.inspect(volume.clone()).await?)?;
                        api.acknowledge_loss(volume).await.map(|_| before)?
                    }
                };
                if before.disk.is_some_and(|disk| disk.flush_failed) {
                    format!(
                        "{volume} now has what is on the disk; have its guest check its filesystem"
                    )
                } else {
                    format!("{volume} has no lost writes to acknowledge")
                }
            }
            Self::Resize { volume, size } => {
                match target(session, &volume).await? {
                    Target::Socket(client) => drop(client.ask(&Request::Resize(size))?),
                    Target::Object(mut api, volume) => {
                        resize(&mut api, volume.unwrap_or_default(), size).await?
                    }
                }
                format!("{volume} has {}", quantity::format(size))
            }
        };
        Ok(writeln!(io::stdout(), "{done}")?)
    }
}

async fn target(session: &Session, typed: &str) -> Result<Target, CliError> {
    let is_name = bulkhead_proto::rules::is_name(typed);
    session.open_target(&if is_name { format!("volume/{typed}") } else { typed.into() }).await
}

async fn take_snapshot(
    api: &mut Api,
    volume: Option<Reference>,
    name: String,
) -> Result<Object, CliError> {
    Ok(Object::from_resource(
        api.take_snapshot(TakeSnapshotRequest { volume, name }).await?.get_ref(),
    )?)
}

async fn roll_back(
    session: &Session,
    volume: &str,
    to: &str,
    from_volume: String,
) -> Result<String, CliError> {
    let (kind, name) = to.split_once('/').unwrap_or(("snapshot", to));
    let source = Source { volume: from_volume, ..Source::default() };
    let source = match Kind::find(kind)? {
        Kind::VolumeSnapshot => Source { snapshot: name.into(), ..source },
        Kind::Backup => Source { backup: name.into(), ..source },
        _ => return Err(CliError::Usage("a volume can be rolled back to a snapshot or a backup")),
    };
    let (mut api, volume) = session.open_object(volume, "volume").await?;
    let named =
        |kind: Kind| Reference { kind: kind.to_string(), name: to.into(), ..volume.clone() };
    if api.get(named(Kind::Backup)).await.is_ok()
        && api.get(named(Kind::VolumeSnapshot)).await.is_err()
    {
        return Err(CliError::File(
            to.into(),
            "it is a backup, so write backup/ before its name".into(),
        ));
    }
    let done = api.rollback(RollbackRequest { volume: Some(volume), to: Some(source) }).await?;
    Ok(format!("{} rolled back to {to}", Object::from_resource(done.get_ref())?.key()))
}

async fn flatten(session: &Session, volume: &str, cancel: bool) -> Result<String, CliError> {
    let (mut api, volume) = session.open_object(volume, "volume").await?;
    let before = api.flatten(FlattenRequest { volume: Some(volume), cancel }).await?;
    let key = Object::from_resource(before.get_ref())?.key();
    if cancel {
        return Ok(format!("{key} is not being flattened"));
    }
    let (bar, mut has_begun) = (progress(0), false);
    let failure = |why: &str| {
        Some(Err(CliError::File(key.to_string(), format!("it is not flat yet: {why}"))))
    };
    let ended = follow(&mut api, &key, |volume| {
        let status: VolumeStatus = volume.status();
        let percent = status.progress.trim_end_matches('%').parse().unwrap_or(0);
        bar.set_length(quantity::bytes(&status.size));
        bar.set_position(quantity::bytes(&status.size) / 100 * percent);
        let ready = volume.condition(ConditionType::Ready).unwrap_or_default();
        match volume.condition(ConditionType::Flattened) {
            Some(flattened) if flattened.holds() => Some(Ok(format!("{key} flattened"))),
            _ if !ready.holds() && ready.reason != "Starting" => failure(&ready.message),
            Some(flattened) if flattened.reason != "Copying" => failure(&flattened.message),
            None if has_begun && ready.holds() => failure("that was cancelled"),
            flattened => {
                has_begun |= flattened.is_some();
                None
            }
        }
    });
    ended.await?
}

/// Applies the new size. Tries again if the volume changes, even only in its status, between the read and the write.
async fn apply_size(api: &mut Api, reference: &Reference, bytes: u64) -> Result<Object, CliError> {
    loop {
        let mut volume = Object::from_resource(api.get(reference.clone()).await?.get_ref())?;
        if volume.kind != "Volume" {
            return Err(CliError::Usage("only a volume can be resized"));
        }
        let spec = VolumeSpec { size: quantity::format(bytes), ..volume.spec() };
        volume.spec = Object::new(&volume.key(), &spec).spec;
        match api
            .apply(ApplyRequest { resources: vec![volume.to_resource()], dry_run: false })
            .await
        {
            Err(conflict) if conflict.code() == tonic::Code::Aborted => {}
            applied => return Ok(applied.map(|_| volume)?),
        }
    }
}

async fn resize(api: &mut Api, reference: Reference, bytes: u64) -> Result<(), CliError> {
    let volume = apply_size(api, &reference, bytes).await?;
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        let now = Object::from_resource(api.get(reference.clone()).await?.get_ref())?;
        let status: VolumeStatus = now.status();
        let is_obstacle = |condition: &&Condition| {
            let is_current = status.observed_generation == now.meta().generation;
            is_current
                && ["CannotGrow", "Attached", "BackendFailed"].contains(&condition.reason.as_str())
        };
        match status.conditions.iter().find(is_obstacle) {
            _ if quantity::bytes(&status.size) >= bytes => return Ok(()),
            _ if quantity::bytes(&now.spec::<VolumeSpec>().size) < bytes => {
                return Err(CliError::File(
                    now.key().to_string(),
                    "its growth was cancelled".into(),
                ));
            }
            Some(unmet)
                if unmet.reason != "Attached" || !volume.spec::<VolumeSpec>().engine.is_empty() =>
            {
                return Err(CliError::File(
                    now.key().to_string(),
                    format!("it has not grown: {}", unmet.message),
                ));
            }
            _ => tokio::time::sleep(RECHECK).await,
        }
    }
    Err(CliError::Timeout(format!("{} to grow", volume.key())))
}

fn about(path: &Path) -> impl Fn(io::Error) -> CliError {
    move |error| CliError::File(path.display().to_string(), error.to_string())
}

/// What is printed of a file that has been sent or received.
fn checksums(digest: &str, file: &File, with_sha256: bool) -> io::Result<String> {
    if !with_sha256 {
        return Ok(format!("digest {digest}"));
    }
    let progress = progress(pieces::length(file)?);
    let sha256 = pieces::sha256_of(file, |done| {
        progress.set_position(done);
        Ok(())
    })?;
    Ok(format!("digest {digest}, sha256 {sha256}"))
}
