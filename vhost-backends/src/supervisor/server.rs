//! The control socket. Only the backend's own user can reach it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_host::describe;
use bulkhead_host::locked;
use bulkhead_host::process::await_readable;
use rustix::net::{SocketFlags, accept_with};

use super::disk::ChangeError;
use super::inject::InjectError;
use super::ports::PortsError;
use super::rollout::RolloutError;
use super::{Foreground, Supervisor};
use crate::shared::config::BackendConfig;
use crate::shared::control::{Envelope, MAX_LINE_BYTES, Request, Response, Status, VERSION};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the backend speaks control protocol {VERSION}, and the client {0}")]
    Version(u32),
    #[error("the backend does not understand the request")]
    Unreadable(#[from] serde_json::Error),
    /// Completes "a backend that".
    #[error("{0}")]
    Attach(&'static str),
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

impl Supervisor {
    pub(super) fn answer_control_socket(self: &Arc<Self>) {
        // A share's status needs these answers, as its tender does.
        if let Some((directory, config)) =
            self.handles().share.as_ref().zip(self.handles().config.service.share())
        {
            while directory.start_locating(&config.directory).is_err() {
                std::thread::sleep(ACCEPT_BACKOFF);
            }
        }
        loop {
            let answering = accept_with(&self.inherited.control_listener, SocketFlags::CLOEXEC)
                .map(|socket| {
                    let supervisor = Arc::clone(self);
                    std::thread::Builder::new().spawn(move || supervisor.answer(&socket.into()))
                });
            if !matches!(answering, Ok(Ok(_))) {
                std::thread::sleep(ACCEPT_BACKOFF);
            }
        }
    }

    fn answer(&self, mut socket: &UnixStream) -> io::Result<()> {
        socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let mut line = Vec::new();
        BufReader::new(socket.take(MAX_LINE_BYTES)).read_until(b'\n', &mut line)?;
        let request = parse(&line);
        // What a daemon asks needs no standby.
        if !matches!(request, Ok(Request::Ping | Request::Watch)) {
            self.has_healed.wait();
        }
        let first_recovery =
            if matches!(request, Ok(Request::Status)) { 0 } else { self.shared.records.count() };
        let measures = matches!(request, Ok(Request::Measure)).then(|| Box::new(self.measures()));
        let attaches = matches!(request, Ok(Request::Attach(_)));
        if attaches && self.shared.stop.is_set() {
            // Unanswered, the command waits for this backend to go and then starts its own.
            return Ok(());
        }
        // Held until the answer has been sent, so that the backend cannot end before that.
        let mut stop_waiters =
            matches!(request, Ok(Request::Stop { .. })).then(|| locked(&self.stop_waiters));
        if let Some(stop_waiters) = &mut stop_waiters {
            stop_waiters.retain(is_open);
            stop_waiters.extend(socket.try_clone());
        }
        let result = request.and_then(|request| self.carry_out(request, socket));
        let response = match &result {
            Err(refusal) => Response::Refused(describe(refusal)),
            Ok(()) => Response::Done(Box::new(Status { measures, ..self.status(first_recovery) })),
        };
        let sent = socket.write_all((serde_json::to_string(&response)? + "\n").as_bytes());
        if attaches && result.is_ok() {
            let _ =
                socket.set_read_timeout(None).and_then(|()| io::copy(&mut socket, &mut io::sink()));
            *locked(&self.foreground) = Foreground::Nobody;
        }
        sent
    }

    fn carry_out(&self, request: Request, socket: &UnixStream) -> Result<(), Refusal> {
        match request {
            Request::Ping | Request::Status | Request::Measure => {}
            Request::Watch => self.add_watcher(socket)?,
            Request::Inject(fault) => self.inject(fault)?,
            Request::SlowDisk { delay, duration } => self.slow_disk(delay, duration)?,
            Request::Failpoint { at, skip } => self.set_failpoint(at, skip)?,
            Request::ClearFailpoint => self.shared.failpoint.set(0u8),
            Request::Rollout(rollout) => self.roll(rollout)?,
            Request::AddPort(port) => self.add_port(*port)?,
            Request::RemovePort(name) => self.remove_port(name)?,
            Request::SetPorts(ports) => self.change_ports(|_| Ok(ports))?,
            Request::Resize(bytes) => self.resize(bytes)?,
            Request::Limit(limits) => self.limit(limits)?,
            Request::Snapshot(path) => self.copy_disk(&path, &|| is_open(socket))?,
            Request::AcknowledgeLoss => self.acknowledge_loss()?,
            Request::Attach(config) => self.attach(&config, socket).map_err(Refusal::Attach)?,
            Request::Stop { force } => self.request_stop(force),
        }
        Ok(())
    }

    fn add_watcher(&self, socket: &UnixStream) -> io::Result<()> {
        let mut watchers = locked(&self.watchers);
        watchers.retain(is_open);
        socket.try_clone().map(|socket| watchers.push(socket))
    }

    fn attach(&self, config: &BackendConfig, socket: &UnixStream) -> Result<(), &'static str> {
        let mut foreground = locked(&self.foreground);
        match *foreground {
            Foreground::This | Foreground::StandIn(_) => return Err("is running"),
            _ if *config != self.handles().config => return Err("was started with other options"),
            _ if self
                .handles()
                .disk
                .iter()
                .zip(config.service.disk())
                .any(|(open, named)| !open.is_at(&named.image)) =>
            {
                return Err("serves a file that has since been replaced");
            }
            _ if self
                .handles()
                .share
                .iter()
                .zip(config.service.share())
                .any(|(open, named)| !open.is_at(&named.directory)) =>
            {
                return Err("serves a directory that has since been replaced");
            }
            Foreground::Nobody => {
                *foreground = Foreground::StandIn(
                    socket.try_clone().map_err(|_| "has no descriptor to spare")?,
                )
            }
        }
        Ok(())
    }
}

/// Its client has sent all that it will, so it is readable only once closed.
fn is_open(socket: &UnixStream) -> bool {
    !await_readable(&[socket.as_fd()], Some(Duration::ZERO))
}

fn parse(line: &[u8]) -> Result<Request, Refusal> {
    match serde_json::from_slice::<Envelope<serde_json::Value>>(line)? {
        Envelope { version: VERSION, request } => Ok(serde_json::from_value(request)?),
        Envelope { version, .. } => Err(Refusal::Version(version)),
    }
}
