//! The processes that Bulkhead starts from its own binary. What they are for is their last
//! argument, for whoever reads `ps`.

use std::ffi::OsString;
use std::path::PathBuf;

use bulkhead_backends::domain::runner::{self, RunnerError};
use bulkhead_backends::supervisor::{self, BackendError};
use bulkhead_backends::{TenderError, image_job, run_tender};
use bulkhead_host::fdstore::{FdStoreError, run_fd_store};
use bulkhead_host::sandbox::confine::ConfineError;
use bulkhead_host::sandbox::jail::Jail;
use bulkhead_vmms::machine::{MachineError, run_runner};
use bulkhead_vmms::process::{LaunchError, run_launcher};
use clap::{CommandFactory, Parser};

use super::Cli;
use super::backend::Virtiofsd;
use crate::metrics::{ExporterError, run_exporter};

#[derive(Parser)]
pub enum Internal {
    Tender {
        socket: PathBuf,
    },
    Deputy {
        socket: PathBuf,
    },
    FdStore {
        socket: PathBuf,
    },
    RunningImageJob {
        image: PathBuf,
    },
    Exporter {
        socket: PathBuf,
    },
    Launcher,
    Runner {
        machine: String,
    },
    Domain {
        socket: PathBuf,
    },
    Jail {
        jail: String,
        program: PathBuf,
        arguments: Vec<OsString>,
    },
    Guest,
    /// Writes the manual pages, for a package.
    Manual {
        dir: PathBuf,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum InternalError {
    #[error(transparent)]
    Tender(#[from] TenderError),
    #[error(transparent)]
    Deputy(#[from] BackendError),
    #[error(transparent)]
    ImageJob(#[from] image_job::ImageJobError),
    #[error(transparent)]
    FdStore(#[from] FdStoreError),
    #[error(transparent)]
    Exporter(#[from] ExporterError),
    #[error(transparent)]
    Launcher(#[from] LaunchError),
    #[error(transparent)]
    Machine(#[from] MachineError),
    #[error(transparent)]
    Domain(#[from] RunnerError),
    #[error(transparent)]
    Jail(#[from] ConfineError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Internal {
    pub fn run(self) -> Result<(), InternalError> {
        match self {
            Self::Tender { .. } => {
                run_tender(env!("CARGO_PKG_VERSION"), bulkhead_images::of_service)?
            }
            Self::Deputy { .. } => supervisor::run_deputy(crate::logging::start)?,
            Self::FdStore { .. } => run_fd_store()?,
            Self::RunningImageJob { .. } => image_job::run(bulkhead_images::of_service)?,
            Self::Exporter { .. } => run_exporter()?,
            Self::Launcher => run_launcher()?,
            Self::Runner { .. } => run_runner()?,
            Self::Domain { .. } => runner::run()?,
            Self::Jail { jail, program, arguments } => {
                match serde_json::from_str::<Jail>(&jail)
                    .map_err(std::io::Error::from)?
                    .enter(&program, &arguments)? {}
            }
            Self::Guest => crate::stage::guest::run()?,
            Self::Manual { dir } => {
                clap_mangen::generate_to(Cli::command(), &dir)?;
                clap_mangen::generate_to(Virtiofsd::command(), &dir)?
            }
        }
        Ok(())
    }
}
