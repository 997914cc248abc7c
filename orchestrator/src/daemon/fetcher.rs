//! Starting and ending the process that fills in a volume from a backup. Like a backend, it outlives the daemon.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use bulkhead_host::process;
use bulkhead_repository::{FETCHER_ARGS, FetchJob};

use super::run_dir::RunDir;

const JOB: &str = "job.json";
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// The fetcher of one volume, which may or may not be running.
pub struct Fetcher(RunDir);

impl Fetcher {
    pub fn of(volume: &RunDir) -> Self {
        Self(RunDir::new(&volume.dir, "fetcher".into()))
    }

    pub fn is_running(&self) -> bool {
        self.0.has_processes()
    }

    pub fn has_job(&self, job: &FetchJob) -> bool {
        let recorded = fs::read(self.0.path(JOB)).unwrap_or_default();
        serde_json::from_slice(&recorded).is_ok_and(|recorded: FetchJob| recorded == *job)
    }

    pub fn start(&self, job: &FetchJob) -> io::Result<()> {
        self.0.write(JOB, &serde_json::to_vec(job)?)?;
        self.0.trim_log()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("bulkhead").args(FETCHER_ARGS).arg(self.0.path(JOB));
        self.0.spawn(command)
    }

    /// Returns whether it has gone. It is found by its command line, since a confined process hides its descriptors.
    pub fn kill(&self) -> bool {
        let line =
            format!("bulkhead\0{}\0{}\0", FETCHER_ARGS.join("\0"), self.0.path(JOB).display());
        let is_it =
            |proc: &Path| fs::read(proc.join("cmdline")).is_ok_and(|it| it == line.as_bytes());
        if self.is_running() {
            for fetcher in process::find(is_it) {
                fetcher.kill();
                fetcher.ends_within(KILL_TIMEOUT);
            }
        }
        !self.is_running()
    }
}
