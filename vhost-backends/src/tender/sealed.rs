//! A sealed component: the tender's end of the window, and the sandbox behind it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use bulkhead_abi::fs::ShareSettings;
use bulkhead_abi::{Chaos, Command, Consumer, Event, Producer, Settings};
use bulkhead_host::describe;
use bulkhead_recovery::Cause;
use bulkhead_recovery::detection::{Verdict, Vitals};
use bulkhead_recovery::escalation::{Escalation, Plan, Rebuild};
use bulkhead_vmms::{Boot, Exit, Image, Monitor, Sandbox, Snapshot, VmmError};

use super::component::{Component, Probe, Start};
use super::{Tender, TenderError};
use crate::tender::grant::Violation;
use crate::tender::requests::Requests;

/// Near enough for any server of the last decade.
const CYCLES_PER_MICROSECOND: u32 = 3000;

struct Bootable {
    image: Image,
    snapshot: Option<Snapshot>,
}

/// What each generation is told first.
#[derive(Default)]
pub struct Briefing {
    pub share: Option<ShareSettings>,
}

pub struct Sealed {
    pub sandbox: Sandbox,
    pub monitor: Monitor,
    running: Bootable,
    other: Option<Bootable>,
    /// While the running image has no snapshot yet. The I/O thread does not wait for it.
    boot: Option<Boot>,
    pub on_previous_image: bool,
    briefing: Briefing,
    events: Producer,
    commands: Consumer,
    /// Counts events across generations.
    last_event: u64,
    last_signalled: u64,
    overflowed: bool,
    pub probe: Option<Probe>,
}

impl Sealed {
    /// Boots the image and starts its first generation.
    pub fn new(
        monitor: Monitor,
        image: Image,
        previous: Option<Image>,
        briefing: Briefing,
    ) -> Result<Self, VmmError> {
        let snapshot = monitor.boot(&image)?;
        let mut component = Self {
            sandbox: monitor.sandbox(&snapshot)?,
            monitor,
            running: Bootable { image, snapshot: Some(snapshot) },
            boot: None,
            other: previous.map(|image| Bootable { image, snapshot: None }),
            on_previous_image: false,
            briefing,
            events: Producer::default(),
            commands: Consumer::default(),
            last_event: 0,
            last_signalled: 0,
            overflowed: false,
            probe: None,
        };
        component.start()?;
        Ok(component)
    }

    pub fn has_other_image(&self) -> bool {
        self.other.is_some()
    }

    fn rebuild(&mut self, plan: Plan) -> Result<(), VmmError> {
        if let Some(other) = self.other.as_mut().filter(|_| plan.switch_image) {
            std::mem::swap(&mut self.running, other);
            self.on_previous_image ^= true;
        }
        if plan.rebuild == Rebuild::Cold {
            self.running.snapshot = None;
        }
        if plan.rebuild == Rebuild::InPlace {
            return self.start();
        }
        match self.running.snapshot.take() {
            Some(snapshot) => self.start_in_fresh_sandbox(snapshot),
            None => {
                self.monitor.reset_doorbell();
                self.boot = Some(self.monitor.begin_boot(&self.running.image)?);
                Ok(())
            }
        }
    }

    /// Returns whether the generation has started.
    fn finish_boot(&mut self) -> Result<bool, VmmError> {
        let Some(mut boot) = self.boot.take() else { return Ok(true) };
        let Some(snapshot) = boot.poll()? else {
            self.boot = Some(boot);
            return Ok(false);
        };
        drop(boot);
        self.start_in_fresh_sandbox(snapshot).map(|()| true)
    }

    /// A snapshot of which no sandbox can be made is not kept.
    fn start_in_fresh_sandbox(&mut self, snapshot: Snapshot) -> Result<(), VmmError> {
        self.sandbox = self.monitor.sandbox(&snapshot)?;
        self.running.snapshot = Some(snapshot);
        self.start()
    }

    fn start(&mut self) -> Result<(), VmmError> {
        self.monitor.reset_doorbell();
        self.sandbox.window().reset();
        (self.events, self.commands, self.overflowed) = Default::default();
        self.briefing.share.iter().for_each(|share| self.sandbox.window().share.write(share));
        self.post(Event::Configure([0; size_of::<Settings>()]));
        self.sandbox.start()
    }

    /// The number that the next event will have.
    pub fn next_event(&self) -> u64 {
        self.last_event + 1
    }

    pub fn post(&mut self, event: Event) {
        self.last_event += 1;
        self.overflowed |= self.events.push(&self.sandbox.window().events, event.encode()).is_err();
    }

    /// Shows the component what has been posted. Returns whether it had to be woken.
    pub fn signal(&mut self) -> bool {
        if std::mem::replace(&mut self.last_signalled, self.last_event) == self.last_event {
            return false;
        }
        let window = self.sandbox.window();
        self.events.publish(&window.events);
        fence(SeqCst);
        let is_asleep = window.component_asleep.load(Relaxed) != 0;
        if is_asleep {
            window.component_asleep.store(0, Relaxed);
            self.sandbox.wake();
        }
        is_asleep
    }

