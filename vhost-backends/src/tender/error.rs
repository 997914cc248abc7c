//! Why a tender cannot start, or cannot go on.

use std::io;

use bulkhead_host::ipc::IpcError;
use bulkhead_host::sandbox::confine::ConfineError;
use bulkhead_vmms::{ImageError, VmmError};

use crate::vhost_user::PortError;

/// A failure of the tender itself. Faults of the component or of a tenant are never reported this way.
#[derive(Debug, thiserror::Error)]
pub enum TenderError {
    #[error("cannot hear the supervisor")]
    Supervisor(#[from] IpcError),
    #[error("the supervisor sent no descriptors for this service")]
    MissingHandles,
    #[error("this binary has no image of the {0} service")]
    NoImage(&'static str),
    /// A service could not open one of its resources, which the text names.
    #[error("{0}")]
    Resource(&'static str, #[source] io::Error),
    #[error("cannot use asynchronous I/O (see the sysctl fs.aio-max-nr)")]
    Aio(#[source] io::Error),
    #[error("the component {0} before answering its first probe")]
    Unfit(&'static str),
    #[error(
        "a Linux component takes its image from --domain-image, and a rollout starts it afresh"
    )]
    NotSealed,
    #[error("the launcher of component processes has died")]
    LauncherDied,
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Vmm(#[from] VmmError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Port(#[from] PortError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
