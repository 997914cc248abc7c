//! Where a backup's chunks come from: a volume's backend, or a file that never changes.

use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use bulkhead_backends::CHUNK_BYTES;
use bulkhead_backends::control::BUSY;
use bulkhead_backends::control::backup::{Base, Frame, Frozen};
use bulkhead_host::ipc::Fd;
use bulkhead_host::staging;
use futures_util::stream::{self, Stream};
use tokio::sync::mpsc;

use crate::error::{RepositoryError, Result};
use crate::job::BackupJob;
use crate::pace::Pace;

/// What a source gives.
pub enum Piece {
    /// About how many bytes are to come.
    Planned(u64),
    /// A chunk's number and its bytes, of which a hole has none.
    Chunk(u64, Vec<u8>),
}

/// The error for a frame that was not expected, or for none.
fn unreadable(volume: &str, frame: io::Result<Frame>) -> RepositoryError {
    match frame {
        Ok(Frame::Failed(reason)) if reason == BUSY => RepositoryError::Busy(volume.into()),
        Ok(Frame::Failed(reason)) => RepositoryError::Volume(volume.into(), reason),
        _ => RepositoryError::Volume(volume.into(), "its backend has gone".into()),
    }
}

/// Has every backend hold its writes, and lets them go on once all do. That moment is the backup's instant.
pub fn freeze(job: &BackupJob, bases: Vec<Base>) -> Result<Vec<Frozen>> {
    let connections = || job.volumes.iter().map(|volume| &*volume.connection);
    // A failure to write shows when the answer is read.
    for (connection, base) in connections().zip(bases) {
        let _ = base.write(connection);
    }
    let await_one =
        |(connection, volume): (_, &bulkhead_proto::StoredVolume)| match Frame::read(connection) {
            Ok(Frame::Frozen(frozen)) => Ok(frozen),
            other => Err(unreadable(&volume.name, other)),
        };
    let frozen = connections().zip(&job.record.volumes).map(await_one).collect::<Result<_>>()?;
    for mut connection in connections() {
        let _ = connection.write_all(&[0]);
    }
    Ok(frozen)
}

/// Calls `next` on a thread of its own, a little ahead of the stream's reader.
fn read_ahead(
    mut next: impl FnMut() -> Result<Option<Piece>> + Send + 'static,
) -> impl Stream<Item = Result<Piece>> {
    let (sender, mut receiver) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut pace = Pace::begin();
        while let Some(piece) = next().transpose() {
            let has_failed = piece.is_err();
            if sender.blocking_send(piece).is_err() || has_failed {
                break;
            }
            pace.rest_if_due();
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

pub fn from_backend(volume: &str, connection: Fd) -> impl Stream<Item = Result<Piece>> + use<> {
    let volume = volume.to_owned();
    read_ahead(move || match Frame::read(&*connection) {
        Ok(Frame::Planned(bytes)) => Ok(Some(Piece::Planned(bytes))),
        Ok(Frame::Chunk(number, bytes)) => Ok(Some(Piece::Chunk(number, bytes))),
        Ok(Frame::End) => Ok(None),
        other => Err(unreadable(&volume, other)),
    })
}

pub fn from_file(file: Fd, file_bytes: u64) -> impl Stream<Item = Result<Piece>> {
    let mut next = None;
    read_ahead(move || {
        let Some(offset) = next else {
            next = Some(0);
            return Ok(Some(Piece::Planned(file_bytes.min(file.metadata()?.blocks() * 512))));
        };
        let number = staging::next_data(&file, offset)? / CHUNK_BYTES;
        let start = number * CHUNK_BYTES;
        if start >= file_bytes {
            return Ok(None);
        }
        let mut bytes = vec![0; CHUNK_BYTES.min(file_bytes - start) as usize];
        file.read_exact_at(&mut bytes, start)?;
        next = Some(start + CHUNK_BYTES);
        Ok(Some(Piece::Chunk(number, bytes)))
    })
}
