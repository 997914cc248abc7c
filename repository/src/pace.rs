//! Keeping a backup out of the guests' way on a host that has no processor to spare.
//!
//! A low priority is not enough. A backend stops polling while any thread waits for a processor, and is then several
//! times slower. So on such a host a backup works in short bursts, and rests in between.

use std::io;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bulkhead_host::sched::load::HostLoad;

const BURST: Duration = Duration::from_millis(50);
const MAX_REST: Duration = Duration::from_millis(750);
/// A rest ends once this many looks in a row have found a free processor.
const FREE_LOOKS: u32 = 3;
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// The looks are further apart once the backup's own threads must have gone quiet.
const SETTLED_AFTER: Duration = Duration::from_millis(30);
const SETTLED_LOOK_INTERVAL: Duration = Duration::from_millis(20);

static LOAD: OnceLock<HostLoad> = OnceLock::new();

/// Call this before the process is confined.
pub fn prepare() -> io::Result<()> {
    HostLoad::open().map(|load| _ = LOAD.set(load))
}

/// The bursts of one thread that feeds a backup.
pub struct Pace {
    burst_began: Instant,
}

impl Pace {
    pub fn begin() -> Self {
        Self { burst_began: Instant::now() }
    }

    /// At the end of a burst, blocks until the host has a free processor or the rest is over.
    pub fn rest_if_due(&mut self) {
        let Some(load) = LOAD.get().filter(|_| self.burst_began.elapsed() > BURST) else { return };
        let (began, mut free_looks) = (Instant::now(), 0);
        while free_looks < FREE_LOOKS && began.elapsed() < MAX_REST {
            let is_settled = began.elapsed() > SETTLED_AFTER;
            std::thread::sleep(if is_settled { SETTLED_LOOK_INTERVAL } else { LOOK_INTERVAL });
            free_looks = if load.has_free_processor(0) { free_looks + 1 } else { 0 };
        }
        *self = Self::begin();
    }
}
