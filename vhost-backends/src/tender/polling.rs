//! How long both sides keep looking for work before they sleep, and whether they need other processors.
//!
//! Waking a component costs tens of microseconds, so polling pays while requests follow each other
//! closely. It stops when they do not, and when other threads need the processor.
//!
//! A vCPU cannot yield without an exit. On one processor with the I/O thread or the tenant, it spins while
//! the thread that it waits for cannot run, and the scheduler sees nothing amiss. So the tender counts the
//! time that is lost, and when too much is lost it gives the vCPU a processor of its own.

use std::time::Duration;

/// A turn of an idle loop that takes this long has lost the processor to a busy thread.
const DISPLACED: Duration = Duration::from_millis(1);
/// After this many displacements, each within `DISPLACEMENT_MEMORY` of the last, the tender stops polling
/// for a while.
const DISPLACEMENTS: u32 = 4;
const DISPLACEMENT_MEMORY: Duration = Duration::from_millis(8);
/// The pause in polling doubles each time, until polling has gone well for `GOOD_TRIALS` trials.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const GOOD_TRIALS: u32 = 16;

/// The largest factor by which the polling window is stretched. Sleeping through slow host calls delays every
/// request that follows them, so while calls are slow the window is multiplied by the number of requests in flight.
const MAX_STRETCH: usize = 5;

/// The length of a *trial*: one period over which lost polling time is measured.
const TRIAL: Duration = Duration::from_millis(1);
/// How many bad trials in a row make the threads move to other processors. A single bad trial may be the host's
/// doing.
const BAD_TRIALS: u32 = 2;
/// How many times the threads are moved before the tender backs off.
const MOVES: u32 = 3;

/// What the event loop should do about the processors of the tender's threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Advice {
    Stay,
    /// Reserve the I/O thread's processor, and bring the vCPU to it. While both wait there, other threads
    /// drift to other processors.
    PinVcpu,
    /// Move the I/O thread off the reserved processor, which leaves that to the vCPU.
    LeaveCpu,
    /// Any thread may run anywhere again, and the polling window may have changed.
    Release,
}

/// Whether a trial measures, or is skipped because the threads are moving.
#[derive(Default, PartialEq, Eq)]
enum TrialPhase {
    Pinning,
    Leaving,
    #[default]
    Measuring,
}

#[derive(Default)]
struct PollingTrial {
    began: Duration,
    /// Batches of commands, and how many of them came from a vCPU that had to be woken.
    rounds: u32,
    wakes: u32,
    polled_in_vain: Duration,
    phase: TrialPhase,
}

/// The adaptive polling window of one tender.
#[derive(Default)]
pub struct Polling {
    limit: Duration,
    window: Duration,
    stretch: u32,
    last_latency: Duration,
    last_work: Duration,
    displacements: u32,
    last_displaced: Duration,
    trial: PollingTrial,
    /// How many trials in a row have been good, or bad.
    good_trials: u32,
    bad_trials: u32,
    moves: u32,
    has_reserved_cpu: bool,
    backoff: Duration,
    polls_again_at: Duration,
    moves_again_at: Duration,
}

impl Polling {
    pub fn new(limit: Duration) -> Self {
        Self { limit, ..Self::default() }
    }

    /// The longest that either side polls.
    pub fn window(&self) -> Duration {
        if self.trial.phase == TrialPhase::Pinning {
            Duration::ZERO
        } else {
            self.window * self.stretch
        }
    }

    /// Adapts the window to the gap before a new request. Returns whether the window changed.
    pub fn request_arrived(&mut self, now: Duration, in_flight: usize) -> bool {
        let before = self.window();
        let paid = now.saturating_sub(self.last_work) <= self.limit && now >= self.polls_again_at;
        self.window = if paid { self.limit } else { self.window / 2 };
        let is_host_slow = self.last_latency > self.limit / 2;
        self.stretch = if is_host_slow { in_flight.clamp(2, MAX_STRETCH) as u32 } else { 1 };
        self.window() != before
    }

