//! Bulkhead on a Kubernetes cluster.
//!
//! The controller decides where each object lives, and writes that into its status, once. Each
//! node's agent hands what lives there to the node's own daemon. Neither keeps any state, and
//! neither is needed for a recovery.

mod agent;
mod cluster;
mod controller;
mod definitions;
mod inventory;
mod item;
mod size;
mod storage;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

/// The pause between two rounds, each of which looks at every object.
const ROUND: Duration = Duration::from_millis(500);
/// A round is given up after this long, since a network partition shows only as silence.
const ROUND_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs Bulkhead's objects on the nodes of a Kubernetes cluster
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Print the custom resource definitions, and the policy that keeps tenants off the hosts
    Definitions,
    /// Place objects on nodes, and give out addresses
    Controller(controller::Options),
    /// Hand this node's objects to its daemon, and report back
    Agent(agent::Options),
}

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

/// Each round starts from what is there, so one that fails or is cut short needs no undoing.
async fn repeat(mut round: impl AsyncFnMut() -> Result<(), Error>) -> ! {
    let mut last_trouble = None;
    loop {
        let result = tokio::time::timeout(ROUND_TIMEOUT, round())
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let trouble = result.err().map(|error| error.to_string());
        match &trouble {
            same if *same == last_trouble => {}
            Some(trouble) => tracing::warn!("{trouble}"),
            None => tracing::info!("all is well again"),
        }
        last_trouble = trouble;
        tokio::time::sleep(ROUND).await;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let ran = match Command::parse() {
        Command::Definitions => {
            std::io::stdout().write_all(definitions::yaml().as_bytes()).map_err(Error::from)
        }
        Command::Controller(options) => controller::run(options).await,
        Command::Agent(options) => agent::run(options).await,
    };
    ran.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
