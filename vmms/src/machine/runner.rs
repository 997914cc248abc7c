//! The runner, and what the daemon can learn of it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, SystemTime};

use bulkhead_host::process::{Process, await_readable};
use bulkhead_host::staging::path_of;
use bulkhead_host::{clock, describe, lock};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::console;
use crate::driver::error::MachineError;
use crate::driver::files::{FIRMWARE, INITRD, JAIL_DIR, KERNEL, SEED, VMM_SOCKET};
use crate::driver::jail::jailed_processes;
use crate::driver::launch::Launch;
use crate::driver::terminal::open_terminal;
use crate::firecracker::api::{ACCEPTED, refresh_disk};

/// When its command line starts with these words, the program must call [`run_runner`]. Its working directory is then
/// the machine's directory.
pub const RUNNER_ARGS: [&str; 2] = ["internal", "runner"];

/// The file that holds the VMM's pid. The runner keeps it locked while the VMM runs.
const PID_FILE: &str = "vmm.pid";
const ENDING_FILE: &str = "ending.json";
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_STDERR_BYTES: u64 = 1 << 20;
/// How often the power button is pressed again, since a guest that is still booting misses a press.
const BUTTON_INTERVAL: Duration = Duration::from_secs(2);

/// How the last start of a machine ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ending {
    pub failure: Option<String>,
    /// The machine had been told to stop.
    pub requested: bool,
    boot: String,
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl Ending {
    /// Reads how the machine last ended. A record from before the host's last boot is out of date, and is ignored.
    pub fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice::<Self>(&fs::read(dir.join(ENDING_FILE)).ok()?)
            .ok()
            .filter(|ending| ending.boot == boot_id())
    }

    /// Removes what the last start has left. Call it before each start.
    pub fn forget(dir: &Path) {
        for file in [ENDING_FILE, PID_FILE] {
            let _ = fs::remove_file(dir.join(file));
        }
    }
}

/// A machine whose VMM has been started.
pub struct Runner {
    /// The runner's process. None if the runner has died and left its VMM running.
    process: Option<Process>,
    pub vmm_pid: i32,
    /// When the VMM was started.
    pub started: SystemTime,
}

impl Runner {
    pub fn find(dir: &Path) -> Option<Self> {
        let file = File::open(dir.join(PID_FILE)).ok()?;
        let vmm_pid = io::read_to_string(&file).ok()?.parse().ok()?;
        let holder = lock::process::holder(&file, 0).ok().flatten();
        let started = file.metadata().and_then(|file| file.modified()).ok()?;
        Some(Self { process: holder.and_then(|pid| Process::open(pid).ok()), vmm_pid, started })
    }

    /// The network namespace of the runner and its VMM. None once the runner has gone.
    pub fn network_namespace(&self) -> Option<PathBuf> {
        Some(format!("/proc/{}/ns/net", self.process.as_ref()?.pid()).into())
    }

    /// The machine's `NAMESPACE/NAME`, which is the runner's last argument.
    pub fn machine(&self) -> Option<String> {
        let command =
            fs::read_to_string(format!("/proc/{}/cmdline", self.process.as_ref()?.pid())).ok()?;
        command.split_terminator('\0').next_back().map(Into::into)
    }

    /// Tells Firecracker that a disk has grown. Firecracker aborts if the guest's driver has not yet set that disk up.
    pub fn refresh_disk(&self, dir: &Path, index: usize) -> Result<(), MachineError> {
        let launch = Launch::read(dir)?;
        let vmm = Process::open(self.vmm_pid)?;
        // Go through a descriptor, since the directory's path may be too long for a socket's
        // address.
        let home = File::open(dir.join(launch.vmm.driver().home()?))?;
        let mut connection =
            send_to_vmm(&path_of(&home).join(VMM_SOCKET), &refresh_disk(index).encode(), &vmm)?;
        await_readable(&[connection.as_fd()], Some(ANSWER_TIMEOUT));
        let mut status = [0; ACCEPTED.len()];
        connection.read_exact(&mut status)?;
        if status != ACCEPTED {
            return Err(io::Error::other("the VMM has refused").into());
        }
        Ok(())
    }

    /// Asks the runner to stop the machine. The runner presses the power button, and kills the VMM after the launch's
    /// `stop_timeout`. Returns false if the runner has died.
    pub fn request_stop(&self) -> bool {
        self.process.as_ref().inspect(|process| process.signal(Signal::TERM)).is_some()
    }
}

