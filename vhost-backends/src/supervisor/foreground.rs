//! The process that a shell or a service manager sees as the backend.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use bulkhead_host::locked;

/// Why a command cannot attach. Each message completes "a backend that".
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("is running")]
    Running,
    #[error("was started with other options")]
    OtherOptions,
    #[error("serves a file that has since been replaced")]
    FileReplaced,
    #[error("serves a directory that has since been replaced")]
    DirectoryReplaced,
    #[error("has no descriptor to spare")]
    NoDescriptor,
}

enum Occupant {
    Supervisor,
    Nobody,
    /// The command was run again, and has attached over this connection.
    Attached(UnixStream),
}

/// Knows which process is in the foreground. There is at most one.
pub struct Foreground(Mutex<Occupant>);

impl Foreground {
    /// For the supervisor that the operator started.
    pub fn this_process() -> Self {
        Self(Mutex::new(Occupant::Supervisor))
    }

    /// For a deputy that has taken over.
    pub fn vacant() -> Self {
        Self(Mutex::new(Occupant::Nobody))
    }

    /// Puts the client in the foreground, if that is vacant and `check` passes.
    pub fn attach(
        &self,
        socket: &UnixStream,
        check: impl FnOnce() -> Result<(), AttachError>,
    ) -> Result<(), AttachError> {
        let mut occupant = locked(&self.0);
        if !matches!(*occupant, Occupant::Nobody) {
            return Err(AttachError::Running);
        }
        check()?;
        *occupant = Occupant::Attached(socket.try_clone().map_err(|_| AttachError::NoDescriptor)?);
        Ok(())
    }

    pub fn detach(&self) {
        *locked(&self.0) = Occupant::Nobody;
    }

    /// Sends the message to an attached command, if there is one.
    pub fn tell(&self, message: &str) {
        if let Occupant::Attached(connection) = &mut *locked(&self.0) {
            let _ = connection.write_all(message.as_bytes());
        }
    }
}
