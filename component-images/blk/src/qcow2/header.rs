//! The first cluster: the header, its extensions, and the backing file's name.

use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;
use core::mem::offset_of;

use bulkhead_abi::blk::{Format, Op};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{refcounts, span_bits};
use crate::error::{Error, Result, ensure};
use crate::host::Host;

const MAGIC: [u8; 4] = *b"QFI\xfb";
const VERSION_2_BYTES: usize = 72;
pub const ZSTD: u8 = 1;
const LUKS: u32 = 2;

// Incompatible features.
const DIRTY: u64 = 1;
const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const OTHER_COMPRESSION: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;
/// Bulkhead's own: the [log](super::log) may have entries. It is the bit that the specification will assign last.
const PENDING: u64 = 1 << 63;
/// An autoclear feature. Without it, the bitmaps extension is void.
const BITMAPS: u64 = 1;

// Extensions.
const BACKING_FORMAT: u32 = 0xe279_2aca;
const FEATURE_NAMES: u32 = 0x6803_f857;
const KEYS: u32 = 0x0537_be77;
const BITMAP_DIRECTORY: u32 = 0x2385_2875;

/// The log begins here, if the header leaves it room, and ends with the cluster or at `MAX_LOG_END`.
pub const LOG_AT: usize = 4096;
const MAX_LOG_END: usize = 128 << 10;

// QEMU's limits.
pub const MAX_L1_ENTRIES: u64 = 4 << 20;
pub const MAX_REFCOUNT_TABLE_BYTES: u64 = 8 << 20;
const MAX_NAME_BYTES: u32 = 1023;
const MAX_SNAPSHOTS: u32 = 65536;
const MAX_BITMAPS: u32 = 65535;
/// With extended L2 entries, a subcluster has at least one sector.
const LEAST_EXTENDED_CLUSTER_BITS: u8 = 14;

/// The header's fields that change when an image grows. They lie in one sector, so they change
/// atomically.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Shape {
    pub bytes: U64,
    encryption: U32,
    pub l1_entries: U32,
    pub l1_table: U64,
    pub refcount_table: U64,
    pub refcount_clusters: U32,
}

/// The fixed part of the header, as it is in the file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fields {
    magic: [u8; 4],
    pub version: U32,
    name_offset: U64,
    name_bytes: U32,
    cluster_bits: U32,
    pub shape: Shape,
    pub snapshots: U32,
    pub snapshot_table: U64,
    incompatible: U64,
    _compatible: U64,
    autoclear: U64,
    refcount_order: U32,
    len: U32,
    pub compression: u8,
    _padding: [u8; 7],
}

/// The bitmaps extension, as it is in the file.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct BitmapDirectory {
    pub bitmaps: U32,
    _reserved: U32,
    pub bytes: U64,
    pub offset: U64,
}

/// What the host has granted beneath a layer, which its header must agree with.
#[derive(Clone, Copy)]
pub enum Beneath {
    Nothing,
    File(Format),
    /// The layer has been flattened, and its header may still name a file.
    Forgotten,
}

/// Whether the image that begins with these bytes names a backing file.
pub fn names_backing(start: &[u8]) -> bool {
    Fields::read_from_prefix(start).is_ok_and(|(fields, _)| fields.name_offset != 0)
}

