//! The process that starts one domain, and stays beside it until it ends.
//!
//! The runner has the backend's rights until a tender has claimed the domain and its data is attached, and is
//! confined before any request reaches it.

mod guest;
mod host;
mod steps;

use std::io;

use bulkhead_host::{describe, ipc};
use bulkhead_linux_abi::window::Death;
use rustix::process::{Resource, Rlimit, setrlimit};

use self::steps::new_channels;
pub(crate) use self::steps::{HOST_SCRATCH, Ready, RunnerInit};
pub use super::error::RunnerError;

/// When its command line starts with these words, the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "domain"];

/// Runs a domain. Standard input is a socket to the supervisor.
pub fn run() -> Result<(), RunnerError> {
    rustix::thread::set_name(c"bulkhead-domain").map_err(io::Error::from)?;
    // Forbid core dumps, since an engine's memory has tenants' data in it.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .map_err(io::Error::from)?;
    let runner_init: RunnerInit = ipc::receive(io::stdin())?;
    let (channels, window) = new_channels()?;
    let Err(error) = match runner_init.domain.vm.clone() {
        Some(vm) => guest::run(runner_init, &vm, &channels, &window),
        None => host::run(runner_init, &channels, &window),
    };
    // Report the error twice: in the window for a tender that has claimed the domain, and on the
    // socket for a supervisor that still waits for it.
    window.report_death(
        if let RunnerError::Died(death, _) = error { death } else { Death::Killed },
        &describe(&error),
    );
    channels.call.ring();
    Ok(ipc::send(io::stdin(), &Err::<Ready, _>(describe(&error)))?)
}
