//! A `bulkhead backend` command run as a child process.

use std::io;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use bulkhead_backends::control::{Client, State};
use bulkhead_host::process::Process;
use rustix::process::Signal;

const START_PATIENCE: Duration = Duration::from_secs(60);
const STOP_PATIENCE: Duration = Duration::from_secs(10);

pub struct LocalBackend {
    child: Child,
    pub process: Process,
    pub control: Client,
}

impl LocalBackend {
    /// Returns once the backend answers on its control socket.
    pub fn start(command: &mut Command, control_socket: &Path) -> io::Result<Self> {
        let child = command.spawn()?;
        let mut backend = Self {
            process: Process::open(child.id() as i32)?,
            child,
            control: Client::new(control_socket),
        };
        let deadline = Instant::now() + START_PATIENCE;
        while !backend.control.status().is_ok_and(|status| status.state != State::Starting) {
            if backend.process.ends_within(Duration::from_millis(2)) || Instant::now() > deadline {
                return Err(io::Error::other(format!(
                    "the backend did not start ({})",
                    backend.stop()?
                )));
            }
        }
        Ok(backend)
    }

    /// Drains, and stops without draining if that takes too long.
    pub fn stop(&mut self) -> io::Result<ExitStatus> {
        for signal in [Signal::TERM, Signal::TERM, Signal::KILL] {
            self.process.signal(signal);
            if self.process.ends_within(STOP_PATIENCE) {
                break;
            }
        }
        self.child.wait()
    }
}

impl Drop for LocalBackend {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
