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

use crate::Image;

const STACK_BYTES: usize = 256 << 10;
const GUARD_BYTES: usize = 64 << 10;

/// Far from all that Linux maps for a process, and wide enough for 30 random bits.
const BASES: Range<u64> = 0x2000_0000_0000..0x2400_0000_0000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
    Execute,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Region {
    pub range: Range<usize>,
    pub access: Access,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layout {
    pub base: u64,
    pub regions: Vec<Region>,
    pub memory_bytes: usize,
    pub entry: u64,
}

impl Layout {
    pub fn draw(image: &Image) -> io::Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::INSECURE)?;
        let base = (BASES.start + u64::from_le_bytes(random) % (BASES.end - BASES.start))
            & !(PAGE_BYTES as u64 - 1);
        let stack = image.end() + GUARD_BYTES..image.end() + GUARD_BYTES + STACK_BYTES;
        let memory_bytes = stack.end;
        let regions = image
            .regions
            .iter()
            .cloned()
            .chain([Region { range: stack, access: Access::Write }])
            .collect();
        Ok(Self { base, regions, memory_bytes, entry: base + image.entry as u64 })
    }

    /// The last part of the memory file.
    pub fn stack(&self) -> Range<usize> {
        self.memory_bytes - STACK_BYTES..self.memory_bytes
    }

    /// As if the entry point had been called.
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
