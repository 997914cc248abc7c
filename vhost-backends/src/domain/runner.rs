//! The process that starts one domain, and stays beside it until it ends.
//!
//! The runner has the backend's rights until a tender has claimed the domain and its data is attached, and is
//! confined before any request reaches it.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_host::describe;
use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_host::process::await_readable;
use bulkhead_host::sandbox::confine::{Account, ConfineError, Confinement};
use bulkhead_linux_abi::bell::Bell;
use bulkhead_linux_abi::engine::DeviceKind;
use bulkhead_linux_abi::engine::{Engine, EngineInit};
use bulkhead_linux_abi::offer::Offer;
use bulkhead_linux_abi::window::{Death, Text, Window, Word};
use bulkhead_linux_init::InitError;
use bulkhead_linux_init::frontend::Frontend;
use bulkhead_vmms::domain::{DomainError, DomainSnapshot};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::syscalls;
use super::{DomainChannels, guest, host};
use crate::services::blk::DiskImage;
use crate::shared::config::{BackendConfig, DomainConfig, Keep};

/// The arguments on which the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "domain"];

/// Where a daemon on the host has its socket until the runner has connected.
pub(crate) const HOST_SCRATCH: &str = "/tmp";
const RECONNECT: Duration = Duration::from_millis(5);
/// The pause before the next attempt, after a daemon has answered with an unfit offer.
const RECONNECT_AFTER_UNFIT: Duration = Duration::from_millis(500);

