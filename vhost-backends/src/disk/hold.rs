//! How a surveyor keeps the tender from working on any request while an image grows.

use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::parcel::Fd;
use bulkhead_host::process::await_readable;

use super::state::DiskState;

/// How long new requests wait for those that are under way, before the growth gives way.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(400);
const RECHECK: Duration = Duration::from_micros(500);

pub struct Hold<'a> {
    pub state: &'a DiskState,
    /// The eventfd that wakes the tender.
    pub bell: Option<&'a Fd>,
}

impl Hold<'_> {
    /// Whether an earlier surveyor has left the requests held after it may have changed the image.
    pub fn inherit(&self) -> bool {
        if self.state.hold.is_set() && !self.is_in_force() {
            self.end();
        }
        self.state.hold.is_set()
    }

    /// Returns false, with nothing held, if the requests under way did not finish in time.
    pub fn begin(&self) -> bool {
        let began = clock::now();
        self.state.hold.set_time(began);
        self.wake_tender();
        while !self.is_in_force() {
            if clock::now() > began + DRAIN_TIMEOUT {
                self.end();
                return false;
            }
            await_readable(&[], Some(RECHECK));
        }
        true
    }

    pub fn end(&self) {
        self.state.hold.set(0u64);
        self.wake_tender();
    }

    fn is_in_force(&self) -> bool {
        self.state.held.get() == self.state.hold.get()
    }

    fn wake_tender(&self) {
        if let Some(bell) = self.bell {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }
}
