//! How an image job keeps the tender from working on any request while an image grows.
//!
//! [`DiskState::hold`] has the time at which the hold began. Until the image job *pins* the hold, the tender
//! may end it and go on as before. Once it is pinned the image's qcow2 tables may be moving, and only an image
//! job can tell whether the old or the new ones are in force.

use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::Fd;
use bulkhead_host::process::await_readable;

use super::state::DiskState;

/// How long a hold waits for the requests under way, before the image job gives the growth up.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(400);
/// After this long the tender serves again, whatever has become of the image job.
const HOLD_TIMEOUT: Duration = Duration::from_millis(750);
const RECHECK: Duration = Duration::from_micros(500);
/// The flag for a pinned hold, in the lowest bit of the time.
const PINNED: u64 = 1;

/// The value of [`DiskState::hold`] during a hold: the time at which the hold began, and the `PINNED` flag.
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

    /// Whether the tender has confirmed that it works on no request.
    pub fn is_in_force(self, state: &DiskState) -> bool {
        state.held.get() == self.0 & !PINNED
    }

    pub fn put_in_force(self, state: &DiskState) {
        state.held.set(self.0 & !PINNED);
    }

    /// Ends the hold, unless the image job has pinned or ended it meanwhile.
    pub fn cancel(self, state: &DiskState) {
        if self.is_in_force(state) {
            // The image job may have published a new size and died before it incremented the epoch, so do that
            // here.
            state.epoch.add(1);
        }
        state.hold.replace_if(self.0 & !PINNED, 0);
    }
}

/// The image job's side of a hold.
pub struct Hold<'a> {
    pub state: &'a DiskState,
    /// The eventfd that wakes the tender.
    pub bell: Option<&'a Fd>,
}

impl Hold<'_> {
    /// Cancels an earlier image job's hold unless it is pinned. Returns whether one remains, in which case
    /// that job may have changed the image.
    pub fn inherit(&self) -> bool {
        if let Some(held) = HoldWord::of(self.state).filter(|held| !held.is_pinned()) {
            held.cancel(self.state);
            self.wake_tender();
        }
        self.state.hold.is_set()
    }

    /// Holds new requests, and waits for those under way. Returns none, with nothing held, if they did not
    /// finish in time.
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

    /// Takes away the tender's right to end the hold. Returns false if it has ended the hold already.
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
