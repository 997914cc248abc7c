//! Bulkhead on a Kubernetes cluster.
//!
//! The controller decides where each object lives, and writes that into its status, once. Each
//! node's agent hands what lives there to the node's own daemon. Neither keeps any state, and
//! neither is needed for a recovery.

mod agent;
mod cluster;
mod controller;
mod definitions;
mod error;
mod inventory;
mod item;
mod resources;
mod rounds;
mod size;
mod storage;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::error::Error;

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