/// A header that has been read and checked.
pub struct Header {
    pub fields: Fields,
    pub cluster_bits: u8,
    pub refcount_order: u8,
    /// The offset and the length of the LUKS header, if the image is encrypted.
    pub keys: Option<(u64, u64)>,
    pub bitmaps: Option<BitmapDirectory>,
    /// The length of the log, if that may have entries.
    pub log_bytes: Option<usize>,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

impl Header {
    /// Reads and checks a layer's header.
    pub async fn read(
        host: &Host,
        layer: usize,
        beneath: Beneath,
        is_writable: bool,
    ) -> Result<Self> {
        let mut fields = Fields::new_zeroed();
        fields.as_mut_bytes().copy_from_slice(&host.read(layer, 0, size_of::<Fields>()).await?);
        ensure(fields.magic == MAGIC, Error::NotOfFormat(Format::Qcow2))?;
        let len = match fields.version.get() {
            2 => VERSION_2_BYTES,
            3 => fields.len.get() as usize,
            other => return Err(Error::Unknown("qcow version", other.to_string())),
        };
        ensure(fields.version == 2 || len >= 104, Error::Damaged("its header is too short"))?;
        fields.as_mut_bytes().iter_mut().skip(len).for_each(|byte| *byte = 0);
        let order = if fields.version == 2 { 4 } else { fields.refcount_order.get() };
        let is_sound = (9..=21).contains(&fields.cluster_bits.get()) && order <= 6;
        ensure(is_sound, Error::Damaged("its clusters or its refcounts have an impossible size"))?;
        let cluster_bits = fields.cluster_bits.get() as u8;
        let cluster = host.read(layer, 0, 1 << cluster_bits).await?;

        let (name, before_name) = match fields.name_offset.get() as usize {
            0 => (Some(&[][..]), Some(&cluster[..])),
            at => (
                cluster.get(at..).and_then(|rest| rest.get(..fields.name_bytes.get() as usize)),
                cluster.get(..at),
            ),
        };
        let name = name.filter(|_| fields.name_offset == 0 || fields.name_bytes <= MAX_NAME_BYTES);
        let extensions = before_name.and_then(|bytes| extensions(bytes.get(len..)?));
        let (name, extensions) =
            name.zip(extensions).ok_or(Error::Damaged("its header outgrows its cluster"))?;
        let extension = |kind| extensions.iter().find(|found| found.0 == kind).map(|found| found.1);

        fields.check_features(extension(FEATURE_NAMES).unwrap_or_default(), is_writable)?;
        fields.check_sizes()?;
        match (beneath, extension(BACKING_FORMAT).map(text)) {
            (Beneath::Nothing, _) => ensure(name.is_empty(), Error::NotGranted(text(name)))?,
            (Beneath::File(_), _) if name.is_empty() => return Err(Error::NoBacking),
            (Beneath::File(granted), Some(named)) => {
                ensure(named.parse() == Ok(granted), Error::BackingFormat(named, granted))?
            }
            (Beneath::File(_), None) | (Beneath::Forgotten, _) => {}
        }
        let keys =
            match (fields.shape.encryption.get(), extension(KEYS).map(<[U64; 2]>::read_from_bytes))
            {
                (0, _) => None,
                (LUKS, Some(Ok([offset, len]))) => Some((offset.get(), len.get())),
                (LUKS, _) => return Err(Error::Damaged("it has no LUKS header")),
                _ => return Err(Error::Unsupported("qcow's own AES encryption")),
            };
        let bitmaps = match extension(BITMAP_DIRECTORY).map(BitmapDirectory::read_from_bytes) {
            _ if fields.autoclear & BITMAPS == 0 => None,
            None => None,
            Some(Ok(directory)) if directory.bitmaps <= MAX_BITMAPS => Some(directory),
            Some(_) => return Err(Error::Damaged("its bitmaps extension is malformed")),
        };
        let (log_bytes, has_log) = find_log(&cluster);
        ensure(
            has_log || fields.incompatible & PENDING == 0,
            Error::Unknown("feature", "63".into()),
        )?;
        let log_bytes = has_log.then_some(log_bytes);
        Ok(Self { fields, cluster_bits, refcount_order: order as u8, keys, bitmaps, log_bytes })
    }

    /// Whether a writer with lazy refcounts ended before it had written them.
    pub fn is_dirty(&self) -> bool {
        self.fields.incompatible & DIRTY != 0
    }

