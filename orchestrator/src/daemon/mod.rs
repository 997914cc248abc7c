//! The orchestrator. It keeps the desired state and reconciles it, and is never on a data path:
//! backends and machines run detached, and any daemon on the same state directory adopts them.

mod api;
mod backend_watches;
mod busy;
mod disks;
mod housekeeping;
mod kinds;
mod layout;
mod origin;
mod pki;
mod queue;
mod reconcile;
mod reserve;
mod run_dir;
mod steps;
mod store;
pub mod teardown;

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bulkhead_client::state_dir::{API_SOCKET, default_state_dir};
use bulkhead_proto::{DEFAULT_NAMESPACE, Key, Object, Severity};
use bulkhead_vmms::machine::Host;

use self::busy::BusyObjects;
use self::kinds::volume::ErrorCheckFds;
use self::layout::StateLayout;

use self::backend_watches::BackendWatches;

use self::pki::{Authority, PkiError};
use self::reconcile::TimersByObject;
use self::reserve::Reserve;
use self::store::{Store, StoreError, StoreState};
use crate::logging::{self, LogFormat};
use crate::metrics::{self, ApiCalls, MetricsAddress, MetricsError};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where objects and volumes are kept [default: /var/lib/bulkhead for root, else ~/.local/state/bulkhead]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Also serve tenants on this address, with mutual TLS
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    metrics: MetricsAddress,
    #[command(flatten)]
    log_format: LogFormat,
    #[cfg(debug_assertions)]
    #[arg(long, hide = true)]
    die_after_steps: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("cannot use the state directory {}", .0.display())]
    StateDir(PathBuf, #[source] io::Error),
    #[error("cannot listen on {0}")]
    Listen(String, #[source] io::Error),
    #[error("the API has failed")]
    Api(#[from] tonic::transport::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error(transparent)]
    Metrics(#[from] MetricsError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Daemon {
    layout: StateLayout,
    store: Store,
    reserve: Arc<Reserve>,
    busy: BusyObjects,
    /// The objects whose processes and files a pass is removing at this moment.
    deleting: Mutex<BTreeSet<Key>>,
    error_check_fds: ErrorCheckFds,
    authority: Authority,
    host: Host,
    has_kvm: bool,
    timers: Mutex<TimersByObject>,
    backend_watches: BackendWatches,
    vmm_users: kinds::machine::VmmUsers,
    api_calls: ApiCalls,
    log_format: LogFormat,
}

/// Serves until a signal ends it, which stops nothing else.
pub fn serve(options: &Options) -> Result<(), DaemonError> {
    logging::start(&options.log_format.at(tracing::level_filters::LevelFilter::INFO));
    bulkhead_host::process::hide_inherited_descriptors()?;
    bulkhead_host::process::allow_all_descriptors()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    // A worker that panicked would leave its object unattended. A new daemon picks everything up.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let state_dir = options.state_dir.clone().unwrap_or_else(default_state_dir);
    let reserve = Arc::new(Reserve::new(&std::path::absolute(&state_dir)?));
    let layout = StateLayout::claim(&state_dir, &reserve)?;
    let (store, mut repairs) = Store::open(&layout.root, Arc::clone(&reserve))?;
    if repairs.is_empty() && store.read(StoreState::revision) == 0 && layout.has_data() {
        repairs.push(
            "the store is new, and there are files of volumes or shares; apply their manifests again".into(),
        );
    }
    let daemon = Arc::new(Daemon {
        authority: Authority::load_or_create(&layout.root)?,
        layout,
        store,
        reserve,
        busy: BusyObjects::default(),
        deleting: Mutex::default(),
        error_check_fds: ErrorCheckFds::default(),
        host: Host::examine(),
        has_kvm: bulkhead_vmms::check_kvm().is_ok(),
        timers: Mutex::default(),
        backend_watches: BackendWatches::new()?,
        vmm_users: Default::default(),
        api_calls: ApiCalls::default(),
        log_format: options.log_format,
    });
    let scraped = Arc::clone(&daemon);
    options.metrics.serve(move || {
        metrics::render(kinds::backend::measure_all(&scraped), Some(&scraped.api_calls))
    })?;
    let default = Key::of_namespace(DEFAULT_NAMESPACE);
    daemon.store.transact(|transaction| {
        if transaction.get(&default).is_none() {
            transaction.put(Object::new(&default, &()));
        }
        Ok::<_, StoreError>(())
    })?;
    housekeeping::sweep(&daemon);
    let restored = origin::restore_snapshots(&daemon)?.len();
    if restored > 0 {
        repairs.push(format!(
            "{restored} snapshots that the store had lost were found by their files"
        ));
    }
    for repair in &repairs {
        tracing::warn!("{repair}");
    }
    if !repairs.is_empty() {
        daemon.record_event(
            &default,
            Severity::Warning,
            "StoreRepaired",
            &repairs.join("; "),
            1,
        )?;
    }
    #[cfg(debug_assertions)]
    if let Some(count) = options.die_after_steps {
        steps::die_after(count);
    }

    daemon.reserve.refill();
    let start_workers = || {
        let listener = Arc::clone(&daemon);
        std::thread::Builder::new()
            .spawn(move || listener.backend_watches.listen(&listener.store.queue))?;
        let housekeeper = Arc::clone(&daemon);
        std::thread::Builder::new().spawn(move || housekeeping::run(&housekeeper))?;
        let dispatcher = Arc::clone(&daemon);
        std::thread::Builder::new().spawn(move || reconcile::dispatch(&dispatcher)).map(drop)
    };
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let served = runtime.block_on(api::serve(Arc::clone(&daemon), options.listen, start_workers));
    // Calls that are under way end as they would if the daemon had been killed.
    runtime.shutdown_background();
    served
}
