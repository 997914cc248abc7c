//! The errors of the controller and the agent.

/// Why a round or the program has failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Kubernetes: {0}")]
    Cluster(Box<kube::Error>),
    #[error("cannot find the cluster: {0}")]
    Config(#[from] kube::config::InferConfigError),
    #[error("the node's daemon: {}", .0.message())]
    Daemon(Box<tonic::Status>),
    #[error("cannot use the daemon's socket: {0}")]
    Socket(#[from] tonic::transport::Error),
    #[error("a call got no answer in time")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Cluster(Box::new(error))
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self::Daemon(Box::new(status))
    }
}
