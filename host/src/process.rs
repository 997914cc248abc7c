//! Other processes, held by pidfds so that a reused pid is never mistaken for them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::ipc::Fd;

/// A process's pid and a pidfd for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    pid: i32,
    handle: Fd,
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        let handle = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        Ok(Self { pid, handle: handle.into() })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.handle, signal);
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        await_readable(&[self.as_fd()], Some(timeout))
    }

    /// The processor time that it has used, and the bytes that it has in memory.
    pub fn usage(&self) -> (Duration, u64) {
        let statm =
            std::fs::read_to_string(format!("/proc/{}/statm", self.pid)).unwrap_or_default();
        let pages: u64 = statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0);
        (clock::CpuClock::of_process(self.pid).read(), pages * crate::memory::PAGE_BYTES as u64)
    }

    /// A number from `/proc/PID/status`, such as `PPid` or `RssAnon`.
    pub fn status_field(&self, name: &str) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        value.split_whitespace().next()?.parse().ok()
    }

    /// The scheduler's letter for the main thread (`R`unnable, `S`leeping, in `D`isk wait,
    /// s`T`opped), and the clock ticks for which that thread has run.
    pub fn main_thread(&self) -> Option<(char, u64)> {
        let stat = std::fs::read_to_string(format!("/proc/{0}/task/{0}/stat", self.pid)).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let ticks = fields.get(11..13)?.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
        Some((fields[0].chars().next()?, ticks))
    }
}

/// Readable once the process has ended.
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// Marks every descriptor beyond the standard three as close-on-exec, so that children do not inherit it.
#[allow(unsafe_code)]
pub fn hide_inherited_descriptors() -> io::Result<()> {
    // SAFETY: this sets a flag, and closes nothing.
    let result =
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(nix::Error::result(result).map(drop)?)
}

/// A copy of a descriptor that this process was started with.
#[allow(unsafe_code)]
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call fails for a number that is not open, and otherwise makes a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(nix::Error::result(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3))?))
    }
}

/// Starts the command in a session of its own, so that its parent's end sends it no signal.
#[allow(unsafe_code)]
pub fn detach(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) }
}

/// Lets this command's process, and no other child, inherit `file`. Returns the descriptor's number there.
#[allow(unsafe_code)]
pub fn pass_descriptor(command: &mut Command, file: Fd) -> RawFd {
    let number = file.as_fd().as_raw_fd();
    let keep_open = move || Ok(rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?);
    // SAFETY: `fcntl` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(keep_open) };
    number
}

/// The processes that `chosen` picks by their directory in `/proc`.
pub fn find(chosen: impl Fn(&Path) -> bool) -> Vec<Process> {
    let examine = |entry: std::fs::DirEntry| {
        // Open the pidfd first, so that a reused pid cannot make the returned process differ from the examined one.
        let process = Process::open(entry.file_name().to_str()?.parse().ok()?).ok()?;
        (chosen(&entry.path()) && !process.ends_within(Duration::ZERO)).then_some(process)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(examine).collect()
}

/// Kills the processes. It stops them all first, so that none sees another die or has the time to replace
/// it.
pub fn kill_together(processes: &[Process]) {
    processes.iter().for_each(|process| process.signal(Signal::STOP));
    processes.iter().for_each(Process::kill);
}

/// Whether any of the descriptors became readable in time.
pub fn await_readable(fds: &[BorrowedFd], timeout: Option<Duration>) -> bool {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let deadline = timeout.map(|timeout| clock::now().saturating_add(timeout));
    let left = || deadline.map(|deadline| clock::timespec(deadline.saturating_sub(clock::now())));
    rustix::io::retry_on_intr(|| poll(&mut fds, left().as_ref())).is_ok_and(|ready| ready > 0)
}

/// Raises the soft limit on open files to the hard one.
pub fn allow_all_descriptors() -> io::Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
