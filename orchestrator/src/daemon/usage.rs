//! What each object counts in its namespace's quota.

use bulkhead_proto::{
    Kind, MachineSpec, MachineStatus, Object, ShareSpec, ShareStatus, VolumeSnapshotSpec,
    VolumeSnapshotStatus, VolumeSpec, VolumeStatus, quantity,
};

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
    pub backups: u64,
}

impl QuotaUsage {
    pub fn of(object: &Object) -> Self {
        let none = Self::default();
        match object.kind() {
            Kind::Volume => Self { volumes: 1, storage: volume_bytes(object), ..none },
            Kind::VolumeSnapshot => Self { volumes: 1, storage: snapshot_bytes(object), ..none },
            Kind::Share => Self { shares: 1, storage: share_bytes(object), ..none },
            Kind::Network => Self { networks: 1, ..none },
            Kind::Machine => {
                // A VMM that was started under a larger spec counts until it has gone.
                let spec: MachineSpec = object.spec();
                let status: MachineStatus = object.status();
                let vcpus = spec.vcpus().max(status.vcpus).into();
                let memory = quantity::bytes(&spec.memory).max(quantity::bytes(&status.memory));
                Self { machines: 1, vcpus, memory, ..none }
            }
            Kind::Backup | Kind::BackupSchedule => Self { backups: 1, ..none },
            Kind::Repository
            | Kind::Namespace
            | Kind::Image
            | Kind::Component
            | Kind::Event
            | Kind::Credential => none,
        }
    }

    /// Applies `by` to each pair of counts.
    pub fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            volumes: by(self.volumes, other.volumes),
            storage: by(self.storage, other.storage),
            networks: by(self.networks, other.networks),
            shares: by(self.shares, other.shares),
            machines: by(self.machines, other.machines),
            vcpus: by(self.vcpus, other.vcpus),
            memory: by(self.memory, other.memory),
            backups: by(self.backups, other.backups),
        }
    }
}

fn volume_bytes(volume: &Object) -> u64 {
    let spec: VolumeSpec = volume.spec();
    if !spec.host_path.is_empty() {
        return 0;
    }
    let status: VolumeStatus = volume.status();
    let [wanted, size, held] =
        [&spec.size, &status.size, &status.held].map(|size| quantity::bytes(size));
    // Bytes that the file holds beyond the volume's size are still there after a growth, so they count on top.
    let excess = held.saturating_sub(if size == 0 { wanted } else { size });
    // Count the larger size. The served size can exceed the spec's, if a growth took place just as it was cancelled.
    wanted.max(size).saturating_add(excess)
}

fn snapshot_bytes(snapshot: &Object) -> u64 {
    let declared = quantity::bytes(&snapshot.spec::<VolumeSnapshotSpec>().size);
    declared.max(quantity::bytes(&snapshot.status::<VolumeSnapshotStatus>().held))
}

pub fn share_bytes(share: &Object) -> u64 {
    let declared = quantity::bytes(&share.spec::<ShareSpec>().size);
    declared.max(quantity::bytes(&share.status::<ShareStatus>().held))
}
