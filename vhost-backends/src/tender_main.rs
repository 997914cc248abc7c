//! The entry point of a tender's process, and the one place that chooses its service.

use std::io;

use bulkhead_host::ipc;

use crate::domain;
use crate::handles::BackendHandles;
use crate::services::blk::Blk;
use crate::services::fs::Fs;
use crate::services::net::Net;
use crate::services::rng::Rng;
use crate::shared::config::ServiceConfig;
use crate::shared::handles::TenderInit;
use crate::tender::TenderError;
use crate::tender::start::{EmbeddedImage, Setup, refuse, run_sealed};

/// When its command line starts with these words, the program must call [`run_tender`].
pub const TENDER_ARGS: [&str; 2] = ["internal", "tender"];

/// Runs a tender. Standard input is a socket to the supervisor. The process must have no other thread.
pub fn run_tender(version: &'static str, images: EmbeddedImage) -> Result<(), TenderError> {
    let (handles, init): (BackendHandles, TenderInit) =
        ipc::receive(io::stdin()).map_err(TenderError::from).or_else(refuse)?;
    let setup = Setup::for_this_process(&handles, init, version).or_else(refuse)?;
    if let Some(domain) = &handles.domain {
        return domain::run_tender(setup, domain, handles.disk.as_ref());
    }
    match &handles.config.service {
        ServiceConfig::Disk(config) => {
            run_sealed(setup, images, |setup| Blk::open(setup, given(&handles.disk)?, config))
        }
        ServiceConfig::Net { .. } => {
            run_sealed(setup, images, |_| Net::open(given(&handles.switch)?))
        }
        ServiceConfig::Share(config) => {
            run_sealed(setup, images, |setup| Fs::open(setup, given(&handles.share)?, config))
        }
        ServiceConfig::Rng => run_sealed(setup, images, |_| Ok(Rng)),
        ServiceConfig::Proxy(_) | ServiceConfig::Virtiofsd(_) => {
            refuse(TenderError::MissingHandles)
        }
    }
}

fn given<T>(handles: &Option<T>) -> Result<&T, TenderError> {
    handles.as_ref().ok_or(TenderError::MissingHandles)
}
