//! The parts of a daemon's state directory that other programs look for.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_host::process::Process;
use bulkhead_proto::Key;
use sha2::{Digest, Sha256};

pub const API_SOCKET: &str = "api.sock";
/// The name of a backend's control socket in its run directory.
pub const CONTROL: &str = "control";

pub fn default_state_dir() -> PathBuf {
    let own = || {
        std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
    };
    own()
        .filter(|_| !rustix::process::geteuid().is_root())
        .unwrap_or_else(|| "/var/lib".into())
        .join("bulkhead")
}

/// The name of an object's directory under `run/`. It is a hash, so that no text from a user appears in the path.
pub fn run_id(key: &Key) -> String {
    let digest = Sha256::digest(format!("{}/{}/{}", key.kind.name(), key.namespace, key.name));
    format!("{digest:.16x}")
}

/// The control socket of the backend of a volume, a network or a share.
pub fn control_socket(state_dir: &Path, key: &Key) -> PathBuf {
    state_dir.join("run").join(run_id(key)).join(CONTROL)
}

/// The live daemon that listens on `socket`.
///
/// A connection alone proves nothing: a dead daemon's socket still listens while a child that it
/// forked has not yet called `exec`.
pub fn listener(socket: &Path) -> Option<Process> {
    let peer = rustix::net::sockopt::socket_peercred(UnixStream::connect(socket).ok()?).ok()?;
    Process::open(peer.pid.as_raw_pid()).ok().filter(|daemon| !daemon.ends_within(Duration::ZERO))
}