    pub fn completed(&mut self, latency: Duration) {
        self.last_latency = latency;
    }

    pub fn worked(&mut self, now: Duration) {
        self.last_work = now;
    }

    /// Whether the I/O thread should keep polling, and not sleep.
    pub fn goes_on(&self, now: Duration, in_flight: usize) -> bool {
        let window = if in_flight > 0 { self.window() } else { self.window().min(self.window) };
        now < self.last_work + window
    }

    /// Records a turn of the loop that found no work. Returns true if the turn lost the processor and the polling
    /// window is now zero, which the caller must then announce.
    pub fn idled(&mut self, began: Duration, now: Duration) -> bool {
        if now - began < DISPLACED {
            return false;
        }
        let is_repeat = began < self.last_displaced + DISPLACEMENT_MEMORY;
        self.displacements = if is_repeat { self.displacements + 1 } else { 1 };
        self.last_displaced = now;
        if self.displacements >= DISPLACEMENTS {
            self.back_off(now);
        }
        self.window.is_zero()
    }

    /// Records that the component had to be woken, and so had polled for a whole window in vain.
    pub fn woke_component(&mut self) {
        self.trial.wakes += 1;
        self.trial.polled_in_vain += self.window();
    }

    pub fn answered(&mut self) {
        self.trial.rounds += 1;
    }

    /// Ends the trial if it is due. It is called with the housekeeping. `absence` returns how long the vCPU
    /// has been kept from polling, or none if the component has no vCPU.
    pub fn review(
        &mut self,
        now: Duration,
        owes_answer: bool,
        absence: impl FnOnce() -> Option<Duration>,
    ) -> Advice {
        let length = now.saturating_sub(self.trial.began);
        if length < TRIAL || self.limit.is_zero() {
            return Advice::Stay;
        }
        let PollingTrial { rounds, wakes, polled_in_vain, phase, .. } = std::mem::replace(
            &mut self.trial,
            PollingTrial { began: now, ..PollingTrial::default() },
        );
        let Some(absent) = absence() else { return Advice::Stay };
        // A vCPU that cannot run at all reports no absence, so the whole trial counts as lost.
        let absent = if owes_answer && rounds == 0 { length } else { absent };
        if now < self.polls_again_at || length > MIN_BACKOFF * 5 {
            return self.release();
        }
        match phase {
            TrialPhase::Pinning => {
                self.trial.phase = TrialPhase::Leaving;
                return Advice::LeaveCpu;
            }
            TrialPhase::Leaving => return Advice::Stay,
            TrialPhase::Measuring if self.window < self.limit / 8 => return self.release(),
            TrialPhase::Measuring => {}
        }
        if polled_in_vain + absent < length / 4 {
            let has_polled = self.window == self.limit;
            self.good_trials = self.good_trials.saturating_add(has_polled.into());
            self.bad_trials = 0;
            if self.good_trials == GOOD_TRIALS {
                self.moves = 0;
                self.backoff = Duration::ZERO;
            }
            return Advice::Stay;
        }
        self.good_trials = 0;
        self.bad_trials += 1;
        if self.bad_trials < BAD_TRIALS || now < self.moves_again_at {
            return Advice::Stay;
        }
        if self.moves < MOVES {
            self.moves += 1;
            self.bad_trials = 0;
            self.has_reserved_cpu = true;
            self.trial.phase = TrialPhase::Pinning;
            return Advice::PinVcpu;
        }
        // Moving has not helped. If most rounds needed no wake-up, polling still pays: the time is lost
        // because the tenant pauses between bursts, or the vCPU is interrupted.
        if wakes * 2 < rounds {
            self.stop_moving(now);
            return Advice::Stay;
        }
        self.back_off(now);
        self.release()
    }

    fn release(&mut self) -> Advice {
        self.moves = 0;
        self.bad_trials = 0;
        if std::mem::take(&mut self.has_reserved_cpu) { Advice::Release } else { Advice::Stay }
    }

