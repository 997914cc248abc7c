//! How long both sides keep looking for work before they sleep.
//!
//! Waking a component costs tens of microseconds, so polling pays while requests follow each other
//! closely. It stops when they do not, and when other threads need the processor.

use std::time::Duration;

/// A turn of an idle loop that takes this long has lost the processor to a busy thread.
const DISPLACED: Duration = Duration::from_millis(1);
/// Displaced so many times, each so soon after the last, the tender gives way for a while.
const DISPLACEMENTS: u32 = 3;
const DISPLACEMENT_MEMORY: Duration = Duration::from_millis(15);
const GIVE_WAY_FOR: Duration = Duration::from_millis(100);

pub struct Polling {
    limit: Duration,
    window: Duration,
    last_work: Duration,
    displacements: u32,
    last_displaced: Duration,
    resumes_at: Duration,
}

impl Polling {
    pub fn new(limit: Duration) -> Self {
        let zero = Duration::ZERO;
        Self {
            limit,
            window: zero,
            last_work: zero,
            displacements: 0,
            last_displaced: zero,
            resumes_at: zero,
        }
    }

    pub fn window(&self) -> Duration {
        self.window
    }

    /// A tenant has sent something. Returns whether the window changed.
    pub fn request_arrived(&mut self, now: Duration) -> bool {
        let paid = now.saturating_sub(self.last_work) <= self.limit && now >= self.resumes_at;
        let window = if paid { self.limit } else { self.window / 2 };
        std::mem::replace(&mut self.window, window) != window
    }

    pub fn worked(&mut self, now: Duration) {
        self.last_work = now;
    }

    pub fn goes_on(&self, now: Duration) -> bool {
        now < self.last_work + self.window
    }

    /// An idle turn is over. Returns whether the window changed.
    pub fn idled(&mut self, began: Duration, now: Duration) -> bool {
        if now - began < DISPLACED {
            return false;
        }
        self.displacements = if began < self.last_displaced + DISPLACEMENT_MEMORY {
            self.displacements + 1
        } else {
            1
        };
        self.last_displaced = now;
        if self.displacements >= DISPLACEMENTS {
            (self.window, self.resumes_at) = (Duration::ZERO, now + GIVE_WAY_FOR);
        }
        self.window.is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(200);

    fn serve(polling: &mut Polling, now: &mut Duration, gap: Duration, requests: u32) {
        for _ in 0..requests {
            *now += gap;
            polling.request_arrived(*now);
            polling.worked(*now);
        }
    }

    #[test]
    fn polling_follows_the_gaps_between_requests() {
        let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
        serve(&mut polling, &mut now, Duration::from_micros(50), 2);
        assert!(polling.goes_on(now + LIMIT / 2) && !polling.goes_on(now + LIMIT));
        serve(&mut polling, &mut now, Duration::from_millis(10), 20);
        assert!(!polling.goes_on(now));
    }

    #[test]
    fn polling_gives_way_on_a_crowded_host_and_then_tries_again() {
        let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
        for expected in [LIMIT, LIMIT, Duration::ZERO] {
            polling.idled(now, now + DISPLACED * 3);
            now += DISPLACED * 3;
            serve(&mut polling, &mut now, Duration::from_micros(50), 2);
            assert_eq!(polling.window(), expected);
        }
        serve(&mut polling, &mut now, Duration::from_micros(50), 2000);
        assert_eq!(polling.window(), LIMIT);
    }
}
