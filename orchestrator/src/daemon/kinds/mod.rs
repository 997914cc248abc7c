//! What the daemon does for each kind. A new kind is its messages in `proto/`, and a controller
//! here: storage, validation, the API and the CLI follow from the schema.

pub mod backend;
pub mod backup;
pub mod controller;
mod host_paths;
mod image;
pub mod machine;
pub mod namespace;
pub mod network;
pub mod repository;
pub mod schedule;
pub mod share;
pub mod snapshot;
pub mod volume;

use bulkhead_proto::Kind;

use self::controller::Controller;

pub fn controller(kind: Kind) -> &'static dyn Controller {
    match kind {
        Kind::Namespace => &namespace::Namespaces,
        Kind::Image => &image::Images,
        Kind::Volume => &volume::Volumes,
        Kind::VolumeSnapshot => &snapshot::Snapshots,
        Kind::Network => &network::Networks,
        Kind::Share => &share::Shares,
        Kind::Machine => &machine::Machines,
        Kind::Repository => &repository::Repositories,
        Kind::Backup => &backup::Backups,
        Kind::BackupSchedule => &schedule::Schedules,
        Kind::Component | Kind::Event | Kind::Credential => &StoredOnly,
    }
}

/// For kinds that are only stored.
struct StoredOnly;

impl Controller for StoredOnly {}
