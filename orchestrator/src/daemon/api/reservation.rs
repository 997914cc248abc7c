//! Charging a namespace's quota for a file that belongs to no object yet.

use std::sync::Arc;

use bulkhead_proto::Key;
use tonic::Status;

use crate::daemon::context::Daemon;
use crate::daemon::kinds::namespace;
use crate::daemon::store::StoreState;
use crate::daemon::usage::QuotaUsage;

pub fn check_quota(
    state: &StoreState,
    namespace: &str,
    before: QuotaUsage,
    after: QuotaUsage,
) -> Result<(), Status> {
    let Some(namespace) = state.get(&Key::of_namespace(namespace)) else {
        return Ok(());
    };
    namespace::check_quota(namespace, before, after)
        .map_err(|problem| Status::resource_exhausted(problem.to_string()))
}

/// The bytes of an import or a rollback under way that are charged to its namespace's quota. Dropping this releases them.
pub struct StorageReservation {
    pub daemon: Arc<Daemon>,
    pub namespace: String,
    pub bytes: u64,
}

impl StorageReservation {
    pub fn cover(&mut self, bytes: u64) -> Result<(), Status> {
        let more = bytes.saturating_sub(self.bytes);
        if more > 0 {
            self.daemon.store.reserve_storage(&self.namespace, more, |state| {
                let before = state.usage(&self.namespace);
                let after = QuotaUsage { storage: before.storage.saturating_add(more), ..before };
                check_quota(state, &self.namespace, before, after)
            })?;
            self.bytes = bytes;
        }
        Ok(())
    }
}

impl Drop for StorageReservation {
    fn drop(&mut self) {
        self.daemon.store.release_storage(&self.namespace, self.bytes);
    }
}
