//! What the `blk` service is told about its disk, and the limits that the config space advertises.

use core::mem::offset_of;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::command::{Call, OP_ALIVE};
use crate::memory::{AllAtomic, Line};
use crate::window::{PAGE_OFFSET, Page};

pub const SERVICE: &str = "blk";
pub const SECTOR_BYTES: u64 = 512;
pub const SERIAL_BYTES: usize = 20;

/// The longest discard or write-zeroes request: 1 GiB.
pub const MAX_RANGE_SECTORS: u32 = 1 << 21;

/// An image and its backing files.
pub const MAX_LAYERS: usize = 16;
pub const MAX_PASSPHRASE_BYTES: usize = 64 << 10;
pub const MAX_KEY_BYTES: usize = 64;
pub const SCRATCH_BYTES: usize = 19 << 20;
pub const JOURNAL_RECORDS: usize = 33;

/// In place of [`crate::MAX_COMMANDS_PER_REQUEST`] where there are layers, since a request may span millions of clusters.
pub const MAX_LAYERED_COMMANDS: u32 = 1 << 26;

pub type RecordWords = [u64; 2];

/// What a disk's command asks of the tender.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Op {
    /// No host call: only the reply.
    Reply = OP_ALIVE + 1,
    /// From the disk into the request's writable bytes.
    Read,
    /// From the request's readable bytes to the disk.
    Write,
    Flush,
    /// Deallocates a range, which then reads as zeros.
    Punch,
    /// Zeroes a range and keeps it allocated.
    Zero,
    /// Writes zeros, for hosts that can do neither of the above.
    Fill,
    /// From the disk into the scratch of the [`DiskPage`], at `start`.
    ReadToScratch,
    /// From the scratch to the disk.
    WriteFromScratch,
    /// The same, and durable once it is over.
    WriteDurably,
    /// From the request's readable bytes into the scratch, at `offset`.
    CopyToScratch,
    /// From the scratch, at `offset`, into the request's writable bytes.
    CopyFromScratch,
    /// Zeroes some of the request's writable bytes.
    ZeroBuffer,
    /// Is over once the page's `wakes` is no longer `start`.
    Wait,
    /// Sets the journal's record number `resource` to [`Call::record`].
    SetRecord,
    /// In an image job: sets the disk's length to `offset`.
    SetLength,
    /// In an image job: the outcome's `offset` is the next that is not in a hole.
    SkipHole,
    /// In an image job: these bytes of the scratch are the volume's at `offset`.
    Export,
}

impl Call {
    pub fn set_record(index: usize, [first, second]: RecordWords) -> Self {
        let [start, len]: [u32; 2] = transmute!(second);
        let op = Op::SetRecord as u8;
        let resource = index as u16;
        Self { op, resource, offset: first, start, len, ..Self::default() }
    }

    pub fn record(&self) -> RecordWords {
        [self.offset, transmute!([self.start, self.len])]
    }
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::FromRepr,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum Format {
    Raw = 1,
    Qcow2,
    /// Raw and encrypted.
    Luks,
}

/// What a generation is for. Any but the first is an image job: it gets one request, with no buffers,
/// and completes it with an error message or with the layers filled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr)]
#[repr(u8)]
pub enum ImageJobKind {
    Serve,
    /// Checks and unlocks every layer, and then does as `Tidy`.
    Open,
    /// Checks the first layer and, unless it is read-only, frees what has leaked and grows it.
    Tidy,
    /// Opens, and expands every compressed cluster.
    Verify,
    /// Opens, and emits all that may not be zeros, in order.
    Export,
    /// Grows the first layer of an image that is being served. It checks no table, so it is quick.
    Grow,
    /// As `Open`, but frees nothing, so it needs no room on the disk.
    Check,
    /// As `Grow`, but beside the requests, and only if no table has to move. Else it changes nothing.
    Extend,
}

impl ImageJobKind {
    /// If not, the layers keep the keys that an earlier image job found.
    pub fn unlocks(self) -> bool {
        !matches!(self, Self::Tidy | Self::Grow | Self::Extend)
    }