    /// Removes the backing file's name from the first layer, if it has one.
    pub async fn forget_backing(&mut self, host: &Host) -> Result<()> {
        if self.fields.name_offset != 0 {
            (self.fields.name_offset, self.fields.name_bytes) = (0.into(), 0.into());
            let name = offset_of!(Fields, name_offset)..offset_of!(Fields, cluster_bits);
            host.write(Op::WriteDurably, name.start as u64, &self.fields.as_bytes()[name]).await?;
        }
        Ok(())
    }

    /// Records in the first layer that its log is empty.
    pub async fn close_log(&mut self, host: &Host) -> Result<()> {
        self.fields.incompatible &= !PENDING;
        flag_log(host, false).await
    }

    /// Records in the first layer that its refcounts are right. They must be durable.
    pub async fn mark_clean(&mut self, host: &Host) -> Result<()> {
        let features = &mut self.fields.incompatible;
        features.set(features.get() & !DIRTY);
        Ok(host
            .write(Op::WriteDurably, offset_of!(Fields, incompatible) as u64, features.as_bytes())
            .await?)
    }
}

/// From the first [`LOG_AT`] bytes of an image, finds the length that its log can have, and whether that may have
/// entries. An image with subclusters has no log, since it copies little at a time.
pub fn find_log(start: &[u8]) -> (usize, bool) {
    let (fields, _) = Fields::read_from_prefix(start).expect("a cluster is longer than the fields");
    // The eight bytes are the marker that ends the extensions.
    let extensions_end = start.get(fields.len.get() as usize..).and_then(extensions).map(|found| {
        let lengths = found.iter().map(|(_, content)| 8 + content.len().next_multiple_of(8));
        fields.len.get() as usize + lengths.sum::<usize>() + 8
    });
    let name_end = fields.name_offset.get().saturating_add(fields.name_bytes.into());
    let has_room = extensions_end.is_some_and(|end| end <= LOG_AT) && name_end <= LOG_AT as u64;
    let end = MAX_LOG_END.min(1 << fields.cluster_bits.get());
    if fields.version == 3 && has_room && end > LOG_AT && !fields.has_subclusters() {
        (end - LOG_AT, fields.incompatible & PENDING != 0)
    } else {
        (0, false)
    }
}

/// Sets or clears the feature bit which says that the first layer's log may have entries.
pub async fn flag_log(host: &Host, is_set: bool) -> Result<()> {
    // No other feature that Bulkhead accepts is in this byte.
    let [byte, ..] = if is_set { PENDING } else { 0 }.to_be_bytes();
    Ok(host.write(Op::WriteFromScratch, offset_of!(Fields, incompatible) as u64, &[byte]).await?)
}

fn extensions(mut rest: &[u8]) -> Option<Vec<(u32, &[u8])>> {
    let mut found = Vec::new();
    while let Ok(([kind, len], after)) = <[U32; 2]>::read_from_prefix(rest)
        && kind != 0
    {
        found.push((kind.get(), after.get(..len.get() as usize)?));
        rest = after.get((len.get() as usize).next_multiple_of(8)..).unwrap_or_default();
    }
    Some(found)
}

impl Fields {
    pub fn has_subclusters(&self) -> bool {
        self.incompatible & EXTENDED_L2 != 0
    }

    /// How many bytes one L2 table maps.
    pub fn span(&self) -> u64 {
        1 << span_bits(self.cluster_bits.get() as u8, self.has_subclusters())
    }

    fn check_features(&self, names: &[u8], is_writable: bool) -> Result<()> {
        let features = self.incompatible.get();
        let name = |kind: u8, bits: u64| {
            let bit = bits.trailing_zeros() as u8;
            let entry = names.chunks_exact(48).find(|entry| entry[..2] == [kind, bit]);
            Error::Unknown("feature", entry.map_or(bit.to_string(), |entry| text(&entry[2..])))
        };
        ensure(features & EXTERNAL_DATA == 0, Error::Unsupported("an external data file"))?;

        ensure(features & CORRUPT == 0, Error::NeedsRepair("it is marked as corrupt"))?;
        let unknown = features & !(DIRTY | OTHER_COMPRESSION | EXTENDED_L2 | PENDING);
        ensure(unknown == 0, name(0, unknown))?;
        ensure(
            self.compression <= ZSTD,
            Error::Unknown("compression", self.compression.to_string()),
        )?;
        let unknown = self.autoclear.get() & !BITMAPS;
        ensure(!is_writable || unknown == 0, name(2, unknown))
    }

