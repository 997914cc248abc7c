//! A port's rate limit.
//!
//! Each request has a price in time. The tender takes nothing from a port that owes too much, until that time has
//! passed. So the tenant's own ring fills, and nothing is dropped.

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
    /// If requests are priced only after the component has decided them, the port starts with one request in flight
    /// at a time.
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
