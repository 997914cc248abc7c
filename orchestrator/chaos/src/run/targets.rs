//! What a run injects faults into: some backends, and perhaps their daemon.

use std::path::PathBuf;

use bulkhead_backends::control::{Client, ControlError, Request, Status};
use bulkhead_host::process::Process;

use crate::test_bed::TestBed;
use bulkhead_backend_main::fleet;
use bulkhead_client::state_dir::{self, API_SOCKET};

/// One backend under test.
pub struct TargetBackend {
    pub client: Client,
    /// Its status before the first fault.
    pub at_start: Status,
}

impl TargetBackend {
    pub fn connect(client: Client) -> Result<Self, ControlError> {
        Ok(Self { at_start: client.ask(&Request::Ping)?, client })
    }

    pub fn name(&self) -> &str {
        &self.at_start.name
    }

    /// Whether the pids in its status are valid in this process's pid namespace.
    pub fn shares_pid_namespace(&self) -> bool {
        let mut seen = fleet::discover().into_iter().filter(|control| {
            control.canonicalize().ok() == self.client.path().canonicalize().ok()
        });
        seen.any(|control| {
            fleet::processes(&control)
                .iter()
                .any(|process| Some(process.pid()) == self.at_start.deputy_pid)
        })
    }

    pub fn ping(&self) -> Option<Status> {
        self.client.ask(&Request::Ping).ok()
    }
}

/// All that one run acts on.
pub struct Targets {
    pub backends: Vec<TargetBackend>,
    pub api_socket: Option<PathBuf>,
    /// None if the backends are the operator's own.
    pub test_bed: Option<TestBed>,
}

impl Targets {
    pub fn on(test_bed: TestBed) -> Result<Self, ControlError> {
        Ok(Self {
            backends: test_bed
                .backends()
                .into_iter()
                .map(TargetBackend::connect)
                .collect::<Result<_, _>>()?,
            api_socket: Some(test_bed.state_dir().join(API_SOCKET)),
            test_bed: Some(test_bed),
        })
    }

    pub fn daemon(&self) -> Option<Process> {
        state_dir::listener(self.api_socket.as_ref()?)
    }
}
