//! The client's side of the control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::process::await_readable;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use super::{Envelope, Fault, MAX_LINE_BYTES, Request, Response, State, Status, VERSION};

/// The timeout of a request that the backend can answer without waiting.
const PROMPT_ANSWER: Duration = Duration::from_secs(5);
const CANCEL_RECHECK: Duration = Duration::from_millis(50);

/// Why a request over the control socket failed.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("no backend at {}", .0.display())]
    Connect(PathBuf, #[source] io::Error),
    #[error("{} did not answer as a control socket does; by default that is the port's path plus .ctl", .0.display())]
    NoAnswer(PathBuf),
    #[error("the backend went away before it answered; its status tells what came of the request")]
    Lost,
    #[error("the backend is still waiting for requests in flight")]
    StillDraining,
    #[error("the supervisor and its deputy died before the backend had stopped")]
    StopCutShort,
    #[error("{0}")]
    Refused(String),
}

/// Sends requests to one backend, with a new connection for each.
#[derive(Debug, Clone)]
pub struct Client {
    path: PathBuf,
    must_be_own: bool,
}

impl Client {
    pub fn new(control_socket: &Path) -> Self {
        Self { path: control_socket.into(), must_be_own: false }
    }

    /// For a path that another user may have planted: only a backend of this user is asked.
    pub fn own(control_socket: &Path) -> Self {
        Self { must_be_own: true, ..Self::new(control_socket) }
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // Limit the wait in `connect`, which blocks once a supervisor that got SIGSTOP has let its backlog fill up.
        set_socket_timeout(&socket, Timeout::Send, Some(PROMPT_ANSWER))?;
        let address = SocketAddrUnix::new(&self.path)?;
        rustix::io::retry_on_intr(|| connect(&socket, &address))?;
        if self.must_be_own && socket_peercred(&socket)?.uid != rustix::process::geteuid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(socket.into())
    }

    pub fn status(&self) -> Result<Status, ControlError> {
        self.ask(&Request::Status)
    }

    pub fn inject(&self, fault: Fault) -> Result<Status, ControlError> {
        self.ask(&Request::Inject(fault))
    }

    /// Returns a connection that becomes readable when the backend's state changes, or its supervisor dies.
    pub fn watch(&self) -> Result<UnixStream, ControlError> {
        Ok(self.open(&Request::Watch)?.1.into_inner())
    }

    /// Returns a connection on which one backup can be read. `dir` is as for [`Request::Backup`].
    pub fn backup(&self, dir: &Path) -> Result<UnixStream, ControlError> {
        Ok(self.open(&Request::Backup(dir.into()))?.1.into_inner())
    }

    /// Sends the request, and returns the status after it. Except for [`Request::Status`], that lists only the
    /// recoveries that took place during the request.
    pub fn ask(&self, request: &Request) -> Result<Status, ControlError> {
        self.ask_while(request, &|| true)
    }

    /// Like [`Self::ask`], but hangs up on a long-running request as soon as `is_wanted` returns false.
    pub fn ask_while(
        &self,
        request: &Request,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Status, ControlError> {
        if request.may_take_long() {
            // A long request has no timeout, so first check that the socket answers at all.
            self.open(&Request::Ping)?;
            return match self.open_while(request, is_wanted) {
                Err(ControlError::NoAnswer(_)) => Err(ControlError::Lost),
                other => Ok(other?.0),
            };
        }
        Ok(self.open(request)?.0)
    }

    /// Asks the backend to stop, waits until it has ended, and returns its failure, if any.
    pub fn stop(&self, force: bool, timeout: Duration) -> Result<Option<String>, ControlError> {
        let deadline = clock::now() + timeout;
        let mut connection = self.open(&Request::Stop { force })?.1;
        loop {
            let mut failure = String::new();
            (connection.get_ref().set_read_timeout(Some(timeout)))
                .and_then(|()| connection.read_to_string(&mut failure))
                .map_err(|_| ControlError::StillDraining)?;
            if !failure.is_empty() {
                return Ok(Some(failure));
            }
            // The connection also closes without a word if the supervisor dies.
            match self.rejoin_stop(force, deadline)? {
                Some(to_deputy) => connection = to_deputy,
                None => return Ok(None),
            }
        }
    }

    /// Returns a connection to a deputy that carries the stop on, or none if the backend has ended.
    fn rejoin_stop(
        &self,
        force: bool,
        deadline: Duration,
    ) -> Result<Option<BufReader<UnixStream>>, ControlError> {
        loop {
            let answer = match self.open(&Request::Ping) {
                Ok((status, _)) if status.state == State::Stopping => {
                    self.open(&Request::Stop { force })
                }
                // A daemon or a service manager has started a new backend already.
                Ok(_) => return Ok(None),
                failed => failed,
            };
            match answer {
                Ok((_, connection)) => return Ok(Some(connection)),
                // A complete stop removes the socket's file. The file is still there, so the stop was cut short.
                Err(ControlError::Connect(..)) if self.path.exists() => {
                    return Err(ControlError::StopCutShort);
                }
                Err(ControlError::Connect(..)) => return Ok(None),
                Err(_) if clock::now() > deadline => return Err(ControlError::StillDraining),
                Err(_) => std::thread::sleep(CANCEL_RECHECK),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn open(
        &self,
        request: &Request,
    ) -> Result<(Status, BufReader<UnixStream>), ControlError> {
        self.open_while(request, &|| true)
    }

    fn open_while(
        &self,
        request: &Request,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(Status, BufReader<UnixStream>), ControlError> {
        let socket = self.connect().map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => ControlError::NoAnswer(self.path.clone()),
            _ => ControlError::Connect(self.path.clone(), error),
        })?;
        let mut socket = BufReader::new(socket);
        match exchange(&mut socket, request, is_wanted)
            .map_err(|_| ControlError::NoAnswer(self.path.clone()))?
        {
            Response::Done(status) => Ok((*status, socket)),
            // The supervisor may be of an earlier release, whose refusal names no way forward.
            Response::Refused(reason) if reason.contains("cannot be mixed with format") => {
                Err(ControlError::Refused(format!(
                    "{reason}; to move this backend, stop it and start it again, as the changelog says"
                )))
            }
            Response::Refused(reason) => Err(ControlError::Refused(reason)),
        }
    }
}

fn exchange(
    reader: &mut BufReader<UnixStream>,
    request: &Request,
    is_wanted: &dyn Fn() -> bool,
) -> io::Result<Response> {
    let mut socket = reader.get_ref();
    // A long request needs no timeout here, since the supervisor has its own deadlines.
    socket.set_read_timeout((!request.may_take_long()).then_some(PROMPT_ANSWER))?;
    socket.write_all(
        (serde_json::to_string(&Envelope { version: VERSION, request })? + "\n").as_bytes(),
    )?;
    while request.may_take_long() && !await_readable(&[socket.as_fd()], Some(CANCEL_RECHECK)) {
        if !is_wanted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
    }
    let mut line = String::new();
    reader.take(MAX_LINE_BYTES).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