    fn check_sizes(&self) -> Result<()> {
        let shape = &self.shape;
        let bits = self.cluster_bits.get() as u8;
        let fits = !self.has_subclusters() || bits >= LEAST_EXTENDED_CLUSTER_BITS;
        ensure(fits, Error::Damaged("its clusters are too small for extended L2 entries"))?;
        let needed = shape.bytes.get().div_ceil(self.span());
        let fits = (needed..=MAX_L1_ENTRIES).contains(&shape.l1_entries.into());
        ensure(fits, Error::Damaged("its L1 table does not fit its size"))?;
        let table_bytes = u64::from(shape.refcount_clusters) << bits;
        let fits = (1..=MAX_REFCOUNT_TABLE_BYTES).contains(&table_bytes);
        ensure(fits, Error::Damaged("its refcount table has an impossible size"))?;
        ensure(self.snapshots <= MAX_SNAPSHOTS, Error::Damaged("it has too many snapshots"))
    }
}

/// The entry of the table of names for an incompatible feature. QEMU prints the name as it refuses the image.
fn feature_name(feature: u64, name: &str) -> Vec<u8> {
    let mut entry = [&[0, feature.trailing_zeros() as u8], name.as_bytes()].concat();
    entry.resize(48, 0);
    entry
}

/// Makes an empty image with clusters of 64 KiB and a size of zero, for an image job to grow. `keys` is the LUKS
/// header, if the image is to be encrypted.
pub fn create(backing: Option<(&str, Format)>, keys: Option<&[u8]>) -> Vec<u8> {
    const BITS: u32 = 16;
    const ORDER: u8 = 4;
    let [table, block, keys_at] = [1, 2, 3].map(|cluster: u64| cluster << BITS);
    let mut extensions = Vec::new();
    let mut extend = |kind: u32, content: &[u8]| {
        extensions
            .extend([[kind, content.len() as u32].map(U32::new).as_bytes(), content].concat());
        extensions.resize(extensions.len().next_multiple_of(8), 0);
    };
    if let Some((_, format)) = backing {
        extend(BACKING_FORMAT, format.to_string().as_bytes());
    }
    keys.iter()
        .for_each(|keys| extend(KEYS, [keys_at, keys.len() as u64].map(U64::new).as_bytes()));
    extend(FEATURE_NAMES, &feature_name(PENDING, "pending writes; serve it with Bulkhead"));
    extend(0, &[]);

    let (mut fields, name) = (Fields::new_zeroed(), backing.map_or("", |(name, _)| name));
    fields.magic = MAGIC;
    [fields.version, fields.cluster_bits, fields.refcount_order, fields.len] =
        [3, BITS, ORDER.into(), size_of::<Fields>() as u32].map(U32::new);
    (fields.shape.refcount_table, fields.shape.refcount_clusters) = (table.into(), 1.into());
    fields.shape.encryption.set(keys.map_or(0, |_| LUKS));
    fields.name_offset.set(backing.map_or(0, |_| size_of::<Fields>() + extensions.len()) as u64);
    fields.name_bytes.set(name.len() as u32);

    let mut image = [fields.as_bytes(), &extensions, name.as_bytes()].concat();
    image.resize(table as usize, 0);
    image.extend(block.to_be_bytes());
    image.resize(keys_at as usize, 0);
    image.extend(keys.unwrap_or_default());
    image.extend(vec![0; image.len().wrapping_neg() % (1 << BITS)]);
    for cluster in 0..image.len() >> BITS {
        refcounts::set(&mut image[block as usize..], ORDER, cluster, 1);
    }
    image
}
