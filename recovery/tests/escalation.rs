//! Drives the escalation state machine with scripted and with random components.
#![cfg(test)]

use std::collections::BTreeSet;
use std::time::Duration;

use bulkhead_recovery::Cause;
use bulkhead_recovery::escalation::{Escalation, Fault, Plan, Rebuild};
use proptest::prelude::*;

struct Run {
    escalation: Escalation,
    now: Duration,
    in_flight: BTreeSet<u64>,
    on_other_image: bool,
    plans: Vec<Plan>,
    failed: Vec<u64>,
    throttles: Vec<Duration>,
}

impl Run {
    fn new(has_other_image: bool, requests: u64) -> Self {
        Self {
            escalation: Escalation::new(has_other_image),
            now: Duration::from_secs(100),
            in_flight: (0..requests).collect(),
            on_other_image: false,
            plans: Vec::new(),
            failed: Vec::new(),
            throttles: Vec::new(),
        }
    }

    fn fault(&mut self, cause: Cause, lone_request: Option<u64>) -> Plan {
        let plan = self
            .escalation
            .on_fault(Fault { cause, lone_request, at: self.now }, self.in_flight.clone());
        self.now += plan.delay + Duration::from_millis(1);
        self.on_other_image ^= plan.switch_image;
        self.plans.push(plan);
        plan
    }

    fn start(&mut self) {
        if let Some(poison) = self.escalation.on_started(self.now) {
            self.failed.push(poison.request);
            self.throttles.push(poison.throttle);
            self.settle(poison.request);
        }
    }

    fn settle(&mut self, request: u64) {
        assert!(self.in_flight.remove(&request));
        self.escalation.on_settled(request);
    }

    /// Serves everything with a component that fails when `defect` names a cause.
    fn serve(&mut self, mut defect: impl FnMut(u64, bool) -> Option<Cause>) {
        while let Some(&request) = self.in_flight.first() {
            assert!(self.plans.len() < 500 && self.escalation.admits(request));
            let admitted =
                self.in_flight.iter().filter(|&&other| self.escalation.admits(other)).count();
            match defect(request, self.on_other_image) {
                None => self.settle(request),
                Some(cause) => {
                    self.fault(cause, (admitted == 1).then_some(request));
                    self.start();
                }
            }
        }
        assert!(self.escalation.is_healthy());
    }

    fn steps(&self) -> Vec<u8> {
        self.plans.iter().map(|plan| plan.step).collect()
    }
}

#[test]
fn faults_with_a_clean_replay_between_them_stay_at_step_one() {
    let mut run = Run::new(false, 100);
    for request in 0..100 {
        run.in_flight = [request].into();
        assert_eq!(run.fault(Cause::Crash, Some(request)), Plan::RESTORE);
        run.start();
        run.settle(request);
    }
}

#[test]
fn a_poison_request_fails_alone_after_three_strikes_with_a_growing_budget() {
    let mut run = Run::new(false, 5);
    run.serve(|request, _| (request == 2).then_some(Cause::Hang));
    assert_eq!((run.steps(), &run.failed), (vec![1, 2, 2, 2, 3], &vec![2]));
    assert_eq!(
        run.plans.iter().map(|plan| plan.budget_factor).collect::<Vec<_>>(),
        [1, 2, 4, 8, 16]
    );
}

#[test]
fn the_previous_image_saves_a_request_and_stays() {
    let mut run = Run::new(true, 5);
    run.serve(|_, on_other_image| (!on_other_image).then_some(Cause::Crash));
    assert!(run.failed.is_empty() && run.on_other_image);
}

#[test]
fn a_request_that_both_images_fail_on_is_poison_and_the_first_image_returns() {
    let mut run = Run::new(true, 5);
    run.serve(|request, _| (request == 0).then_some(Cause::Crash));
    assert_eq!(
        (run.steps(), &run.failed, run.on_other_image),
        (vec![1, 2, 2, 2, 3, 3], &vec![0], false)
    );
}

#[test]
fn neither_changing_faults_nor_kills_prove_poison() {
    for causes in [[Cause::Crash, Cause::Hang], [Cause::Killed; 2]] {
        let mut run = Run::new(false, 1);
        let mut faults = causes.into_iter().cycle().take(60);
        run.serve(|_, _| faults.next());
        assert!(run.failed.is_empty());
        assert!(run.plans.last().unwrap().delay >= Duration::from_secs(1));
    }
}

#[test]
fn a_component_that_cannot_start_boots_cold_backs_off_and_holds_everything() {
    let mut run = Run::new(false, 3);
    for _ in 0..40 {
        run.fault(Cause::Crash, None);
    }
    assert_eq!(run.steps()[..4], [1, 2, 4, 4]);
    assert!(run.plans[2..].is_sorted_by_key(|plan| plan.delay));
    assert_eq!(
        (run.plans[39].rebuild, run.plans[39].delay),
        (Rebuild::Cold, Duration::from_secs(2))
    );
    assert!(!run.escalation.admits(0));
    run.start();
    run.serve(|_, _| None);
    assert!(run.failed.is_empty());
}

#[test]
fn a_component_that_dies_after_every_probe_is_slowed_down() {
    let mut run = Run::new(false, 0);
    for _ in 0..40 {
        run.fault(Cause::Crash, None);
        run.start();
    }
    assert_eq!(run.plans[39].delay, Duration::from_secs(2));
}

#[test]
fn a_component_that_never_lets_a_request_be_suspected_is_slowed_down_too() {
    let mut run = Run::new(false, 1);
    for _ in 0..40 {
        run.now += Duration::from_secs(1);
        run.fault(Cause::Crash, None);
        run.start();
    }
    assert_eq!(run.plans[39].delay, Duration::from_secs(2));
}

#[test]
fn a_port_that_keeps_sending_poison_is_throttled_until_it_stops() {
    let mut run = Run::new(false, 6);
    run.serve(|_, _| Some(Cause::Crash));
    run.now += Duration::from_secs(11);
    run.in_flight.insert(6);
    run.serve(|_, _| Some(Cause::Crash));
    assert_eq!(run.throttles, [0, 0, 0, 10, 20, 40, 0].map(Duration::from_millis));
}

proptest! {
    /// Transient faults hit a request at most twice, which is too few to make it poison.
    #[test]
    fn exactly_the_poison_requests_fail(
        poison in prop::collection::btree_set(0..20u64, 0..4),
        passing_faults in prop::collection::vec(0..3u32, 20),
        has_other_image: bool,
    ) {
        let (mut run, mut passing_faults) = (Run::new(has_other_image, 20), passing_faults);
        run.serve(|request, _| {
            let passing = &mut passing_faults[request as usize];
            let fails = *passing > 0 || poison.contains(&request);
            *passing = passing.saturating_sub(1);
            fails.then_some(Cause::Crash)
        });
        prop_assert_eq!(run.failed, Vec::from_iter(poison));
        prop_assert!(!run.on_other_image);
    }
}
