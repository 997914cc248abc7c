//! A backend under test, in a directory of its own.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use bulkhead_backends::control::{Client, Fault, Recovery, Request, State, Status};
use bulkhead_chaos::local_process::LocalProcess;
use bulkhead_host::process::Process;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{TIMEOUT, eventually};

pub const DISK_BYTES: u64 = 16 << 20;

/// Flags for tests of heartbeats. They restore the default of `--stuck-after`, which other tests raise to an hour.
pub const WITH_HEARTBEATS: &[&str] = &["--stuck-after", "1s"];

/// The binary that Cargo built beside the running test.
pub fn program() -> PathBuf {
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("bulkhead");
    assert!(program.exists(), "build {} first", program.display());
    program
}

/// The `bulkhead-backend` beside [`program`]. An old release has none.
pub fn backend_program() -> Option<PathBuf> {
    Some(program().with_file_name("bulkhead-backend")).filter(|path| path.exists())
}

pub fn bulkhead() -> Command {
    Command::new(program())
}

/// Starts a backend, and returns once it reports on its control socket that it is past starting.
pub fn launch(command: &mut Command, control_socket: &Path) -> std::io::Result<LocalProcess> {
    LocalProcess::start(command, || {
        Client::new(control_socket).status().is_ok_and(|status| status.state != State::Starting)
    })
}

/// The files of one test: a temporary directory, a disk image, and the paths for a backend's sockets. The `serve`
/// methods start a [`Backend`] on them.
pub struct Site {
    pub dir: TempDir,
    pub image: PathBuf,
    pub socket: PathBuf,
    pub control_socket: PathBuf,
}

impl Default for Site {
    /// Makes the directory under `/var/tmp`, because `/tmp` may not be on a real disk.
    fn default() -> Self {
        let dir = tempfile::Builder::new().prefix("bulkhead-test").tempdir_in("/var/tmp").unwrap();
        let [image, socket, control_socket] =
            ["disk.img", "port", "port.ctl"].map(|name| dir.path().join(name));
        File::create(&image).unwrap().set_len(DISK_BYTES).unwrap();
        Self { dir, image, socket, control_socket }
    }
}

impl Site {
    pub fn with_image(image: &Path) -> Self {
        Self { image: image.into(), ..Self::default() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: &[u8]) -> String {
        fs::write(self.path(name), content).unwrap();
        self.path(name).to_str().unwrap().into()
    }

    /// The socket of the port with this number. Port 0 has `socket`, which is also a disk's only port.
    pub fn port(&self, number: usize) -> PathBuf {
        if number == 0 { self.socket.clone() } else { self.path(&format!("port{number}")) }
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = bulkhead();
        command.args(["backend", "disk"]).arg(&self.image).arg("--socket").arg(&self.socket);
        Self::with_flags(command, flags)
    }

    pub fn serve_switch(self, ports: usize, flags: &[&str]) -> Backend {
        self.serve_sockets("net", ports, flags)
    }

    /// Serves a service that needs nothing but its sockets.
    pub fn serve_sockets(self, service: &str, ports: usize, flags: &[&str]) -> Backend {
        let mut command = bulkhead();
        command
            .args(["backend", service])
            .args((0..ports).flat_map(|port| ["--socket".into(), self.port(port)]));
        self.serve_with(Self::with_flags(command, flags))
    }

    pub fn shared(&self) -> PathBuf {
        self.path("shared")
    }

    /// The command that serves a share. Also makes the shared directory, if the test has not.
    pub fn share_command(&self, ports: usize, flags: &[&str]) -> Command {
        fs::create_dir_all(self.shared()).unwrap();
        let mut command = bulkhead();
        command.args(["backend", "fs", "--shared-dir"]).arg(self.shared());
        command.args((0..ports).flat_map(|port| ["--socket-path".into(), self.port(port)]));
        Self::with_flags(command, flags)
    }

    pub fn serve_share(self, ports: usize, flags: &[&str]) -> Backend {
        let command = self.share_command(ports, flags);
        self.serve_with(command)
    }

    /// Adds `flags` and the tests' defaults to the command. On a host without KVM the default is process isolation, and
    /// the suite reports that.
    fn with_flags(mut command: Command, flags: &[&str]) -> Command {
        command.args(flags);
        if !flags.contains(&"--isolation") && bulkhead_vmms::check_kvm().is_err() {
            command.args(["--isolation", "process"]);
        }
        // Use one malloc arena. Otherwise the number of arenas that the supervisor touches depends on timing, and so do
        // measurements of its memory.
        command.env("MALLOC_ARENA_MAX", "1");
        // Make heartbeats rare. An idle tender wakes for each one, which would hide a lost wake-up: the test would only
        // be slow, and not fail.
        if !flags.contains(&"--stuck-after") {
            command.args(["--stuck-after", "1h"]);
        }
        command
    }

    pub fn serve(self, flags: &[&str]) -> Backend {
        let command = self.command(flags);
        self.serve_with(command)
    }

    pub fn serve_with(self, mut command: Command) -> Backend {
        command.stderr(File::create(self.path("log")).unwrap());
        let foreground = launch(&mut command, &self.control_socket).unwrap_or_else(|error| {
            panic!("{error}: {}", fs::read_to_string(self.path("log")).unwrap())
        });
        Backend { control: Client::new(&self.control_socket), foreground, command, site: self }
    }
}

/// A running backend. It is stopped when this is dropped.
pub struct Backend {
    pub foreground: LocalProcess,
    pub control: Client,
    command: Command,
    site: Site,
}

impl Deref for Backend {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Backend {
    pub fn start(flags: &[&str]) -> Self {
        Site::default().serve(flags)
    }

