//! The engine's process, which the init signals and probes.

use std::fs;

use bulkhead_host::process::Process;
use rustix::process::Signal;

/// A running engine: the stock vhost-user daemon of this domain.
pub struct Daemon {
    pub(crate) process: Process,
}

impl Daemon {
    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    /// The state of each of the daemon's threads, as its letter in `/proc`.
    pub fn states(&self) -> Vec<char> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.pid()))
            .into_iter()
            .flatten()
            .flatten();
        let state = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).ok()?.rsplit_once(") ")?.1.chars().next()
        };
        threads.filter_map(state).collect()
    }
}