    pub fn is_growth(self) -> bool {
        matches!(self, Self::Grow | Self::Extend)
    }
}

#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DiskSettings {
    /// In an image job, the size to grow to, or zero.
    pub bytes: u64,
    pub block_bytes: u32,
    pub read_only: u32,
    pub serial: [u8; SERIAL_BYTES],
    /// What the first layer's calls must be multiples of.
    pub alignment: u32,
    /// The passphrase is at the start of the scratch.
    pub passphrase_bytes: u32,
    /// Zero for a raw disk, which needs no [`DiskPage`].
    pub layers: u8,
    pub kind: u8,
    pub reserved: [u8; 10],
}

/// One file, whose resource number is its place among the layers. The host gives `format` and
/// `file_bytes`. An image job finds the rest, so that no later generation has a header to read or a key to derive.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Layer {
    pub file_bytes: u64,
    /// As a tenant sees it.
    pub bytes: u64,
    /// Where the L1 table or the encrypted payload is.
    pub start: u64,
    pub refcount_table: u64,
    /// The clusters from here up to `cluster_limit` are free, and zeros.
    pub first_free_cluster: u64,
    pub cluster_limit: u64,
    /// What a file with internal snapshots or compressed clusters holds that no write can reuse.
    pub retained_bytes: u64,
    pub reserved: [u8; 2],
    pub format: u8,
    pub version: u8,
    pub cluster_bits: u8,
    pub refcount_order: u8,
    pub compression: u8,
    /// Zero unless it is encrypted.
    pub key_bytes: u8,
}

pub type Key = [AtomicU64; MAX_KEY_BYTES / 8];

/// A key lies beside its [`Layer`] and not in it, so that no copy of it is made by accident.
#[derive(FromBytes)]
#[repr(C)]
struct LayerWords {
    layer: [AtomicU64; 8],
    key: Key,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Layers([LayerWords; MAX_LAYERS]);

impl Layers {
    pub fn get(&self, index: usize) -> Layer {
        transmute!(self.0[index].layer.each_ref().map(|word| word.load(Relaxed)))
    }

    pub fn set(&self, index: usize, layer: Layer) {
        let values: [u64; 8] = transmute!(layer);
        self.0[index].layer.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
    }

    pub fn key(&self, index: usize) -> &Key {
        &self.0[index].key
    }

    /// A word at a time, so that no key passes through the caller's stack.
    pub fn copy_keys_from(&self, other: &Self) {
        for (ours, theirs) in self.0.iter().zip(&other.0) {
            for (to, from) in ours.key.iter().zip(&theirs.key) {
                to.store(from.load(Relaxed), Relaxed);
            }
        }
    }
}

#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct DiskPage {
    pub scratch: [AtomicU64; SCRATCH_BYTES / 8],
    /// The component moves it when a request that waits may be able to go on.
    pub wakes: Line,
    /// Moves with each new `error_message`.
    pub error_count: Line,
    /// What is wrong with the image, as text up to the first zero byte.
    pub error_message: [AtomicU64; 32],
    pub layers: Layers,
    /// As it was when the generation was configured.
    pub journal: [[AtomicU64; 2]; JOURNAL_RECORDS],
}

pub const SCRATCH_IN_WINDOW: usize = PAGE_OFFSET + offset_of!(DiskPage, scratch);
pub const LAYERS_IN_WINDOW: usize = PAGE_OFFSET + offset_of!(DiskPage, layers);

#[allow(unsafe_code)]
// SAFETY: it is built from atomic integers alone.
unsafe impl AllAtomic for DiskPage {}

impl Page for DiskPage {
    const SERVICE: &'static str = SERVICE;

    /// The component copies the passphrase and the keys only to its stack.
    const SECRETS: &'static [Range<usize>] = &[
        SCRATCH_IN_WINDOW..SCRATCH_IN_WINDOW + MAX_PASSPHRASE_BYTES,
        LAYERS_IN_WINDOW..LAYERS_IN_WINDOW + size_of::<Layers>(),
    ];
}
