//! The init's end of the window: one doorbell each way, which its threads share.

use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

use bulkhead_host::describe;
use bulkhead_host::ipc::Fd;
use bulkhead_linux_abi::bell::{Bell, RING};
use bulkhead_linux_abi::queue;
use bulkhead_linux_abi::window::{BootStage, Death, InjectedFault, Queue, Window, Word};
use rustix::process::Signal;

use crate::InitError;
use crate::watched::Daemon;

/// Threads need a large stack: resolving a node recurses through its ancestors, and a tenant
/// chooses how many there are.
const STACK_BYTES: usize = 128 << 20;

/// The channel by which the init and the tender wake each other: a serial line in a VM, and two eventfds on the host.
pub enum Doorbell {
    Serial(Fd),
    Events { from_tender: Bell, to_tender: Bell },
}

/// What the init's threads share through a [`Link`].
pub struct Shared {
    pub window: Window,
    doorbell: Doorbell,
    /// This bell and the next four wake threads within the init. Each rings when its thread may have work.
    pub orders: Bell,
    pub requests: Bell,
    pub disk: Bell,
    pub journal: Bell,
    pub deaths: Bell,
    pub daemon: OnceLock<Daemon>,
}

/// A thread's handle on the window and the doorbells.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

impl std::ops::Deref for Link {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Link {
    pub fn new(window: Window, doorbell: Doorbell) -> io::Result<Self> {
        Ok(Self(Arc::new(Shared {
            window,
            doorbell,
            orders: Bell::new()?,
            requests: Bell::new()?,
            disk: Bell::new()?,
            journal: Bell::new()?,
            deaths: Bell::new()?,
            daemon: OnceLock::new(),
        })))
    }

    pub fn ring(&self) {
        match &self.doorbell {
            Doorbell::Serial(line) => _ = rustix::io::write(line, &[RING]),
            Doorbell::Events { to_tender, .. } => to_tender.ring(),
        }
    }

    pub fn reach(&self, stage: BootStage) {
        self.window.set(Word::Reached, stage as u64);
        self.ring();
    }

    /// Reports the domain's death, and waits for the host to end the domain.
    pub fn die(&self, death: Death, message: &str) -> ! {
        self.window.report_death(death, message);
        self.ring();
        self.deaths.ring();
        loop {
            std::thread::park();
        }
    }

    /// Runs the work in a new thread. If it fails or panics, the domain dies.
    pub fn spawn(
        &self,
        work: impl FnOnce(&Self) -> Result<(), InitError> + Send + 'static,
    ) -> io::Result<()> {
        let link = self.clone();
        let run =
            move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&link))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => link.die(Death::Crashed, &describe(&error)),
                Err(_) => link.die(Death::Crashed, "the init panicked"),
            };
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run).map(drop)
    }

    /// Answers probes, injects faults, and passes the doorbell on to the threads that have work.
    pub fn run_event_loop(&self, is_busy: impl Fn() -> bool) -> ! {
        let window = &self.window;
        let mut seen = [0; 5];
        let mut ignores_probes = false;
        loop {
            let count = |queue, side: usize| u64::from(queue::counts(&window.area(queue))[side]);
            let news = [
                (window.get(Word::Order), &self.orders),
                (window.get(Word::Connection), &self.requests),
                (count(Queue::Requests, 0), &self.requests),
                (count(Queue::Disk, 1), &self.disk),
                (count(Queue::Journal, 1), &self.journal),
            ];
            for ((value, bell), seen) in news.into_iter().zip(&mut seen) {
                if std::mem::replace(seen, value) != value {
                    bell.ring();
                }
            }
            match (InjectedFault::from_repr(window.get(Word::Chaos)), self.daemon.get()) {
                (None, _) => {}
                (Some(InjectedFault::KillDaemon), Some(daemon)) => daemon.signal(Signal::ABORT),
                (Some(InjectedFault::KillDaemon), None) => {
                    self.die(Death::Crashed, "injected crash")
                }
                (Some(InjectedFault::StopDaemon), Some(daemon)) => daemon.signal(Signal::STOP),
                (Some(InjectedFault::StopDaemon), None) => ignores_probes = true,
                // Only in a VM: under process isolation the kernel is the host's.
                (Some(InjectedFault::PanicKernel), _)
                    if matches!(self.doorbell, Doorbell::Serial(_)) =>
                {
                    let _ = std::fs::write("/proc/sysrq-trigger", "c");
                }
                (Some(InjectedFault::PanicKernel), _) => {}
            }
            let probe = window.get(Word::Probe);
            if probe != window.get(Word::Alive) && !ignores_probes {
                // Leave the probe unanswered if the engine is stopped. An idle engine's stop would otherwise go
                // unnoticed.
                let states = self.daemon.get().map(Daemon::states).unwrap_or_default();
                if !states.contains(&'T') {
                    window.set(
                        Word::Busy,
                        (states.contains(&'D') && !matches!(self.doorbell, Doorbell::Serial(_))
                            || is_busy())
                        .into(),
                    );
                    window.set(Word::Alive, probe);
                    self.ring();
                }
            }
            self.await_doorbell();
        }
    }

    fn await_doorbell(&self) {
        match &self.doorbell {
            Doorbell::Serial(line) => _ = <&File>::read(&mut &**line, &mut [0; 256]),
            Doorbell::Events { from_tender, .. } => from_tender.wait(),
        }
    }

    pub fn await_order(&self, stage: BootStage) {
        while self.window.get(Word::Order) < stage as u64 {
            self.orders.wait();
        }
    }
}
