//! What the daemon does for each kind. A new kind is its messages in `proto/`, and a controller
//! here: storage, validation, the API and the CLI follow from the schema.

pub mod backend;
mod cloud_init;
pub mod component;
mod engine;
mod image;
pub mod machine;
pub mod namespace;
pub mod network;
pub mod share;
pub mod snapshot;
pub mod volume;

use bulkhead_proto::{Invalid, Key, Kind, Object};

use super::Daemon;
use super::reconcile::{Next, Pass};
use super::store::StoreState;

pub fn controller(kind: Kind) -> &'static dyn Controller {
    match kind {
        Kind::Namespace => &namespace::Namespaces,
        Kind::Image => &image::Images,
        Kind::Volume => &volume::Volumes,
        Kind::VolumeSnapshot => &snapshot::Snapshots,
        Kind::Network => &network::Networks,
        Kind::Share => &share::Shares,
        Kind::Machine => &machine::Machines,
        _ => &StoredOnly,
    }
}

/// An object that is about to be stored, in a state that has all of its request's changes.
pub struct Admission<'a> {
    pub daemon: &'a Daemon,
    pub state: &'a StoreState,
    pub key: &'a Key,
    pub new: &'a Object,
    pub old: Option<&'a Object>,
    pub by_tenant: bool,
}

pub trait Controller: Sync {
    /// What the schema's rules cannot say. It is asked only about a spec that is new.
    fn admit(&self, _: &Admission) -> Result<(), Invalid> {
        Ok(())
    }

    /// Beyond having no dependents. It may wait for a process, so it is asked outside the store's lock.
    fn check_deletion(&self, _: &Daemon, _: &Key) -> Result<(), String> {
        Ok(())
    }

    fn usage(&self, _: &Object) -> QuotaUsage {
        QuotaUsage::default()
    }

    fn reconcile(&self, _: &mut Pass) -> Next {
        Ok(None)
    }

    /// Removes the processes and files of a deleted object. With no next time, it is gone.
    fn finalize(&self, _: &mut Pass) -> Next {
        Ok(None)
    }
}

/// For kinds that are only stored.
struct StoredOnly;

impl Controller for StoredOnly {}

/// What counts against a namespace's quota.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct QuotaUsage {
    pub volumes: u64,
    pub storage: u64,
    pub networks: u64,
    pub shares: u64,
    pub machines: u64,
    pub vcpus: u64,
    pub memory: u64,
}

impl QuotaUsage {
    pub fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            volumes: by(self.volumes, other.volumes),
            storage: by(self.storage, other.storage),
            networks: by(self.networks, other.networks),
            shares: by(self.shares, other.shares),
            machines: by(self.machines, other.machines),
            vcpus: by(self.vcpus, other.vcpus),
            memory: by(self.memory, other.memory),
        }
    }
}

/// Refuses a path that is not a file of the wanted sort.
fn check_file(
    field: &str,
    path: &str,
    is_wanted: fn(std::fs::FileType) -> bool,
    sort: &str,
) -> Result<(), Invalid> {
    match std::fs::metadata(path) {
        Ok(file) if is_wanted(file.file_type()) => Ok(()),
        Ok(_) => Err(Invalid::new(field, format!("{path} is not {sort}"))),
        Err(error) => Err(Invalid::new(field, format!("{path}: {error}"))),
    }
}
