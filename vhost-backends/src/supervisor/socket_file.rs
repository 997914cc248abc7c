//! Listening sockets and their files.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use bulkhead_host::ipc::Fd;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::Mode;
use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, listen, socket_with,
};
use rustix::process::umask;
use serde::{Deserialize, Serialize};

use super::thread::on_own_thread;
use crate::shared::config::SocketConfig;

const BACKLOG: i32 = 64;
const MAX_PATH_BYTES: usize = 107;

/// Why a socket cannot be bound at a path.
#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("the socket is in use")]
    InUse,
    #[error("the socket is in use by a backend that {0}")]
    Backend(String),
    #[error("a file that is not a socket is in the way")]
    NotASocket,
    #[error("a socket's path can have at most {MAX_PATH_BYTES} bytes")]
    TooLong,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn unbound(flags: SocketFlags) -> io::Result<Fd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?
        .into())
}

/// Fails unless a socket can be bound at the path. Returns whether a dead process has left a socket file there.
pub fn check_free(path: &Path) -> Result<bool, SocketError> {
    if path.as_os_str().len() > MAX_PATH_BYTES {
        return Err(SocketError::TooLong);
    }
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        other => other?.file_type().is_socket().then_some(()).ok_or(SocketError::NotASocket)?,
    }
    // Connecting a datagram socket shows whether anyone listens, without queueing a connection.
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error.into()),
        _ => Err(SocketError::InUse),
    }
}

/// Removes a socket that a dead process has left, and nothing else.
pub fn remove_if_dead(path: &Path) {
    if matches!(check_free(path), Ok(true)) {
        let _ = std::fs::remove_file(path);
    }
}

/// The file of a socket that this backend has bound, and must remove when it stops.
#[derive(Clone, Serialize, Deserialize)]
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    /// Binds the socket and listens. Nobody can connect until the file's owner and mode are set.
    pub fn listen(socket: &Fd, config: &SocketConfig) -> Result<Self, SocketError> {
        if check_free(&config.path)? {
            std::fs::remove_file(&config.path)?;
        }
        let path = std::path::absolute(&config.path)?;
        let address = SocketAddrUnix::new(&config.path).map_err(io::Error::from)?;
        // Create the file with mode 0777, so that an early connect gets ECONNREFUSED and not EACCES. Cloud
        // Hypervisor retries after ECONNREFUSED, but gives up after EACCES.
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            umask(Mode::empty());
            Ok(bind(socket, &address)?)
        })?;
        // Pin and check the file before changing its owner. The directory may belong to a jailed VMM, which could
        // swap in a link to another file.
        let node = std::fs::File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
            .open(&path)?;
        let metadata = node.metadata()?;
        if !metadata.file_type().is_socket() || metadata.nlink() != 1 {
            return Err(SocketError::NotASocket);
        }
        let file = Self { path, inode: metadata.ino() };
        let pinned = format!("/proc/self/fd/{}", node.as_raw_fd());
        std::os::unix::fs::chown(&pinned, config.uid, config.gid)
            .and_then(|()| {
                std::fs::set_permissions(&pinned, PermissionsExt::from_mode(config.mode))
            })
            .and_then(|()| Ok(listen(socket, BACKLOG)?))
            .inspect_err(|_| file.remove())?;
        Ok(file)
    }

    /// Removes the file, unless another file has replaced it.
    pub fn remove(&self) {
        if self.path.symlink_metadata().is_ok_and(|metadata| metadata.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
