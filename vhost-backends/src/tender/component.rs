//! The tender's end of the window, and the sandbox behind it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use bulkhead_abi::fs::ShareSettings;
use bulkhead_abi::{Command, Consumer, Event, Producer, Settings};
use bulkhead_recovery::escalation::{Plan, Rebuild};
use bulkhead_vmms::{Image, Monitor, Sandbox, Snapshot, VmmError};

use crate::grant::Violation;

struct Bootable {
    image: Image,
    snapshot: Option<Snapshot>,
}

impl Bootable {
    fn sandbox(&mut self, monitor: &Monitor) -> Result<Sandbox, VmmError> {
        let snapshot = self.snapshot.take().map_or_else(|| monitor.boot(&self.image), Ok)?;
        let sandbox = monitor.sandbox(&snapshot)?;
        self.snapshot = Some(snapshot);
        Ok(sandbox)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Probe {
    pub event: u64,
    pub since: Duration,
}

/// What each generation is told first.
#[derive(Default)]
pub struct Briefing {
    pub settings: Option<Settings>,
    pub share: Option<ShareSettings>,
}

pub struct Component {
    pub sandbox: Sandbox,
    pub monitor: Monitor,
    running: Bootable,
    other: Option<Bootable>,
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

impl Component {
    /// Boots the image and starts its first generation.
    pub fn new(
        monitor: Monitor,
        image: Image,
        previous: Option<Image>,
        briefing: Briefing,
    ) -> Result<Self, VmmError> {
        let mut running = Bootable { image, snapshot: None };
        let mut component = Self {
            sandbox: running.sandbox(&monitor)?,
            monitor,
            running,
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
        component.restart(Plan::RESTORE)?;
        Ok(component)
    }

    pub fn has_other_image(&self) -> bool {
        self.other.is_some()
    }

    pub fn stop(&mut self) {
        self.sandbox.stop();
        self.probe = None;
    }

    /// Starts a new generation in place of a stopped one.
    pub fn restart(&mut self, plan: Plan) -> Result<(), VmmError> {
        if let Some(other) = self.other.as_mut().filter(|_| plan.switch_image) {
            std::mem::swap(&mut self.running, other);
            self.on_previous_image ^= true;
        }
        if plan.rebuild == Rebuild::Cold {
            self.running.snapshot = None;
        }
        if plan.rebuild != Rebuild::InPlace {
            self.sandbox = self.running.sandbox(&self.monitor)?;
        }
        self.monitor.reset_doorbell();
        self.sandbox.window().reset();
        (self.events, self.commands, self.overflowed) = Default::default();
        self.briefing.share.iter().for_each(|share| self.sandbox.window().share.write(share));
        self.post(Event::Configure(self.briefing.settings.unwrap_or([0; size_of::<Settings>()])));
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

    /// Does nothing while one is out.
    pub fn send_probe(&mut self, now: Duration) {
        if self.probe.is_none() {
            self.probe = Some(Probe { event: self.next_event(), since: now });
            self.post(Event::Probe(self.next_event()));
        }
    }

    /// Wakes the component if it sleeps through what has been posted.
    pub fn signal(&mut self) {
        if self.last_signalled != self.last_event {
            self.last_signalled = self.last_event;
            fence(SeqCst);
            if self.sandbox.window().component_asleep.load(Relaxed) != 0 {
                self.sandbox.window().component_asleep.store(0, Relaxed);
                self.sandbox.wake();
            }
        }
    }

    pub fn next_command(&mut self) -> Result<Option<Command>, Violation> {
        match self.commands.pop(&self.sandbox.window().commands) {
            Ok(entry) if !self.overflowed => Ok(entry.map(Command::decode)),
            _ => Err(Violation::CorruptRing),
        }
    }

    /// Asks for the doorbell with the next command, and returns whether one has arrived already.
    pub fn expect_doorbell(&self) -> bool {
        self.sandbox.window().tender_asleep.store(1, Relaxed);
        fence(SeqCst);
        !self.commands.is_empty(&self.sandbox.window().commands)
    }

    pub fn decline_doorbell(&self) {
        self.sandbox.window().tender_asleep.store(0, Relaxed);
    }

    pub fn set_polling(&self, time: Duration) {
        /// Near enough for any server of the last decade.
        const CYCLES_PER_MICROSECOND: u128 = 3000;
        let cycles = (time.as_micros() * CYCLES_PER_MICROSECOND).try_into().unwrap_or(u32::MAX);
        self.sandbox.window().poll_cycles.store(cycles, Relaxed);
    }

    pub fn set_time(&self, now: Duration) {
        // A store would take the line from the component's cache.
        let (shown, seconds) = (&self.sandbox.window().seconds, now.as_secs() as u32);
        if shown.load(Relaxed) != seconds {
            shown.store(seconds, Relaxed);
        }
    }

    pub fn snapshot_bytes(&self) -> u64 {
        self.running.snapshot.as_ref().map_or(0, Snapshot::bytes)
    }

    pub fn heap_used(&self) -> u32 {
        self.sandbox.window().heap_used.load(Relaxed)
    }
}
