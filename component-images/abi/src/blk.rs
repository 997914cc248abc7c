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

/// The most files that a disk can have: an image and its backing files.
pub const MAX_LAYERS: usize = 16;
pub const MAX_PASSPHRASE_BYTES: usize = 64 << 10;
pub const MAX_KEY_BYTES: usize = 64;
/// The largest [`Layer::sector_order`], for sectors of 4 KiB.
pub const MAX_SECTOR_ORDER: u8 = 3;
pub const SCRATCH_BYTES: usize = 17 << 20;
pub const JOURNAL_RECORDS: usize = 33;

/// Replaces [`crate::MAX_COMMANDS_PER_REQUEST`] for a disk with layers, where one request may span
/// millions of clusters.
pub const MAX_LAYERED_COMMANDS: u32 = 1 << 26;

/// Marks a punch that serves a write-zeroes request and not a discard. The mark goes in the call's `start`, which a
/// punch does not otherwise use.
pub const MUST_READ_AS_ZEROS: u32 = 1;

/// The port of a request that comes from the tender itself, and has no buffers. It asks the component to copy a little
/// more of the backing files into the first layer, from the offset in its first eight bytes. The call that completes it
/// has as its `offset` where to go on, or one of the two values below.
pub const FLATTEN_PORT: u16 = u16::MAX;
/// The first layer durably has all that a tenant can read.
pub const FLATTENED: u64 = u64::MAX;
pub const FLATTEN_FAILED: u64 = u64::MAX - 1;

/// One record of the disk's journal, which the tender keeps across generations and does not
/// interpret.
pub type RecordWords = [u64; 2];

/// What a disk's command asks of the tender. The *scratch* is [`DiskPage::scratch`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Op {
    /// No host call: only the reply.
    Reply = OP_ALIVE + 1,
    /// Reads from the disk into the request's writable bytes.
    Read,
    /// Writes the request's readable bytes to the disk.
    Write,
    Flush,
    /// Deallocates a range, which then reads as zeros. On a raw block device it does so only with
    /// [`MUST_READ_AS_ZEROS`].
    Punch,
    /// Zeroes a range and keeps it allocated.
    Zero,
    /// Writes zeros, for hosts that support neither `Punch` nor `Zero`.
    Fill,
    /// Reads from the disk into the scratch, at `start`.
    ReadToScratch,
    /// Writes from the scratch, at `start`, to the disk.
    WriteFromScratch,
    /// As `WriteFromScratch`, and the bytes are durable once the call has succeeded.
    WriteDurably,
    /// Copies the request's readable bytes into the scratch, at `offset`.
    CopyToScratch,
    /// Copies from the scratch, at `offset`, into the request's writable bytes.
    CopyFromScratch,
    /// Zeroes some of the request's writable bytes.
    ZeroBuffer,
    /// Waits until [`DiskPage::wakes`] differs from the call's `start`, as with a futex.
    Wait,
    /// Sets the journal's record number `resource` to [`Call::record`].
    SetRecord,
    /// In an image job: sets the disk's length to `offset`.
    SetLength,
    /// Finds the next data at or after `offset`, and returns its offset in the outcome. Outside an image job
    /// it is only for backing files.
    SkipHole,
    /// In an image job: outputs bytes of the scratch as the volume's content at `offset`.
    Export,
    /// In an image job: derives a key from the passphrase, with the [`Argon2Parameters`] in the scratch at `start`,
    /// and stores it as the key of the layer `resource`. Argon2 needs far more memory than a component has.
    Argon2,
}

/// The parameters of an [`Op::Argon2`] call.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Argon2Parameters {
    /// Nonzero for Argon2id, and zero for Argon2i.
    pub is_hybrid: u32,
    pub passes: u32,
    pub memory_kib: u32,
    pub lanes: u32,
    pub key_bytes: u32,
    pub salt_bytes: u32,
    pub salt: [u8; 64],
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

/// The format of a layer's file.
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

/// What a generation is started for. Every kind but `Serve` is an image job: the component gets one
/// request, with no buffers, and completes it with an error message or with the layers filled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr)]
#[repr(u8)]
pub enum ImageJobKind {
    Serve,
    /// Checks and unlocks every layer, and then does what `Tidy` does.
    Open,
    /// Checks the first layer and, unless it is read-only, frees what has leaked and grows it.
    Tidy,
    /// Does what `Open` does, and then decompresses every compressed cluster.
    Verify,
    /// Does what `Open` does, and then outputs, in order, every range that is not known to be zeros.
    Export,
    /// Grows the first layer of an image that is being served. It checks no table, so it is quick.
    Grow,
    /// As `Open`, but frees nothing, so it needs no room on the disk.
    Check,
    /// As `Grow`, but while requests are in flight. It changes nothing if a table would have to
    /// move.
    Extend,
    /// As `Open`, for an image that another backend is writing. It reads only the first layer's header and keys.
    Attach,
    /// Takes up an image that another backend has checked, and may have written. It checks no table.
    Acquire,
    /// Commits the pending entries and frees the pool, so that another backend can take the image up. It checks no
    /// table.
    Release,
}

