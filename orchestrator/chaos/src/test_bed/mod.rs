//! The test bed: a temporary daemon on which a real Linux guest verifies its disk, its files and
//! its traffic with a second guest. The demo and chaos runs inject their faults into it.

pub mod guest;
mod manifests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use bulkhead_backends::control::Client;
use bulkhead_host::locked;
use bulkhead_proto::{
    ApplyRequest, CommonStatus, ConsoleInput, Kind, LogsRequest, MachineStatus, Object, Phase,
};
use bulkhead_vmms::Isolation;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use self::guest::Report;
use self::manifests::{PEER_ADDRESS, key};
use crate::local_process::LocalProcess;
use bulkhead_client::interruption::{Interrupted, Interruption};
use bulkhead_client::state_dir::{self, API_SOCKET};
use bulkhead_client::{Api, ClientError, Context, objects};
use bulkhead_linux_images::{Kernel, LinuxError};

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

/// Why the test bed could not be set up or asked.
#[derive(Debug, thiserror::Error)]
pub enum TestBedError {
    #[error("the guest did not say {0:?}; its console:\n{1}")]
    Silent(&'static str, String),
    #[error("the daemon failed: {0}")]
    Daemon(String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
    #[error(transparent)]
    Linux(#[from] LinuxError),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<tonic::Status> for TestBedError {
    fn from(status: tonic::Status) -> Self {
        Self::Client(status.into())
    }
}

/// A running test bed. Dropping it stops its processes and removes its files.
pub struct TestBed {
    daemon: Mutex<LocalProcess>,
    dir: TempDir,
    interruption: Interruption,
}

/// A command that runs this program in a process group of its own. Ctrl-C must not reach it, since the guest may still
/// have a report to give.
fn bulkhead() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("bulkhead").process_group(0);
    command
}

fn start_daemon(dir: &Path) -> Result<LocalProcess, TestBedError> {
    let log = dir.join("daemon.log");
    let mut command = bulkhead();
    command.args(["serve", "--state-dir"]).arg(dir);
    command.stderr(File::create(&log)?).env_remove("NOTIFY_SOCKET");
    LocalProcess::start(&mut command, || state_dir::listener(&dir.join(API_SOCKET)).is_some())
        .map_err(|error| {
            let log = fs::read_to_string(log).unwrap_or_default();
            TestBedError::Daemon(format!("{error}: {}", log.trim()))
        })
}

impl TestBed {
    /// Prints its progress, and returns once the disk, network and file loads all run.
    pub fn set_up(interruption: &Interruption) -> Result<Self, TestBedError> {
        let mut out = io::stdout();
        let kernel = Kernel::get(|package| {
            _ = writeln!(out, "Downloading {package}, once, into the cache.")
        })?;
        let dir = tempfile::Builder::new().prefix("bulkhead-stage").tempdir()?;
        let initramfs = dir.path().join("initramfs");
        guest::write_initramfs(&initramfs, &kernel, &std::env::current_exe()?)?;
        let daemon = start_daemon(dir.path())?.into();
        let test_bed = Self { daemon, dir, interruption: interruption.clone() };

        let isolation = match bulkhead_vmms::check_kvm() {
            Ok(()) => Isolation::Microvm,
            Err(error) => {
                writeln!(
                    out,
                    "No usable /dev/kvm ({error}), so this falls back to process isolation."
                )?;
                Isolation::Process
            }
        };
        writeln!(
            out,
            "Started a daemon. Applying a volume, a network and a share under {isolation} isolation, and two machines."
        )?;
        let machine = test_bed
            .call(async |api| apply(api, &manifests::all(&kernel, &initramfs, isolation)).await)?;
        writeln!(
            out,
            "Booting Linux under QEMU ({}).",
            machine.status::<MachineStatus>().accelerator
        )?;
        test_bed.call(async |api| expect(api, guest::READY).await)?;
        test_bed.ask(&format!("talk {PEER_ADDRESS}"), guest::TALKING)?;
        test_bed.ask(&format!("churn {}", key(Kind::Share).name), guest::CHURNING)?;
        writeln!(
            out,
            "One guest writes and verifies blocks, and creates, renames, appends to and unlinks files.\nIt pings the other every 10 ms, and streams to it over TCP.\n"
        )?;
        Ok(test_bed)
    }

    pub fn state_dir(&self) -> &Path {
        self.dir.path()
    }

    /// Clients for the backends of the volume, the network and the share.
    pub fn backends(&self) -> [Client; 3] {
        [Kind::Volume, Kind::Network, Kind::Share]
            .map(|kind| Client::new(&state_dir::control_socket(self.state_dir(), &key(kind))))
    }

    /// Starts the daemon again if it has died, as a service manager would.
    pub fn revive_daemon(&self) -> Result<(), TestBedError> {
        let mut daemon = locked(&self.daemon);
        if daemon.process.ends_within(Duration::ZERO) {
            *daemon = start_daemon(self.state_dir())?;
        }
        Ok(())
    }

    /// Ends the loads. The guest then verifies every block and file once more.
    pub fn report(&self) -> Result<Report, TestBedError> {
        self.revive_daemon()?;
        Ok(serde_json::from_str(&self.ask("", guest::REPORT)?).map_err(io::Error::from)?)
    }

    fn ask(&self, line: &str, marker: &'static str) -> Result<String, TestBedError> {
        let input = ConsoleInput {
            machine: Some(key(Kind::Machine).reference()),
            data: format!("{line}\n").into(),
        };
        self.call(async |api| {
            // The console stays attached until the line has been answered.
            let _keyboard = api.console(tokio_stream::once(input)).await?;
            expect(api, marker).await
        })
    }

    /// Runs `work` on a new connection, since the daemon may have been killed since the last call.
    fn call<T>(
        &self,
        work: impl AsyncFnOnce(&mut Api) -> Result<T, TestBedError>,
    ) -> Result<T, TestBedError> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut api = Context::for_state_dir(self.state_dir()).connect().await?;
            tokio::select! {
                result = work(&mut api) => result,
                interrupted = self.interruption.comes() => Err(interrupted.into()),
            }
        })
    }
}

