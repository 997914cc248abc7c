//! The fields of a split virtqueue (virtio 1.2, section 2.7), and its ledger's words.

use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use bulkhead_recovery::Failpoint;
use bulkhead_recovery::ledger::Medium;
use vm_memory::{AtomicInteger, Bytes, VolatileMemory};

use super::chain::{Chain, DESCRIPTOR_BYTES};
use super::dirty_log::DirtyLog;
use super::ledger_file::LedgerFile;
use super::memory::{Span, TenantMemory};
use super::session::Geometry;
use crate::shared::state::SharedState;

const PLACED: &str = "the ring was placed";
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const AVAILABLE_ENTRY_BYTES: usize = 2;
const USED_ENTRY_BYTES: usize = 8;
/// The bytes of an available or a used ring beside its entries: the flags, the index and the event index.
const OVERHEAD_BYTES: u32 = 6;

/// Where a queue's three parts lie in the tenant's memory.
pub struct RingSpans {
    pub memory: Rc<TenantMemory>,
    pub descriptors: Span,
    available: Span,
    used: Span,
}

impl RingSpans {
    pub fn find(memory: &Rc<TenantMemory>, geometry: Geometry) -> Option<Self> {
        let size = u32::from(geometry.size);
        Some(Self {
            descriptors: memory.ring_span(geometry.descriptors, size * DESCRIPTOR_BYTES, 16)?,
            available: memory.ring_span(
                geometry.available,
                size * AVAILABLE_ENTRY_BYTES as u32 + OVERHEAD_BYTES,
                2,
            )?,
            used: memory.ring_span(
                geometry.used,
                size * USED_ENTRY_BYTES as u32 + OVERHEAD_BYTES,
                4,
            )?,
            memory: Rc::clone(memory),
        })
    }
}

/// Access to one ring in the tenant's memory, and to its ledger.
pub struct Vring {
    pub index: usize,
    pub size: u16,
    pub spans: RingSpans,
    pub ledger_file: Rc<LedgerFile>,
    pub shared: Rc<SharedState>,
    pub log: Option<RingLog>,
}

/// Where a ring's writes are marked while its tenant migrates.
pub struct RingLog {
    pub log: Rc<DirtyLog>,
    /// The guest address of the used ring. None if the frontend has not asked for that ring's writes.
    pub used_at: Option<u64>,
}

impl Vring {
    /// Whether any backend has completed a request in this ring since its driver made it.
    pub fn was_used(&self) -> bool {
        self.used_index() != 0 || self.used_entry(0) != (0, 0)
    }

    /// Marks the whole used ring. An earlier tender may have died between a write to it and the mark.
    pub fn mark_used_ring(&self) {
        self.mark_used(0, self.spans.used.len);
    }

    #[inline(always)]
    fn mark_used(&self, offset: usize, len: u32) {
        if let Some(RingLog { log, used_at: Some(address) }) = &self.log {
            log.mark(address.saturating_add(offset as u64), len);
        }
    }

    /// Marks a chain's buffers, if its tenant is migrating. It must follow the writes, and precede the completion.
    #[inline]
    pub fn mark_written(&self, chain: &Chain) {
        if let Some(RingLog { log, .. }) = &self.log {
            chain.mark_written(log);
        }
    }

    /// A nonzero number that tells this ring from those of other tenants, and from the same tenant's at
    /// another address.
    pub fn identity(&self) -> u64 {
        let [inode, offset] = self.spans.memory.origin(self.spans.used);
        (inode.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ offset ^ u64::from(self.size) << 48) | 1
    }

    pub fn available_flags(&self) -> u16 {
        self.load_available(FLAGS, Relaxed)
    }

    #[inline]
    pub fn available_entry(&self, position: u16) -> u16 {
        self.load_available(ENTRIES + AVAILABLE_ENTRY_BYTES * self.wrap(position), Relaxed)
    }

    pub fn used_event(&self) -> u16 {
        self.load_available(ENTRIES + AVAILABLE_ENTRY_BYTES * usize::from(self.size), Relaxed)
    }

    pub fn set_used_flags(&self, flags: u16) {
        self.store_used::<AtomicU16>(FLAGS, flags, Relaxed);
    }

    pub fn set_available_event(&self, position: u16) {
        self.store_used::<AtomicU16>(
            ENTRIES + USED_ENTRY_BYTES * usize::from(self.size),
            position,
            Relaxed,
        );
    }

    fn wrap(&self, position: u16) -> usize {
        usize::from(position & (self.size - 1))
    }

    #[inline(always)]
    fn load_available(&self, offset: usize, order: Ordering) -> u16 {
        let ring = self.spans.memory.slice(self.spans.available);
        ring.get_atomic_ref::<AtomicU16>(offset).expect(PLACED).load(order)
    }

    #[inline(always)]
    fn store_used<A: AtomicInteger>(&self, offset: usize, value: A::V, order: Ordering) {
        let ring = self.spans.memory.slice(self.spans.used);
        ring.get_atomic_ref::<A>(offset).expect(PLACED).store(value, order);
        self.mark_used(offset, size_of::<A>() as u32);
    }
}

impl Medium for Vring {
    #[inline]
    fn load(&self, word: usize) -> u64 {
        self.ledger_file.queue(self.index)[word].load(Acquire)
    }

    #[inline]
    fn store(&self, word: usize, value: u64) {
        self.ledger_file.queue(self.index)[word].store(value, Release);
    }

    fn available_index(&self) -> u16 {
        self.load_available(INDEX, Acquire)
    }

    fn used_index(&self) -> u16 {
        self.spans.memory.slice(self.spans.used).load(INDEX, Acquire).expect(PLACED)
    }

    fn used_entry(&self, position: u16) -> (u32, u32) {
        let ring = self.spans.memory.slice(self.spans.used);
        let entry = ENTRIES + USED_ENTRY_BYTES * self.wrap(position);
        let load = |offset| ring.load(offset, Acquire).expect(PLACED);
        (load(entry), load(entry + 4))
    }

    #[inline]
    fn write_used_entry(&self, position: u16, head: u16, written: u32) {
        let entry = ENTRIES + USED_ENTRY_BYTES * self.wrap(position);
        self.store_used::<AtomicU32>(entry, u32::from(head), Release);
        self.store_used::<AtomicU32>(entry + 4, written, Release);
    }

    #[inline]
    fn publish_used_index(&self, index: u16) {
        self.store_used::<AtomicU16>(INDEX, index, Release);
    }

    #[inline]
    fn reached(&self, failpoint: Failpoint) {
        self.shared.pass(failpoint);
    }
}
