//! The state that the API, the reconcilers and housekeeping share.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use bulkhead_host::sandbox::confine::{Account, ReserveError};
use bulkhead_proto::{Key, Object, Severity};
use bulkhead_vmms::machine::Host;

use super::backend_watches::BackendWatches;
use super::busy::BusyObjects;
use super::error_check_fds::ErrorCheckFds;
use super::events::put_event;
use super::layout::StateLayout;
use super::pki::Authority;
use super::repository_jobs::RepositoryJobs;
use super::reserve::Reserve;
use super::store::{Store, StoreError};
use super::timers::TimersByObject;
use super::vmm_users::VmmUsers;
use crate::logging::LogFormat;
use crate::metrics::ApiCalls;

/// One running daemon.
pub struct Daemon {
    pub layout: StateLayout,
    pub store: Store,
    pub reserve: Arc<Reserve>,
    pub busy: BusyObjects,
    /// The objects whose processes and files a pass is removing at this moment.
    pub deleting: Mutex<BTreeSet<Key>>,
    pub error_check_fds: ErrorCheckFds,
    pub authority: Authority,
    pub host: Host,
    pub has_kvm: bool,
    pub timers: Mutex<TimersByObject>,
    pub backend_watches: BackendWatches,
    pub vmm_users: VmmUsers,
    pub repository_jobs: RepositoryJobs,
    pub api_calls: ApiCalls,
    pub log_format: LogFormat,
}

impl Daemon {
    /// Whether this very object exists and is not being deleted. Long operations poll this to see
    /// if they are cancelled.
    pub fn still_has(&self, object: &Object) -> bool {
        self.store.get(&object.key()).is_some_and(|now| {
            now.meta().created_version == object.meta().created_version && !now.is_being_deleted()
        })
    }

    pub fn record_event(
        &self,
        about: &Key,
        severity: Severity,
        reason: &str,
        message: &str,
        times: u64,
    ) -> Result<(), StoreError> {
        self.store.record(|transaction| {
            put_event(transaction, about, severity, reason, message, times);
            Ok(())
        })
    }

    /// Reserves the user that a machine's VMM runs as.
    pub fn reserve_vmm_user(&self, machine: &Object) -> Result<Account, ReserveError> {
        self.vmm_users.reserve(&self.layout, &self.store, machine)
    }

    /// The user who owns a machine's ports, or None if the daemon is not root. If no user can be reserved for the
    /// machine, the owner is root, and the machine's status says why.
    pub fn port_owner(&self, machine: &Object) -> Option<u32> {
        self.host.is_root.then(|| self.reserve_vmm_user(machine).map_or(0, |account| account.uid))
    }
}
