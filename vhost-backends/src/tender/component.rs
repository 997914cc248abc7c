//! What the tender's loop needs of a component, be it a sealed image or a Linux domain.

use std::time::Duration;

use bulkhead_abi::Chaos;
use bulkhead_recovery::Cause;
use bulkhead_recovery::detection::Verdict;
use bulkhead_recovery::escalation::Plan;

use super::error::TenderError;
use super::service::{PathOf, Service};

/// A heartbeat that the component has not answered yet.
#[derive(Debug, Clone, Copy)]
pub struct Probe {
    /// Its number among the events that the component was sent.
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

/// What one exchange with the component achieved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Idle,
    Moved,
    ProbeAnswered,
}

impl Progress {
    pub fn moved_if(moved: bool) -> Self {
        if moved { Self::Moved } else { Self::Idle }
    }
}

/// Why the running generation has to be replaced.
#[derive(Debug)]
pub enum EndGeneration {
    /// Without a message, the post-mortem takes the component's own.
    Fault(Cause, Option<String>),
    /// It is healthy, but its state no longer fits the host's.
    Rejuvenate(&'static str),
}

/// The isolated program that decides a service's requests, from the tender's side.
pub trait Component {
    type Service: Service;

    // Requests.

    /// Offers the waiting requests, carries out what the component has answered, and collects host calls.
    /// Between generations it only collects.
    fn exchange(
        &mut self,
        service: &mut Self::Service,
        path: &mut PathOf<Self::Service>,
        now: Duration,
    ) -> Result<Progress, EndGeneration>;

    /// Whether every request is held until the host's disk has room.
    fn waits_for_room(&self, _service: &Self::Service) -> bool {
        false
    }

    /// The port table has changed.
    fn on_ports_changed(&mut self, _service: &Self::Service, _path: &mut PathOf<Self::Service>) {}

    /// Frontends may have come or gone.
    fn on_frontends_changed(&mut self, _path: &mut PathOf<Self::Service>) {}

    // Health.

    /// Runs the detectors of hangs and lost requests.
    fn examine(&mut self, path: &mut PathOf<Self::Service>, now: Duration) -> Verdict;

    /// Why it has exited, if it has. An exit is reported once.
    fn exit(&mut self) -> Option<Cause>;

    /// The probe that is out, if any.
    fn probe(&self) -> Option<Probe>;

    /// Does nothing while a probe is out.
    fn send_probe(&mut self, now: Duration);

    /// Makes it commit a fault that an operator has asked for.
    fn inject(&mut self, fault: Chaos);

    /// In bytes, if it reports that.
    fn heap_used(&self) -> u32 {
        0
    }

    // Generations.

    /// Stops it, and returns its panic message, if it left one.
    fn stop(&mut self) -> String;

    /// Begins to start a new generation in place of a stopped one. The inner error is the new
    /// generation's fault, and the outer one the tender's.
    fn restart(&mut self, plan: Plan) -> Result<Result<(), String>, TenderError>;

    /// Takes the new generation as far as it can go without waiting.
    fn advance(&mut self, service: &mut Self::Service, now: Duration) -> Start;

    /// Tells a generation that is ready of everything that never comes from a snapshot.
    fn begin(
        &mut self,
        service: &mut Self::Service,
        path: &mut PathOf<Self::Service>,
        plan: Plan,
        now: Duration,
    );

    // The loop.

    /// Called about once a millisecond under load, and after each sleep.
    fn housekeeping(&mut self) {}

    /// Asks it to ring the doorbell with its next answer. Returns whether there is one already.
    fn expect_doorbell(&self) -> bool;

    /// Undoes [`Self::expect_doorbell`].
    fn decline_doorbell(&self);

    /// When it next has work that no descriptor announces.
    fn next_due(&self) -> Option<Duration> {
        None
    }

    /// It should poll for this long before it sleeps.
    fn set_polling(&self, _time: Duration) {}

    /// How long other threads have kept it from its processor while it polled, since the last call.
    fn take_absence(&self) -> Option<Duration> {
        None
    }

    /// Makes its thread follow a change of the processor that is reserved for it.
    fn update_affinity(&self) {}
}
