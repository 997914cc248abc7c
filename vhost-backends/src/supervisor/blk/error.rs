//! Why work on a disk was refused or failed.

use std::io;
use std::path::PathBuf;

use crate::services::blk::DiskError;
use crate::services::blk::image_job::ImageJobError;
use crate::supervisor::stop::Stopping;

/// A failure to open, grow or copy a disk, or to acknowledge its lost writes.
#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error("this backend has no image of its own")]
    NoImage,
    #[error("a disk that an engine serves grows only when its backend starts")]
    EngineGrows,
    #[error(
        "an engine on the host writes past the tender, so its disk cannot be copied at one instant"
    )]
    EngineWrites,
    #[error("{}", crate::shared::control::BUSY)]
    Busy,
    #[error("the requests in flight did not finish in time; see the status")]
    NotQuiet,
    #[error("the host has lost writes to it; see `bulkhead volume acknowledge --help`")]
    WritesLost,
    #[error("the host's disk still fails")]
    StillFailing(#[source] io::Error),
    #[error("cannot restart the tender: {0}")]
    Restart(String),
    #[error("it was given up, since it would have held the tenant's requests for a second")]
    TooSlow,
    #[error(
        "cannot record that it is raw; pass --format raw, or a --state-dir that can be written"
    )]
    Unmarked(#[source] io::Error),
    #[error("its image is in use by another --migratable backend, or is on its way to one")]
    Inactive,
    #[error(
        "a --migratable image cannot be flattened, since other backends rely on its backing files"
    )]
    FlattenMigratable,
    #[error("it is still being restored")]
    Restoring,
    #[error("its file is larger than 16 TiB")]
    TooLarge,
    #[error("it still needs its backing files")]
    NotFlat,
    #[error("it was cancelled")]
    Cancelled,
    #[error(transparent)]
    Stopping(#[from] Stopping),
    #[error("cannot write {}", .0.display())]
    Copy(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    ImageJob(#[from] ImageJobError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