    pub fn switch(ports: usize, flags: &[&str]) -> Self {
        Site::default().serve_switch(ports, flags)
    }

    pub fn share(ports: usize, flags: &[&str]) -> Self {
        Site::default().serve_share(ports, flags)
    }

    pub fn with_component(image: &[u8], flags: &[&str]) -> Self {
        let site = Site::default();
        let image = site.write("component", image);
        site.serve(&[&["--component-image", &image], flags].concat())
    }

    pub fn status(&self) -> Status {
        self.control.status().unwrap()
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, condition: impl Fn(&Status) -> bool) -> Status {
        eventually(what, || self.control.status().ok().filter(&condition))
    }

    /// Waits until the backend has a tender, a standby and a deputy.
    #[track_caller]
    pub fn await_whole(&self) -> Status {
        self.await_status("every role is filled", |status| {
            status.tender_pid.is_some()
                && status.standby_pid.is_some()
                && status.deputy_pid.is_some()
        })
    }

    /// Injects the fault, and returns the last recovery that it caused.
    #[track_caller]
    pub fn inject(&self, fault: Fault) -> Recovery {
        self.control.inject(fault).unwrap().recoveries.pop().expect("a recovery")
    }

    pub fn ask(&self, request: &Request) -> Status {
        self.control.ask(request).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub fn stop(&mut self) -> ExitStatus {
        self.foreground.stop().unwrap()
    }

    /// Kills every process of the backend. They are all stopped first, so that none can replace another.
    pub fn kill_all(&mut self) {
        let status = self.await_whole();
        let pids =
            [status.deputy_pid, Some(status.supervisor_pid), status.standby_pid, status.tender_pid];
        let processes = pids.map(|pid| Process::open(pid.unwrap()).unwrap());
        processes.iter().for_each(|process| process.signal(Signal::STOP));
        processes.iter().for_each(Process::kill);
        self.stop();
    }

    pub fn run_again(&mut self) {
        self.foreground = launch(&mut self.command, &self.site.control_socket).unwrap();
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "backend log:\n{}\nbackend status: {:?}",
                self.log(),
                self.control.status().map(summarize)
            );
        }
        // If the foreground process was killed, the rest of the backend still runs. Stop it through the control socket.
        if self.foreground.process.ends_within(std::time::Duration::ZERO)
            && let Ok(status) = self.control.ask(&Request::Stop { force: true })
            && let Ok(supervisor) = Process::open(status.supervisor_pid)
        {
            supervisor.ends_within(TIMEOUT);
        }
    }
}

fn summarize(mut status: Status) -> Status {
    status.recoveries.drain(..status.recoveries.len().saturating_sub(4));
    status.ports.truncate(5);
    status.recoveries.iter_mut().for_each(|recovery| recovery.requests.clear());
    status
}

/// Sends `SIGKILL`, as the OOM killer would.
pub fn kill(pid: Option<i32>) -> Process {
    let process = Process::open(pid.expect("the role is filled")).unwrap();
    process.kill();
    process
}
