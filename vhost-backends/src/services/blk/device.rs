//! What frontends and the component are told about a disk.

use std::mem::offset_of;

use bulkhead_abi::blk::{DiskSettings, MAX_RANGE_SECTORS, SECTOR_BYTES};
use bulkhead_linux_abi::offer::Offer;
use bulkhead_linux_abi::window::MAX_REQUEST_BYTES;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH,
    VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_F_WRITE_ZEROES, VIRTIO_BLK_S_IOERR, virtio_blk_config as Config, virtio_blk_outhdr,
};
use zerocopy::IntoBytes;

use super::image::DiskImage;
use super::write_cache::WRITE_BACK;
use crate::shared::config::DiskConfig;
use crate::vhost_user::{Device, MAX_QUEUES, Migration};

/// The most data segments in one request. With the header and the status, a request then fits QEMU's default
/// queue even without indirect descriptors.
const SEGMENTS: u32 = 126;

/// The largest segment that a domain's disk accepts. It keeps every request small enough for the domain's
/// window.
const SEGMENT_BYTES: u32 = 256 << 10;
const _: () = assert!(((SEGMENTS * SEGMENT_BYTES) as u64) < MAX_REQUEST_BYTES);

/// Adds what every disk has. One that can flush has a write cache, which is on until a driver turns it off.
fn block_device(features: u64, mut config_space: Vec<u8>, identity: u64) -> Device {
    let has_cache = features & 1 << VIRTIO_BLK_F_FLUSH != 0;
    config_space[offset_of!(Config, wce)] = WRITE_BACK;
    Device {
        features: features | u64::from(has_cache) << VIRTIO_BLK_F_CONFIG_WCE,
        config_space,
        writable_byte: Some(offset_of!(Config, wce)),
        failure_status: Some(VIRTIO_BLK_S_IOERR as u8),
        max_descriptors: 4096,
        receives_on_even_queues: false,
        can_change: true,
        wants_resets: false,
        migration: Migration::Stateless,
        starts_inactive: false,
        header_bytes: size_of::<virtio_blk_outhdr>(),
        identity,
    }
}

/// The device that a domain's engine offers. The tender sets the number of queues and the segment limits
/// itself.
pub fn offered_device(offer: &Offer) -> Device {
    let mut config_space = offer.config.clone();
    config_space.resize(size_of::<Config>(), 0);
    for (offset, value) in [
        (offset_of!(Config, size_max), SEGMENT_BYTES.as_bytes()),
        (offset_of!(Config, seg_max), SEGMENTS.as_bytes()),
        (offset_of!(Config, num_queues), (MAX_QUEUES as u16).as_bytes()),
    ] {
        config_space[offset..][..value.len()].copy_from_slice(value);
    }
    let own = 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_MQ;
    block_device(offer.features | own, config_space, 0)
}

impl DiskImage {
    pub fn device(&self, config: &DiskConfig, bytes: u64) -> Device {
        let mut config_space = vec![0; size_of::<Config>()];
        for (offset, value) in [
            (offset_of!(Config, capacity), (bytes / SECTOR_BYTES).as_bytes()),
            (offset_of!(Config, seg_max), SEGMENTS.as_bytes()),
            (offset_of!(Config, blk_size), self.block_bytes.as_bytes()),
            (offset_of!(Config, num_queues), (MAX_QUEUES as u16).as_bytes()),
            (offset_of!(Config, max_discard_sectors), MAX_RANGE_SECTORS.as_bytes()),
            (offset_of!(Config, max_discard_seg), 1u32.as_bytes()),
            (
                offset_of!(Config, discard_sector_alignment),
                (self.block_bytes / SECTOR_BYTES as u32).as_bytes(),
            ),
            (offset_of!(Config, max_write_zeroes_sectors), MAX_RANGE_SECTORS.as_bytes()),
            (offset_of!(Config, max_write_zeroes_seg), 1u32.as_bytes()),
            (offset_of!(Config, write_zeroes_may_unmap), &[1]),
        ] {
            config_space[offset..][..value.len()].copy_from_slice(value);
        }
        let common = 1 << VIRTIO_BLK_F_SEG_MAX
            | 1 << VIRTIO_BLK_F_BLK_SIZE
            | 1 << VIRTIO_BLK_F_FLUSH
            | 1 << VIRTIO_BLK_F_MQ;
        let changes = if config.read_only {
            1 << VIRTIO_BLK_F_RO
        } else if config.key_file.is_some() {
            // An encrypted image offers neither discard nor write-zeroes: a hole would not read as zeros, and
            // would show which blocks are in use.
            0
        } else {
            1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES
        };
        let device = block_device(common | changes, config_space, self.identity);
        Device { starts_inactive: config.is_handed_over(), ..device }
    }

    pub fn settings(&self, config: &DiskConfig, bytes: u64) -> DiskSettings {
        let mut settings = DiskSettings {
            bytes,
            block_bytes: self.block_bytes,
            read_only: config.read_only.into(),
            // The tender serves any alignment, so the component need not know of one above a sector's.
            alignment: self.alignment.min(SECTOR_BYTES as u32),
            layers: config.layers(),
            boot: self.boot,
            ..DiskSettings::default()
        };
        settings.serial.iter_mut().zip(config.serial.bytes()).for_each(|(to, from)| *to = from);
        settings
    }
}
