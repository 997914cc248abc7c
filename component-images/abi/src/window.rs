use core::ops::Deref;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use crate::blk::{self, DiskPage};
use crate::fs::{Mailbox, Message};
use crate::{MAX_IN_FLIGHT, MAX_PORTS, RECORDS_PER_PORT, Ring, slot_of};

pub const PANIC_BYTES: usize = 256;
pub const SCRATCH_IN_BYTES: usize = 68 << 10;
pub const SCRATCH_OUT_BYTES: usize = 256 << 10;

/// A word with a cache line to itself, so that polling it slows no neighbour.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Line(AtomicU32);

impl Deref for Line {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.0
    }
}

/// The tender's copy of what outlives a generation. It never reads it back.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct PortPage {
    /// The service's own, such as [`crate::net::PortSettings`]. All zeros where there is no port.
    pub settings: [AtomicU64; 8],
    /// A record shows here once its command has been carried out.
    pub records: [AtomicU64; RECORDS_PER_PORT],
}

/// The only memory that a component shares. The component can write all of it at any time.
///
/// A side that is about to sleep sets its flag, fences, and looks at its ring once more. A side
/// that has pushed fences, and wakes the other if its flag is set.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct Window {
    pub tender_asleep: Line,
    pub component_asleep: Line,
    /// How many TSC cycles the component polls after its last event.
    pub poll_cycles: Line,
    /// How many of them it has lost to other threads, by its own account. The tender clears it.
    pub absent_cycles: Line,
    pub heap_used: Line,
    /// Text up to the first zero byte.
    pub panic_message: [AtomicU8; PANIC_BYTES],
    pub events: Ring,
    pub commands: Ring,
    /// Monotonic time, to within a second.
    pub seconds: Line,
    /// No port has this number or a higher one.
    pub port_limit: Line,
    /// Moves whenever a port comes, goes or is set up anew.
    pub port_changes: Line,
    /// For each request, what does not fit its event or its command.
    inline_data: [[AtomicU64; 8]; MAX_IN_FLIGHT],
    pub ports: [PortPage; MAX_PORTS],
    /// The readable bytes of the one request that is [`crate::Request::in_scratch`].
    pub scratch_in: [AtomicU64; SCRATCH_IN_BYTES / 8],
    /// What the component has made of them.
    pub scratch_out: [AtomicU64; SCRATCH_OUT_BYTES / 8],
    /// A share's [`crate::fs::ShareSettings`].
    pub share: Message,
    mailboxes: [Mailbox; MAX_IN_FLIGHT],
    pub disk: DiskPage,
}

const _: () = assert!(
    size_of::<Window>() == 2265 * 4096 + blk::SCRATCH_BYTES
        && core::mem::offset_of!(Window, events) == 576,
    "a new layout needs a new VERSION"
);

impl Window {
    pub fn inline_data(&self, request: u64) -> &[AtomicU64; 8] {
        &self.inline_data[slot_of(request) % MAX_IN_FLIGHT]
    }

    pub fn mailbox(&self, request: u64) -> &Mailbox {
        &self.mailboxes[slot_of(request) % MAX_IN_FLIGHT]
    }

    /// Prepares for a new generation, while no component runs.
    pub fn reset(&self) {
        for word in [
            &self.tender_asleep,
            &self.component_asleep,
            &self.poll_cycles,
            &self.heap_used,
            &self.port_limit,
        ] {
            word.store(0, Relaxed);
        }
        for byte in &self.panic_message {
            byte.store(0, Relaxed);
        }
        self.events.reset();
        self.commands.reset();
    }
}
