//! Starting the backend's other processes, and replacing those that die.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::fdstore::FdStoreInit;
use bulkhead_host::ipc::{self, Fd};
use bulkhead_host::locked;
use bulkhead_host::process::{Process, await_readable};
use bulkhead_recovery::Cause;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::release::{Binary, Release, Releases};
use super::{BackendError, DEPUTY_ARGS, FD_STORE_ARGS, Supervisor};
use crate::domain::runner;
use crate::handles::BackendHandles;
use crate::shared::control::State;
use crate::shared::handles::{Readiness, Role, TenderInit};
use crate::tender_main::TENDER_ARGS;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// A runner has deadlines of its own for each stage of a VM's start.
const BOOT_TIMEOUT: Duration = Duration::from_secs(1800);

/// So many starts in a row, with no request completed and no calm between them, are a crash loop.
const FRUITLESS_STARTS: u32 = 20;
const CALM: Duration = Duration::from_secs(5);
const BACKOFF: Duration = Duration::from_secs(1);

/// A child that is killed unless it reaches its role.
pub struct PendingChild {
    process: Option<Process>,
    line: OwnedFd,
}

impl PendingChild {
    fn spawn(
        binary: &Binary,
        args: [&str; 2],
        handles: &BackendHandles,
        log: Stdio,
    ) -> Result<Self, BackendError> {
        let (line, theirs) = ipc::pair()?;
        let mut command = binary.command();
        // The socket's path is for whoever reads `ps`. A group of its own keeps Ctrl-Z away.
        command
            .args(args)
            .arg(&handles.config.control)
            .process_group(0)
            .current_dir("/")
            .env_clear();
        command.envs(
            std::env::var_os("PATH").filter(|_| args == runner::ARGS).map(|path| ("PATH", path)),
        );
        let child = command
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .map_err(BackendError::Spawn)?;
        // One that has exited may have been reaped already, and then its line tells.
        Ok(Self { process: Process::open(child.id() as i32).ok(), line })
    }

    fn ask<T: DeserializeOwned>(&self, message: &impl Serialize) -> Result<T, BackendError> {
        self.ask_within(ANSWER_TIMEOUT, message)
    }

    fn ask_within<T: DeserializeOwned>(
        &self,
        timeout: Duration,
        message: &impl Serialize,
    ) -> Result<T, BackendError> {
        ipc::send(&self.line, message)?;
        if !await_readable(&[self.line.as_fd()], Some(timeout)) {
            return Err(BackendError::Silent);
        }
        Ok(ipc::receive(&self.line)?)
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

    /// They replace each other, and end with their lines.
    pub fn start_fd_store(
        handles: &BackendHandles,
        far_ends: Vec<[Fd; 2]>,
    ) -> Result<(), BackendError> {
        let runner_init = FdStoreInit { far_ends, confinement: handles.config.confinement };
        Self::spawn(&Binary::running()?, FD_STORE_ARGS, handles, Stdio::null())?
            .assume_role(&runner_init)
            .map(drop)
    }

    /// Returns once its domain is ready, with the runner and its lifeline.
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
            child.line.try_clone()?.into(),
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
        self.process.iter().for_each(Process::kill);
    }
}

#[derive(Default)]
pub struct Children {
    /// Since when a standby has failed to take the place of a dead tender.
    vacant_since: Option<Duration>,
    last_start: Duration,
    completed_at_last_start: u64,
    fruitless_starts: u32,
}

impl Children {
    fn may_start(&mut self, completed: u64) -> bool {
        let since_last = clock::now() - self.last_start;
        if completed != self.completed_at_last_start || since_last > CALM {
            self.fruitless_starts = 0;
        }
        if self.fruitless_starts >= FRUITLESS_STARTS && since_last < BACKOFF {
            return false;
        }
        (self.last_start, self.completed_at_last_start) = (clock::now(), completed);
        self.fruitless_starts += 1;
        true
    }
}

