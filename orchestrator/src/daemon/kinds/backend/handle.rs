//! Finding, starting and stopping the processes of one backend.

use crate::daemon::timers::{HEARTBEAT, SOON};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use bulkhead_backends::TENDER_ARGS;
use bulkhead_backends::config::BackendConfig;
use bulkhead_backends::control::{Client, Request};
use bulkhead_client::state_dir::CONTROL;
use bulkhead_host::process::{self, Process};
use bulkhead_proto::{Key, Kind};

use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::run_dir::RunDir;
use crate::daemon::steps;
use crate::fleet::{self, Member};

/// The file in the run directory that holds the fingerprint of the backend's settings. Earlier releases kept the
/// backend's arguments in this file. The name is reused so that the file always describes the last start, whichever
/// release made it.
const FINGERPRINT: &str = "arguments.json";
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub const NO_ANSWER: &str =
    "its backend does not answer, and may still be serving a VMM; SIGTERM to its tender drains it";

/// The kinds that have a backend.
pub const KINDS: [Kind; 3] = [Kind::Volume, Kind::Network, Kind::Share];

/// What metrics and `status --all` call an object's backend.
pub fn name(key: &Key) -> String {
    format!("{}/{key}", key.namespace)
}

pub fn control(daemon: &Daemon, key: &Key) -> Client {
    Client::new(&daemon.layout.run_dir(key).path(CONTROL))
}

/// Fetches the metrics of every backend on the host. The daemon's own are listed even if they do
/// not answer.
pub fn measure_all(daemon: &Daemon) -> Vec<Member> {
    let keys: Vec<_> = daemon.store.read(|state| {
        let objects = KINDS.into_iter().flat_map(|kind| state.range(kind, None, None));
        objects
            .filter(|(_, object)| !object.is_being_deleted())
            .map(|(key, _)| key.clone())
            .collect()
    });
    let expected = keys.iter().map(|key| (daemon.layout.run_dir(key).path(CONTROL), name(key)));
    fleet::ask_all(expected.collect(), &Request::Measure)
}

/// Finds a backend's tenders, which can outlive their supervisors. A backend without a control
/// socket has not begun to serve or has finished, so its tenders are not looked for.
pub fn find_tenders(run_dir: &RunDir) -> Vec<Process> {
    let tender =
        format!("bulkhead\0{}\0{}\0", TENDER_ARGS.join("\0"), run_dir.path(CONTROL).display());
    // Check the name too, since an address-space holder has the same command line as its tender.
    let is_tender = |proc: &Path| {
        [("comm", "bulkhead-tender\n"), ("cmdline", &tender)].iter().all(|(file, expected)| {
            fs::read_to_string(proc.join(file)).is_ok_and(|found| found == *expected)
        })
    };
    if run_dir.path(CONTROL).exists() { process::find(is_tender) } else { Vec::new() }
}

/// The backend of one object, which may or may not be running.
pub struct BackendHandle {
    pub run_dir: RunDir,
    pub control: Client,
}

impl BackendHandle {
    pub fn of(daemon: &Daemon, key: &Key) -> Self {
        Self { run_dir: daemon.layout.run_dir(key), control: control(daemon, key) }
    }

    /// The fingerprint that the running backend was started with. Empty if there is none.
    pub fn fingerprint(&self) -> Vec<u8> {
        fs::read(self.run_dir.path(FINGERPRINT)).unwrap_or_default()
    }

    /// Records the fingerprint of a backend that is about to start. Call this before `spawn`, since it also makes the
    /// run directory.
    pub fn set_fingerprint(&self, fingerprint: &[u8]) -> io::Result<()> {
        self.run_dir.write(FINGERPRINT, fingerprint)
    }

    pub fn spawn(&self, config: BackendConfig) -> io::Result<()> {
        self.run_dir.spawn(bulkhead_backend_main::command(&config.into())?)
    }

    pub fn is_running(&self) -> bool {
        self.run_dir.has_processes() || !find_tenders(&self.run_dir).is_empty()
    }

    pub fn stop(&self, pass: &mut Pass) -> Next {
        let waited = pass.timers.stopping_for();
        if waited > STOP_TIMEOUT {
            self.run_dir.kill_processes();
            find_tenders(&self.run_dir).iter().for_each(Process::kill);
        } else if self.control.ask(&Request::Stop { force: false }).is_ok() {
            steps::done();
        }
        Ok(Some((waited / 2).clamp(SOON * 4, HEARTBEAT)))
    }
}
