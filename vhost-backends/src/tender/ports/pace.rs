//! When, and how much, to take from a port.
//!
//! The component puts a price in time on each frame. A port that has run up too much is left alone
//! until it has paid, so its tenant's own ring fills and nothing is dropped.

use std::time::Duration;

use bulkhead_abi::net::{MAX_FRAME_BYTES, MIN_PRICED_BYTES};

const BURST: Duration = Duration::from_millis(20);

pub struct Pace {
    paid_until: Duration,
    pub paused_until: Duration,
    /// The requests that it may have in flight.
    pub depth: usize,
}

impl Pace {
    /// A port that may turn out to have a price begins with one request.
    pub fn new(may_be_priced: bool) -> Self {
        let depth = if may_be_priced { 1 } else { usize::MAX };
        Self { paid_until: Duration::ZERO, paused_until: Duration::ZERO, depth }
    }

    pub fn charge(&mut self, cost: Duration, bytes: usize, now: Duration) {
        if cost.is_zero() {
            self.depth = usize::MAX;
            return;
        }
        // Frames are priced after they are taken, so it has no more in flight than it could afford
        // if each were of the longest.
        let affordable_bytes =
            BURST.as_nanos() * bytes.max(MIN_PRICED_BYTES as usize) as u128 / cost.as_nanos();
        self.depth = (affordable_bytes / u128::from(MAX_FRAME_BYTES)).max(1) as usize;
        self.spend(cost, now);
    }

    pub fn forgive(&mut self) {
        (self.paid_until, self.paused_until) = Default::default();
    }

    pub fn spend(&mut self, cost: Duration, now: Duration) {
        self.paid_until = self.paid_until.max(now) + cost;
        if self.paid_until > now + BURST {
            self.paused_until = self.paused_until.max(self.paid_until - BURST / 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_always_sends_gets_its_rate() {
        for cost in [3, 700, 45_000].map(Duration::from_micros) {
            let (mut pace, mut now, mut spent) = (Pace::new(true), Duration::ZERO, Duration::ZERO);
            while now < Duration::from_secs(2) {
                for _ in 0..pace.depth {
                    pace.charge(cost, 60_000, now);
                    spent += cost;
                }
                now = pace.paused_until.max(now + Duration::from_micros(1));
            }
            assert!(spent >= now && spent <= now + BURST * 2, "{cost:?}: {spent:?} in {now:?}");
        }
    }
}
