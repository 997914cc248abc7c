//! When an object is looked at again: intervals, and the backoff after a failed start.

use std::collections::HashMap;
use std::time::{Duration, Instant};

pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// How often an idle backend is polled for what it would not report: that it is stuck, or that its
/// file has gone.
pub const IDLE_HEARTBEAT: Duration = Duration::from_secs(10);

pub const SOON: Duration = Duration::from_millis(5);

/// A process that has run for this long is started again without backoff.
const STEADY: Duration = Duration::from_secs(10);

const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// The timers of one object. They are kept only in memory: a new daemon resets them, which only shifts a wait a little.
#[derive(Debug, Default, Clone, Copy)]
pub struct Timers {
    /// The last start, and the generation of the spec that it was for.
    started: Option<(Instant, u32)>,
    quick_failures: u32,
    stopping_since: Option<Instant>,
    checked: Option<Instant>,
    silent_since: Option<Instant>,
    fetcher_started: Option<Instant>,
}

/// Keyed by the object's `created_version`.
pub type TimersByObject = HashMap<u64, Timers>;

impl Timers {
    pub fn since_start(&self) -> Option<Duration> {
        self.started.map(|(at, _)| at.elapsed())
    }

    /// How long until the next start is due.
    pub fn backoff(&self, generation: u32) -> Duration {
        let Some((at, _)) = self.started.filter(|&(_, started_for)| started_for == generation)
        else {
            return Duration::ZERO;
        };
        Duration::from_secs(1 << self.quick_failures.min(8))
            .min(MAX_BACKOFF)
            .saturating_sub(at.elapsed())
    }

    pub fn start(&mut self, generation: u32) {
        let is_repeat = self.started.is_some_and(|(_, started_for)| started_for == generation);
        *self = Self {
            started: Some((Instant::now(), generation)),
            quick_failures: if is_repeat { self.quick_failures + 1 } else { 0 },
            ..Self::default()
        };
    }

    /// How long the backend has not answered, from the first pass that found it silent.
    pub fn silent_for(&mut self, pass_began: Instant) -> Duration {
        self.silent_since.get_or_insert(pass_began).elapsed()
    }

    pub fn seen_running(&mut self) {
        self.silent_since = None;
        if self.since_start().is_some_and(|age| age > STEADY) {
            self.started = None;
        }
    }

    /// How long the object has been stopping. The first call starts the clock.
    pub fn stopping_for(&mut self) -> Duration {
        self.started = None;
        self.stopping_since.get_or_insert_with(Instant::now).elapsed()
    }

    /// Rate-limits a check that costs too much for every pass. Returns true at most once per `interval`, and at once
    /// after a start.
    pub fn is_check_due(&mut self, interval: Duration) -> bool {
        is_due(&mut self.checked, interval)
    }

    /// Rate-limits the starts of a fetcher, which may end at once. Returns true at most once per heartbeat.
    pub fn is_fetcher_due(&mut self) -> bool {
        is_due(&mut self.fetcher_started, HEARTBEAT)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping_since.is_some()
    }
}

fn is_due(last: &mut Option<Instant>, interval: Duration) -> bool {
    let is_due = last.is_none_or(|at| at.elapsed() >= interval);
    *last = if is_due { Some(Instant::now()) } else { *last };
    is_due
}
