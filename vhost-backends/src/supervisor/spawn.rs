//! Starting one of the backend's processes, and waiting for its answer.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use bulkhead_host::fdstore::FdStoreInit;
use bulkhead_host::ipc::{self, Fd};
use bulkhead_host::process::{Process, await_readable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::BackendError;
use super::release::{Binary, Release};
use super::state::SupervisorState;
use crate::domain::runner;
use crate::handles::BackendHandles;
use crate::shared::handles::{Readiness, TenderInit};
use crate::tender_main::TENDER_ARGS;

/// When its command line starts with these words, the program must call [`run_deputy`](super::run_deputy).
pub const DEPUTY_ARGS: [&str; 2] = ["internal", "deputy"];

/// When its command line starts with these words, the program must call [`bulkhead_host::fdstore::run_fd_store`].
pub const FD_STORE_ARGS: [&str; 2] = ["internal", "fd-store"];

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for a runner that starts a VM. This is only a backstop, since the runner has its own deadline
/// for each stage.
const BOOT_TIMEOUT: Duration = Duration::from_secs(1800);

/// A child that is killed unless it reaches its role.
pub struct PendingChild {
    process: Option<Process>,
    socket: OwnedFd,
}

impl PendingChild {
    fn spawn(
        binary: &Binary,
        args: [&str; 2],
        handles: &BackendHandles,
        log: Stdio,
    ) -> Result<Self, BackendError> {
        let (socket, theirs) = ipc::pair()?;
        let mut command = binary.command();
        // The child does not use the control socket's path, which shows in its command line which backend it
        // belongs to. A separate process group keeps Ctrl-Z from stopping the child.
        command
            .args(args)
            .arg(&handles.config.control)
            .process_group(0)
            .current_dir("/")
            .env_clear();
        if args == runner::ARGS
            && let Some(path) = std::env::var_os("PATH")
        {
            command.env("PATH", path);
        }
        let child = command
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .map_err(BackendError::Spawn)?;
        // Opening the pidfd fails if the child has exited and been reaped already. Its closed socket then reports
        // the exit.
        Ok(Self { process: Process::open(child.id() as i32).ok(), socket })
    }

    fn ask<T: DeserializeOwned>(&self, message: &impl Serialize) -> Result<T, BackendError> {
        self.ask_within(ANSWER_TIMEOUT, message)
    }

    fn ask_within<T: DeserializeOwned>(
        &self,
        timeout: Duration,
        message: &impl Serialize,
    ) -> Result<T, BackendError> {
        ipc::send(&self.socket, message)?;
        if !await_readable(&[self.socket.as_fd()], Some(timeout)) {
            return Err(BackendError::Silent);
        }
        Ok(ipc::receive(&self.socket)?)
    }

    /// Starts a tender, and waits until its component has answered a probe. It has no role yet.
    pub fn prepare(
        handles: &BackendHandles,
        binary: Binary,
        image: Option<Fd>,
        previous: Option<&Release>,
        revision: u64,
    ) -> Result<(Self, Release), BackendError> {
        let child = Self::spawn(&binary, TENDER_ARGS, handles, Stdio::null())?;
        let previous_image = previous.map(|previous| previous.readiness.image.clone());
        let answer: Result<Readiness, String> =
            child.ask(&(handles, TenderInit { revision, image, previous_image }))?;
        Ok((child, Release { revision, binary, readiness: answer.map_err(BackendError::Relayed)? }))
    }

    /// Returns once the new process is the deputy.
    pub fn start_deputy(state: &SupervisorState) -> Result<(), BackendError> {
        Self::spawn(&Binary::running()?, DEPUTY_ARGS, &state.handles, Stdio::inherit())?
            .assume_role(state)
            .map(drop)
    }

    /// Starts a share's store processes. They replace each other, and exit when their sockets close.
    pub fn start_fd_store(
        handles: &BackendHandles,
        far_ends: Vec<[Fd; 2]>,
    ) -> Result<(), BackendError> {
        let init = FdStoreInit { far_ends, confinement: handles.config.confinement };
        Self::spawn(&Binary::running()?, FD_STORE_ARGS, handles, Stdio::null())?
            .assume_role(&init)
            .map(drop)
    }

    /// Returns once the runner's domain is ready, with the runner and the socket that keeps it alive.
    pub fn start_runner(
        handles: &BackendHandles,
        runner_init: &runner::RunnerInit,
        on_start: impl FnOnce(Option<Process>),
    ) -> Result<(runner::Ready, Process, Fd), BackendError> {
        let mut child = Self::spawn(&Binary::running()?, runner::ARGS, handles, Stdio::null())?;
        on_start(child.process.clone());
        let timeout = if runner_init.domain.vm.is_some() { BOOT_TIMEOUT } else { ANSWER_TIMEOUT };
        let ready = child
            .ask_within::<Result<_, String>>(timeout, runner_init)?
            .map_err(BackendError::Relayed)?;
        Ok((
            ready,
            child.process.take().ok_or(BackendError::Silent)?,
            child.socket.try_clone()?.into(),
        ))
    }

    /// Makes a prepared tender the standby, once that role is free.
    pub fn enlist(self) -> Result<Process, BackendError> {
        self.assume_role(&())
    }

    fn assume_role(mut self, message: &impl Serialize) -> Result<Process, BackendError> {
        self.ask::<()>(message)?;
        self.process.take().ok_or(BackendError::Silent)
    }
}

impl Drop for PendingChild {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            process.kill();
        }
    }
}
