//! Charging a port for a frame, whose price the component sets only after the frame has been taken.

use std::time::Duration;

use bulkhead_abi::net::{MAX_FRAME_BYTES, MIN_PRICED_BYTES};

use crate::tender::ports::{BURST, Pace};

#[inline]
pub fn charge(pace: &mut Pace, cost: Duration, bytes: usize, now: Duration) {
    if cost.is_zero() {
        pace.depth = usize::MAX;
        return;
    }
    // Frames are priced after they are taken, so a port may have only as many in flight as it could afford
    // if each had the greatest length.
    let affordable_bytes =
        BURST.as_nanos() * bytes.max(MIN_PRICED_BYTES as usize) as u128 / cost.as_nanos();
    pace.depth = (affordable_bytes / u128::from(MAX_FRAME_BYTES)).max(1) as usize;
    pace.spend(cost, now);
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
                    charge(&mut pace, cost, 60_000, now);
                    spent += cost;
                }
                now = pace.paused_until.max(now + Duration::from_micros(1));
            }
            assert!(spent >= now && spent <= now + BURST * 2, "{cost:?}: {spent:?} in {now:?}");
        }
    }
}
