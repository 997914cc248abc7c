//! What frontends and the component are told about a switch's ports.

use bulkhead_abi::net::{HEADER_BYTES, PortSettings};
use virtio_bindings::virtio_net::*;

use crate::shared::config::PortPolicy;
use crate::vhost_user::{Device, Migration};

/// The features that a port offers. The VMM serves the control queue and the config space itself. `CTRL_VQ` is
/// listed all the same, since Cloud Hypervisor offers a guest several queues only if the backend has it.
/// So is `GUEST_ANNOUNCE`, with which QEMU has a guest announce its addresses after a migration.
const FEATURES: u64 = 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_MTU
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_ECN
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_HOST_ECN
    | 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_CTRL_VQ
    | 1 << VIRTIO_NET_F_GUEST_ANNOUNCE
    | 1 << VIRTIO_NET_F_MQ;

/// The features that a tap port counts as having. They leave out virtio 1 and merged buffers, since either
/// would add a count of buffers to the header, and a tap's header must have none.
pub const TAP_FEATURES: u64 = FEATURES & !(1 << VIRTIO_NET_F_MRG_RXBUF);

pub fn device() -> Device {
    Device {
        features: FEATURES,
        config_space: Vec::new(),
        writable_byte: None,
        failure_status: None,
        header_bytes: HEADER_BYTES,
        // 256 buffers, plus one descriptor for the header and one that points to an indirect table.
        max_descriptors: 256 + 2,
        receives_on_even_queues: true,
        can_change: false,
        wants_resets: false,
        migration: Migration::Stateless,
        starts_inactive: false,
        identity: 0,
    }
}

impl PortPolicy {
    pub(crate) fn settings(&self, switch_mtu: u32) -> PortSettings {
        let mut settings = PortSettings {
            mac: self.mac.unwrap_or_default(),
            is_present: 1,
            is_guarded: self.guarded.into(),
            bytes_per_second: self.bytes_per_second,
            mtu: self.mtu.unwrap_or(switch_mtu),
            ..PortSettings::default()
        };
        if let Some(lease) = &self.lease {
            settings.address = lease.address.addr().octets();
            settings.netmask = lease.address.netmask().octets();
            settings.gateway = lease.gateway.map(|gateway| gateway.octets()).unwrap_or_default();
            (settings.server, settings.server_mac) = (lease.server.octets(), lease.server_mac);
            settings.answers_arp = lease.answers_arp.into();
            for (to, from) in settings.resolvers.iter_mut().zip(&lease.resolvers) {
                *to = from.octets();
            }
        }
        settings
    }
}
