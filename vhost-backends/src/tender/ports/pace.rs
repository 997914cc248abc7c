//! A port's rate limit.
//!
//! Each request has a price in time. A port that has run up too much is left alone until it has paid,
//! so its tenant's own ring fills and nothing is dropped.

use std::time::Duration;

/// How far ahead of its rate a port may get.
pub const BURST: Duration = Duration::from_millis(20);

/// When, and how much, to take from a port.
pub struct Pace {
    paid_until: Duration,
    pub paused_until: Duration,
    /// The most requests that the port may have in flight.
    pub depth: usize,
}

impl Pace {
    /// A port whose requests are priced only after they have been decided begins with one at a time.
    pub fn new(is_priced_late: bool) -> Self {
        let depth = if is_priced_late { 1 } else { usize::MAX };
        Self { paid_until: Duration::ZERO, paused_until: Duration::ZERO, depth }
    }

    /// Cancels what the port owes.
    pub fn forgive(&mut self) {
        self.paid_until = Duration::ZERO;
        self.paused_until = Duration::ZERO;
    }

    pub fn spend(&mut self, cost: Duration, now: Duration) {
        self.paid_until = self.paid_until.max(now) + cost;
        if self.paid_until > now + BURST {
            self.pause_until(self.paid_until - BURST / 2);
        }
    }

    pub fn pause_until(&mut self, time: Duration) {
        self.paused_until = self.paused_until.max(time);
    }
}
