//! As much HTTP as the APIs of Cloud Hypervisor and Firecracker need.

use std::io::{self, BufRead, BufReader, Read, Write};

use super::dir::VmmDir;
use super::error::DomainError;
use super::files::VMM_SOCKET;

/// One call of a VMM's REST API.
pub struct ApiCall {
    method: &'static str,
    path: String,
    /// JSON, or empty.
    body: String,
}

impl ApiCall {
    pub fn put(path: &str, body: impl ToString) -> Self {
        Self { method: "PUT", path: path.into(), body: body.to_string() }
    }

    pub fn patch(path: &str, body: impl ToString) -> Self {
        Self { method: "PATCH", ..Self::put(path, body) }
    }

    /// The request as it is sent.
    pub fn encode(&self) -> String {
        let Self { method, path, body } = self;
        format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    }

    /// Sends the request to a domain's VMM, and waits for the answer.
    pub fn send(&self, dir: &VmmDir) -> Result<(), DomainError> {
        let mut socket = BufReader::new(dir.connect(VMM_SOCKET)?);
        socket.get_mut().write_all(self.encode().as_bytes())?;
        let head: Vec<_> = socket
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        if head.first().is_some_and(|status| status.starts_with("HTTP/1.1 2")) {
            return Ok(());
        }
        let len = head
            .iter()
            .find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok())
            .unwrap_or(0);
        let reason = io::read_to_string(socket.take(len))?;
        Err(DomainError::Refused(format!("{}: {reason}", self.path)))
    }
}
