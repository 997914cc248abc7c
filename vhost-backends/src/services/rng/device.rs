//! What frontends are told about an entropy source (virtio 1.2, section 5.4).

use crate::vhost_user::{Device, Migration};

/// The virtio-rng device, which has no feature bits and no config space. A request is a buffer to fill, with no
/// header and no status.
pub fn device() -> Device {
    Device {
        features: 0,
        config_space: Vec::new(),
        writable_byte: None,
        failure_status: None,
        max_descriptors: 64,
        receives_on_even_queues: false,
        can_change: false,
        wants_resets: false,
        migration: Migration::Stateless,
        starts_inactive: false,
        header_bytes: 0,
        identity: 0,
    }
}
