//! A runner's messages, and the steps that it takes whether its domain is a VM or a process.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bulkhead_host::describe;
use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_host::process::await_readable;
use bulkhead_host::sandbox::confine::{Account, ConfineError, Confinement};
use bulkhead_linux_abi::bell::Bell;
use bulkhead_linux_abi::engine::{DeviceKind, Engine, EngineInit};
use bulkhead_linux_abi::offer::Offer;
use bulkhead_linux_abi::window::{Text, Window, Word};
use bulkhead_linux_init::InitError;
use bulkhead_linux_init::frontend::Frontend;
use bulkhead_vmms::domain::DomainSnapshot;
use serde::{Deserialize, Serialize};

use crate::domain::error::RunnerError;
use crate::domain::{DomainChannels, syscalls};
use crate::services::blk::DiskImage;
use crate::shared::config::{BackendConfig, DomainConfig, Keep};

/// Where an engine on the host has its socket until the runner has connected.
pub(crate) const HOST_SCRATCH: &str = "/tmp";
const RECONNECT: Duration = Duration::from_millis(5);
/// The pause before the next attempt, after an upstream daemon has made an offer that does not cover the first
/// offer.
const RECONNECT_AFTER_UNFIT: Duration = Duration::from_millis(500);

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

/// Repeats `attempt` until it succeeds. Meanwhile the latest error is in the window, for the tender to show in the
/// status.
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
