//! Why work on a repository has failed.

use std::io;

use bulkhead_host::describe;
use bulkhead_host::ipc::IpcError;
use bulkhead_host::sandbox::confine::{ConfineError, ReserveError};
use serde::{Deserialize, Serialize};

pub type Result<T, E = RepositoryError> = std::result::Result<T, E>;

/// An object of a repository that cannot be used.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the {what} {path} {problem}")]
pub struct Damage {
    /// `chunk`, `index` or `record`.
    pub what: &'static str,
    pub path: String,
    pub problem: &'static str,
}

/// A failure inside a worker or a fetcher.
#[derive(Debug, thiserror::Error)]
pub enum RepositoryError {
    /// The text has neither credentials nor the repository's address, since tenants see it.
    #[error("cannot {action} the repository: {cause}")]
    Store { action: &'static str, cause: String },
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("the repository is no longer there; it may not be mounted")]
    Vanished,
    #[error("another repository has taken its place; declare that under a name of its own")]
    Replaced,
    #[error("the repository has the format {0}, which is of a later release")]
    LaterFormat(u32),
    #[error("the file of credentials {0}")]
    Credentials(&'static str),
    #[error("cannot read {0}")]
    Setting(&'static str, #[source] io::Error),
    #[error(
        "the repository has a backup of this name already, of something else or from another host"
    )]
    NameTaken,
    #[error("the repository did not answer for so long that its lock may have lapsed")]
    LeaseLapsed,
    #[error("volume/{0} cannot be read: {1}")]
    Volume(String, String),
    #[error("volume/{0} is being copied or grown")]
    Busy(String),
    #[error("cannot write the volume's file")]
    Local(#[source] io::Error),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    User(#[from] ReserveError),
    #[error(transparent)]
    Ipc(#[from] IpcError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The kind of a [`Failure`]. Its name is the `reason` in a condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
pub enum Reason {
    RepositoryUnavailable,
    BackupDamaged,
    NameTaken,
    VolumeBusy,
    VolumeUnreadable,
    CannotWrite,
    WorkerFailed,
}

/// A failure as it is passed to the daemon.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

impl From<RepositoryError> for Failure {
    fn from(error: RepositoryError) -> Self {
        use RepositoryError::*;
        let reason = match error {
            Store { .. } | Vanished | Replaced | LaterFormat(_) | LeaseLapsed => {
                Reason::RepositoryUnavailable
            }
            Credentials(_) | Setting(..) => Reason::RepositoryUnavailable,
            Damaged(_) => Reason::BackupDamaged,
            NameTaken => Reason::NameTaken,
            Busy(_) => Reason::VolumeBusy,
            Volume(..) => Reason::VolumeUnreadable,
            Local(_) => Reason::CannotWrite,
            Confine(_) | User(_) | Ipc(_) | Io(_) => Reason::WorkerFailed,
        };
        Self { reason, message: describe(&error) }
    }
}

/// Runs work that blocks or computes on another thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|failed| std::panic::resume_unwind(failed.into_panic()))
}
