//! `bulkhead serve`: opens the state directory, and starts the workers and the API.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bulkhead_backend_main::executable::Executable;
use bulkhead_client::state_dir::default_state_dir;
use bulkhead_proto::{DEFAULT_NAMESPACE, Key, Object, Severity};
use bulkhead_vmms::machine::Host;
use prometheus_client::registry::Registry;

use super::backend_watches::BackendWatches;
use super::busy::BusyObjects;
use super::context::Daemon;
use super::error::DaemonError;
use super::error_check_fds::ErrorCheckFds;
use super::kinds::backend::handle;
use super::layout::StateLayout;
use super::pki::Authority;
use super::reserve::Reserve;
use super::store::{Store, StoreError, StoreState};
use super::{api, backup_metrics, housekeeping, origin, reconcile};
use crate::logging::{self, LogFormat};
use crate::metrics::{ApiCalls, MetricsAddress};

/// The flags of `bulkhead serve`.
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

/// Runs the daemon until a signal ends it. Backends and machines keep running.
pub fn serve(options: &Options) -> Result<(), DaemonError> {
    logging::start(&options.log_format.at(tracing::level_filters::LevelFilter::INFO));
    bulkhead_host::process::hide_inherited_descriptors()?;
    bulkhead_host::process::allow_all_descriptors()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    // Abort on a panic, since a dead worker would leave its object unattended. The next daemon
    // picks everything up.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    // Open `bulkhead-backend` now, so that a package upgrade does not change which release this daemon starts.
    if let Err(error) = Executable::backend() {
        tracing::error!("{error}");
    }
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
        repository_jobs: Default::default(),
        api_calls: ApiCalls::default(),
        log_format: options.log_format,
    });
    let scraped = Arc::clone(&daemon);
    options.metrics.serve(move || {
        let mut registry = Registry::default();
        scraped.api_calls.register(&mut registry);
        scraped.store.read(|state| backup_metrics::register(state, &mut registry));
        bulkhead_backend_main::metrics::render(handle::measure_all(&scraped), registry)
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
        super::steps::die_after(count);
    }

    daemon.reserve.refill();
    let start_workers = || {
        let listener = Arc::clone(&daemon);
        bulkhead_host::thread_builder()
            .spawn(move || listener.backend_watches.listen(&listener.store.queue))?;
        let housekeeper = Arc::clone(&daemon);
        bulkhead_host::thread_builder().spawn(move || housekeeping::run(&housekeeper))?;
        let dispatcher = Arc::clone(&daemon);
        bulkhead_host::thread_builder().spawn(move || reconcile::dispatch(&dispatcher)).map(drop)
    };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(bulkhead_host::STACK_BYTES)
        .enable_all()
        .build()?;
    let served = runtime.block_on(api::serve(Arc::clone(&daemon), options.listen, start_workers));
    // Calls that are under way end as they would if the daemon had been killed.
    runtime.shutdown_background();
    served
}
