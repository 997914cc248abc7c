//! A standalone backend's `/metrics`, served by a confined process.
//!
//! The exporter has the listening socket and a line to the backend's first process. It asks with one
//! byte, and is sent the text. It never gets the control socket, on which a rollout runs any binary.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_host::process::Process;
use bulkhead_host::sandbox::confine::{ConfineError, Confinement, Reservation, Syscalls};
use bulkhead_host::sched::placement::{Placement, PlacementError};
use bulkhead_host::{describe, locked, memory};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::{MetricsError, answer, new_runtime, spawn_without_signals};

const ARGS: [&str; 2] = ["internal", "exporter"];
/// The exporter of a command that was killed a moment ago still has the port.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);
const BIND_RECHECK: Duration = Duration::from_millis(10);
const RESTART_DELAY: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum ExporterError {
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Placement(#[from] PlacementError),
    #[error(transparent)]
    Ipc(#[from] IpcError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Serialize, Deserialize)]
pub struct ExporterConfig {
    /// The backend's control socket, for whoever reads `ps`.
    pub control: PathBuf,
    pub confinement: Confinement,
    pub placement: Placement,
}

enum State {
    Starting,
    Running(Process),
    Stopped,
}

/// The handle of the process that starts exporters, and replaces one that dies.
pub struct Exporter {
    config: ExporterConfig,
    /// Kept apart from the configuration, which the exporter is sent.
    _user: Option<Reservation>,
    state: Mutex<State>,
}

impl Exporter {
    /// Returns once the first exporter is confined and listens.
    pub fn start(
        address: SocketAddr,
        config: ExporterConfig,
        user: Option<Reservation>,
        scrape: impl Fn() -> String + Send + 'static,
    ) -> Result<Arc<Self>, MetricsError> {
        let start = || {
            bulkhead_host::process::hide_inherited_descriptors()?;
            let exporter =
                Arc::new(Self { config, _user: user, state: Mutex::new(State::Starting) });
            let listener = bind(address)?;
            let address = listener.local_addr()?;
            let line = exporter.spawn(listener)?;
            tracing::info!("serving metrics on http://{address}/metrics");
            let own = Arc::clone(&exporter);
            spawn_without_signals(move || own.keep_running(address, line, &scrape))?;
            Ok(exporter)
        };
        start().map_err(|error| MetricsError(address, error))
    }

    pub fn stop(&self) {
        self.enter(State::Stopped);
    }

    /// Kills the exporter that there was. Nothing follows a stop.
    fn enter(&self, next: State) {
        let mut state = locked(&self.state);
        let left = match *state {
            State::Stopped => next,
            State::Starting | State::Running(_) => std::mem::replace(&mut *state, next),
        };
        if let State::Running(process) = left {
            process.kill();
        }
    }

    fn spawn(&self, listener: TcpListener) -> io::Result<OwnedFd> {
        let (line, theirs) = ipc::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg0("bulkhead")
            .args(ARGS)
            .arg(&self.config.control)
            .process_group(0)
            .env_clear()
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        self.enter(State::Running(Process::open(child.id() as i32)?));
        // The exporter accepts no connection before it has answered, so the answer can be trusted.
        let answer: Result<(), String> = ipc::send(&line, &(&self.config, Fd::from(listener)))
            .and_then(|()| ipc::receive(&line))
            .map_err(io::Error::other)?;
        answer.map(|()| line).map_err(io::Error::other)
    }

    fn keep_running(&self, address: SocketAddr, mut line: OwnedFd, scrape: &dyn Fn() -> String) {
        loop {
            while retry_on_intr(|| rustix::io::read(&line, &mut [0])) == Ok(1) {
                let text = memory::immutable_file("bulkhead-metrics", scrape().as_bytes());
                if !text.is_ok_and(|text| ipc::send(&line, &text).is_ok()) {
                    break;
                }
            }
            self.enter(State::Starting);
            std::thread::sleep(RESTART_DELAY);
            if matches!(*locked(&self.state), State::Stopped) {
                return;
            }
            match bind(address).and_then(|listener| self.spawn(listener)) {
                Ok(next) => line = next,
                Err(error) => tracing::warn!("{}", describe(&MetricsError(address, error))),
            }
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(BIND_RECHECK);
            }
            bound => return bound,
        }
    }
}

/// Serves HTTP for the process on standard input, until that ends.
pub fn run_exporter() -> Result<(), ExporterError> {
    rustix::thread::set_name(c"bulkhead-export").map_err(io::Error::from)?;
    let (config, listener): (ExporterConfig, Fd) = ipc::receive(io::stdin())?;
    let listener = TcpListener::from(OwnedFd::from(listener.try_clone()?));
    listener.set_nonblocking(true)?;
    let runtime = new_runtime()?;
    let confined = confine(&config);
    ipc::send(io::stdin(), &confined.as_ref().map_err(|error| describe(error)))?;
    confined?;
    std::thread::Builder::new().spawn(|| {
        // With no events asked for, only a hang-up ends the wait.
        let line = io::stdin();
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&line, PollFlags::empty())], None));
        std::process::exit(0)
    })?;
    Ok(runtime.block_on(answer(listener, Arc::new(|| fetch().ok())))?)
}

fn fetch() -> Result<String, ExporterError> {
    rustix::io::write(io::stdin(), &[0]).map_err(io::Error::from)?;
    let text: Fd = ipc::receive(io::stdin())?;
    Ok(String::from_utf8_lossy(&memory::read_whole(&text)?).into())
}

/// The exporter can open nothing, connect nowhere, start no process and signal none.
fn confine(config: &ExporterConfig) -> Result<(), ExporterError> {
    use libc::*;
    config.placement.enter()?;
    config.confinement.apply()?;
    let groups: [&[i64]; 5] = [
        &[SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_getrandom, SYS_clock_gettime],
        &[SYS_read, SYS_write, SYS_writev, SYS_pread64, SYS_fstat, SYS_close],
        &[SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown],
        &[SYS_futex, SYS_sched_yield, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_ppoll],
        &[SYS_rt_sigprocmask, SYS_sigaltstack, SYS_set_robust_list, SYS_rseq, SYS_gettid],
    ];
    Ok(Syscalls::default()
        .allow(&groups.concat())
        .allow(&[SYS_sched_getaffinity, SYS_restart_syscall, SYS_exit, SYS_exit_group])
        .allow_masked(SYS_mmap, 2, PROT_EXEC as u64, 0)?
        .allow_masked(SYS_mprotect, 2, PROT_EXEC as u64, 0)?
        .allow_masked(SYS_clone, 0, CLONE_THREAD as u64, CLONE_THREAD as u64)?
        .allow_with(SYS_fcntl, 1, &[F_GETFD as u64, F_GETFL as u64, F_DUPFD_CLOEXEC as u64])?
        .enforce()?)
}
