//! The contract between a component and its tender. Both sides compile this crate.
//!
//! The tender posts [`Event`]s and the component answers with [`Command`]s, through two rings in
//! the [`Window`]. Every request, outcome and probe gets exactly one command, in order.
#![no_std]

extern crate alloc;

pub mod blk;
mod command;
pub mod entry;
mod event;
pub mod fs;
pub mod net;
mod ring;
mod window;

pub use command::{Call, Command, Op, Reply};
pub use event::{Chaos, Event, HostError, Request, Settings};
pub use ring::{Consumer, Entry, Producer, RING_ENTRIES, Ring, RingError};
pub use window::{Line, PANIC_BYTES, PortPage, SCRATCH_IN_BYTES, SCRATCH_OUT_BYTES, Window};

/// Raised by any change to this crate that an image built before it would misread.
pub const VERSION: u32 = 6;

/// Requests that a component holds at once. The rest of a ring is room for probes and settings.
pub const MAX_IN_FLIGHT: usize = RING_ENTRIES - 24;

/// The low bits of a request's id are its slot, which is below [`MAX_IN_FLIGHT`].
pub const SLOT_BITS: u32 = 16;

pub fn slot_of(request: u64) -> usize {
    (request % (1 << SLOT_BITS)) as usize
}

pub const MAX_PORTS: usize = 250;

/// The journal's records, of one word each. They belong to a port, and go with it.
pub const RECORDS_PER_PORT: usize = 264;

/// Commands that one request may take, so that no component can keep one forever.
pub const MAX_COMMANDS_PER_REQUEST: u32 = 256;

/// The size of a component's heap.
pub const HEAP_BYTES: usize = 16 << 20;