impl ImageJobKind {
    /// Whether the job derives the layers' keys. If not, they keep the keys that an earlier job
    /// found.
    pub fn unlocks(self) -> bool {
        !matches!(self, Self::Tidy | Self::Grow | Self::Extend | Self::Acquire | Self::Release)
    }

    /// Whether the job goes on from where the generations that served the image have got to.
    pub fn resumes(self) -> bool {
        matches!(self, Self::Grow | Self::Extend | Self::Release)
    }
}

/// Random bytes that stay the same until the host boots again.
pub type BootId = [u8; 8];

/// The [`crate::Settings`] of a disk.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DiskSettings {
    /// In an image job, the size to grow to, or zero.
    pub bytes: u64,
    pub block_bytes: u32,
    pub read_only: u32,
    pub serial: [u8; SERIAL_BYTES],
    /// The offset and length of each call on the first layer must be multiples of this.
    pub alignment: u32,
    /// The length of the passphrase, which is at the start of the scratch.
    pub passphrase_bytes: u32,
    /// The number of layers. Zero for a raw disk, which needs no [`DiskPage`].
    pub layers: u8,
    pub kind: u8,
    pub boot: BootId,
    /// In an image job: the files are still arriving from a backup of a sound image, so only their headers are read.
    pub is_arriving: u8,
    /// In an image job: the first layer has been flattened, so a backing file that its header names is to be forgotten.
    pub is_flat: u8,
}

/// One file of a disk. Its index among the layers is its resource number in a call. The host fills
/// in `format` and `file_bytes`. An image job finds the rest, so that no later generation has a
/// header to read or a key to derive.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Layer {
    pub file_bytes: u64,
    /// The size that a tenant sees.
    pub bytes: u64,
    /// Where the L1 table or the encrypted payload is.
    pub start: u64,
    pub refcount_table: u64,
    /// The clusters from here up to `cluster_limit` are free, and zeros.
    pub first_free_cluster: u64,
    pub cluster_limit: u64,
    /// The space, in a file with internal snapshots, bitmaps or compressed clusters, that no write
    /// can reuse.
    pub retained_bytes: u64,
    /// Nonzero for qcow2 with extended L2 entries.
    pub has_subclusters: u8,
    /// The cipher's sectors have `SECTOR_BYTES << sector_order` bytes.
    pub sector_order: u8,
    pub format: u8,
    pub version: u8,
    pub cluster_bits: u8,
    pub refcount_order: u8,
    pub compression: u8,
    /// The length of the key, or zero if the layer is not encrypted.
    pub key_bytes: u8,
}

/// A layer's encryption key.
pub type Key = [AtomicU64; MAX_KEY_BYTES / 8];

/// One layer's description and key. The key is not part of [`Layer`], so that copying a layer never copies a key.
#[derive(FromBytes)]
#[repr(C)]
struct LayerWords {
    layer: [AtomicU64; 8],
    key: Key,
}

/// The description and key of each layer, in shared memory.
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

    /// Copies every layer's key from `other`, one word at a time, so that no key passes through the caller's stack.
    pub fn copy_keys_from(&self, other: &Self) {
        for (ours, theirs) in self.0.iter().zip(&other.0) {
            for (to, from) in ours.key.iter().zip(&theirs.key) {
                to.store(from.load(Relaxed), Relaxed);
            }
        }
    }
}

/// A disk's part of the window.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct DiskPage {
    pub scratch: [AtomicU64; SCRATCH_BYTES / 8],
    /// The component increments this when a request in [`Op::Wait`] may be able to go on.
    pub wakes: Line,
    /// Incremented with each new `error_message`.
    pub error_count: Line,
    /// What is wrong with the image, as text up to the first zero byte.
    pub error_message: [AtomicU64; 32],
    pub layers: Layers,
    /// A copy of the journal as it was when the generation was configured.
    pub journal: [[AtomicU64; 2]; JOURNAL_RECORDS],
}

pub const SCRATCH_IN_WINDOW: usize = PAGE_OFFSET + offset_of!(DiskPage, scratch);
pub const LAYERS_IN_WINDOW: usize = PAGE_OFFSET + offset_of!(DiskPage, layers);

#[allow(unsafe_code)]
// SAFETY: it is built from atomic integers alone.
unsafe impl AllAtomic for DiskPage {}

impl Page for DiskPage {
    const SERVICE: &'static str = SERVICE;

    /// The passphrase and the layers, which hold the keys. The component copies these secrets only to its stack.
    const SECRETS: &'static [Range<usize>] = &[
        SCRATCH_IN_WINDOW..SCRATCH_IN_WINDOW + MAX_PASSPHRASE_BYTES,
        LAYERS_IN_WINDOW..LAYERS_IN_WINDOW + size_of::<Layers>(),
    ];
}
