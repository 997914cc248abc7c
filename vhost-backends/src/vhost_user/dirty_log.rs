//! The bitmap in which a migrating frontend learns of the pages that the backend has written.
//!
//! A page is marked after it is written, and before the tenant can know of the write. Only the I/O thread marks, so
//! no mark reaches a log once its replacement has been acknowledged.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use vm_memory::VolatileMemory;

use super::memory::{MemoryError, RegionSpec, Span, TenantMemory};

/// One bit stands for this many bytes of the tenant's memory, whatever the host's pages are.
const PAGE_BYTES: u64 = 4096;

/// A mapping of the frontend's log.
pub struct DirtyLog {
    spec: RegionSpec,
    /// Mapped like a tenant's memory, since the frontend can shrink this file too.
    bitmap: TenantMemory,
}

impl DirtyLog {
    pub fn map(spec: &RegionSpec) -> Result<Self, MemoryError> {
        let bitmap = TenantMemory::default().changed_to(std::slice::from_ref(spec))?;
        Ok(Self { spec: spec.clone(), bitmap })
    }

    pub fn is_of(&self, spec: &RegionSpec) -> bool {
        self.spec == *spec
    }

    pub fn mark_span(&self, memory: &TenantMemory, span: Span) {
        self.mark(memory.guest_address(span), span.len);
    }

    /// Marks the pages of a guest-physical range. Those that the log has no bit for are left out.
    #[cold]
    pub fn mark(&self, address: u64, len: u32) {
        let Some(to_last) = len.checked_sub(1) else { return };
        let first = address / PAGE_BYTES;
        let last = address.saturating_add(to_last.into()) / PAGE_BYTES;
        let bytes = (last / 8 - first / 8 + 1) as u32;
        let Some(span) = self.bitmap.guest_span(first / 8, bytes) else { return };
        let bitmap = self.bitmap.slice(span);
        for (index, lowest) in (first / 8 * 8..).step_by(8).take(bitmap.len()).enumerate() {
            let from_first = u8::MAX << first.saturating_sub(lowest);
            let to_last = u8::MAX >> (lowest + 7).saturating_sub(last);
            let byte = bitmap.get_atomic_ref::<AtomicU8>(index).expect("the byte is in the span");
            byte.fetch_or(from_first & to_last, SeqCst);
        }
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_host::memory;

    use super::*;

    #[test]
    fn exactly_the_pages_of_a_range_are_marked() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let file = memory::anonymous_file("log", 12).unwrap();
            let spec = RegionSpec::of_file(file.clone(), 4, 8);
            let address = random.u64(..80 * PAGE_BYTES);
            let len = random.u32(..30 * PAGE_BYTES as u32) >> random.u32(..18);
            let log = DirtyLog::map(&spec).unwrap();
            log.mark(address, len);
            log.mark(u64::MAX - 1, u32::MAX);
            let mut expected = [0; 12];
            let pages = (address..address + u64::from(len)).map(|byte| byte / PAGE_BYTES);
            for page in pages.filter(|&page| page < 64) {
                expected[4 + page as usize / 8] |= 1 << (page % 8);
            }
            assert_eq!(memory::read_whole(&file).unwrap(), expected, "{address:#x}, {len:#x}");
        }
    }
}
