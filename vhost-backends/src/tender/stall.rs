//! Measuring for how long a recovery keeps a request waiting.
//!
//! A component that fails and comes back while no request needs it has stalled nobody.

use std::time::Duration;

/// The time from a fault until a generation answers, however many fail to start on the way.
#[derive(Debug, Clone, Copy)]
pub struct Outage {
    pub began: Duration,
    /// Since when a request is known to have waited.
    pub first_wait: Option<Duration>,
}

impl Outage {
    pub fn new(began: Duration) -> Self {
        Self { began, first_wait: None }
    }

    /// For how long requests have waited during the outage, if any has.
    pub fn stall(&self, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.first_wait?.max(self.began)))
    }
}
