use core::ops::Deref;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU32};

use zerocopy::FromBytes;

use crate::Ring;

pub const PANIC_BYTES: usize = 256;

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
    pub heap_used: Line,
    /// Text up to the first zero byte.
    pub panic_message: [AtomicU8; PANIC_BYTES],
    pub events: Ring,
    pub commands: Ring,
}

const _: () = assert!(size_of::<Window>() == 33 * 4096, "a new layout needs a new VERSION");

impl Window {
    /// Prepares for a new generation, while no component runs.
    pub fn reset(&self) {
        for word in
            [&self.tender_asleep, &self.component_asleep, &self.poll_cycles, &self.heap_used]
        {
            word.store(0, Relaxed);
        }
        for byte in &self.panic_message {
            byte.store(0, Relaxed);
        }
        self.events.reset();
        self.commands.reset();
    }
}
