//! The command line.

mod backend;
mod chaos;
mod rollout;
mod status;
pub(crate) mod values;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_backends::control::ControlError;
use bulkhead_backends::supervisor::{self, BackendError};
use bulkhead_backends::tender::{self, TenderError};
use bulkhead_vmms::process::{LaunchError, run_launcher};
use clap::{Parser, Subcommand};

use crate::demo::{self, DemoError};

/// Runs a VM host's services in microVMs that can die without their tenants noticing.
#[derive(Parser)]
#[command(name = "bulkhead", version)]
enum Command {
    /// Serve one device in the foreground, for any VMM
    #[command(subcommand)]
    Backend(backend::Backend),
    /// Show a backend's state and its recent recoveries
    Status(status::Options),
    /// Cause real faults
    #[command(subcommand)]
    Chaos(chaos::Chaos),
    /// Replace a backend's tender and component under load
    #[command(subcommand)]
    Rollout(rollout::Rollout),
    /// Boot a Linux guest, and crash the microVM that serves its disk again and again
    Demo(demo::Options),
    #[command(subcommand, hide = true)]
    Internal(Internal),
}

/// The processes that Bulkhead starts from its own binary.
#[derive(Subcommand)]
enum Internal {
    Tender { socket: PathBuf },
    Deputy { socket: PathBuf },
    Launcher,
    Guest,
}

#[derive(Debug, thiserror::Error)]
enum CliError {
    #[error("{0}")]
    Usage(&'static str),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Demo(#[from] DemoError),
    #[error("the tender has given up")]
    Tender(#[from] TenderError),
    #[error("the launcher has given up")]
    Launcher(#[from] LaunchError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(CliError::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", bulkhead_host::describe(&error));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<(), CliError> {
    match command {
        Command::Backend(backend) => {
            start_logging();
            backend.run()
        }
        Command::Status(options) => options.run(),
        Command::Chaos(chaos) => chaos.run(),
        Command::Rollout(rollout) => rollout.run(),
        Command::Demo(options) => Ok(demo::run(&options)?),
        Command::Internal(Internal::Tender { .. }) => {
            Ok(tender::run(env!("CARGO_PKG_VERSION"), bulkhead_images::BLK)?)
        }
        Command::Internal(Internal::Deputy { .. }) => {
            start_logging();
            Ok(supervisor::run_deputy()?)
        }
        Command::Internal(Internal::Launcher) => Ok(run_launcher()?),
        Command::Internal(Internal::Guest) => Ok(demo::guest::run()?),
    }
}

fn start_logging() {
    // Reporting a closed standard error to standard error would panic.
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}
