//! The supervisor's main thread: it builds the parts, starts their threads, and stops them in order.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_host::process::await_readable;
use bulkhead_host::program::reap_children;
use bulkhead_host::{clock, memory};

use super::attach::notify_ready;
use super::backend::SupervisedBackend;
use super::blk::{self, SupervisedDisk};
use super::children::{Children, EXIT_TIMEOUT};
use super::error::BackendError;
use super::foreground::Foreground;
use super::fs::SupervisedShare;
use super::inject::InjectionControl;
use super::log::LogWriter;
use super::net::SupervisedSwitch;
use super::ports::PortManager;
use super::release::{ReleaseStore, Releases};
use super::rollout::Rollouts;
use super::server::{ControlServer, Handlers};
use super::signals::Signals;
use super::socket_file::SocketFile;
use super::spares::{Spares, StartHistory};
use super::spawn::PendingChild;
use super::state::SupervisorState;
use super::status::Reporter;
use super::stop::StopRequest;
use super::thread;
use super::watchdog::Watchdog;
use crate::shared::config::PortConfig;
use crate::shared::control::State;
use crate::shared::handles::Role;

/// The pause before a dead child is replaced, since a takeover needs the processor first.
const TAKEOVER_GRACE: Duration = Duration::from_millis(5);
const RECHECK: Duration = Duration::from_millis(5);
/// How long the supervisor waits for the first tender before it reports ready. Only the fence of an earlier backend
/// can take longer, and that is no reason to stay unready.
const FIRST_TENDER_TIMEOUT: Duration = Duration::from_secs(5);

/// Owns the supervisor's parts. No part refers back to this type.
pub struct Supervisor {
    backend: Arc<SupervisedBackend>,
    control_file: SocketFile,
    stop: Arc<StopRequest>,
    children: Arc<Children>,
    spares: Arc<Spares>,
    rollouts: Arc<Rollouts>,
    ports: Arc<PortManager>,
    injector: Arc<InjectionControl>,
    watchdog: Arc<Watchdog>,
    server: Arc<ControlServer>,
    log: Arc<LogWriter>,
    disk: Option<Arc<SupervisedDisk>>,
    share: Option<Arc<SupervisedShare>>,
}

impl Supervisor {
    pub fn new(
        state: SupervisorState,
        releases: Releases,
        domains: StartHistory,
        foreground: Foreground,
    ) -> Result<Self, BackendError> {
        let state = Arc::new(state);
        let backend = Arc::new(SupervisedBackend::open(state.handles.clone())?);
        let disk = SupervisedDisk::of(&backend)?.map(Arc::new);
        let share = SupervisedShare::of(&backend.handles).map(Arc::new);
        let switch = backend.handles.switch.clone().map(SupervisedSwitch::open).transpose()?;

        let stop = Arc::new(StopRequest::new(backend.clone()));
        let releases = Arc::new(ReleaseStore::new(state.releases.clone(), releases));
        let spares = Arc::new(Spares::new(backend.clone(), state.users.domain(), domains)?);
        let ports = Arc::new(PortManager::new(
            backend.clone(),
            state.ports.clone(),
            state.port_table.clone(),
        ));
        let children = Arc::new(Children::new(
            backend.clone(),
            state.clone(),
            releases.clone(),
            spares.clone(),
            share.clone(),
        ));
        let rollouts =
            Arc::new(Rollouts::new(backend.clone(), children.clone(), releases, spares.clone()));
        let injector =
            Arc::new(InjectionControl::new(backend.clone(), children.clone(), disk.clone()));
        let watchdog =
            Arc::new(Watchdog::new(backend.clone(), children.clone(), stop.clone(), share.clone()));
        let reporter = Arc::new(Reporter {
            backend: backend.clone(),
            children: children.clone(),
            rollouts: rollouts.clone(),
            ports: ports.clone(),
            spares: spares.clone(),
            disk: disk.clone(),
            share: share.clone(),
            switch,
        });
        let log = Arc::new(LogWriter::new(backend.clone(), children.clone(), reporter.clone()));
        let handlers = Handlers {
            reporter,
            injector: injector.clone(),
            rollouts: rollouts.clone(),
            ports: ports.clone(),
            watchdog: watchdog.clone(),
            stop: stop.clone(),
            disk: disk.clone(),
            share: share.clone(),
        };
        let server = Arc::new(ControlServer::new(
            backend.clone(),
            state.control_listener.clone(),
            handlers,
            foreground,
        ));
        let control_file = state.control_file.clone();
        Ok(Self {
            backend,
            control_file,
            stop,
            children,
            spares,
            rollouts,
            ports,
            injector,
            watchdog,
            server,
            log,
            disk,
            share,
        })
    }

