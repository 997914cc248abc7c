//! What a tender needs of its component, whichever kind that is.

use std::io;
use std::time::Duration;

use bulkhead_abi::Chaos;
use bulkhead_recovery::Cause;
use bulkhead_recovery::detection::Verdict;
use bulkhead_recovery::escalation::Plan;
use bulkhead_recovery::takeover::{self, Fenced};

use super::{Tender, TenderError};

#[derive(Debug, Clone, Copy)]
pub struct Probe {
    pub event: u64,
    pub since: Duration,
}

/// How far a new generation has come.
pub enum Start {
    Pending,
    /// It may take until an operator acts.
    Held,
    Ready,
    Failed(String),
}

/// The methods with a body are those that only one kind has a use for.
pub trait Component: Sized {
    /// Offers what waits, takes what has come back, and sees to host calls. Returns whether anything moved.
    fn exchange(tender: &mut Tender<Self>, now: Duration) -> bool;

    fn examine(tender: &mut Tender<Self>, now: Duration) -> Verdict;

    /// Tells a generation that is ready of all that never comes from a snapshot.
    fn begin(tender: &mut Tender<Self>, plan: Plan, now: Duration);

    /// Reported once.
    fn exit(&mut self) -> Option<Cause>;

    /// Returns its last words.
    fn stop(&mut self) -> String;

    /// Starts a new generation in place of a stopped one. The inner error is a fault of that generation's.
    fn restart(&mut self, plan: Plan) -> Result<Result<(), String>, TenderError>;

    /// Takes the new generation as far as it can go without waiting.
    fn advance(&mut self, now: Duration) -> Start;

    fn probe(&mut self) -> &mut Option<Probe>;

    /// Does nothing while one is out.
    fn send_probe(&mut self, now: Duration);

    fn commit(&mut self, fault: Chaos, seed: u64);

    /// Asks to be woken by its next move, and returns whether that has come already.
    fn expect_doorbell(&self) -> bool;

    fn decline_doorbell(&self);

    /// Called with the housekeeping.
    fn set_time(&mut self, now: Duration);

    fn show_ports(_tender: &mut Tender<Self>) {}

    fn follow_frontend(_tender: &mut Tender<Self>) {}

    fn set_polling(&self, _time: Duration) {}

    /// The time that it has lost to other threads while it polled, since the last call.
    fn take_absence(&self) -> Option<Duration> {
        None
    }

    /// The processor that is reserved for it has changed.
    fn update_affinity(&self) {}

    fn heap_used(&self) -> u32 {
        0
    }

    // These are for host calls that are its own, and no request's.

    fn pass_fence(&mut self) -> io::Result<Option<Fenced>> {
        takeover::try_pass(&mut takeover::NoLateCalls)
    }

    fn is_quiet(&mut self, _now: Duration) -> bool {
        true
    }

    fn waits_for_room(&self) -> bool {
        false
    }

    fn next_due(&self) -> Option<Duration> {
        None
    }

    fn flush_now(&mut self) {}
}