impl Drop for TestBed {
    fn drop(&mut self) {
        let _ = locked(&self.daemon).stop();
        if let Err(error) = tear_down(self.dir.path()) {
            let _ = writeln!(io::stderr(), "warning: {error}");
        }
    }
}

/// Stops the machines and backends that the daemon has left running.
fn tear_down(state_dir: &Path) -> io::Result<()> {
    let output = bulkhead().args(["teardown", "--force", "--state-dir"]).arg(state_dir).output()?;
    if output.status.success() {
        return Ok(());
    }
    let message = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(message.trim().trim_start_matches("error: ")))
}

/// Applies the manifests, waits until the test bed's machine runs, and returns that machine.
async fn apply(api: &mut Api, manifests: &[Object]) -> Result<Object, TestBedError> {
    let resources = manifests.iter().map(Object::to_resource).collect();
    api.apply(ApplyRequest { resources, dry_run: false }).await?;
    loop {
        for kind in [Kind::Volume, Kind::Network, Kind::Share, Kind::Machine] {
            let Some(object) = objects([api.get(key(kind).reference()).await?.get_ref()]).next()
            else {
                continue;
            };
            let status: CommonStatus = object.status();
            match (object.phase(), status.conditions.first()) {
                (Some(Phase::Running), _) => return Ok(object),
                (Some(Phase::Failed | Phase::Succeeded), Some(ready)) => {
                    return Err(TestBedError::Daemon(format!(
                        "{}: {}",
                        object.key(),
                        ready.message
                    )));
                }
                _ => sleep(POLL).await,
            }
        }
    }
}

/// Waits until the console has had a line with the marker, and returns the rest of it.
async fn expect(api: &mut Api, marker: &'static str) -> Result<String, TestBedError> {
    let request = LogsRequest {
        reference: Some(key(Kind::Machine).reference()),
        follow: true,
        tail_lines: None,
    };
    let (mut console, mut transcript) = (api.logs(request).await?.into_inner(), String::new());
    while let Some(output) = timeout(TIMEOUT, console.message()).await.unwrap_or(Ok(None))? {
        transcript += &String::from_utf8_lossy(&output.data);
        if let Some((line, _)) =
            transcript.split_once(marker).and_then(|(_, rest)| rest.split_once('\n'))
        {
            return Ok(line.trim().into());
        }
    }
    Err(TestBedError::Silent(marker, transcript.trim_end().into()))
}
