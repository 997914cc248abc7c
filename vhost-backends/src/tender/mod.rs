//! The process that owns one component's sandbox, its port and its host resources.
//!
//! This file is the I/O thread's loop. It never blocks on the component, the tenant or a log.

mod chaos;
mod component;
mod data_path;
mod polling;
mod recover;
mod start;
mod syscalls;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::confine::ConfineError;
use bulkhead_host::parcel::ParcelError;
use bulkhead_recovery::detection::{CHECK_INTERVAL, Detector};
use bulkhead_recovery::escalation::{Escalation, Plan};
use bulkhead_vmms::{ImageError, VmmError};
use nix::sys::signalfd::SignalFd;

use self::chaos::Injection;
use self::component::Component;
use self::polling::Polling;
use self::recover::PostMortem;
pub use self::start::run;
use crate::board::SharedBoard;
use crate::config::Policy;
use crate::control::State;
use crate::disk::DiskCalls;
use crate::grant::Grant;
use crate::kit::{Role, Roles};
use crate::poller::Poller;
use crate::port::{Device, Drain, Port, PortError};
use crate::requests::Requests;

/// The arguments on which the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "tender"];

#[derive(Debug, thiserror::Error)]
pub enum TenderError {
    #[error("cannot hear the supervisor")]
    Supervisor(#[from] ParcelError),
    #[error("cannot use io_uring (see the sysctl kernel.io_uring_disabled)")]
    Uring(#[source] io::Error),
    #[error("the component {0} before answering its first probe")]
    Unfit(&'static str),
    #[error("cannot open the image again")]
    Reopen(#[source] io::Error),
    #[error("the launcher of component processes has died")]
    LauncherDied,
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Vmm(#[from] VmmError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Port(#[from] PortError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug, Clone, Copy)]
enum Life {
    /// Elected, and waiting for the last tender's host calls to finish.
    Inheriting {
        since: Duration,
    },
    Running,
    /// Waiting for the last generation's host calls to finish, and for the plan's delay.
    Stopped {
        plan: Plan,
        not_before: Duration,
    },
}

struct Tender {
    policy: Policy,
    grant: Grant,
    device: Rc<Device>,
    board: Rc<SharedBoard>,
    poller: Poller,
    port: Port,
    disk: DiskCalls,
    component: Component,
    requests: Requests,
    /// Slots that are yet to be offered, in submission order.
    waiting: VecDeque<usize>,
    life: Life,
    /// When this generation began, and how many requests had been completed by then.
    birth: (Duration, u64),
    /// Held until the new generation has answered its first probe.
    post_mortem: Option<PostMortem>,
    /// The component has failed so often that requests are held.
    down: bool,
    detector: Detector,
    escalation: Escalation,
    throttled_until: Duration,
    injection: Option<Injection>,
    polling: Polling,
    stopping: bool,
    /// SIGTERM, which is blocked from birth.
    termination: SignalFd,
    roles: Roles,
}

impl Tender {
    /// Returns when told to stop, once the requests in flight are done.
    fn serve(&mut self) -> Result<(), TenderError> {
        let (mut now, mut next_chores) = (clock::now(), Duration::ZERO);
        loop {
            let mut worked = self.port.converse()?;
            worked |= self.give_up_what_cannot_drain();
            if self.revive(now)? {
                (worked, now) = (true, clock::now());
            }
            worked |= self.move_requests(now);
            if now >= next_chores {
                next_chores = now + CHECK_INTERVAL / 2;
                self.listen(Duration::ZERO);
                self.chores(now);
                if self.has_drained() {
                    return Ok(());
                }
                now = clock::now();
                continue;
            }
            if worked {
                now = clock::now();
                self.polling.worked(now);
            } else if self.notice_exit() {
                now = clock::now();
            } else if self.polling.goes_on(now) {
                // The tenant or the vCPU may be waiting for this very processor.
                std::thread::yield_now();
                let began = std::mem::replace(&mut now, clock::now());
                if self.polling.idled(began, now) {
                    self.component.set_polling(self.polling.window());
                }
            } else {
                let slept = self.sleep(now);
                now = clock::now();
                if slept {
                    self.chores(now);
                }
            }
        }
    }

    fn listen(&mut self, patience: Duration) {
        if self.poller.wait(patience) {
            self.port.hear_news();
            // Stopping is the supervisor's business, while there is one.
            if matches!(self.termination.read_signal(), Ok(Some(_)))
                && self.roles.pid(Role::Supervisor).is_none()
            {
                self.board.stop.set(true);
            }
        }
    }

    fn chores(&mut self, now: Duration) {
        self.board.beat.set_time(now);
        self.stopping = self.board.stop.is_set();
        self.read_injection(now);
        if matches!(self.life, Life::Running) && !self.notice_exit() {
            self.examine(now);
        }
        self.show();
    }

    fn show(&self) {
        let board = &self.board;
        board.in_flight.set(self.requests.len() as u64);
        board.heap_used.set(self.component.heap_used());
        let held = if self.down { self.requests.len() } else { self.disk.held() } as u64;
        let was_holding = board.held.is_set();
        board.held.set(held);
        if was_holding != (held > 0) {
            board.announce();
        }
        board.set_state(match self.life {
            _ if self.down => State::Down,
            Life::Inheriting { .. } | Life::Stopped { .. } => State::Fencing,
            Life::Running if self.escalation.is_isolating() => State::Isolating,
            Life::Running if self.disk.held() > 0 => State::DiskFull,
            Life::Running => State::Serving,
        });
    }

    /// Returns whether it did sleep.
    fn sleep(&mut self, now: Duration) -> bool {
        self.show();
        let has_commands = self.component.expect_doorbell() && matches!(self.life, Life::Running);
        let idle = !(has_commands || (self.takes_new_requests(now) && self.port.expect_kicks()));
        if idle {
            let patience = self.patience(now);
            self.listen(patience);
        }
        self.component.decline_doorbell();
        self.port.decline_kicks();
        idle
    }

    fn patience(&mut self, now: Duration) -> Duration {
        let awaits_memory = !self.requests.is_full() && self.port.inherited() > 0;
        let next_beat = self.policy.stuck_after / 2;
        let next_look = match self.life {
            // No event marks the end of another process's lock.
            Life::Inheriting { since } => {
                ((now - since) / 8).clamp(Duration::from_micros(20), Duration::from_millis(10))
            }
            Life::Running if self.owes_answer() || self.injection.is_some() => CHECK_INTERVAL,
            _ if self.stopping || awaits_memory => CHECK_INTERVAL,
            Life::Stopped { not_before, .. } if now < not_before => not_before - now,
            Life::Running | Life::Stopped { .. } => next_beat,
        };
        let deadlines =
            [self.disk.next_due(), Some(self.throttled_until).filter(|&until| until > now)];
        deadlines
            .into_iter()
            .flatten()
            .map(|due| due.saturating_sub(now))
            .fold(next_look.min(next_beat), Duration::min)
    }

    /// A frontend waits for a ring to stop without a timeout, and held requests may never finish.
    /// They stay in the ledger, and are replayed when the ring starts again.
    fn give_up_what_cannot_drain(&mut self) -> bool {
        let drain = self.port.drain();
        if drain.is_none() && !self.stopping {
            return false;
        }
        // With every slot held, what the queue inherited cannot even be taken.
        let is_jammed =
            self.requests.is_full() && (self.down || self.disk.held() == self.requests.len());
        let disowned = matches!(drain, Some(Drain::Queue(queue)) if is_jammed && self.port.disown_inherited(queue));
        let hopeless = self.requests.iter().filter(|&(slot, request)| {
            let is_held = self.down || self.disk.is_held(slot);
            drain == Some(Drain::All)
                || (is_held && (self.stopping || drain == Some(Drain::Queue(request.queue))))
        });
        let slots: Vec<_> = hopeless.map(|(slot, _)| slot).collect();
        self.abandon(&slots) | disowned
    }

    fn has_drained(&mut self) -> bool {
        let fenced = !matches!(self.life, Life::Inheriting { .. });
        self.stopping && fenced && self.requests.len() == 0 && self.port.inherited() == 0
    }
}
