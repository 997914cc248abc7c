//! The command line.

mod apply;
mod backend;
mod backup;
mod chaos;
mod credentials;
mod delete;
mod describe;
mod doctor;
mod explain;
mod get;
mod host;
mod image;
mod internal;
mod port;
mod progress;
mod rollout;
mod session;
mod status;
mod table;
mod terminal;
mod top;
mod values;
mod volume;
mod wait;

use std::io::{self, Write};
use std::process::ExitCode;

use bulkhead_backend_main::RoleError;
use bulkhead_backend_main::executable::Executable;
use bulkhead_backends::control::ControlError;

use bulkhead_backends::supervisor::BackendError;
use bulkhead_proto::Invalid;
use clap::{CommandFactory, Parser, Subcommand};

use self::session::{ConnectionArgs, Session};
use crate::daemon::teardown::{self, TeardownError};
use crate::daemon::{self, DaemonError};
use bulkhead_chaos::demo::{self, DemoError};
use bulkhead_chaos::run::ChaosError;
use bulkhead_client::ClientError;

/// Runs a VM host's services in microVMs that can die without their tenants noticing.
#[derive(Parser)]
#[command(name = "bulkhead", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Reaching the daemon")]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(daemon::Options),
    #[command(flatten)]
    Client(ClientCommand),
    /// Describe a kind's fields
    Explain(explain::Options),
    /// Serve a disk, a switch or a directory in the foreground, for any VMM, with no daemon
    #[command(subcommand)]
    Backend(backend::Backend),
    /// Build the Linux images of driver domains
    #[command(subcommand)]
    Image(image::Image),
    /// Add and remove the ports of a `backend net` or a `backend fs`
    #[command(subcommand)]
    Port(port::Port),
    /// Stop a backend, with or without a drain
    Stop(host::Stop),
    /// Stop all that a daemon has left running, and take its taps and firewall rules; data stays
    Teardown(teardown::Options),
    /// Cause real faults
    #[command(subcommand)]
    Chaos(chaos::Chaos),
    /// Boot two Linux guests, and crash the microVMs that serve their disk, network and files again and again
    Demo(demo::Options),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum ClientCommand {
    /// Create or replace the objects of manifests: all of them, or none
    Apply(apply::Options),
    /// List objects
    Get(get::Options),
    /// Show objects in full, with their events
    Describe(describe::Options),
    /// Delete objects; the data of a volume or a share goes with it
    Delete(delete::Options),
    /// Wait until objects are ready, in a phase, or gone
    Wait(wait::Options),
    /// Print a machine's console output, or a backend's log
    Logs(terminal::Logs),
    /// Attach to a machine's serial console; Ctrl-] detaches
    Console(terminal::Console),
    /// Show what machines and backends are using
    Top(top::Options),
    /// Show a backend's state and its recent recoveries, or with --all every one of this host
    Status(status::Options),
    /// Replace a backend's tender and component under load, or restart a machine
    #[command(subcommand)]
    Rollout(rollout::Rollout),
    /// Import, export, snapshot, back up, roll back, flatten and grow volumes
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Make and verify backups, and print the manifests that restore one
    #[command(subcommand)]
    Backup(backup::Backup),
    /// Let tenants in, and shut them out
    #[command(subcommand)]
    Credentials(credentials::Credentials),
    /// Say what this host can run, and how to get what it lacks
    Doctor,
    /// Collect the state of every backend and object in one file, without tenants' data
    SupportBundle(host::Bundle),
}

