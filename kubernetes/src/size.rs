//! A machine's processors and memory.

use bulkhead_proto::{MachineSpec, quantity};
use serde::{Deserialize, Serialize};

/// The processors and the bytes of memory of a machine or a pod.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub vcpus: u64,
    pub bytes: u64,
}

impl Size {
    pub fn of(spec: &MachineSpec) -> Self {
        Self { vcpus: spec.vcpus().into(), bytes: quantity::bytes(&spec.memory) }
    }

    /// The smallest size that covers both.
    pub fn join(self, other: Self) -> Self {
        Self { vcpus: self.vcpus.max(other.vcpus), bytes: self.bytes.max(other.bytes) }
    }

    pub fn covers(self, other: Self) -> bool {
        self.join(other) == self
    }
}
