//! Those who take the faults: some backends, and perhaps their daemon.

use std::path::PathBuf;

use bulkhead_backends::control::{Client, ControlError, Request, Status};
use bulkhead_host::process::Process;

use crate::stage::Stage;
use bulkhead_backend_main::fleet;
use bulkhead_client::state_dir::{self, API_SOCKET};

pub struct Subject {
    pub client: Client,
    /// From before the first fault.
    pub at_start: Status,
}

impl Subject {
    pub fn meet(client: Client) -> Result<Self, ControlError> {
        Ok(Self { at_start: client.ask(&Request::Ping)?, client })
    }

    pub fn name(&self) -> &str {
        &self.at_start.name
    }

    /// Whether the pids that it gives are those of this process's namespace.
    pub fn is_in_sight(&self) -> bool {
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

pub struct Cast {
    pub subjects: Vec<Subject>,
    pub api_socket: Option<PathBuf>,
    /// None if the subjects are an operator's own.
    pub stage: Option<Stage>,
}

impl Cast {
    pub fn on(stage: Stage) -> Result<Self, ControlError> {
        Ok(Self {
            subjects: stage.backends().into_iter().map(Subject::meet).collect::<Result<_, _>>()?,
            api_socket: Some(stage.state_dir().join(API_SOCKET)),
            stage: Some(stage),
        })
    }

    pub fn daemon(&self) -> Option<Process> {
        state_dir::listener(self.api_socket.as_ref()?)
    }
}