    /// Opens a new backend's ports, and lets its first tender serve them.
    pub fn start(&self, ports: &[PortConfig], tender: PendingChild) -> Result<(), BackendError> {
        self.ports
            .open_first(ports)
            .and_then(|()| tender.enlist())
            .inspect_err(|_| self.close_sockets())?;
        let shared = &self.backend.shared;
        shared.await_that(FIRST_TENDER_TIMEOUT, || shared.state() != State::Starting);
        Ok(())
    }

    /// Repairs what a dead supervisor may have left half done.
    pub fn take_over(&self) -> Result<(), BackendError> {
        self.ports.inherit()?;
        self.rollouts.abandon();
        if let Some(disk) = self.disk.clone() {
            thread::spawn(move || blk::settle(&disk))?;
        }
        // This backend ends with its frontend, but has had none. Whoever started the supervisor
        // has killed it, so no frontend will come.
        if self.backend.handles.config.policy.ends_with_frontend
            && !self.backend.shared.ports[0].accepted.is_set()
        {
            self.stop.request(false);
        }
        Ok(())
    }

    /// Keeps the roles filled until the backend stops. `greeting` is the first line of the log.
    /// `on_stop` must end any child that the caller has started, since a stop waits for every child.
    pub fn run(
        &self,
        signals: &Signals,
        greeting: String,
        on_stop: impl FnOnce(),
    ) -> Result<(), BackendError> {
        self.start_threads(greeting)?;
        notify_ready();
        memory::trim_heap();
        let mut stop_signals = 0;
        loop {
            for _ in 0..signals.stop_requests() {
                stop_signals += 1;
                self.stop.request(stop_signals > 1);
            }
            reap_children();
            if self.backend.shared.state() == State::Stopped || self.stop.is_forced() {
                let outcome = self.shut_down(signals, on_stop);
                self.server.report_end(&outcome);
                return outcome;
            }
            let is_complete = self.children.maintain();
            let holders = [Role::Tender, Role::Standby, Role::Deputy]
                .map(|role| self.backend.handles.roles.holder(role));
            let mut watched: Vec<_> = holders.iter().flatten().map(AsFd::as_fd).collect();
            let timeout = (!is_complete || watched.len() < holders.len()).then_some(RECHECK);
            watched.push(signals.as_fd());
            if await_readable(&watched, timeout) {
                std::thread::sleep(TAKEOVER_GRACE);
            }
        }
    }

    fn start_threads(&self, greeting: String) -> Result<(), BackendError> {
        let server = self.server.clone();
        thread::spawn(move || server.run())?;
        // A failure is ignored here: the main loop tries again, and reports it.
        let _ = self.children.fill_roles();
        self.server.set_ready();
        let spares = self.spares.clone();
        thread::spawn(move || spares.run())?;
        let watchdog = self.watchdog.clone();
        thread::spawn(move || watchdog.run())?;
        let log = self.log.clone();
        thread::spawn(move || log.run(&greeting))?;
        if let Some(disk) = self.disk.clone() {
            thread::spawn(move || blk::watch(&disk))?;
        }
        if let Some(disk) = self.disk.clone().filter(|disk| disk.is_handed_over()) {
            thread::spawn(move || blk::follow_tenant(&disk))?;
        }
        Ok(())
    }

    /// Removes the files of all sockets. No port can be made afterwards.
    fn close_sockets(&self) {
        self.ports.stop();
        self.control_file.remove();
    }

    /// Stops every part and ends every child. Returns whether the stop was clean.
    fn shut_down(&self, signals: &Signals, on_stop: impl FnOnce()) -> Result<(), BackendError> {
        let has_drained = self.backend.shared.state() == State::Stopped;
        self.rollouts.stop();
        self.injector.stop();
        self.children.stop();
        self.close_sockets();
        self.children.kill_all();
        self.spares.stop();
        let disk_stopped = self
            .disk
            .as_ref()
            .map_or(Ok(()), |disk| disk.stop(!blk::has_lost_writes(disk) && has_drained));
        // Check for lost files before the store processes are ended on purpose.
        let has_lost_files = self.share.as_deref().is_some_and(SupervisedShare::has_lost_files);
        if let Some(share) = &self.share {
            share.stop();
        }
        on_stop();
        let deadline = clock::now() + EXIT_TIMEOUT;
        while reap_children()
            && await_readable(&[signals.as_fd()], Some(deadline.saturating_sub(clock::now())))
        {
            signals.stop_requests();
        }
        let has_lost_writes = self.disk.as_deref().is_some_and(blk::has_lost_writes);
        if has_lost_files {
            Err(BackendError::ShardLost)
        } else if !has_drained {
            Err(BackendError::Forced)
        } else if has_lost_writes {
            Err(BackendError::FlushFailed)
        } else {
            disk_stopped.map_err(BackendError::Unflushed)
        }
    }
}
