//! What follows from a machine's spec.

use std::time::Duration;

use bulkhead_proto::{ImageSpec, Key, Kind, MachineSpec};
use bulkhead_vmms::machine::Vmm;
use prost::Message;
use sha2::{Digest, Sha256};

use crate::daemon::store::StoreState;

pub const MEBIBYTE: u64 = 1 << 20;

pub fn image_spec(state: &StoreState, spec: &MachineSpec) -> Option<ImageSpec> {
    state.get(&Key::new(Kind::Image, "", &spec.image)).map(|image| image.spec())
}

pub fn vmm(spec: &MachineSpec) -> Vmm {
    spec.vmm.parse().unwrap_or(Vmm::Qemu)
}

pub fn volume_keys<'a>(machine: &'a Key, spec: &'a MachineSpec) -> impl Iterator<Item = Key> + 'a {
    spec.volumes.iter().map(|name| Key::new(Kind::Volume, &machine.namespace, name))
}

/// A hash of the parts of the spec that only a restart of the VMM can change.
pub fn fingerprint(spec: &MachineSpec) -> String {
    let launched =
        MachineSpec { restart_policy: String::new(), stop_timeout: String::new(), ..spec.clone() };
    format!("{:x}", Sha256::digest(launched.encode_to_vec()))
}

pub fn stop_timeout(spec: &MachineSpec) -> Duration {
    bulkhead_proto::duration::parse(&spec.stop_timeout).unwrap_or_default()
}
