//! What to do about a component's fault, given the faults before it.
//!
//! ```text
//!            fault               fault
//! Healthy ─────────▶ Replaying ─────────▶ Isolating ◀─┐ fault before the probe: boot cold, back off
//!    ▲      step 1       │       step 2       │  └────┘ fault on the lone request: a strike
//!    └───────────────────┴────────────────────┘
//!      the probe is answered and every suspect has settled
//! ```
//!
//! Requests are named by serial numbers, which rise in submission order and survive replay.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Cause;

const STRIKES: u32 = 3;
const MAX_BUDGET_DOUBLINGS: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// So many faults with nothing settled between them, each while isolating or so soon after the
/// last, are a component that cannot stay up, whatever it answers to probes.
const CHURN_FAULTS: u32 = 20;
const CHURN_GAP: Duration = Duration::from_millis(20);

/// A port that has sent no poison for this long starts with a clean record.
const POISON_MEMORY: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rebuild {
    /// Restore the snapshot in the same sandbox.
    InPlace,
    /// Restore the snapshot in a fresh sandbox.
    Fresh,
    /// Boot the image again.
    Cold,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Plan {
    /// 1 to 4.
    pub step: u8,
    pub rebuild: Rebuild,
    /// Change to the other of the current and the previous image.
    pub switch_image: bool,
    pub delay: Duration,
    pub budget_factor: u32,
}

impl Plan {
    pub const RESTORE: Self = Self {
        step: 1,
        rebuild: Rebuild::InPlace,
        switch_image: false,
        delay: Duration::ZERO,
        budget_factor: 1,
    };
}

#[derive(Debug, Clone, Copy)]
pub struct Fault {
    pub cause: Cause,
    /// The request that awaited a command, if exactly one did.
    pub lone_request: Option<u64>,
    pub at: Duration,
}

/// A request that has been proved poison, and must now fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Poison {
    pub request: u64,
    /// How long to take nothing more from its port.
    pub throttle: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Healthy,
    Replaying,
    Isolating,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SuspectState {
    Suspect,
    OnOtherImage,
    Poison,
}

#[derive(Debug, Clone, Copy)]
struct LoneSuspect {
    request: u64,
    cause: Cause,
    strikes: u32,
    attempts: u32,
    state: SuspectState,
}

#[derive(Debug, Clone)]
pub struct Escalation {
    phase: Phase,
    has_other_image: bool,
    probed: bool,
    /// What was in flight at the last fault and has not settled.
    suspects: BTreeSet<u64>,
    lone_suspect: Option<LoneSuspect>,
    failed_starts: u32,
    churn: u32,
    churn_until: Duration,
    poisons: u32,
    last_poison: Duration,
}

impl Escalation {
    pub fn new(has_other_image: bool) -> Self {
        Self {
            phase: Phase::Healthy,
            has_other_image,
            probed: true,
            suspects: BTreeSet::new(),
            lone_suspect: None,
            failed_starts: 0,
            churn: 0,
            churn_until: Duration::ZERO,
            poisons: 0,
            last_poison: Duration::ZERO,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.phase == Phase::Healthy
    }

    pub fn is_isolating(&self) -> bool {
        self.phase == Phase::Isolating
    }

    /// Whether one more timeout would fail a request, or keep the component from starting. The
    /// detectors then wait for so long that neither a small budget nor a busy host can decide that.
    pub fn needs_certainty(&self) -> bool {
        let is_at_stake = |suspect: LoneSuspect| suspect.strikes + 1 >= STRIKES;
        self.failed_starts > 0 || self.lone_suspect.is_some_and(is_at_stake)
    }

    /// Whether the request may go to the component now.
    pub fn admits(&self, request: u64) -> bool {
        !self.is_isolating() || (self.probed && self.suspects.first() == Some(&request))
    }

    pub fn on_fault(&mut self, fault: Fault, in_flight: impl IntoIterator<Item = u64>) -> Plan {
        self.suspects = in_flight.into_iter().collect();
        self.churn = if fault.at < self.churn_until || self.is_isolating() {
            self.churn.saturating_add(1)
        } else {
            0
        };
        let started = std::mem::replace(&mut self.probed, false);
        let mut plan = match self.phase {
            Phase::Healthy => Plan::RESTORE,
            Phase::Replaying => isolate(0),
            Phase::Isolating if started => self.on_isolated_fault(fault),
            Phase::Isolating => self.fail_to_start(),
        };
        if self.churn >= CHURN_FAULTS && plan.step < 3 {
            plan = Plan {
                step: 4,
                rebuild: Rebuild::Cold,
                delay: backoff(self.churn - CHURN_FAULTS),
                ..plan
            };
        }
        self.phase = if plan.step == 1 { Phase::Replaying } else { Phase::Isolating };
        self.churn_until = fault.at + plan.delay + CHURN_GAP * if plan.step == 4 { 10 } else { 1 };
        plan
    }

    /// A fault of a component that had answered its probe and was given one request at a time.
    fn on_isolated_fault(&mut self, fault: Fault) -> Plan {
        let Some(request) = fault.lone_request.filter(|_| fault.cause.may_be_due_to_request())
        else {
            return Plan { switch_image: self.clear_suspect(), ..isolate(0) };
        };
        let fresh = LoneSuspect {
            request,
            cause: fault.cause,
            strikes: 0,
            attempts: 0,
            state: SuspectState::Suspect,
        };
        let suspect = self.lone_suspect.insert(
            self.lone_suspect.filter(|suspect| suspect.request == request).unwrap_or(fresh),
        );
        suspect.attempts = suspect.attempts.saturating_add(1);
        suspect.strikes = if suspect.cause == fault.cause { suspect.strikes + 1 } else { 1 };
        suspect.cause = fault.cause;
        let plan = isolate(suspect.attempts);
        let (state, switch_image) = match suspect.state {
            SuspectState::OnOtherImage => (SuspectState::Poison, true),
            _ if suspect.strikes < STRIKES => {
                return Plan { delay: attempt_delay(suspect.attempts), ..plan };
            }
            _ if self.has_other_image => (SuspectState::OnOtherImage, true),
            _ => (SuspectState::Poison, false),
        };
        suspect.state = state;
        Plan { step: 3, switch_image, ..plan }
    }

    fn fail_to_start(&mut self) -> Plan {
        let delay = backoff(self.failed_starts);
        self.failed_starts = self.failed_starts.saturating_add(1);
        let switch_image = match &mut self.lone_suspect {
            // The other image cannot help, so the verdict of this one stands.
            Some(suspect) if suspect.state == SuspectState::OnOtherImage => {
                suspect.state = SuspectState::Poison;
                self.has_other_image = false;
                true
            }
            // A component that fails its probe is no witness against a request.
            _ => self.clear_suspect(),
        };
        Plan { step: 4, rebuild: Rebuild::Cold, switch_image, delay, ..isolate(0) }
    }

    /// Returns whether that leaves the other image running for no reason.
    fn clear_suspect(&mut self) -> bool {
        self.lone_suspect.take().is_some_and(|suspect| suspect.state == SuspectState::OnOtherImage)
    }

    /// The first probe of a generation has been answered. The caller settles a poison request.
    pub fn on_started(&mut self, now: Duration) -> Option<Poison> {
        self.probed = true;
        self.failed_starts = 0;
        self.heal_if_clear();
        let request =
            self.lone_suspect.filter(|suspect| suspect.state == SuspectState::Poison)?.request;
        let repeats = if now < self.last_poison + POISON_MEMORY { self.poisons } else { 0 };
        (self.poisons, self.last_poison) = (repeats.saturating_add(1), now);
        Some(Poison {
            request,
            throttle: repeats.checked_sub(STRIKES).map_or(Duration::ZERO, backoff),
        })
    }

    /// The request has completed, has been given up, or waits for something other than the component.
    pub fn on_settled(&mut self, request: u64) {
        self.churn = 0;
        if !self.is_healthy() {
            self.suspects.remove(&request);
            self.lone_suspect.take_if(|suspect| suspect.request == request);
            self.heal_if_clear();
        }
    }

    fn heal_if_clear(&mut self) {
        if self.probed && self.suspects.is_empty() {
            self.phase = Phase::Healthy;
        }
    }
}

/// Step 2. The hang budget grows, so that a request that is merely expensive gets through.
fn isolate(attempts: u32) -> Plan {
    let budget_factor = 1 << attempts.saturating_add(1).min(MAX_BUDGET_DOUBLINGS);
    Plan { step: 2, rebuild: Rebuild::Fresh, budget_factor, ..Plan::RESTORE }
}

/// A request that fails a different way each time is never proved poison, and is held.
fn attempt_delay(attempts: u32) -> Duration {
    attempts.checked_sub(2 * STRIKES).map_or(Duration::ZERO, backoff)
}

fn backoff(repeats: u32) -> Duration {
    (FIRST_BACKOFF * (1 << repeats.min(16))).min(MAX_BACKOFF)
}
