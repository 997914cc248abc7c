//! The process that keeps a tender and a standby alive, and answers the control socket.
//!
//! Confinement is inherited and only piles up, so new tenders come from here. In return the
//! supervisor reads nothing that a tenant or a component wrote. It is never on the data path, and a
//! deputy takes its place if it dies.

mod attend;
mod children;
mod disk;
mod inject;
mod integrity;
mod launch;
mod log;
mod measures;
mod pids;
mod ports;
mod release;
mod rollout;
mod server;
mod signals;
mod snapshot;
mod socket_file;
mod spares;
mod status;
mod users;
mod watchdog;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_host::process::await_readable;
use bulkhead_host::program::reap_children;
use bulkhead_host::{clock, describe, locked, memory};
use serde::{Deserialize, Serialize};

pub use self::attend::notify_ready;
use self::children::Children;
pub use self::launch::serve;
use self::ports::Ports;
use self::release::Releases;
use self::rollout::Trial;
use self::signals::Signals;
pub use self::socket_file::remove_if_dead;
use self::socket_file::{SocketError, SocketFile};
use self::spares::Lineage;
pub use self::users::UserChoice;
use self::users::Users;
use crate::domain::{DomainHandles, SharedDomain};
use crate::handles::BackendHandles;
use crate::services::blk::{DiskError, DiskImage, SharedDisk};
use crate::services::fs::ShareError;
use crate::services::net::SharedSwitch;
use crate::shared::config::Logging;
use crate::shared::control::{ControlError, State};
use crate::shared::handles::Role;
use crate::shared::state::SharedState;

/// The arguments on which the program must call [`run_deputy`].
pub const DEPUTY_ARGS: [&str; 2] = ["internal", "deputy"];

/// And those on which it must call [`bulkhead_host::fdstore::run_fd_store`].
pub const FD_STORE_ARGS: [&str; 2] = ["internal", "fd-store"];

