//! The qcow2 format, versions 2 and 3, as QEMU's `docs/interop/qcow2` specifies it.

mod allocator;
mod batch;
mod decoders;
mod expander;
mod header;
mod image;
mod log;
mod mapping;
mod refcounts;
mod tables;

use bulkhead_abi::blk::{Layer, SECTOR_BYTES};

pub(crate) use self::allocator::Allocator;
pub(crate) use self::batch::Batch;
pub(crate) use self::expander::Expander;
pub(crate) use self::header::Beneath;
pub use self::header::{create, names_backing};
pub(crate) use self::image::Image;
pub(crate) use self::mapping::Mapping;
pub(crate) use self::tables::Tables;

// The parts of a table's entry.
pub(crate) const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
/// The flag that the specification calls "copied": nothing else refers to the cluster.
pub(crate) const OWN: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
const ZEROS: u64 = 1;

pub(crate) fn cluster_bytes(layer: &Layer) -> usize {
    1 << layer.cluster_bits
}

/// The least that a layer allocates: a subcluster, or a cluster if the layer has none.
pub(crate) fn subcluster_bytes(layer: &Layer) -> usize {
    cluster_bytes(layer) / if layer.has_subclusters != 0 { mapping::SUBCLUSTERS } else { 1 }
}

pub(crate) fn l2_entry_bytes(layer: &Layer) -> usize {
    if layer.has_subclusters != 0 { 16 } else { 8 }
}

/// The base-2 logarithm of the number of bytes that one L2 table maps.
fn span_bits(cluster_bits: u8, has_subclusters: bool) -> u8 {
    2 * cluster_bits - 3 - u8::from(has_subclusters)
}

/// How many bytes one of a layer's L2 tables maps.
fn span(layer: &Layer) -> u64 {
    1 << span_bits(layer.cluster_bits, layer.has_subclusters != 0)
}

pub(crate) fn l1_place(layer: &Layer, offset: u64) -> u64 {
    layer.start + 8 * (offset / span(layer))
}

pub(crate) fn l2_place(layer: &Layer, table: u64, offset: u64) -> u64 {
    table + l2_entry_bytes(layer) as u64 * ((offset % span(layer)) >> layer.cluster_bits)
}

/// Where a compressed cluster is in the file. Its stream ends somewhere in the last sector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Compressed {
    offset: u64,
    len: usize,
}

impl Compressed {
    fn of(entry: u64, cluster_bits: u8) -> Option<Self> {
        let offset_bits = 70 - cluster_bits;
        let (offset, more_sectors) =
            (entry % (1 << offset_bits), (entry % COMPRESSED) >> offset_bits);
        let len = ((more_sectors + 1) * SECTOR_BYTES - offset % SECTOR_BYTES) as usize;
        (entry & COMPRESSED != 0).then_some(Self { offset, len })
    }
}

/// Where a layer has some bytes of the volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Zeros,
    /// The layer has nothing there, so the layer below decides.
    Below,
    /// Stored in the file. If `is_own`, no snapshot shares the bytes, so they can be overwritten.
    Data {
        offset: u64,
        is_own: bool,
    },
    Compressed {
        cluster: Compressed,
        skip: usize,
    },
}

impl Place {
    /// Where the bytes would be that follow `len` bytes here contiguously. None follow a compressed cluster.
    fn after(self, len: usize) -> Option<Self> {
        match self {
            Self::Zeros | Self::Below => Some(self),
            Self::Data { offset, is_own } => {
                Some(Self::Data { offset: offset + len as u64, is_own })
            }
            Self::Compressed { .. } => None,
        }
    }
}
