//! What the `blk` service is told about its disk, and the limits that the config space advertises.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SERVICE: &str = "blk";
pub const SECTOR_BYTES: u64 = 512;
pub const SERIAL_BYTES: usize = 20;

/// The longest discard or write-zeroes request: 1 GiB.
pub const MAX_RANGE_SECTORS: u32 = 1 << 21;

#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DiskSettings {
    pub bytes: u64,
    pub block_bytes: u32,
    pub read_only: u32,
    pub serial: [u8; SERIAL_BYTES],
    pub reserved: [u8; 20],
}
