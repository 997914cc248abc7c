//! The process that waits to replace a dead supervisor.

use std::io;

use bulkhead_host::ipc::{self, IpcError};
use bulkhead_host::memory;

use super::error::BackendError;
use super::foreground::Foreground;
use super::lifecycle::Supervisor;
use super::signals::Signals;
use super::spares::StartHistory;
use super::state::SupervisorState;
use crate::shared::config::Logging;
use crate::shared::handles::Role;

/// Runs the deputy: waits for the supervisor to die, and takes its place. Standard input is a socket to the
/// supervisor.
pub fn run_deputy(start_logging: fn(&Logging)) -> Result<(), BackendError> {
    let signals = Signals::take_over()?;
    rustix::thread::set_name(c"bulkhead-deputy").map_err(io::Error::from)?;
    let inherited: SupervisorState = ipc::receive(io::stdin())?;
    start_logging(&inherited.handles.config.logging);
    inherited.handles.roles.assume(Role::Deputy)?;
    let _ = ipc::send(io::stdin(), &());
    memory::trim_heap();
    inherited.handles.roles.succeed(Role::Deputy, Role::Supervisor)?;

    rustix::thread::set_name(c"bulkhead").map_err(io::Error::from)?;
    // Discard the signals that came while this process was the deputy.
    signals.stop_requests();
    let releases = inherited.releases.load()?.ok_or(IpcError::Closed)?;
    let supervisor =
        Supervisor::new(inherited, releases, StartHistory::default(), Foreground::vacant())?;
    supervisor.take_over()?;
    supervisor.run(&signals, "the supervisor died, and its deputy carries on".into(), || ())
}