pub fn run_runner() -> Result<(), MachineError> {
    let mut requested = false;
    let failure = match run(&mut requested) {
        Ok(status) if status.success() => None,
        Ok(status) => Some(format!("the VMM ended with {status}")),
        Err(error) => Some(describe(&error)),
    };
    let _ = fs::remove_dir_all(JAIL_DIR);
    Ok(fs::write(
        ENDING_FILE,
        serde_json::to_vec(&Ending { failure, requested, boot: boot_id() })?,
    )?)
}

fn run(requested: &mut bool) -> Result<ExitStatus, MachineError> {
    rustix::thread::set_name(c"bulkhead-runner").map_err(io::Error::from)?;
    let (stop_requests, signalled) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(libc::SIGTERM, signalled)?;
    let launch = Launch::read(Path::new("."))?;
    let driver = launch.vmm.driver();
    let home = driver.home()?;
    prepare_home(&launch, &home)?;
    if launch.account.is_some() {
        bulkhead_host::sandbox::confine::leave_network()?;
    }

    let (terminal, theirs) = open_terminal()?;
    let relay = console::serve(terminal)?;
    let mut command = driver.command(&launch, &home)?;
    let mut child = command
        .env_clear()
        .stdin(theirs.try_clone()?)
        .stdout(theirs)
        .stderr(Stdio::piped())
        .spawn()
        .map_err(MachineError::Spawn)?;
    drop(command);
    // Copy the VMM's errors into the runner's log through a pipe. The VMM must not inherit the log itself, since the
    // log's lock tells the daemon that the machine runs.
    let stderr_copier = child.stderr.take().map(|mut stderr| {
        std::thread::spawn(move || {
            let _ = io::copy(&mut stderr.by_ref().take(MAX_STDERR_BYTES), &mut io::stderr());
            let _ = io::copy(&mut stderr, &mut io::sink());
        })
    });
    let vmm = Process::open(child.id() as i32)?;
    let _pid_file = publish_pid(&vmm).inspect_err(|_| vmm.kill())?;

    await_readable(&[vmm.as_fd(), stop_requests.as_fd()], None);
    *requested = await_readable(&[stop_requests.as_fd()], Some(Duration::ZERO));
    let deadline = clock::now() + Launch::read(Path::new(".")).unwrap_or(launch).stop_timeout;
    while let Some(left) = deadline.checked_sub(clock::now()).filter(|_| *requested) {
        let _connection = send_to_vmm(&home.join(VMM_SOCKET), &driver.power_button(), &vmm);
        if vmm.ends_within(left.min(BUTTON_INTERVAL)) {
            break;
        }
    }
    vmm.kill();
    let status = child.wait()?;
    jailed_processes(Path::new(".")).iter().for_each(Process::kill);
    if let Some(copier) = stderr_copier {
        let _ = copier.join();
    }
    let _ = relay.join();
    Ok(status)
}

/// Makes a fresh working directory for the VMM, and copies the boot files into it. The VMM then needs no access to the
/// originals.
fn prepare_home(launch: &Launch, home: &Path) -> Result<(), MachineError> {
    // Whatever an earlier VMM left could be a link to any file, so nothing is ever reused.
    let _ = fs::remove_dir_all(JAIL_DIR);
    fs::create_dir(JAIL_DIR)?;
    fs::create_dir_all(home)?;
    let give = |path: &Path| {
        std::os::unix::fs::chown(path, launch.account.map(|account| account.uid), None)
    };
    let seed = launch.has_seed.then(|| SEED.into());
    let files = [
        (&launch.kernel, KERNEL),
        (&launch.initrd, INITRD),
        (&launch.firmware, FIRMWARE),
        (&seed, SEED),
    ];
    for (source, name) in
        files.into_iter().filter_map(|(source, name)| Some((source.as_ref()?, name)))
    {
        fs::copy(source, home.join(name))
            .map_err(|error| MachineError::Unreadable(source.clone(), error))?;
        give(&home.join(name))?;
    }
    Ok(give(home)?)
}

fn publish_pid(vmm: &Process) -> io::Result<File> {
    let mut file = File::create(PID_FILE)?;
    lock::process::acquire(&file, 0)?;
    file.write_all(vmm.pid().to_string().as_bytes()).map(|()| file)
}

/// Sends a request to the VMM's socket. The peer is checked, because the VMM owns the directory and
/// could link the name to any socket on the host. Nothing here waits, because the VMM could also
/// leave its socket unanswered.
fn send_to_vmm(socket: &Path, request: &str, vmm: &Process) -> io::Result<UnixStream> {
    let connection = socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    connect(&connection, &SocketAddrUnix::new(socket)?)?;
    let mut connection = UnixStream::from(connection);
    if socket_peercred(&connection)?.pid.as_raw_pid() == vmm.pid() {
        connection.write_all(request.as_bytes())?;
    }
    Ok(connection)
}