/// Why a domain could not start, or has ended.
#[derive(Debug, thiserror::Error)]
pub enum RunnerError {
    #[error("no image for {0} at {dir}; make one with `bulkhead image build {0}`", dir = .1.display())]
    NoImage(Engine, PathBuf, #[source] io::Error),
    #[error("{} is not on PATH; {}", .0.program(), .0.how_to_install())]
    NoDaemon(Engine),
    #[error("cannot connect to {}", .0.display())]
    Connect(PathBuf, #[source] io::Error),
    #[error("cannot use the directory {}", .0.display())]
    Directory(PathBuf, #[source] io::Error),
    /// The domain has died. The message is from its init, its kernel or its VMM.
    #[error("{1}")]
    Died(Death, String),
    #[error(transparent)]
    Init(#[from] InitError),
    #[error(transparent)]
    Vm(#[from] DomainError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Ipc(#[from] IpcError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What a new runner is sent. It answers with a `Result<Ready, String>`.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunnerInit {
    pub config: BackendConfig,
    pub domain: DomainConfig,
    /// The user that is reserved for the backend's domains, under root.
    pub account: Option<Account>,
    pub disk: Option<DiskImage>,
    pub fence: Fd,
    pub offer: Option<Offer>,
    /// The snapshot that the last runner used, so that domains share its pages.
    pub snapshot: Option<DomainSnapshot>,
}

/// A runner's report that its domain can be claimed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ready {
    pub channels: DomainChannels,
    pub pid: i32,
    pub offer: Offer,
    pub snapshot: Option<DomainSnapshot>,
    /// The most advanced snapshot that was there to start from.
    pub origin: Keep,
    /// Why a snapshot could not be used or stored.
    pub snapshot_error: Option<String>,
}

/// Runs a domain for the supervisor on standard input.
pub fn run() -> Result<(), RunnerError> {
    rustix::thread::set_name(c"bulkhead-domain").map_err(io::Error::from)?;
    // Forbid core dumps, since a daemon's memory has tenants' data in it.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .map_err(io::Error::from)?;
    let runner_init: RunnerInit = ipc::receive(io::stdin())?;
    let (channels, window) = new_channels()?;
    let Err(error) = match runner_init.domain.vm.clone() {
        Some(vm) => guest::run(runner_init, &vm, &channels, &window),
        None => host::run(runner_init, &channels, &window),
    };
    // Report the error twice: in the window for a tender that has claimed the domain, and on the
    // socket for a supervisor that still waits for it.
    window.report_death(
        if let RunnerError::Died(death, _) = error { death } else { Death::Killed },
        &describe(&error),
    );
    channels.call.ring();
    Ok(ipc::send(io::stdin(), &Err::<Ready, _>(describe(&error)))?)
}

pub(super) fn new_channels() -> io::Result<(DomainChannels, Window)> {
    let (file, window) = Window::create()?;
    Ok((
        DomainChannels { window: file, kick: Bell::new()?, bell: Bell::new()?, call: Bell::new()? },
        window,
    ))
}

impl RunnerInit {
    pub(super) fn engine_init(&self, engine: Engine) -> EngineInit {
        let disk = self.config.service.disk();
        let files = self.config.service.virtiofsd();
        EngineInit {
            engine,
            read_only: disk.is_some_and(|disk| disk.read_only)
                || files.is_some_and(|files| files.read_only),
            bytes: self.disk.as_ref().map_or(0, |disk| disk.bytes),
            block_bytes: self.disk.as_ref().map_or(0, |disk| disk.block_bytes),
            flags: files.map(|files| files.flags.clone()).unwrap_or_default(),
        }
    }

    /// The confinement of the runner and of what it runs. The user is the one reserved for domains,
    /// except that a share on the host that does not impersonate runs as the configured user.
    pub(super) fn confinement(&self) -> Confinement {
        let confinement = self.config.confinement;
        let is_named = self.domain.vm.is_none()
            && self.config.service.virtiofsd().is_some_and(|files| !files.impersonates);
        if is_named { confinement } else { Confinement { account: self.account, ..confinement } }
    }

    pub(super) fn check(&self, offer: &Offer) -> Result<(), InitError> {
        if let Some(promised) = &self.offer {
            offer.check_covers(promised)?;
        }
        Ok(())
    }
}

pub(super) fn report(ready: Ready) -> Result<(), IpcError> {
    ipc::send(io::stdin(), &Ok::<_, String>(ready))
}

/// Call it once the socket on standard input is readable. Returns if a tender has claimed the
/// domain, and exits if the socket was closed.
pub(super) fn read_claim() {
    if rustix::io::read(io::stdin(), &mut [0]) != Ok(1) {
        std::process::exit(0);
    }
}

/// Runs `work`, which may never return, and exits the process if the socket on standard input is
/// closed meanwhile. No thread is left afterwards.
pub(super) fn exiting_on_hangup<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let done = Bell::new()?;
    Ok(std::thread::scope(|scope| {
        scope.spawn(|| {
            await_readable(&[io::stdin().as_fd(), done.0.as_fd()], None);
            if !done.silence() {
                std::process::exit(0);
            }
        });
        let result = work();
        done.ring();
        result
    }))
}

pub(super) fn connect(socket: &Path) -> Result<Frontend, RunnerError> {
    let stream =
        UnixStream::connect(socket).map_err(|error| RunnerError::Connect(socket.into(), error))?;
    Ok(Frontend::greet(stream, DeviceKind::Blk)?)
}

/// Tries until it works, and meanwhile has the tender show why it does not.
pub(super) fn retry_until_ok<T>(
    channels: &DomainChannels,
    window: &Window,
    mut attempt: impl FnMut() -> Result<T, RunnerError>,
) -> io::Result<T> {
    window.set(Word::Busy, 1);
    let mut said = String::new();
    exiting_on_hangup(|| {
        loop {
            let error = match attempt() {
                Ok(done) => {
                    window.write(Text::Message, "");
                    window.set(Word::Busy, 0);
                    return done;
                }
                Err(error) => error,
            };
            if std::mem::replace(&mut said, describe(&error)) != said {
                window.write(Text::Message, &said);
                channels.call.ring();
            }
            std::thread::sleep(if matches!(error, RunnerError::Init(InitError::Unfit(_))) {
                RECONNECT_AFTER_UNFIT
            } else {
                RECONNECT
            });
        }
    })
}

/// Confines the runner. The process must have no other thread.
pub(super) fn confine(confinement: Confinement) -> Result<(), ConfineError> {
    confinement.apply_reading("/proc".as_ref())?;
    syscalls::for_runner()?.enforce()
}

/// A runner returns only with the reason why its domain has ended.
pub(super) type RunResult = Result<Infallible, RunnerError>;
