//! The features and config space of an engine's disk, and whether one engine can replace another.

use std::mem::offset_of;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES, virtio_blk_config as Config,
};

/// The features that pass from a disk's engine to its tenant, with their names.
pub const DISK_FEATURES: [(u32, &str); 6] = [
    (VIRTIO_BLK_F_RO, "VIRTIO_BLK_F_RO"),
    (VIRTIO_BLK_F_BLK_SIZE, "VIRTIO_BLK_F_BLK_SIZE"),
    (VIRTIO_BLK_F_FLUSH, "VIRTIO_BLK_F_FLUSH"),
    (VIRTIO_BLK_F_TOPOLOGY, "VIRTIO_BLK_F_TOPOLOGY"),
    (VIRTIO_BLK_F_DISCARD, "VIRTIO_BLK_F_DISCARD"),
    (VIRTIO_BLK_F_WRITE_ZEROES, "VIRTIO_BLK_F_WRITE_ZEROES"),
];

/// How an engine's disk falls short of the disk that the tenant was given. Each message completes a sentence that
/// begins with "the daemon".
#[derive(Debug, thiserror::Error)]
pub enum Shortfall {
    #[error("is read-only, and the tenant's disk is not")]
    ReadOnly,
    #[error("lacks {0}, which the tenant was given")]
    Feature(&'static str),
    #[error("has a disk of {offered} bytes, and the tenant's has {promised}")]
    Size { offered: u64, promised: u64 },
    #[error("has blocks of {offered} bytes, and the tenant's have {promised}")]
    BlockSize { offered: u32, promised: u32 },
    #[error("takes smaller discards than the tenant was told")]
    DiscardLimits,
}

/// The virtio features and config space that an engine offers for its disk. Empty for a share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub features: u64,
    pub config: Vec<u8>,
}

impl Offer {
    pub fn has(&self, feature: u32) -> bool {
        self.features & 1 << feature != 0
    }

    fn field(&self, offset: usize, len: usize) -> u64 {
        self.config
            .iter()
            .skip(offset)
            .take(len)
            .rfold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn bytes(&self) -> u64 {
        self.field(offset_of!(Config, capacity), 8).saturating_mul(512)
    }

    pub fn block_bytes(&self) -> u32 {
        if self.has(VIRTIO_BLK_F_BLK_SIZE) {
            self.field(offset_of!(Config, blk_size), 4) as u32
        } else {
            512
        }
    }

    /// Checks that this offer can replace `promised`, which tenants have already negotiated with.
    pub fn check_covers(&self, promised: &Self) -> Result<(), Shortfall> {
        if self.has(VIRTIO_BLK_F_RO) && !promised.has(VIRTIO_BLK_F_RO) {
            return Err(Shortfall::ReadOnly);
        }
        for (feature, name) in DISK_FEATURES {
            if promised.has(feature) && !self.has(feature) {
                return Err(Shortfall::Feature(name));
            }
        }
        if self.bytes() < promised.bytes() {
            return Err(Shortfall::Size { offered: self.bytes(), promised: promised.bytes() });
        }
        if self.block_bytes() != promised.block_bytes() {
            return Err(Shortfall::BlockSize {
                offered: self.block_bytes(),
                promised: promised.block_bytes(),
            });
        }
        for (feature, limit) in [
            (VIRTIO_BLK_F_DISCARD, offset_of!(Config, max_discard_sectors)),
            (VIRTIO_BLK_F_DISCARD, offset_of!(Config, max_discard_seg)),
            (VIRTIO_BLK_F_WRITE_ZEROES, offset_of!(Config, max_write_zeroes_sectors)),
        ] {
            if promised.has(feature) && self.field(limit, 4) < promised.field(limit, 4) {
                return Err(Shortfall::DiscardLimits);
            }
        }
        Ok(())
    }
}
