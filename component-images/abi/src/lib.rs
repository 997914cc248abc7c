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
mod limits;
mod memory;
pub mod net;
mod ring;
pub mod rng;
mod window;

pub use command::{Call, Command, OP_ALIVE, Reply};
pub use event::{Chaos, Event, HEAD_BYTES, HostError, Request, Settings};
pub use limits::{
    HEAP_BYTES, MAX_COMMANDS_PER_REQUEST, MAX_IN_FLIGHT, MAX_PORTS, SLOT_BITS, slot_of,
};
pub use memory::{AllAtomic, Line, load_bytes, store_bytes};
pub use ring::{Consumer, Producer, RING_ENTRIES, Ring, RingEntry, RingError};
pub use window::{PAGE_OFFSET, PANIC_BYTES, Page, Window, WindowCore};

/// Raised by any change to this crate that an image built before it would misread.
pub const VERSION: u32 = 8;
