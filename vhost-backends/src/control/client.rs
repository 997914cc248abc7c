use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Envelope, Fault, MAX_LINE_BYTES, Request, Response, Status, VERSION};

/// For the requests that wait for nothing.
const PROMPT_ANSWER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("no backend at {}", .0.display())]
    Connect(PathBuf, #[source] io::Error),
    #[error("{} did not answer as a control socket does; by default that is the port's path plus .ctl", .0.display())]
    NoAnswer(PathBuf),
    #[error("the backend went away before it answered; its status tells what came of the request")]
    Lost,
    #[error("{0}")]
    Refused(String),
}

#[derive(Debug, Clone)]
pub struct Client {
    path: PathBuf,
}

impl Client {
    pub fn new(control_socket: &Path) -> Self {
        Self { path: control_socket.into() }
    }

    pub fn status(&self) -> Result<Status, ControlError> {
        self.ask(&Request::Status)
    }

    pub fn inject(&self, fault: Fault) -> Result<Status, ControlError> {
        self.ask(&Request::Inject(fault))
    }

    /// The status lists only the recoveries that took place during the request.
    pub fn ask(&self, request: &Request) -> Result<Status, ControlError> {
        if matches!(request, Request::Inject(_) | Request::Rollout(_)) {
            // These may take minutes, which only a socket that is known to answer deserves.
            self.open(&Request::Ping)?;
            return match self.open(request) {
                Err(ControlError::NoAnswer(_)) => Err(ControlError::Lost),
                other => Ok(other?.0),
            };
        }
        Ok(self.open(request)?.0)
    }

    pub(crate) fn open(&self, request: &Request) -> Result<(Status, UnixStream), ControlError> {
        let socket = UnixStream::connect(&self.path)
            .map_err(|error| ControlError::Connect(self.path.clone(), error))?;
        match exchange(&socket, request).map_err(|_| ControlError::NoAnswer(self.path.clone()))? {
            Response::Done(status) => Ok((*status, socket)),
            Response::Refused(reason) => Err(ControlError::Refused(reason)),
        }
    }
}

fn exchange(mut socket: &UnixStream, request: &Request) -> io::Result<Response> {
    // The supervisor has deadlines of its own for these.
    let may_take_long = matches!(request, Request::Inject(_) | Request::Rollout(_));
    socket.set_read_timeout((!may_take_long).then_some(PROMPT_ANSWER))?;
    socket.write_all(
        (serde_json::to_string(&Envelope { version: VERSION, request })? + "\n").as_bytes(),
    )?;
    let mut line = String::new();
    BufReader::new(socket.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
