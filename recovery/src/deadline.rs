//! Telling a Linux component that is stuck from one that waits for its disk.
//!
//! A domain's processor time says nothing, since a kernel is always doing something. So a domain has a deadline in
//! wall time, whose clock runs only while the domain has no I/O outstanding.

use std::time::Duration;

use crate::Cause;
use crate::detection::Verdict;

/// The most time that one check can count, so that a paused host does not look like a stuck domain.
const MAX_CHARGE: Duration = Duration::from_millis(50);
/// How many probes are sent in the length of one deadline, whether or not a request is waiting.
const PROBES: u32 = 4;
/// Under a load that never lets the disk rest, a request also counts as lost once others have overtaken it
/// for this many deadlines.
const OVERTAKEN_DEADLINES: u32 = 10;

/// The shortest deadline that applies when one more fault would fail a request.
const CERTAIN_LIMIT: Duration = Duration::from_secs(10);

/// What the tender can see of a domain.
#[derive(Debug, Clone, Copy, Default)]
pub struct DomainActivity {
    /// The number of the oldest request that the domain has not answered.
    pub oldest: Option<u64>,
    /// The highest number that the domain has answered.
    pub latest_answered: u64,
    pub probe_is_out: bool,
    pub has_io_outstanding: bool,
    /// A counter that changes whenever some of the domain's I/O completes.
    pub io_done: u64,
    /// See [`crate::escalation::Escalation::needs_certainty`].
    pub needs_certainty: bool,
}

/// The fault detector for a domain.
#[derive(Debug)]
pub struct Deadline {
    limit: Duration,
    looked_at: Duration,
    probed_at: Duration,
    last: DomainActivity,
    /// How long a probe has been out with nothing answered.
    silent: Duration,
    /// How long the oldest request has waited while the domain had no I/O outstanding.
    stalled: Duration,
    /// How long later requests have kept being answered while the oldest was not.
    overtaken: Duration,
}

impl Deadline {
    pub fn new(limit: Duration, now: Duration) -> Self {
        let zero = Duration::ZERO;
        Self {
            limit,
            looked_at: now,
            probed_at: now,
            last: DomainActivity::default(),
            silent: zero,
            stalled: zero,
            overtaken: zero,
        }
    }

    pub fn check(&mut self, now: Duration, activity: DomainActivity) -> Verdict {
        let charge =
            now.saturating_sub(std::mem::replace(&mut self.looked_at, now)).min(MAX_CHARGE);
        let last = std::mem::replace(&mut self.last, activity);
        let is_overtaken = activity.oldest.is_some_and(|oldest| oldest < activity.latest_answered);
        let is_same = activity.oldest.is_some() && activity.oldest == last.oldest;
        let is_at_work = activity.io_done != last.io_done && !is_overtaken;
        let run = |clock: Duration, keeps: bool, runs: bool| {
            if keeps { clock + charge * u32::from(runs) } else { Duration::ZERO }
        };
        self.silent = run(
            self.silent,
            activity.probe_is_out && activity.latest_answered == last.latest_answered,
            true,
        );
        self.stalled = run(self.stalled, is_same && !is_at_work, !activity.has_io_outstanding);
        self.overtaken =
            run(self.overtaken, is_same, activity.latest_answered != last.latest_answered);
        let limit =
            if activity.needs_certainty { self.limit.max(CERTAIN_LIMIT) } else { self.limit };
        if self.stalled >= limit || self.overtaken >= limit * OVERTAKEN_DEADLINES {
            Verdict::Fault(if is_overtaken && !activity.probe_is_out {
                Cause::LostRequest
            } else {
                Cause::Hang
            })
        } else if self.silent >= limit {
            Verdict::Fault(if activity.oldest.is_some() {
                Cause::Hang
            } else {
                Cause::MissedHeartbeat
            })
        } else if !activity.probe_is_out && now >= self.probed_at + self.limit / PROBES {
            self.probed_at = now;
            Verdict::SendProbe
        } else {
            Verdict::Fine
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks each millisecond for a minute, with a deadline of a second.
    fn first_fault(activity: impl Fn(u64) -> DomainActivity) -> Option<(Cause, u64)> {
        let mut deadline = Deadline::new(Duration::from_secs(1), Duration::ZERO);
        (1..60_000).find_map(|now| {
            match deadline.check(Duration::from_millis(now), activity(now)) {
                Verdict::Fault(cause) => Some((cause, now / 100)),
                Verdict::Fine | Verdict::SendProbe => None,
            }
        })
    }

    #[test]
    fn waiting_for_a_disk_or_working_it_is_no_fault() {
        let waiting = DomainActivity { oldest: Some(5), ..DomainActivity::default() };
        assert_eq!(first_fault(|_| DomainActivity { has_io_outstanding: true, ..waiting }), None);
        assert_eq!(first_fault(|now| DomainActivity { io_done: now / 500, ..waiting }), None);
        assert_eq!(first_fault(|now| DomainActivity { oldest: Some(now / 900), ..waiting }), None);
        assert_eq!(first_fault(|_| DomainActivity::default()), None);
    }

    #[test]
    fn each_way_of_being_stuck_is_told() {
        let waiting = DomainActivity { oldest: Some(5), ..DomainActivity::default() };
        assert_eq!(first_fault(|_| waiting), Some((Cause::Hang, 10)));
        let at_stake = DomainActivity { needs_certainty: true, ..waiting };
        assert_eq!(first_fault(|_| at_stake), Some((Cause::Hang, 100)));
        assert_eq!(
            first_fault(|now| DomainActivity { latest_answered: 5 + now, io_done: now, ..waiting }),
            Some((Cause::LostRequest, 10))
        );
        let busy =
            |now| DomainActivity { latest_answered: 5 + now, has_io_outstanding: true, ..waiting };
        assert_eq!(first_fault(busy), Some((Cause::LostRequest, 100)));
        assert_eq!(
            first_fault(|_| DomainActivity { probe_is_out: true, ..DomainActivity::default() }),
            Some((Cause::MissedHeartbeat, 10))
        );
    }

    #[test]
    fn a_paused_host_is_no_fault() {
        let mut deadline = Deadline::new(Duration::from_secs(1), Duration::ZERO);
        for minute in 1..10 {
            let activity =
                DomainActivity { oldest: Some(1), probe_is_out: true, ..DomainActivity::default() };
            assert_eq!(deadline.check(Duration::from_secs(60 * minute), activity), Verdict::Fine);
        }
    }
}
