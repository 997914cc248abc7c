//! A tenant's memory, as its frontend described it.

use std::io;
use std::rc::Rc;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, PAGE_BYTES, Sharing};
use bulkhead_host::truncation::{self, GuardedMapping};
use rustix::fs::{FileType, fstat, fstatfs};
use serde::{Deserialize, Serialize};
use vm_memory::{ByteValued, VolatileMemory, VolatileSlice};

/// Why a frontend's memory table is refused.
#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    #[error("a memory region is empty or lies outside its file")]
    OutsideFile,
    #[error("two memory regions overlap")]
    Overlap,
    #[error("cannot map a memory region")]
    Map(#[from] io::Error),
}

/// One region of a frontend's memory table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RegionSpec {
    pub guest_address: u64,
    pub len: u64,
    /// Where the frontend has the region mapped in its own process. It gives the rings' addresses in those
    /// terms.
    pub frontend_address: u64,
    pub offset: u64,
    pub file: Fd,
}

impl RegionSpec {
    /// A part of a file that is not a tenant's memory. An address is then an offset in that part.
    pub fn of_file(file: Fd, offset: u64, len: u64) -> Self {
        Self { guest_address: 0, len, frontend_address: 0, offset, file }
    }

    /// Whether the two are equal apart from their descriptors.
    pub fn is_alike(&self, other: &Self) -> bool {
        *self == Self { file: self.file.clone(), ..other.clone() }
    }
}

struct Region {
    spec: RegionSpec,
    mapping: GuardedMapping,
    /// The bytes of the mapping before the region. A mapping starts on a page of the file, which may be a
    /// huge one, and the region need not.
    lead: usize,
    inode: u64,
}

impl Region {
    fn map(spec: &RegionSpec) -> Result<Self, MemoryError> {
        let stat = fstat(&spec.file).map_err(io::Error::from)?;
        let filesystem = fstatfs(&spec.file).map_err(io::Error::from)?;
        let end = spec.offset.checked_add(spec.len).filter(|&end| end <= stat.st_size as u64);
        let wraps = spec.guest_address.max(spec.frontend_address).checked_add(spec.len).is_none();
        if end.is_none()
            || wraps
            || spec.len == 0
            || !FileType::from_raw_mode(stat.st_mode).is_file()
        {
            return Err(MemoryError::OutsideFile);
        }
        let page_bytes = if filesystem.f_type == libc::HUGETLBFS_MAGIC {
            filesystem.f_bsize as usize
        } else {
            PAGE_BYTES
        };
        let lead = spec.offset as usize % page_bytes;
        let len = (lead + spec.len as usize).next_multiple_of(page_bytes);
        let mapping = memory::map(&spec.file, spec.offset - lead as u64, len, Sharing::Shared)?;
        Ok(Self {
            spec: spec.clone(),
            mapping: GuardedMapping::new(mapping, page_bytes)?,
            lead,
            inode: stat.st_ino,
        })
    }

    /// As much of `len` bytes from `offset` as lies in the region, which has this index in its table.
    #[inline]
    fn span(&self, index: usize, offset: u64, len: u32) -> Option<Span> {
        let room = self.spec.len.checked_sub(offset).filter(|&room| room > 0)?;
        Some(Span {
            offset: self.lead + offset as usize,
            region: index as u32,
            len: room.min(len.into()) as u32,
        })
    }
}

/// A range that has been checked to lie in one region. It is valid only for the [`TenantMemory`] that made
/// it.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    offset: usize,
    region: u32,
    pub len: u32,
}

impl Span {
    /// The part from `start`, at most `len` long.
    #[inline]
    pub fn part(self, start: u32, len: u32) -> Self {
        let start = start.min(self.len);
        Self { offset: self.offset + start as usize, len: len.min(self.len - start), ..self }
    }
}

/// The mapped regions of one memory table. It is immutable: a new table makes a new value, and requests in
/// flight keep the old one mapped.
#[derive(Default)]
pub struct TenantMemory {
    /// In the order of their guest addresses.
    regions: Vec<Rc<Region>>,
}