/// Starting a process takes a processor that the takeover needs first.
const TAKEOVER_GRACE: Duration = Duration::from_millis(5);
const RECHECK: Duration = Duration::from_millis(5);
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("cannot serve {}", .0.display())]
    Disk(PathBuf, #[source] DiskError),
    #[error("cannot serve {}", .0.display())]
    Layers(PathBuf, #[source] disk::ChangeError),
    #[error("cannot share {}", .0.display())]
    Share(PathBuf, #[source] ShareError),
    #[error("a share that virtiofsd serves has one port")]
    OnePort,
    #[error("only a switch has taps")]
    NoTaps,
    #[error("cannot listen on {}", .0.display())]
    Socket(PathBuf, #[source] SocketError),
    #[error("a backend has at most {} ports", bulkhead_abi::MAX_PORTS)]
    TooManyPorts,
    #[error("cannot use the tap device {0}")]
    Tap(String, #[source] io::Error),
    #[error("cannot read {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("cannot run the binary")]
    Spawn(#[source] io::Error),
    /// In another process's own words.
    #[error("{0}")]
    Relayed(String),
    #[error("the new process did not answer in time")]
    Silent,
    #[error("the new process is not a Bulkhead that this one can talk to")]
    Ipc(#[from] IpcError),
    #[error("stopped without draining")]
    Forced,
    #[error("both store processes of an fd store have died, and the tenants' files were closed")]
    ShardLost,
    #[error("the host has lost writes to the disk; see `bulkhead volume acknowledge --help`")]
    FlushFailed,
    #[error(transparent)]
    Placement(#[from] bulkhead_host::sched::placement::PlacementError),
    #[error(transparent)]
    Reserve(#[from] bulkhead_host::sandbox::confine::ReserveError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// All that a deputy needs to become the supervisor.
#[derive(Serialize, Deserialize)]
struct SupervisorState {
    handles: BackendHandles,
    control_listener: Fd,
    control_file: SocketFile,
    releases: FdSlot,
    ports: FdSlot,
    /// The other end of the handles's.
    port_table: FdSlot,
    users: Users,
}

/// Which process stands where the operator started the backend.
enum Foreground {
    This,
    Nobody,
    StandIn(UnixStream),
}

struct Supervisor {
    inherited: SupervisorState,
    shared: SharedState,
    disk_state: Option<SharedDisk>,
    switch_state: Option<SharedSwitch>,
    domain_state: Option<SharedDomain>,
    releases: Mutex<Releases>,
    ports: Mutex<Ports>,
    /// Held while a tender or a standby is being replaced.
    children: Mutex<Children>,
    /// The first try at filling the roles is over. Until then, only pings are answered.
    has_healed: OnceLock<()>,
    /// Injections, rollouts and changes of ports take turns with their own kind.
    changing_ports: Mutex<()>,
    changing_disk: Mutex<()>,
    injecting: Mutex<()>,
    rolling: Mutex<()>,
    starting_domain: Mutex<()>,
    lineage: Mutex<Lineage>,
    trial: Mutex<Trial>,
    /// Why the last attempt to start a process failed, until one succeeds.
    trouble: Mutex<Option<String>>,
    foreground: Mutex<Foreground>,
    /// Ends the children that the caller of [`serve`] has started, since a stop waits for every child.
    on_stop: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// Those who have asked for the stop, and wait to hear how it went.
    stop_waiters: Mutex<Vec<UnixStream>>,
    /// The watchdog hangs up on them when there is news.
    watchers: Mutex<Vec<UnixStream>>,
    forced: AtomicBool,
    is_changing_disk: AtomicBool,
    /// Whether the image carries the mark of its lost writes.
    loss_is_marked: Mutex<bool>,
}

/// Waits for the supervisor on standard input to die, and takes its place.
pub fn run_deputy(start_logging: fn(&Logging)) -> Result<(), BackendError> {
    let signals = Signals::take_over()?;
    rustix::thread::set_name(c"bulkhead-deputy").map_err(io::Error::from)?;
    let inherited: SupervisorState = ipc::receive(io::stdin())?;
    start_logging(&inherited.handles.config.logging);
    inherited.handles.roles.assume(Role::Deputy)?;
    let _ = ipc::send(io::stdin(), &());
    memory::trim_heap();
    inherited.handles.roles.succeed(Role::Deputy, Role::Supervisor)?;

    rustix::thread::set_name(c"bulkhead").map_err(io::Error::from)?;
    // What was sent to the deputy was not meant for the supervisor.
    signals.stop_requests();
    let releases = inherited.releases.load()?.ok_or(IpcError::Closed)?;
    let mut ports = inherited.ports.load()?.ok_or(IpcError::Closed)?;
    let supervisor = Supervisor::new(inherited, releases, Foreground::Nobody)?;
    // The supervisor may have died between storing its ports and posting them.
    supervisor.post_port_table(&mut ports)?;
    drop(ports);
    supervisor.abandon_rollout();
    let settler = Arc::clone(&supervisor);
    thread::Builder::new().spawn(move || settler.settle_disk())?;
    // Whoever started it has killed it, and no frontend will come whose end could stop it.
    if supervisor.handles().config.policy.ends_with_frontend
        && !supervisor.shared.ports[0].accepted.is_set()
    {
        supervisor.request_stop(false);
    }
    supervisor.run(&signals, "the supervisor died, and its deputy carries on".into())
}

/// For work that changes its thread for good.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, work)?;
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Supervisor {
    fn new(
        inherited: SupervisorState,
        releases: Releases,
        foreground: Foreground,
    ) -> Result<Arc<Self>, BackendError> {
        Ok(Arc::new(Self {
            shared: SharedState::open(inherited.handles.shared.clone())?,
            disk_state: inherited.handles.disk.as_ref().map(DiskImage::state).transpose()?,
            switch_state: inherited.handles.switch.clone().map(SharedSwitch::open).transpose()?,
            domain_state: inherited
                .handles
                .domain
                .as_ref()
                .map(DomainHandles::state)
                .transpose()?,
            is_changing_disk: AtomicBool::new(false),
            loss_is_marked: Mutex::default(),
            inherited,
            releases: Mutex::new(releases),
            ports: Mutex::default(),
            changing_ports: Mutex::default(),
            changing_disk: Mutex::default(),
            children: Mutex::default(),
            has_healed: OnceLock::new(),
            injecting: Mutex::default(),
            rolling: Mutex::default(),
            starting_domain: Mutex::default(),
            lineage: Mutex::default(),
            trial: Mutex::default(),
            trouble: Mutex::default(),
            foreground: Mutex::new(foreground),
            on_stop: OnceLock::new(),
            stop_waiters: Mutex::default(),
            watchers: Mutex::default(),
            forced: AtomicBool::new(false),
        }))
    }

    fn handles(&self) -> &BackendHandles {
        &self.inherited.handles
    }

    /// Only the log's own thread writes to it, since a write may block.
    fn run(self: &Arc<Self>, signals: &Signals, greeting: String) -> Result<(), BackendError> {
        let [server, watchdog, logger, provider] = [(); 4].map(|()| Arc::clone(self));
        thread::Builder::new().spawn(move || server.answer_control_socket())?;
        let _ = self.heal();
        let _ = self.has_healed.set(());
        thread::Builder::new().spawn(move || provider.provide_domains())?;
        thread::Builder::new().spawn(move || watchdog.watch_tender())?;
        thread::Builder::new().spawn(move || logger.write_log(&greeting))?;
        if self.disk_state.is_some() {
            let guard = Arc::clone(self);
            thread::Builder::new().spawn(move || guard.watch_disk())?;
        }
        attend::notify_ready();
        memory::trim_heap();
        let mut stop_signals = 0;
        loop {
            for _ in 0..signals.stop_requests() {
                stop_signals += 1;
                self.request_stop(stop_signals > 1);
            }
            reap_children();
            if self.shared.state() == State::Stopped || self.forced.load(SeqCst) {
                return self.finish(signals);
            }
            let whole = self.heal();
            if !matches!(whole, Ok(false)) {
                *locked(&self.trouble) = whole.as_ref().err().map(|error| describe(error));
                self.shared.announce();
            }
            let members = [Role::Tender, Role::Standby, Role::Deputy]
                .map(|role| self.handles().roles.holder(role));
            let mut watched: Vec<_> = members.iter().flatten().map(AsFd::as_fd).collect();
            let timeout =
                (!matches!(whole, Ok(true)) || watched.len() < members.len()).then_some(RECHECK);
            watched.push(signals.as_fd());
            if await_readable(&watched, timeout) {
                thread::sleep(TAKEOVER_GRACE);
            }
        }
    }

    fn has_lost_files(&self) -> bool {
        self.handles().share.as_ref().is_some_and(|share| share.fd_store.has_lost_a_shard())
    }

    fn remove_files(&self) {
        locked(&self.ports).remove_files();
        self.inherited.control_file.remove();
    }

    fn request_stop(&self, force: bool) {
        self.forced.fetch_or(force, SeqCst);
        self.shared.stop.set(true);
        self.handles().ring_bell();
        signals::wake_main_loop();
    }

    fn finish(&self, signals: &Signals) -> Result<(), BackendError> {
        let drained = self.shared.state() == State::Stopped;
        // Never released, so that no other thread starts a process or makes a port from here on.
        std::mem::forget(locked(&self.children));
        std::mem::forget(locked(&self.changing_ports));
        self.remove_files();
        for member in [Role::Deputy, Role::Standby, Role::Tender]
            .map(|role| self.handles().roles.holder(role))
            .iter()
            .flatten()
        {
            member.kill();
            member.ends_within(EXIT_TIMEOUT);
        }
        self.dismiss_domains();
        if !self.has_lost_writes() && drained {
            self.close_disk();
        }
        let has_lost_files = self.has_lost_files();
        self.handles().share.iter().for_each(|share| share.fd_store.shut_down());
        if let Some(on_stop) = self.on_stop.get() {
            on_stop();
        }
        let deadline = clock::now() + EXIT_TIMEOUT;
        while reap_children()
            && await_readable(&[signals.as_fd()], Some(deadline.saturating_sub(clock::now())))
        {
            signals.stop_requests();
        }
        let has_lost_writes = self.has_lost_writes();
        let stop_waiters = locked(&self.stop_waiters);
        let failure = match (drained, has_lost_writes) {
            _ if has_lost_files => BackendError::ShardLost,
            (false, _) => BackendError::Forced,
            (true, true) => BackendError::FlushFailed,
            (true, false) => return Ok(()),
        };
        if let Foreground::StandIn(connection) = &mut *locked(&self.foreground) {
            let _ = write!(connection, "{failure}");
        }
        stop_waiters.iter().for_each(|mut waiter| _ = write!(waiter, "{failure}"));
        Err(failure)
    }
}
