//! A disk client built on `blkio`, a vhost-user frontend and virtio driver that shares no code with Bulkhead.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::path::Path;
use std::time::Duration;

use blkio::{Blkio, Blkioq, Errno, MemoryRegion, ReqFlags};

pub const BLOCK_BYTES: usize = 4096;

/// A kind of disk request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    Flush,
    Zero,
    Discard,
}

/// A connected disk client. Each request in flight has a slot, and each slot a buffer.
pub struct DiskClient {
    queues: Vec<Blkioq>,
    pub blkio: Blkio,
    buffers: MemoryRegion,
    ballast: Vec<MemoryRegion>,
    slot_bytes: usize,
    busy: Vec<bool>,
    next_queue: usize,
}

impl DiskClient {
    pub fn connect(socket: &Path, queues: i32, slots: usize, slot_bytes: usize) -> Self {
        let mut blkio = Blkio::new("virtio-blk-vhost-user").unwrap();
        blkio.set_str("path", socket.to_str().unwrap()).unwrap();
        blkio.connect().unwrap();
        blkio.set_i32("num-queues", queues).unwrap();
        // A request takes three descriptors.
        blkio.set_i32("queue-size", 512).unwrap();
        let queues = blkio.start().unwrap().queues;
        let buffers = blkio.alloc_mem_region(slots * slot_bytes).unwrap();
        blkio.map_mem_region(&buffers).unwrap();
        Self {
            queues,
            blkio,
            buffers,
            ballast: Vec::new(),
            slot_bytes,
            busy: vec![false; slots],
            next_queue: 0,
        }
    }

    pub fn blocks(&self) -> usize {
        self.blkio.get_u64("capacity").unwrap() as usize / BLOCK_BYTES
    }

    pub fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.busy[slot]);
        // SAFETY: the slot lies in the region, and no request is using it.
        unsafe { std::slice::from_raw_parts_mut(self.address(slot), self.slot_bytes) }
    }

    fn address(&self, slot: usize) -> *mut u8 {
        (self.buffers.addr + slot * self.slot_bytes) as *mut u8
    }

    pub fn submit(&mut self, slot: usize, operation: Operation, block: usize, blocks: usize) {
        let (buffer, start, len) =
            (self.address(slot), (block * BLOCK_BYTES) as u64, blocks * BLOCK_BYTES);
        assert!(!std::mem::replace(&mut self.busy[slot], true) && len <= self.slot_bytes);
        let count = self.queues.len();
        let (queue, flags) = (&mut self.queues[slot % count], ReqFlags::empty());
        match operation {
            Operation::Read => queue.read(start, buffer, len, slot, flags),
            Operation::Write => queue.write(start, buffer, len, slot, flags),
            Operation::Flush => queue.flush(slot, flags),
            Operation::Zero => queue.write_zeroes(start, len as u64, slot, flags),
            Operation::Discard => queue.discard(start, len as u64, slot, flags),
        }
    }

    /// Waits on the next queue that has requests, and lists the slots that completed and whether
    /// they succeeded. Panics on a completion that nothing asked for.
    pub fn reap(&mut self, mut timeout: Duration, completed: &mut Vec<(usize, bool)>) {
        completed.clear();
        let count = self.queues.len();
        let is_busy =
            |queue: &usize| self.busy.iter().skip(*queue).step_by(count).any(|&busy| busy);
        let Some(queue) = (0..count).map(|turn| (self.next_queue + turn) % count).find(is_busy)
        else {
            return;
        };
        self.next_queue = queue + 1;
        let mut completions = [const { MaybeUninit::uninit() }; 128];
        let filled = match self.queues[queue].do_io(&mut completions, 1, Some(&mut timeout), None) {
            Err(error) if matches!(error.errno(), Errno::TIME | Errno::INTR) => 0,
            other => other.unwrap(),
        };
        for completion in &completions[..filled] {
            // SAFETY: `do_io` has initialized the first `filled` completions.
            let completion = unsafe { completion.assume_init_ref() };
            assert!(
                std::mem::take(&mut self.busy[completion.user_data]),
                "a request completed twice"
            );
            completed.push((completion.user_data, completion.ret == 0));
        }
    }

    /// Adds tenant memory that only `touch_ballast` uses.
    pub fn add_ballast(&mut self, bytes: usize) {
        let region = self.blkio.alloc_mem_region(bytes).unwrap();
        self.blkio.map_mem_region(&region).unwrap();
        self.ballast.push(region);
    }

    /// Makes the backend touch every page of the ballast. Nothing else may be in flight.
    pub fn touch_ballast(&mut self) {
        const CHUNK: usize = 4 << 20;
        let chunks = self
            .ballast
            .iter()
            .flat_map(|region| (region.addr..region.addr + region.len).step_by(CHUNK));
        let mut completed = Vec::new();
        for address in chunks.collect::<Vec<_>>() {
            self.busy[0] = true;
            self.queues[0].read(0, address as *mut u8, CHUNK, 0, ReqFlags::empty());
            self.reap(crate::TIMEOUT, &mut completed);
            assert_eq!(completed, [(0, true)]);
        }
    }
}

impl Drop for DiskClient {
    fn drop(&mut self) {
        for region in self.ballast.iter().chain([&self.buffers]) {
            self.blkio.unmap_mem_region(region);
            self.blkio.free_mem_region(region);
        }
    }
}
