//! A component's address space, the same under either isolation:
//!
//! ```text
//! base: image | guard | stack | guard | window
//! ```
//!
//! Nothing else is mapped. All but the window is one file, whose offsets are distances from `base`.

use std::io;
use std::ops::Range;

use bulkhead_host::memory::PAGE_BYTES;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

const STACK_BYTES: usize = 256 << 10;
const GUARD_BYTES: usize = 64 << 10;

/// The possible values of `base`: far from all that Linux maps for a process, and wide enough for
/// 30 random bits.
const BASES: Range<u64> = 0x2000_0000_0000..0x2400_0000_0000;

/// What a component may do with a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
    Execute,
}

/// A mapped range of the memory file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Region {
    pub range: Range<usize>,
    pub access: Access,
}

/// Where one boot of an image has its regions.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layout {
    pub base: u64,
    pub regions: Vec<Region>,
    pub memory_bytes: usize,
    pub entry: u64,
}

impl Layout {
    /// Places an image, given by its regions and its entry point, at a random base.
    pub fn draw(image: &[Region], entry: usize) -> io::Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::INSECURE)?;
        let base = (BASES.start + u64::from_le_bytes(random) % (BASES.end - BASES.start))
            & !(PAGE_BYTES as u64 - 1);
        let image_end = image.last().map_or(0, |region| region.range.end);
        let stack = image_end + GUARD_BYTES..image_end + GUARD_BYTES + STACK_BYTES;
        let memory_bytes = stack.end;
        let regions =
            image.iter().cloned().chain([Region { range: stack, access: Access::Write }]).collect();
        Ok(Self { base, regions, memory_bytes, entry: base + entry as u64 })
    }

    /// The last part of the memory file.
    pub fn stack(&self) -> Range<usize> {
        self.memory_bytes - STACK_BYTES..self.memory_bytes
    }

    /// The initial stack pointer, aligned as if the entry point had been called.
    pub fn stack_pointer(&self) -> u64 {
        self.base + self.memory_bytes as u64 - 8
    }

    pub fn window_address(&self) -> u64 {
        self.base + (self.memory_bytes + GUARD_BYTES) as u64
    }

    /// The part of the memory file that a component can change.
    pub fn writable(&self) -> Range<usize> {
        let first = self.regions.iter().find(|region| region.access == Access::Write);
        first.map_or(0, |region| region.range.start)..self.memory_bytes
    }
}