#[derive(Debug, thiserror::Error)]
enum CliError {
    #[error("{0}")]
    Usage(&'static str),
    #[error("{0}: {1}")]
    File(String, String),
    #[error("{}", .0.problem)]
    Invalid(Invalid),
    #[error("cannot honour {0}: {1}")]
    Unhonoured(String, &'static str),
    #[error("stopped at the first failure, with {done} of {all} backends upgraded")]
    RolloutStopped { done: usize, all: usize },
    #[error(transparent)]
    Exporter(#[from] crate::metrics::ExporterError),
    #[error("timed out waiting for {0}")]
    Timeout(String),
    #[error("{0} was deleted")]
    Gone(String),
    #[error("lost sight of {0}; the daemon goes on with it once it runs")]
    Unfollowed(String, #[source] ClientError),
    #[error("this host cannot serve a volume")]
    Unfit,
    #[error(transparent)]
    Piece(#[from] crate::pieces::PieceError),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Daemon(#[from] DaemonError),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error("cannot run bulkhead-backend")]
    Exec(#[source] io::Error),
    #[error(transparent)]
    UserNamespace(#[from] bulkhead_host::sandbox::user_namespace::UserNamespaceError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Teardown(#[from] TeardownError),
    #[error(transparent)]
    Chaos(#[from] ChaosError),
    #[error(transparent)]
    Demo(#[from] DemoError),
    #[error(transparent)]
    Linux(#[from] bulkhead_linux_images::LinuxError),
    #[error(transparent)]
    Internal(#[from] RoleError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<tonic::Status> for CliError {
    fn from(status: tonic::Status) -> Self {
        Self::Client(status.into())
    }
}

impl From<Invalid> for CliError {
    fn from(invalid: Invalid) -> Self {
        Self::Invalid(invalid)
    }
}

/// A parser for `bulkhead backend` alone, which is quicker to build than [`Cli`]. If it fails, [`Cli`] parses the
/// arguments again and prints the help or the error.
#[derive(Parser)]
enum OnlyBackend {
    #[command(subcommand)]
    Backend(Box<backend::Backend>),
}

pub fn main() -> ExitCode {
    let mut words = std::env::args_os().peekable();
    let ran = if words.next().is_some_and(|name| name.as_encoded_bytes().ends_with(b"virtiofsd")) {
        backend::Virtiofsd::parse().run()
    } else if words.peek().is_some_and(|command| command == "internal") {
        // Building clap's whole parser would cost each helper process milliseconds and half a
        // mebibyte.
        internal::run(&words.collect::<Vec<_>>())
    } else if let Ok(OnlyBackend::Backend(backend)) = OnlyBackend::try_parse() {
        backend.run()
    } else {
        run(Cli::parse())
    };
    match ran {
        Ok(()) => ExitCode::SUCCESS,
        Err(CliError::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::FAILURE,
        Err(error) => {
            let _ = writeln!(crate::plain::stderr(), "error: {}", bulkhead_host::describe(&error));
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { command, connection }: Cli) -> Result<(), CliError> {
    match command {
        Command::Serve(options) => {
            // Open `bulkhead-backend` now, so that a later package upgrade does not change what this daemon starts.
            Executable::backend()?;
            Ok(daemon::serve(&options)?)
        }
        Command::Stop(stop) => stop.run(),
        Command::Backend(backend) => backend.run(),
        Command::Teardown(options) => Ok(teardown::run(options)?),
        Command::Client(command) => block_on(command.run(&Session::new(connection))),
        Command::Chaos(chaos) => chaos.run(&Session::new(connection)),
        Command::Image(image) => image.run(),
        Command::Port(port) => port.run(),
        Command::Explain(options) => options.run(),
        Command::Demo(options) => Ok(demo::run(&options)?),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bulkhead", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

fn block_on<T>(work: impl Future<Output = Result<T, CliError>>) -> Result<T, CliError> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

impl ClientCommand {
    async fn run(self, session: &Session) -> Result<(), CliError> {
        match self {
            Self::Apply(options) => options.run(session).await,
            Self::Get(options) => options.run(session).await,
            Self::Describe(options) => options.run(session).await,
            Self::Delete(options) => options.run(session).await,
            Self::Wait(options) => options.run(session).await,
            Self::Logs(options) => options.run(session).await,
            Self::Console(options) => options.run(session).await,
            Self::Top(options) => options.run(session).await,
            Self::Status(options) => options.run(session).await,
            Self::Rollout(rollout) => rollout.run(session).await,
            Self::Volume(volume) => volume.run(session).await,
            Self::Backup(backup) => backup.run(session).await,
            Self::Credentials(credentials) => credentials.run(session).await,
            Self::SupportBundle(bundle) => bundle.run(session).await,
            Self::Doctor => doctor::run(session).await,
        }
    }
}