    pub fn next_command(&mut self) -> Result<Option<Command>, Violation> {
        match self.commands.pop(&self.sandbox.window().commands) {
            Ok(entry) if !self.overflowed => Ok(entry.map(Command::decode)),
            _ => Err(Violation::CorruptRing),
        }
    }
}

struct Patient<'a> {
    component: &'a Sealed,
    requests: &'a Requests,
    escalation: &'a Escalation,
}

impl Vitals for Patient<'_> {
    fn owes_answer(&self) -> bool {
        self.probe_is_out() || self.requests.at_component() > 0
    }

    fn probe_is_out(&self) -> bool {
        self.component.probe.is_some()
    }

    fn oldest_unanswered(&self) -> Option<Duration> {
        self.requests.oldest_unanswered().map(|(_, since)| since)
    }

    fn has_answered(&self) -> bool {
        !self.component.commands.is_empty(&self.component.sandbox.window().commands)
    }

    fn cpu_time(&self) -> Duration {
        self.component.sandbox.cpu_time()
    }

    fn exits(&self) -> Option<u64> {
        self.component.sandbox.guest_exits()
    }

    fn interrupt(&self) {
        self.component.sandbox.interrupt();
    }

    fn needs_certainty(&self) -> bool {
        self.escalation.needs_certainty()
    }
}

impl Component for Sealed {
    fn exchange(tender: &mut Tender<Self>, now: Duration) -> bool {
        tender.exchange_commands(now)
    }

    fn examine(tender: &mut Tender<Self>, now: Duration) -> Verdict {
        let Tender { detector, component, requests, escalation, .. } = tender;
        detector.check(now, &Patient { component, requests, escalation })
    }

    fn begin(tender: &mut Tender<Self>, _: Plan, _: Duration) {
        tender.brief_on_disk();
        let Tender { component, shared, .. } = tender;
        shared.snapshot_bytes.set(component.running.snapshot.as_ref().map_or(0, Snapshot::bytes));
        shared.on_previous_image.set(component.on_previous_image);
        shared.component_pid.set(component.sandbox.pid().unwrap_or(0) as u32);
    }

    fn show_ports(tender: &mut Tender<Self>) {
        tender.links.show_in(tender.component.sandbox.window());
    }

    fn exit(&mut self) -> Option<Cause> {
        self.sandbox.exit().map(|exit| match exit {
            Exit::Killed => Cause::Killed,
            Exit::Crashed | Exit::Booted => Cause::Crash,
        })
    }

    fn stop(&mut self) -> String {
        self.sandbox.stop();
        self.probe = None;
        self.sandbox.panic_message()
    }

    fn restart(&mut self, plan: Plan) -> Result<Result<(), String>, TenderError> {
        match self.rebuild(plan) {
            Err(_) if !self.monitor.is_usable() => Err(TenderError::LauncherDied),
            rebuilt => Ok(rebuilt.map_err(|error| describe(&error))),
        }
    }

    fn advance(&mut self, _: Duration) -> Start {
        match self.finish_boot() {
            Ok(true) => Start::Ready,
            Ok(false) => Start::Pending,
            Err(error) => Start::Failed(describe(&error)),
        }
    }

    fn probe(&mut self) -> &mut Option<Probe> {
        &mut self.probe
    }

    fn commit(&mut self, fault: Chaos, seed: u64) {
        self.post(Event::Chaos(fault, seed));
    }

    fn send_probe(&mut self, now: Duration) {
        if self.probe.is_none() {
            self.probe = Some(Probe { event: self.next_event(), since: now });
            self.post(Event::Probe(self.next_event()));
        }
    }

    fn expect_doorbell(&self) -> bool {
        self.sandbox.window().tender_asleep.store(1, Relaxed);
        fence(SeqCst);
        !self.commands.is_empty(&self.sandbox.window().commands)
    }

    fn decline_doorbell(&self) {
        self.sandbox.window().tender_asleep.store(0, Relaxed);
    }

    fn set_polling(&self, time: Duration) {
        let cycles =
            (time.as_micros() * u128::from(CYCLES_PER_MICROSECOND)).try_into().unwrap_or(u32::MAX);
        self.sandbox.window().poll_cycles.store(cycles, Relaxed);
    }

    fn take_absence(&self) -> Option<Duration> {
        let cycles = self.sandbox.window().absent_cycles.swap(0, Relaxed);
        Some(Duration::from_micros((cycles / CYCLES_PER_MICROSECOND).into()))
    }

    fn update_affinity(&self) {
        self.sandbox.interrupt();
    }

    fn set_time(&mut self, now: Duration) {
        // A store would take the line from the component's cache.
        let (shown, seconds) = (&self.sandbox.window().seconds, now.as_secs() as u32);
        if shown.load(Relaxed) != seconds {
            shown.store(seconds, Relaxed);
        }
    }

    fn heap_used(&self) -> u32 {
        self.sandbox.window().heap_used.load(Relaxed)
    }
}
