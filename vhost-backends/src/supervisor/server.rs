//! The control socket. Only the backend's own user can reach it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_host::{describe, locked};
use rustix::net::{SocketFlags, accept_with};

use super::backend::SupervisedBackend;
use super::blk::{self, ChangeError, SupervisedDisk};
use super::clients::{WaitingClients, is_open};
use super::error::BackendError;
use super::foreground::{AttachError, Foreground};
use super::fs::SupervisedShare;
use super::inject::{InjectError, InjectionControl};
use super::ports::{PortManager, PortsError};
use super::rollout::{RolloutError, Rollouts};
use super::status::Reporter;
use super::stop::StopRequest;
use super::thread;
use super::watchdog::Watchdog;

use crate::shared::config::BackendConfig;
use crate::shared::control::{
    Envelope, MAX_LINE_BYTES, Request, Response, Rollout, Status, VERSION,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the backend speaks control protocol {VERSION}, and the client {0}")]
    Version(u32),
    #[error("the backend does not understand the request")]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Attach(#[from] AttachError),

    #[error(transparent)]
    Inject(#[from] InjectError),
    #[error(transparent)]
    Rollout(#[from] RolloutError),
    #[error(transparent)]
    Ports(#[from] PortsError),
    #[error(transparent)]
    Disk(#[from] ChangeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The parts that carry out requests.
pub struct Handlers {
    pub reporter: Arc<Reporter>,
    pub injector: Arc<InjectionControl>,
    pub rollouts: Arc<Rollouts>,
    pub ports: Arc<PortManager>,
    pub watchdog: Arc<Watchdog>,
    pub stop: Arc<StopRequest>,
    pub disk: Option<Arc<SupervisedDisk>>,
    pub share: Option<Arc<SupervisedShare>>,
}

/// Answers the control socket, with a thread for each connection.
pub struct ControlServer {
    backend: Arc<SupervisedBackend>,
    listener: Fd,
    handlers: Handlers,
    foreground: Foreground,
    /// Until this is set, only `Ping` and `Watch` are answered.
    is_ready: OnceLock<()>,
    /// The clients that have asked for the stop, and wait to hear how it went.
    stop_waiters: Mutex<WaitingClients>,
}

impl ControlServer {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        listener: Fd,
        handlers: Handlers,
        foreground: Foreground,
    ) -> Self {
        Self {
            backend,
            listener,
            handlers,
            foreground,
            is_ready: OnceLock::new(),
            stop_waiters: Mutex::default(),
        }
    }

    /// Accepts connections for ever. Runs on its own thread.
    pub fn run(self: Arc<Self>) {
        // Start the thread that checks whether a share's directory has moved. Both the status and the tender need
        // its answers.
        if let Some(share) = &self.handlers.share {
            share.start_locating();
        }
        loop {
            let answering = accept_with(&self.listener, SocketFlags::CLOEXEC).map(|socket| {
                let server = Arc::clone(&self);
                thread::spawn(move || _ = server.answer(&socket.into()))
            });
            if !matches!(answering, Ok(Ok(()))) {
                std::thread::sleep(ACCEPT_BACKOFF);
            }
        }
    }

    /// Lets all requests through. Call it after the first attempt to fill the roles.
    pub fn set_ready(&self) {
        let _ = self.is_ready.set(());
    }

    /// Waits until each request to stop has its answer, and then passes on a failure to those clients
    /// and to an attached command.
    pub fn report_end(&self, outcome: &Result<(), BackendError>) {
        let stop_waiters = locked(&self.stop_waiters);
        if let Err(failure) = outcome {
            let message = failure.to_string();
            self.foreground.tell(&message);
            stop_waiters.tell(&message);
        }
    }

    fn answer(&self, mut socket: &UnixStream) -> io::Result<()> {
        socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let mut line = Vec::new();
        BufReader::new(socket.take(MAX_LINE_BYTES)).read_until(b'\n', &mut line)?;
        let request = parse(&line);
        // A daemon sends `Ping` and `Watch`, and must not have to wait for a standby to start.
        if !matches!(request, Ok(Request::Ping | Request::Watch)) {
            self.is_ready.wait();
        }
        let first_recovery = if matches!(request, Ok(Request::Status)) {
            0
        } else {
            self.backend.shared.records.count()
        };
        let measures = matches!(request, Ok(Request::Measure))
            .then(|| Box::new(self.handlers.reporter.measures()));
        let backup_dir = match &request {
            Ok(Request::Backup(dir)) => Some(dir.clone()),
            _ => None,
        };
        let attaches = matches!(request, Ok(Request::Attach(_)));
        if attaches && self.backend.shared.stop.is_set() {
            // Send no answer. The attaching command then waits for this backend to end, and starts its own.
            return Ok(());
        }
        // Held until the answer has been sent, so that the backend cannot end before that.
        let mut stop_waiters =
            matches!(request, Ok(Request::Stop { .. })).then(|| locked(&self.stop_waiters));
        if let Some(stop_waiters) = &mut stop_waiters {
            let _ = stop_waiters.add(socket);
        }
        let result = request.and_then(|request| self.carry_out(request, socket));
        let response = match &result {
            Err(refusal) => Response::Refused(describe(refusal)),
            Ok(()) => Response::Done(Box::new(Status {
                measures,
                ..self.handlers.reporter.status(first_recovery)
            })),
        };
        let sent = socket.write_all((serde_json::to_string(&response)? + "\n").as_bytes());
        if attaches && result.is_ok() {
            let _ =
                socket.set_read_timeout(None).and_then(|()| io::copy(&mut socket, &mut io::sink()));
            self.foreground.detach();
        }
        match backup_dir.zip(self.handlers.disk.as_deref()) {
            Some((dir, disk)) => sent.and_then(|()| blk::serve_backup(disk, &dir, socket)),
            None => sent,
        }
    }

    fn carry_out(&self, request: Request, socket: &UnixStream) -> Result<(), Refusal> {
        let Handlers { injector, rollouts, ports, watchdog, stop, disk, .. } = &self.handlers;
        let disk = || disk.as_deref().ok_or(ChangeError::NoImage);
        match request {
            Request::Ping | Request::Status | Request::Measure => {}
            Request::Watch => watchdog.add_watcher(socket)?,
            Request::Inject(fault) => injector.inject(fault)?,
            Request::SlowDisk { delay, duration } => injector.slow_disk(delay, duration)?,
            Request::Failpoint { at, skip } => injector.set_failpoint(at, skip)?,
            Request::ClearFailpoint => injector.clear_failpoint(),
            Request::Rollout(rollout) => rollouts.roll(rollout)?,
            Request::AddPort(port) => ports.add(*port)?,
            Request::RemovePort(name) => ports.remove(name)?,
            Request::SetPorts(wanted) => ports.change(|_| Ok(wanted))?,
            Request::Resize(bytes) => blk::resize(disk()?, bytes)?,
            Request::Limit(limits) => disk()?.set_limits(limits),
            Request::Snapshot(path) => blk::snapshot(disk()?, &path, &|| is_open(socket))?,
            // The backup itself follows the answer.
            Request::Backup(_) => _ = disk()?,
            Request::Flatten(step) => blk::flatten(disk()?, step)?,
            Request::AcknowledgeLoss => blk::acknowledge_loss(disk()?, || {
                rollouts.roll(Rollout::Restart).map_err(|error| describe(&error))
            })?,
            Request::Attach(config) => {
                self.foreground.attach(socket, || self.check_same(&config))?
            }
            Request::Stop { force } => stop.request(force),
        }
        Ok(())
    }

    /// Checks that a command with this configuration would serve what this backend serves.
    fn check_same(&self, config: &BackendConfig) -> Result<(), AttachError> {
        if *config != self.backend.handles.config {
            return Err(AttachError::OtherOptions);
        }
        if self.handlers.disk.as_ref().is_some_and(|disk| !disk.is_at_its_path()) {
            return Err(AttachError::FileReplaced);
        }
        if self.handlers.share.as_ref().is_some_and(|share| !share.is_at_its_path()) {
            return Err(AttachError::DirectoryReplaced);
        }
        Ok(())
    }
}

fn parse(line: &[u8]) -> Result<Request, Refusal> {
    match serde_json::from_slice::<Envelope<serde_json::Value>>(line)? {
        Envelope { version: VERSION, request } => Ok(serde_json::from_value(request)?),
        Envelope { version, .. } => Err(Refusal::Version(version)),
    }
}
