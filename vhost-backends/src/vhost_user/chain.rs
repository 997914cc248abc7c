//! Descriptor chains. Each descriptor is read once, so a tenant gains nothing by rewriting it.

use std::rc::Rc;

use smallvec::{SmallVec, smallvec};
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, transmute};

use super::dirty_log::DirtyLog;
use super::memory::{Span, TenantMemory};

pub const DESCRIPTOR_BYTES: u32 = 16;

/// The most buffers that one vectored host call takes.
const MAX_SPANS: usize = 1024;

/// Which part of a chain: the buffers that the device reads, or those that it writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Readable,
    Writable,
}

/// The ways in which a tenant's descriptor chain can be malformed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ChainDefect {
    #[error("a descriptor chain does not end, or is too long")]
    Endless,
    #[error("a descriptor points beyond its table")]
    BeyondTable,
    #[error("an indirect table is misplaced, nested or of a broken length")]
    BadIndirect,
    #[error("a buffer lies outside the tenant's memory")]
    OutsideMemory,
    #[error("a readable buffer follows a writable one")]
    OutOfOrder,
    #[error("a descriptor chain has more than 1024 buffers or 4 GiB")]
    TooLarge,
}

/// A malformed chain, and where its failure can be reported.
pub struct BadChain {
    pub defect: ChainDefect,
    /// The chain's last byte, for a failure status. None if the chain has no end, or its last buffer is not
    /// writable.
    pub last_byte: Option<Span>,
}

#[derive(FromBytes)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

impl Descriptor {
    fn has(&self, flag: u32) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

#[derive(Default)]
struct BufferList {
    spans: SmallVec<[Span; 2]>,
    len: u32,
}

/// A chain as a readable and a writable run of bytes, however the tenant split them.
pub struct Chain {
    memory: Rc<TenantMemory>,
    runs: [BufferList; 2],
    pub descriptors: u32,
}

impl Chain {
    #[inline]
    pub fn empty(memory: &Rc<TenantMemory>) -> Self {
        Self { memory: Rc::clone(memory), runs: Default::default(), descriptors: 0 }
    }

    /// A chain of one buffer of the tender's own, such as a tap's slot.
    pub fn of(memory: &Rc<TenantMemory>, direction: Direction, span: Span) -> Self {
        let mut runs = <[BufferList; 2]>::default();
        runs[direction as usize] = BufferList { spans: smallvec![span], len: span.len };
        Self { memory: Rc::clone(memory), runs, descriptors: 1 }
    }

    /// Reads the chain that starts at `head`. A chain with more than `limit` descriptors is taken for a
    /// loop.
    #[inline(always)]
    pub fn walk(
        memory: &Rc<TenantMemory>,
        table: Span,
        head: u16,
        limit: u32,
    ) -> Result<Self, BadChain> {
        let broken = |defect| BadChain { defect, last_byte: None };
        let mut chain = Self::empty(memory);
        let mut indirect: Option<Descriptor> = None;
        let mut index = head;
        let mut defect = None;
        for _ in 0..limit {
            chain.descriptors += 1;
            let offset = u32::from(index) * DESCRIPTOR_BYTES;
            if offset >= indirect.as_ref().map_or(table.len, |table| table.len) {
                return Err(broken(ChainDefect::BeyondTable));
            }
            let descriptor = match &indirect {
                None => memory.load::<[u64; 2]>(table.part(offset, DESCRIPTOR_BYTES)),
                Some(table) => table
                    .address
                    .checked_add(offset.into())
                    .and_then(|address| memory.load_at(address)),
            };
            let descriptor: Descriptor =
                transmute!(descriptor.ok_or(broken(ChainDefect::BadIndirect))?);
            if descriptor.has(VRING_DESC_F_INDIRECT) {
                if indirect.is_some()
                    || descriptor.has(VRING_DESC_F_NEXT)
                    || !descriptor.len.is_multiple_of(DESCRIPTOR_BYTES)
                {
                    return Err(broken(ChainDefect::BadIndirect));
                }
                indirect = Some(descriptor);
                index = 0;
                continue;
            }
            // Walk on after a bad buffer, to find the chain's last byte, where the failure status is written.
            defect = defect.or_else(|| chain.append(&descriptor).err());
            if !descriptor.has(VRING_DESC_F_NEXT) {
                return defect.map_or(Ok(chain), |defect| {
                    Err(BadChain { defect, last_byte: last_byte(memory, &descriptor) })
                });
            }
            index = descriptor.next;
        }
        Err(broken(ChainDefect::Endless))
    }

