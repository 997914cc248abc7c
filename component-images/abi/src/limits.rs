//! The limits that hold for every service.

use crate::ring::RING_ENTRIES;

/// The most requests that a component holds at once. A ring's other entries are left for probes and settings.
pub const MAX_IN_FLIGHT: usize = RING_ENTRIES - 24;

/// The low bits of a request's id are its slot, which is below [`MAX_IN_FLIGHT`].
pub const SLOT_BITS: u32 = 16;

pub fn slot_of(request: u64) -> usize {
    (request % (1 << SLOT_BITS)) as usize
}

pub const MAX_PORTS: usize = 250;

/// The most commands that one request may take, so that no component can keep a request forever.
pub const MAX_COMMANDS_PER_REQUEST: u32 = 256;

/// The size of a component's heap.
pub const HEAP_BYTES: usize = 16 << 20;