    fn stop_moving(&mut self, now: Duration) {
        self.backoff = (self.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
        self.moves = 0;
        self.moves_again_at = now + self.backoff;
    }

    fn back_off(&mut self, now: Duration) {
        self.stop_moving(now);
        self.window = Duration::ZERO;
        self.polls_again_at = self.moves_again_at;
        self.good_trials = 0;
        self.displacements = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(200);
    const GAP: Duration = Duration::from_micros(50);

    /// Serves `requests` requests, `gap` apart, and returns the advice given. `sleeps` says for which requests the
    /// component has to be woken.
    fn serve(
        polling: &mut Polling,
        now: &mut Duration,
        gap: Duration,
        requests: u32,
        sleeps: fn(u32) -> bool,
    ) -> Vec<Advice> {
        let turn = |request| {
            *now += gap;
            polling.request_arrived(*now, 1);
            if sleeps(request) {
                polling.woke_component();
            }
            polling.answered();
            polling.worked(*now);
            polling.review(*now, false, || Some(Duration::ZERO))
        };
        (0..requests).map(turn).filter(|&advice| advice != Advice::Stay).collect()
    }

    #[test]
    fn polling_follows_the_gaps_between_requests() {
        let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
        assert_eq!(serve(&mut polling, &mut now, GAP, 1000, |_| false), []);
        assert!(polling.goes_on(now + LIMIT / 2, 1) && !polling.goes_on(now + LIMIT, 1));
        assert_eq!(serve(&mut polling, &mut now, Duration::from_millis(10), 20, |_| true), []);
        assert!(!polling.goes_on(now, 1));
    }

    #[test]
    fn slow_host_calls_are_polled_through_while_they_last() {
        let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
        serve(&mut polling, &mut now, GAP, 2, |_| false);
        for (latency, in_flight, stretch) in [(GAP, 32, 1), (LIMIT, 1, 2), (LIMIT, 32, 5)] {
            polling.completed(latency);
            polling.request_arrived(now, in_flight);
            assert_eq!(polling.window(), LIMIT * stretch);
        }
        assert!(polling.goes_on(now + LIMIT * 4, 1) && !polling.goes_on(now + LIMIT, 0));
    }

    #[test]
    fn polling_gives_way_on_a_crowded_host_for_longer_each_time() {
        let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
        serve(&mut polling, &mut now, GAP, 2, |_| false);
        for requests_in_backoff in [200, 400, 800] {
            for _ in 0..DISPLACEMENTS {
                assert_eq!(polling.window(), LIMIT);
                now += DISPLACED * 3;
                polling.idled(now - DISPLACED * 3, now);
            }
            serve(&mut polling, &mut now, GAP, requests_in_backoff - 1, |_| false);
            assert_eq!(polling.window(), Duration::ZERO);
            serve(&mut polling, &mut now, GAP, 1, |_| false);
        }
    }

    #[test]
    fn a_reserved_cpu_that_helps_is_kept_until_the_load_ends() {
        let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
        assert_eq!(
            serve(&mut polling, &mut now, GAP, 70, |_| true),
            [Advice::PinVcpu, Advice::LeaveCpu]
        );
        assert_eq!(serve(&mut polling, &mut now, GAP, 10_000, |_| false), []);
        assert_eq!(serve(&mut polling, &mut now, TRIAL * 10, 20, |_| true), [Advice::Release]);
    }

    #[test]
    fn where_no_reserved_cpu_helps_polling_stops_unless_it_mostly_hits() {
        let all: fn(u32) -> bool = |_| true;
        let cases = [
            (all, Some(Advice::Release), Duration::ZERO),
            (|request| request % 5 == 0, None, LIMIT),
        ];
        for (sleeps, last, window) in cases {
            let (mut polling, mut now) = (Polling::new(LIMIT), Duration::from_secs(1));
            let advice = serve(&mut polling, &mut now, GAP, 310, sleeps);
            assert_eq!(
                advice,
                [[Advice::PinVcpu, Advice::LeaveCpu].repeat(3), Vec::from_iter(last)].concat()
            );
            assert_eq!(polling.window(), window);
        }
    }
}
