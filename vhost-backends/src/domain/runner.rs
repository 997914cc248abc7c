//! The process that starts one domain, and stays beside it until it ends.
//!
//! It has the backend's rights until a tender has claimed the domain and its data is attached, and is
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
use super::{Wiring, guest, host};
use crate::services::blk::DiskImage;
use crate::shared::config::{BackendConfig, DomainConfig, Keep};

/// The arguments on which the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "domain"];

/// Where a daemon on the host has its socket until the runner has connected.
pub(crate) const HOST_SCRATCH: &str = "/tmp";
const RECONNECT: Duration = Duration::from_millis(5);
/// After a daemon has answered, and was of no use.
const RECONSIDER: Duration = Duration::from_millis(500);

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
    /// In the words of its init, its kernel or its VMM.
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

/// A runner's orders. It answers with a `Result<Ready, String>`.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunnerInit {
    pub config: BackendConfig,
    pub domain: DomainConfig,
    /// The user that is reserved for the backend's domains, under root.
    pub account: Option<Account>,
    pub disk: Option<DiskImage>,
    pub fence: Fd,
    pub offer: Option<Offer>,
    /// The last runner's, so that domains share its pages.
    pub snapshot: Option<DomainSnapshot>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ready {
    pub wiring: Wiring,
    pub pid: i32,
    pub offer: Offer,
    pub snapshot: Option<DomainSnapshot>,
    /// The latest state that was there to start from.
    pub origin: Keep,
    /// Why a later one was of no use.
    pub remark: Option<String>,
}

/// Runs a domain for the supervisor on standard input.
pub fn run() -> Result<(), RunnerError> {
    rustix::thread::set_name(c"bulkhead-domain").map_err(io::Error::from)?;
    // A daemon that crashes has tenants' data in it.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .map_err(io::Error::from)?;
    let runner_init: RunnerInit = ipc::receive(io::stdin())?;
    let (wiring, window) = new_wiring()?;
    let Err(error) = match runner_init.domain.vm.clone() {
        Some(vm) => guest::run(runner_init, &vm, &wiring, &window),
        None => host::run(runner_init, &wiring, &window),
    };
    // The first is for a tender that has claimed the domain, and the second for the supervisor.
    window.report_death(
        if let RunnerError::Died(death, _) = error { death } else { Death::Killed },
        &describe(&error),
    );
    wiring.call.ring();
    Ok(ipc::send(io::stdin(), &Err::<Ready, _>(describe(&error)))?)
}

pub(super) fn new_wiring() -> io::Result<(Wiring, Window)> {
    let (file, window) = Window::create()?;
    Ok((
        Wiring { window: file, kick: Bell::new()?, bell: Bell::new()?, call: Bell::new()? },
        window,
    ))
}

impl RunnerInit {
    pub(super) fn engine_init(&self, engine: Engine) -> EngineInit {
        let (disk, files) = (self.config.service.disk(), self.config.service.files());
        EngineInit {
            engine,
            read_only: disk.is_some_and(|disk| disk.read_only)
                || files.is_some_and(|files| files.read_only),
            bytes: self.disk.as_ref().map_or(0, |disk| disk.bytes),
            block_bytes: self.disk.as_ref().map_or(0, |disk| disk.block_bytes),
            flags: files.map(|files| files.flags.clone()).unwrap_or_default(),
        }
    }

    /// The runner's, and that of what it runs. A share that acts for nobody has the user that was named.
    pub(super) fn confinement(&self) -> Confinement {
        let confinement = self.config.confinement;
        let is_named = self.domain.vm.is_none()
            && self.config.service.files().is_some_and(|files| !files.impersonates);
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

/// Call it once the lifeline is readable. It returns only for a claim.
pub(super) fn hear_claim() {
    if rustix::io::read(io::stdin(), &mut [0]) != Ok(1) {
        std::process::exit(0);
    }
}

/// For a wait that has no end of its own. No thread is left afterwards.
pub(super) fn unless_dismissed<T>(work: impl FnOnce() -> T) -> io::Result<T> {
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

pub(super) fn greet(socket: &Path) -> Result<Frontend, RunnerError> {
    let stream =
        UnixStream::connect(socket).map_err(|error| RunnerError::Connect(socket.into(), error))?;
    Ok(Frontend::greet(stream, DeviceKind::Blk)?)
}

/// Tries until it works, and meanwhile has the tender show why it does not.
pub(super) fn persist<T>(
    wiring: &Wiring,
    window: &Window,
    mut attempt: impl FnMut() -> Result<T, RunnerError>,
) -> io::Result<T> {
    window.set(Word::Busy, 1);
    let mut said = String::new();
    unless_dismissed(|| {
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
                wiring.call.ring();
            }
            std::thread::sleep(if matches!(error, RunnerError::Init(InitError::Unfit(_))) {
                RECONSIDER
            } else {
                RECONNECT
            });
        }
    })
}

/// The process must have no other thread.
pub(super) fn confine(confinement: Confinement) -> Result<(), ConfineError> {
    confinement.apply_reading("/proc".as_ref())?;
    syscalls::for_runner()?.enforce()
}

pub(super) type Ending = Result<Infallible, RunnerError>;
