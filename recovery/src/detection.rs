//! Telling a component that has failed from one that is slow, starved or idle.
//!
//! Crashes and bad commands announce themselves. The rest are judged here, and never by the time
//! that a host call takes.

use std::time::Duration;

use crate::Cause;

/// How often to look while the next move is the component's.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// A request unanswered for this long draws a probe. Commands come in order, so if the probe's
/// answer overtakes the request's, the request is lost.
const SUSPICIOUS_AGE: Duration = Duration::from_millis(5);

/// A request would find a dead component as soon, and waking an idle one is dear.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// How long a component that owes an answer may go without running at all.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);

/// The most that one look can charge. A paused or oversubscribed host makes clocks jump, the
/// processor time of a thread included.
const MAX_CHARGE: Duration = Duration::from_millis(5);

/// What the tender can see of its component.
pub trait Vitals {
    /// Whether any request or probe awaits a command.
    fn owes_answer(&self) -> bool;
    fn probe_is_out(&self) -> bool;
    /// Since when the oldest request has awaited a command.
    fn oldest_unanswered(&self) -> Option<Duration>;
    fn cpu_time(&self) -> Duration;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    SendProbe,
    Fault(Cause),
}

/// A stretch in which the component has owed an answer and given none.
#[derive(Debug)]
struct Stall {
    looked_at: Duration,
    cpu_time: Duration,
    spent: Duration,
    silent: Duration,
}

#[derive(Debug)]
pub struct Detector {
    hang_budget: Duration,
    last_answer: Duration,
    last_scan: Duration,
    stall: Option<Stall>,
}

impl Detector {
    pub fn new(hang_budget: Duration, now: Duration) -> Self {
        Self { hang_budget, last_answer: now, last_scan: now, stall: None }
    }

    pub fn answered(&mut self, now: Duration) {
        self.last_answer = now;
        self.stall = None;
    }

    pub fn last_answer(&self) -> Duration {
        self.last_answer
    }

    /// How long the next look can wait while an answer is owed. The first starts the count, and the last ends it.
    pub fn patience(&self) -> Duration {
        let left = |stall: &Stall| self.hang_budget.saturating_sub(stall.spent);
        self.stall
            .as_ref()
            .map_or(CHECK_INTERVAL / 2, left)
            .clamp(CHECK_INTERVAL / 10, CHECK_INTERVAL)
    }

    pub fn check(&mut self, now: Duration, vitals: &impl Vitals) -> Verdict {
        let quiet = now.saturating_sub(self.last_answer);
        if !vitals.owes_answer() {
            return if quiet >= HEARTBEAT_INTERVAL { Verdict::SendProbe } else { Verdict::Fine };
        }
        if quiet >= CHECK_INTERVAL / 2
            && let Some(cause) = self.charge(now, vitals.cpu_time())
        {
            return Verdict::Fault(cause);
        }
        if !vitals.probe_is_out() && now >= self.last_scan + SUSPICIOUS_AGE / 2 {
            self.last_scan = now;
            if vitals.oldest_unanswered().is_some_and(|since| now >= since + SUSPICIOUS_AGE) {
                return Verdict::SendProbe;
            }
        }
        Verdict::Fine
    }

    fn charge(&mut self, now: Duration, cpu_time: Duration) -> Option<Cause> {
        let fresh =
            Stall { looked_at: now, cpu_time, spent: Duration::ZERO, silent: Duration::ZERO };
        let stall = self.stall.get_or_insert(fresh);
        match cpu_time.saturating_sub(stall.cpu_time) {
            Duration::ZERO => stall.silent += now.saturating_sub(stall.looked_at).min(MAX_CHARGE),
            ran => {
                (stall.spent, stall.silent) = (stall.spent + ran.min(MAX_CHARGE), Duration::ZERO)
            }
        }
        (stall.looked_at, stall.cpu_time) = (now, cpu_time);
        if stall.spent >= self.hang_budget {
            Some(Cause::Hang)
        } else {
            (stall.silent >= SILENCE_LIMIT).then_some(Cause::MissedHeartbeat)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_millis(25);

    #[derive(Default)]
    struct Component {
        request_since: Option<Duration>,
        probed: bool,
        cpu_time: Duration,
    }

    impl Vitals for Component {
        fn owes_answer(&self) -> bool {
            self.probed || self.request_since.is_some()
        }
        fn probe_is_out(&self) -> bool {
            self.probed
        }
        fn oldest_unanswered(&self) -> Option<Duration> {
            self.request_since
        }
        fn cpu_time(&self) -> Duration {
            self.cpu_time
        }
    }

    /// Looks every millisecond at a component that never answers, and runs for `share` of the time.
    fn first_fault(request_since: Option<Duration>, share: f64) -> (Cause, u128) {
        let mut detector = Detector::new(BUDGET, Duration::ZERO);
        let mut component = Component { request_since, ..Component::default() };
        for now in (1..10_000).map(Duration::from_millis) {
            component.cpu_time = now.mul_f64(share);
            match detector.check(now, &component) {
                Verdict::Fine => {}
                Verdict::SendProbe => component.probed = true,
                Verdict::Fault(cause) => return (cause, now.as_millis()),
            }
        }
        panic!("no fault");
    }

    #[test]
    fn a_hang_is_measured_in_processor_time() {
        assert_eq!(first_fault(Some(Duration::ZERO), 1.0), (Cause::Hang, 26));
        assert_eq!(first_fault(Some(Duration::ZERO), 0.125), (Cause::Hang, 201));
    }

    #[test]
    fn an_idle_component_that_never_runs_again_misses_its_heartbeat() {
        assert_eq!(first_fault(None, 0.0), (Cause::MissedHeartbeat, 7001));
    }

    #[test]
    fn a_paused_host_is_no_fault() {
        let mut detector = Detector::new(BUDGET, Duration::ZERO);
        let mut component = Component { probed: true, ..Component::default() };
        for (now, cpu_time) in [(1, 1), (60_000, 60_000), (120_000, 60_000)] {
            component.cpu_time = Duration::from_millis(cpu_time);
            assert_eq!(detector.check(Duration::from_millis(now), &component), Verdict::Fine);
        }
    }

    #[test]
    fn a_request_that_ages_among_answered_ones_draws_a_probe() {
        let mut detector = Detector::new(BUDGET, Duration::ZERO);
        let component = Component { request_since: Some(Duration::ZERO), ..Component::default() };
        let probed_at = (1..100).map(Duration::from_millis).find(|&now| {
            detector.answered(now);
            detector.check(now, &component) == Verdict::SendProbe
        });
        assert_eq!(probed_at, Some(Duration::from_millis(6)));
    }
}
