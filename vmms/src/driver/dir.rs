//! The files and sockets in the working directory of a domain's VMM.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::process::Process;
/// How long to wait for a VMM. Firecracker writes all of a guest's memory before it answers.
pub const TIMEOUT: Duration = Duration::from_secs(300);
const RECHECK: Duration = Duration::from_millis(1);

/// The working directory of a running VMM.
pub struct VmmDir<'a> {
    dir: File,
    vmm: &'a Process,
}

impl<'a> VmmDir<'a> {
    pub fn new(dir: &Path, vmm: &'a Process) -> io::Result<Self> {
        Ok(Self { dir: File::open(dir)?, vmm })
    }

    /// A path to the file that is short enough for a socket's address, wherever the directory is.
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
}

/// Creates a file that the VMM, which may be another user, can read.
pub fn write_for_vmm(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(content).and_then(|()| file.set_permissions(PermissionsExt::from_mode(0o644)))
}