    #[inline(always)]
    fn append(&mut self, descriptor: &Descriptor) -> Result<(), ChainDefect> {
        let [readable, writable] = &mut self.runs;
        let run = if descriptor.has(VRING_DESC_F_WRITE) {
            writable
        } else if writable.len == 0 {
            readable
        } else {
            return Err(ChainDefect::OutOfOrder);
        };
        run.len = run.len.checked_add(descriptor.len).ok_or(ChainDefect::TooLarge)?;
        let (mut address, mut left) = (descriptor.address, descriptor.len);
        while left > 0 {
            let span = self.memory.guest_span(address, left).ok_or(ChainDefect::OutsideMemory)?;
            if run.spans.len() == MAX_SPANS {
                return Err(ChainDefect::TooLarge);
            }
            run.spans.push(span);
            address += u64::from(span.len);
            left -= span.len;
        }
        Ok(())
    }

    #[inline]
    pub fn len(&self, direction: Direction) -> u32 {
        self.runs[direction as usize].len
    }

    /// Whether some of the tenant's memory has vanished, and now reads as zeros.
    #[inline]
    pub fn was_truncated(&self) -> bool {
        self.memory.was_truncated()
    }

    /// The slices of memory that hold `len` bytes from `start` of the readable or the writable bytes. Any part
    /// of the range beyond their end is left out.
    #[inline]
    pub fn slices(
        &self,
        direction: Direction,
        mut start: u32,
        mut len: u32,
    ) -> impl Iterator<Item = VolatileSlice<'_>> {
        self.runs[direction as usize].spans.iter().filter_map(move |span| {
            let part = span.part(start, len);
            start = start.saturating_sub(span.len);
            len -= part.len;
            (part.len > 0).then(|| self.memory.slice(part))
        })
    }

    #[inline]
    pub fn read(&self, start: u32, mut bytes: &mut [u8]) {
        for slice in self.slices(Direction::Readable, start, bytes.len() as u32) {
            let copied = slice.copy_to(bytes);
            bytes = &mut bytes[copied..];
        }
    }

    /// Marks all of the writable bytes, since a host call may have written to any of them.
    pub(super) fn mark_written(&self, log: &DirtyLog) {
        for &span in &self.runs[Direction::Writable as usize].spans {
            log.mark_span(&self.memory, span);
        }
    }

    /// Writes zeros to a range of the writable bytes.
    pub fn clear(&self, start: u32, len: u32) {
        static ZEROS: [u8; 64 << 10] = [0; _];
        for done in (0..len).step_by(ZEROS.len()) {
            self.write(start + done, &ZEROS[..ZEROS.len().min((len - done) as usize)]);
        }
    }

    #[inline]
    pub fn write(&self, start: u32, mut bytes: &[u8]) {
        for slice in self.slices(Direction::Writable, start, bytes.len() as u32) {
            slice.copy_from(bytes);
            bytes = &bytes[slice.len()..];
        }
    }
}

fn last_byte(memory: &TenantMemory, last: &Descriptor) -> Option<Span> {
    let address = last.address.checked_add(last.len.checked_sub(1)?.into())?;
    memory.guest_span(address, 1).filter(|_| last.has(VRING_DESC_F_WRITE))
}
