//! Why the daemon cannot start or go on.

use std::io;
use std::path::PathBuf;

use super::pki::PkiError;
use super::store::StoreError;
use crate::metrics::MetricsError;

/// A failure that ends `bulkhead serve`.
#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("cannot use the state directory {}", .0.display())]
    StateDir(PathBuf, #[source] io::Error),
    #[error("cannot listen on {0}")]
    Listen(String, #[source] io::Error),
    #[error("the API has failed")]
    Api(#[from] tonic::transport::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error(transparent)]
    Metrics(#[from] MetricsError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
