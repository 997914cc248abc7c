//! A daemon or a backend, run as a child process.

use std::io;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use bulkhead_host::process::Process;
use rustix::process::Signal;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A child process that is stopped when this is dropped.
pub struct LocalProcess {
    child: Child,
    pub process: Process,
}

impl LocalProcess {
    pub fn start(command: &mut Command, mut is_ready: impl FnMut() -> bool) -> io::Result<Self> {
        let child = command.spawn()?;
        let mut local = Self { process: Process::open(child.id() as i32)?, child };
        let deadline = Instant::now() + START_TIMEOUT;
        while !is_ready() {
            if local.process.ends_within(Duration::from_millis(2)) || Instant::now() > deadline {
                return Err(io::Error::other(format!("it did not start ({})", local.stop()?)));
            }
        }
        Ok(local)
    }

    /// Stops the process with SIGTERM, a second SIGTERM and then SIGKILL, waiting after each. A backend drains on the
    /// first signal, and stops without draining on the second.
    pub fn stop(&mut self) -> io::Result<ExitStatus> {
        for signal in [Signal::TERM, Signal::TERM, Signal::KILL] {
            self.process.signal(signal);
            if self.process.ends_within(STOP_TIMEOUT) {
                break;
            }
        }
        self.child.wait()
    }
}

impl Drop for LocalProcess {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
