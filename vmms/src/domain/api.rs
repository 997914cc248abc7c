//! Talking to a VMM through the files in its directory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::process::Process;
use serde_json::Value;

use super::DomainError;
use crate::machine::{VMM_SOCKET, http};

/// Firecracker writes all of a guest's memory before it answers.
pub const TIMEOUT: Duration = Duration::from_secs(300);
const RECHECK: Duration = Duration::from_millis(1);

pub struct Api<'a> {
    dir: File,
    vmm: &'a Process,
}

impl<'a> Api<'a> {
    pub fn new(dir: &Path, vmm: &'a Process) -> io::Result<Self> {
        Ok(Self { dir: File::open(dir)?, vmm })
    }

    /// Short enough for a socket, wherever the directory is.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()).into()
    }

    pub fn open(&self, name: &str) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(self.path(name))
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open(name)?.read_to_end(&mut content).map(|_| content)
    }

    pub fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        write_for_vmm(&self.path(name), content)
    }

    /// Waits for the VMM to listen.
    pub fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let deadline = clock::now() + TIMEOUT;
        loop {
            match UnixStream::connect(self.path(name)) {
                Err(_) if !self.vmm.ends_within(RECHECK) && clock::now() < deadline => {}
                socket => {
                    return socket.and_then(|socket| {
                        socket.set_read_timeout(Some(TIMEOUT)).map(|()| socket)
                    });
                }
            }
        }
    }

    /// `method` is PUT or PATCH. Null is no body.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<(), DomainError> {
        let mut socket = BufReader::new(self.connect(VMM_SOCKET)?);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        socket.get_mut().write_all(http(method, path, &body).as_bytes())?;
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
        Err(DomainError::Refused(format!("{path}: {}", io::read_to_string(socket.take(len))?)))
    }
}

pub fn write_for_vmm(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(content).and_then(|()| file.set_permissions(PermissionsExt::from_mode(0o644)))
}