impl Supervisor {
    /// Fills the empty roles, and returns whether there were none.
    pub(super) fn heal(&self) -> Result<bool, BackendError> {
        let (mut children, roles) = (locked(&self.children), &self.handles().roles);
        let [tender, standby, deputy] =
            [Role::Tender, Role::Standby, Role::Deputy].map(|role| roles.pid(role));
        children.vacant_since = (tender.is_none() && standby.is_some())
            .then(|| children.vacant_since.unwrap_or_else(clock::now));
        if children
            .vacant_since
            .take_if(|since| clock::now() > *since + self.handles().config.policy.stuck_after)
            .is_some()
        {
            self.kill(Role::Standby);
        }
        if standby.is_some() && deputy.is_some() {
            return Ok(tender.is_some() && tender != standby);
        }
        if self.shared.state() == State::Stopped || !children.may_start(self.shared.completed.get())
        {
            return Ok(false);
        }
        // A failure of one must not hold up the other.
        let deputy = deputy.map_or_else(|| self.start_deputy(), |_| Ok(()));
        if standby.is_none() {
            self.prepare_current()?.enlist()?;
        }
        self.shared.announce();
        deputy.map(|()| false)
    }

    fn start_deputy(&self) -> Result<(), BackendError> {
        PendingChild::spawn(&Binary::running()?, DEPUTY_ARGS, self.handles(), Stdio::inherit())?
            .assume_role(&self.inherited)
            .map(drop)
    }

    pub(super) fn prepare_current(&self) -> Result<PendingChild, BackendError> {
        let releases = locked(&self.releases).clone();
        self.prepare_standby(releases)
    }

    pub(super) fn prepare_standby(
        &self,
        Releases { current, previous, .. }: Releases,
    ) -> Result<PendingChild, BackendError> {
        let image = Some(current.readiness.image);
        Ok(PendingChild::prepare(
            self.handles(),
            current.binary,
            image,
            previous.as_ref(),
            current.revision,
        )?
        .0)
    }

    pub(super) fn kill(&self, role: Role) {
        self.handles().roles.holder(role).iter().for_each(Process::kill);
    }

    /// Planned or not, a tender leaves by the same path, so that path is the well-trodden one.
    pub(super) fn replace_tender(
        &self,
        tender: &Process,
        cause: Cause,
        out_of_service_since: Duration,
    ) {
        if !cause.is_fault()
            && let Some(Ok(share)) = self.handles().share.as_ref().map(|share| share.state())
        {
            share.drain.close();
        }
        self.shared.takeover_since.set_time(out_of_service_since);
        self.shared.takeover_cause.set(cause as u8);
        tender.kill();
    }

    /// Waits until a successor of `tender` has added to so many recoveries.
    pub(super) fn await_successor(
        &self,
        tender: &Process,
        recoveries: u64,
        timeout: Duration,
    ) -> bool {
        let has_left = || self.handles().roles.pid(Role::Tender) != Some(tender.pid());
        self.await_that(timeout, || self.shared.records.count() != recoveries && has_left())
    }

    /// Waits for a tender and a standby, and for a spare domain if one is kept.
    pub(super) fn await_pair(&self, timeout: Duration) -> Option<[Process; 2]> {
        let mut pair = None;
        self.await_that(timeout, || {
            let [tender, standby] =
                [Role::Tender, Role::Standby].map(|role| self.handles().roles.holder(role));
            pair = tender
                .zip(standby)
                .filter(|(tender, standby)| tender.pid() != standby.pid() && !self.lacks_spare())
                .map(Into::into);
            pair.is_some()
        });
        pair
    }

    /// For conditions on roles, whose changes nobody announces.
    pub(super) fn await_that(
        &self,
        timeout: Duration,
        mut condition: impl FnMut() -> bool,
    ) -> bool {
        const RECHECK: Duration = Duration::from_millis(20);
        let deadline = clock::now() + timeout;
        while !self.shared.await_that(RECHECK, &mut condition) {
            if clock::now() > deadline {
                return false;
            }
        }
        true
    }
}
