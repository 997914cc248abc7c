//! The only memory that a component shares: a core that every service has, and then its own page.

use core::ops::{Deref, Range};
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use zerocopy::FromBytes;

use crate::memory::{AllAtomic, Line};
use crate::ring::Ring;

/// The longest panic message that a component can leave.
pub const PANIC_BYTES: usize = 256;

/// Where a service's page begins in its window.
pub const PAGE_OFFSET: usize = size_of::<WindowCore>();

/// A service's own part of the window.
pub trait Page: AllAtomic + 'static {
    /// The service's name, which also labels its image.
    const SERVICE: &'static str;

    /// The bytes of the window in which the component is given keys, which must stay out of swap.
    const SECRETS: &'static [Range<usize>] = &[];
}

/// What a tender and its component share. The component can write all of it at any time.
#[derive(FromBytes)]
#[repr(C)]
pub struct Window<P> {
    core: WindowCore,
    pub page: P,
}

#[allow(unsafe_code)]
// SAFETY: the core is built from atomics alone, and so is a page.
unsafe impl<P: Page> AllAtomic for Window<P> {}

impl<P> Deref for Window<P> {
    type Target = WindowCore;

    fn deref(&self) -> &WindowCore {
        &self.core
    }
}

/// The two rings, and how each side wakes the other.
///
/// A side that is about to sleep sets its flag, fences, and looks at its ring once more. A side
/// that has pushed fences, and wakes the other if its flag is set.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct WindowCore {
    pub tender_asleep: Line,
    pub component_asleep: Line,
    /// For how many TSC cycles the component polls after its last event.
    pub poll_cycles: Line,
    /// The cycles for which the component was preempted while it polled, by its own measure. The
    /// tender clears the count.
    pub absent_cycles: Line,
    pub heap_used: Line,
    /// The message of the component's panic, as text up to the first zero byte.
    pub panic_message: [AtomicU8; PANIC_BYTES],
    pub events: Ring,
    pub commands: Ring,
}

impl WindowCore {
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
