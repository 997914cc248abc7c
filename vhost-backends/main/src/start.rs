//! Both ends of starting a backend: [`command`] in the caller, and [`serve`] in the new process.

use std::io;
use std::os::fd::RawFd;
use std::process::Command;

use bulkhead_backends::config::BackendConfig;
use bulkhead_backends::supervisor::{self, BackendError, UserChoice};
use bulkhead_host::ipc::Fd;
use bulkhead_host::{memory, process};
use serde::{Deserialize, Serialize};

use crate::executable::Executable;
use crate::exporter::{Exporter, MetricsConfig, MetricsError};
use crate::logging;

/// The first argument of a backend's first supervisor.
pub(crate) const SERVE_ARG: &str = "backend";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// All that `bulkhead-backend` needs to serve.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StartConfig {
    pub backend: BackendConfig,
    /// The operator chose the tender's user, so the backend may not take another in its place.
    pub user_is_named: bool,
    /// Only for a standalone backend. The daemon itself serves the metrics of the backends that it starts.
    pub metrics: Option<MetricsConfig>,
}

impl From<BackendConfig> for StartConfig {
    fn from(backend: BackendConfig) -> Self {
        Self { backend, user_is_named: false, metrics: None }
    }
}

/// Why a backend did not start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("bulkhead is version {0}, but the bulkhead-backend beside it is version {VERSION}")]
    Version(String),
    #[error("cannot read the configuration; are bulkhead and bulkhead-backend of one release?")]
    Config(#[from] serde_json::Error),
    #[error(transparent)]
    Metrics(#[from] MetricsError),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A command that serves `config` in the foreground, or attaches to a backend that already does.
///
/// Its arguments are `backend SERVICE CONTROL-SOCKET DESCRIPTOR`. The middle two are for whoever
/// reads `ps`, and the descriptor holds the configuration. The caller is free to set the standard
/// streams, the environment and the working directory.
pub fn command(config: &StartConfig) -> io::Result<Command> {
    let mut command = Executable::backend()?.command();
    let file = memory::immutable_file("bulkhead-config", &serde_json::to_vec(&(VERSION, config))?)?;
    let descriptor = process::pass_descriptor(&mut command, file);
    let service = match config.backend.service.name() {
        bulkhead_abi::blk::SERVICE => "disk",
        other => other,
    };
    command.args([SERVE_ARG, service]).arg(&config.backend.control).arg(descriptor.to_string());
    Ok(command)
}

/// Becomes the supervisor of the backend whose configuration is in `descriptor`.
pub(crate) fn serve(descriptor: RawFd) -> Result<(), StartError> {
    // Rename the process, which the kernel has named after the descriptor that it was run from.
    rustix::thread::set_name(c"bulkhead").map_err(io::Error::from)?;
    let StartConfig { backend, user_is_named, metrics } = read_config(descriptor)?;
    logging::start(&backend.logging);
    let user = if user_is_named { UserChoice::Named } else { UserChoice::Preferred };
    let exporter = metrics.map(|metrics| Exporter::start(&metrics, &backend, user)).transpose()?;
    let stop_exporter = move || {
        if let Some(exporter) = &exporter {
            exporter.stop();
        }
    };
    Ok(supervisor::serve(&backend, user, stop_exporter)?)
}

/// Reads the configuration from the descriptor, closes the descriptor, and checks the release's version.
fn read_config(descriptor: RawFd) -> Result<StartConfig, StartError> {
    let json = memory::read_whole(&Fd::from(process::inherited(descriptor)?))?;
    nix::unistd::close(descriptor).map_err(io::Error::from)?;
    let (version, config): (String, serde_json::Value) = serde_json::from_slice(&json)?;
    if version != VERSION {
        return Err(StartError::Version(version));
    }
    Ok(serde_json::from_value(config)?)
}