impl TenantMemory {
    /// Maps a file of the tender's own buffers. An address is then an offset in the file.
    pub fn of_file(file: Fd, len: u64) -> Result<Self, MemoryError> {
        Self::default().changed_to(&[RegionSpec::of_file(file, 0, len)])
    }

    pub fn matches(&self, specs: &[RegionSpec]) -> bool {
        self.regions.iter().map(|region| &region.spec).eq(specs)
    }

    /// The memory for a new table, which must be in the order of guest addresses. It reuses the mappings of the
    /// regions that stay.
    pub fn changed_to(&self, specs: &[RegionSpec]) -> Result<Self, MemoryError> {
        let mut regions = Vec::new();
        let mut end = 0;
        for spec in specs {
            let known = self.locate(spec.guest_address).map(|index| &self.regions[index]);
            regions.push(match known.filter(|region| region.spec == *spec) {
                Some(region) => Rc::clone(region),
                None => Rc::new(Region::map(spec)?),
            });
            if spec.guest_address < end {
                return Err(MemoryError::Overlap);
            }
            end = spec.guest_address + spec.len;
        }
        Ok(Self { regions })
    }

    #[inline]
    pub fn was_truncated(&self) -> bool {
        truncation::has_happened()
            && self.regions.iter().any(|region| region.mapping.was_truncated())
    }

    /// The index of the last region that begins at or before a guest-physical address.
    #[inline]
    fn locate(&self, address: u64) -> Option<usize> {
        self.regions.partition_point(|region| region.spec.guest_address <= address).checked_sub(1)
    }

    /// As much of a guest-physical range as lies in one region.
    #[inline]
    pub fn guest_span(&self, address: u64, len: u32) -> Option<Span> {
        let index = self.locate(address)?;
        let region = &self.regions[index];
        region.span(index, address - region.spec.guest_address, len)
    }

    /// The span of a ring. None unless it is aligned and lies in one region.
    pub fn ring_span(&self, frontend_address: u64, len: u32, alignment: usize) -> Option<Span> {
        let span = self.regions.iter().enumerate().find_map(|(index, region)| {
            region.span(index, frontend_address.wrapping_sub(region.spec.frontend_address), len)
        })?;
        (span.len == len && span.offset.is_multiple_of(alignment)).then_some(span)
    }

    /// The inode and the file offset of a span, which stay the same when a frontend reconnects.
    pub fn origin(&self, span: Span) -> [u64; 2] {
        let region = &self.regions[span.region as usize];
        [region.inode, region.spec.offset + (span.offset - region.lead) as u64]
    }

    pub fn guest_address(&self, span: Span) -> u64 {
        let region = &self.regions[span.region as usize];
        region.spec.guest_address + (span.offset - region.lead) as u64
    }

    #[inline]
    pub fn slice(&self, span: Span) -> VolatileSlice<'_> {
        let mapping = self.regions[span.region as usize].mapping.mapping();
        mapping.get_slice(span.offset, span.len as usize).expect("a span lies in its region")
    }

    /// Reads a value from the start of a span. None if the span is too short.
    #[inline]
    pub fn load<T: ByteValued>(&self, span: Span) -> Option<T> {
        self.slice(span).get_ref(0).ok().map(|place| place.load())
    }

    /// Reads a value from a guest-physical address. The value may straddle two regions.
    #[inline]
    pub fn load_at<T: ByteValued>(&self, address: u64) -> Option<T> {
        self.load(self.guest_span(address, size_of::<T>() as u32)?).or_else(|| {
            let mut value = T::zeroed();
            self.read(address, value.as_mut_slice()).map(|()| value)
        })
    }

    fn read(&self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        while !bytes.is_empty() {
            let copied = self.slice(self.guest_span(address, bytes.len() as u32)?).copy_to(bytes);
            address += copied as u64;
            bytes = &mut bytes[copied..];
        }
        Some(())
    }
}
