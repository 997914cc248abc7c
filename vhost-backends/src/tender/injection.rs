//! Giving the component a fault that an operator has asked for, at a moment when it hits a request.

use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::Chaos;

use crate::shared::control::Fault;
use crate::shared::state::SharedState;

/// If no request comes for this long, the fault strikes a probe instead.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(100);
/// Poison can only strike a request, and is given up if none comes for this long.
const POISON_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum InjectionStep {
    /// The next request gets this fault.
    Armed(Chaos),
    /// The component has the fault, and the recovery is awaited.
    Delivered,
    /// The next request becomes poison.
    AwaitingVictim,
    /// The component is made to crash each time that it gets the request with this serial.
    Poisoning(u64),
}

#[derive(Debug, Clone, Copy)]
struct Injection {
    /// The supervisor counts injections, and waits for this number to be marked as done.
    number: u64,
    since: Duration,
    step: InjectionStep,
}

/// Follows the one injection that can be under way.
pub struct Injector {
    shared: Rc<SharedState>,
    current: Option<Injection>,
}

impl Injector {
    pub fn new(shared: Rc<SharedState>) -> Self {
        Self { shared, current: None }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.current.is_some()
    }

    /// Takes up a new injection, or times out an old one. Returns a fault that is due without a request.
    pub fn poll(&mut self, probe_is_out: bool, now: Duration) -> Option<Chaos> {
        let Some(Injection { number, since, step }) = self.current else {
            let number = self.shared.injection.get();
            return (number != self.shared.injection_done.get())
                .then(|| self.accept(number, now))?;
        };
        match step {
            InjectionStep::Armed(fault) if now > since + REQUEST_TIMEOUT && !probe_is_out => {
                self.deliver(fault, InjectionStep::Delivered)
            }
            InjectionStep::AwaitingVictim if now > since + POISON_TIMEOUT => {
                self.shared.injection_missed.set(number);
                self.end(number);
                None
            }
            _ => None,
        }
    }

    fn accept(&mut self, number: u64, now: Duration) -> Option<Chaos> {
        let step = match Fault::from_repr(self.shared.injection_kind.get() as u8) {
            Some(Fault::Crash) => InjectionStep::Armed(Chaos::Crash),
            Some(Fault::Hang) => InjectionStep::Armed(Chaos::Hang),
            Some(Fault::DropRequest) => InjectionStep::Armed(Chaos::Drop),
            Some(Fault::PanicKernel) => InjectionStep::Armed(Chaos::PanicKernel),
            Some(Fault::Poison) => InjectionStep::AwaitingVictim,
            // The remaining faults need no request, and have no recovery to wait for.
            other => {
                self.end(number);
                return match other {
                    Some(Fault::Leak) => Some(Chaos::Leak),
                    Some(Fault::BitFlip) => Some(Chaos::BitFlip),
                    _ => None,
                };
            }
        };
        self.current = Some(Injection { number, since: now, step });
        None
    }

    /// The fault that is due right before the request with this serial.
    pub fn before_offer(&mut self, serial: u64, is_calm: bool) -> Option<Chaos> {
        match self.current?.step {
            InjectionStep::Armed(fault) if is_calm => self.deliver(fault, InjectionStep::Delivered),
            InjectionStep::AwaitingVictim if is_calm => {
                self.deliver(Chaos::Crash, InjectionStep::Poisoning(serial))
            }
            InjectionStep::Poisoning(victim) if victim == serial => Some(Chaos::Crash),
            _ => None,
        }
    }

    fn deliver(&mut self, fault: Chaos, next: InjectionStep) -> Option<Chaos> {
        self.current.as_mut()?.step = next;
        Some(fault)
    }

    pub fn on_recovered(&mut self) {
        self.end_at(InjectionStep::Delivered);
    }

    #[inline]
    pub fn on_settled(&mut self, serial: u64) {
        self.end_at(InjectionStep::Poisoning(serial));
    }

    #[inline]
    fn end_at(&mut self, step: InjectionStep) {
        if let Some(injection) = self.current.filter(|injection| injection.step == step) {
            self.end(injection.number);
        }
    }

    fn end(&mut self, number: u64) {
        self.current = None;
        self.shared.injection_done.set(number);
        self.shared.announce();
    }
}
