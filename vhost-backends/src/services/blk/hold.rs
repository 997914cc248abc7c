//! How an image job keeps the tender from working on any request while an image grows.
//!
//! The shared word has the time at which the hold began. Until the image job *pins* it, the tender
//! may end it and go on as before. Once it is pinned the tables may be moving, and only an image job
//! can tell which are in force.

use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::Fd;
use bulkhead_host::process::await_readable;

use super::state::DiskState;

/// How long new requests wait for those that are under way, before the growth gives way.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(400);
/// After this long the tender serves again, whatever has become of the image job.
const HOLD_TIMEOUT: Duration = Duration::from_millis(750);
const RECHECK: Duration = Duration::from_micros(500);
/// The lowest bit of the time.
const PINNED: u64 = 1;

/// One reading of the shared word, while there is a hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HoldWord(u64);

impl HoldWord {
    pub fn of(state: &DiskState) -> Option<Self> {
        Some(Self(state.hold.get())).filter(|held| held.0 != 0)
    }

    pub fn deadline(self) -> Duration {
        Duration::from_nanos(self.0) + HOLD_TIMEOUT
    }

    pub fn is_pinned(self) -> bool {
        self.0 & PINNED != 0
    }

    /// Whether the tender has said that it works on no request.
    pub fn is_in_force(self, state: &DiskState) -> bool {
        state.held.get() == self.0 & !PINNED
    }

    pub fn put_in_force(self, state: &DiskState) {
        state.held.set(self.0 & !PINNED);
    }

    /// Ends a hold that is not pinned, unless the image job has got further meanwhile.
    pub fn cancel(self, state: &DiskState) {
        if self.is_in_force(state) {
            // The image job may have died between publishing a new size and saying so.
            state.epoch.add(1);
        }
        state.hold.replace_if(self.0 & !PINNED, 0);
    }
}

pub struct Hold<'a> {
    pub state: &'a DiskState,
    /// The eventfd that wakes the tender.
    pub bell: Option<&'a Fd>,
}

impl Hold<'_> {
    /// Whether an earlier image job has left the requests held after it may have changed the image.
    pub fn inherit(&self) -> bool {
        if let Some(held) = HoldWord::of(self.state).filter(|held| !held.is_pinned()) {
            held.cancel(self.state);
            self.wake_tender();
        }
        self.state.hold.is_set()
    }

    /// Returns none, with nothing held, if the requests under way did not finish in time.
    pub fn begin(&self) -> Option<HoldWord> {
        let began = clock::now();
        let held = HoldWord(began.as_nanos() as u64 & !PINNED);
        self.state.hold.set(held.0);
        self.wake_tender();
        while !held.is_in_force(self.state) {
            if clock::now() > began + DRAIN_TIMEOUT {
                self.end();
                return None;
            }
            await_readable(&[], Some(RECHECK));
        }
        Some(held)
    }

    /// Returns false if the tender has ended the hold already.
    pub fn pin(&self, held: HoldWord) -> bool {
        self.state.hold.replace_if(held.0, held.0 | PINNED)
    }

    pub fn end(&self) {
        self.state.hold.set(0u64);
        self.wake_tender();
    }

    fn wake_tender(&self) {
        if let Some(bell) = self.bell {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }
}
