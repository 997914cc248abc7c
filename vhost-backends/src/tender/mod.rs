//! The process that owns one component's sandbox, its ports and its host resources.
//!
//! This file is the I/O thread's loop. It never blocks on the component, the tenant or a log.

mod chaos;
mod commands;
mod component;
mod data_path;
pub(crate) mod grant;
pub mod image_job;
mod linux;
mod polling;
pub(crate) mod ports;
mod recover;
pub(crate) mod requests;
mod sealed;
mod sharing;
mod stall;
mod start;
mod storage;
pub(crate) mod switching;
pub(crate) mod syscalls;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::IpcError;
use bulkhead_host::sandbox::confine::ConfineError;
use bulkhead_host::sched::affinity::{self, CpuChoice};
use bulkhead_recovery::detection::{CHECK_INTERVAL, Detector};
use bulkhead_recovery::escalation::{Escalation, Plan};
use bulkhead_vmms::{ImageError, VmmError};
use nix::sys::signalfd::SignalFd;

use self::chaos::Injection;
use self::component::Component;
use self::polling::{Advice, Polling};
use self::recover::PostMortem;
use self::stall::Outage;
pub use self::start::run;
use self::storage::Storage;
use self::switching::Switching;
use crate::handles::{Role, Roles};
use crate::services::blk::{DiskCalls, SharedDisk};
use crate::services::fs::Share;
use crate::shared::config::{Limits, Policy};
use crate::shared::control::State;
use crate::shared::state::SharedState;
use crate::tender::grant::Grant;
use crate::tender::ports::{Link, Links};
use crate::tender::requests::Requests;
use crate::vhost_user::poller::{Poller, Source};
use crate::vhost_user::{Device, Drain, PortError};

/// Whatever `stuck_after` is, so that one alert fits every backend.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// The arguments on which the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "tender"];

#[derive(Debug, thiserror::Error)]
pub enum TenderError {
    #[error("cannot hear the supervisor")]
    Supervisor(#[from] IpcError),
    #[error("cannot use io_uring (see the sysctl kernel.io_uring_disabled)")]
    Uring(#[source] io::Error),
    #[error("cannot use asynchronous I/O (see the sysctl fs.aio-max-nr)")]
    Aio(#[source] io::Error),
    #[error("the component {0} before answering its first probe")]
    Unfit(&'static str),
    #[error(
        "a Linux component takes its image from --domain-image, and a rollout starts it afresh"
    )]
    NotSealed,
    #[error("cannot open the image again")]
    Reopen(#[source] io::Error),
    #[error("the tender's user cannot enter the shared directory")]
    Closed(#[source] io::Error),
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
    /// Finding out which of the last tender's host calls took effect, and making the rest.
    Settling,
    /// Waiting for a domain, and for that to attach its data.
    Starting(Plan),
    Running,
    /// Waiting for the last generation's host calls to finish, and for the plan's delay.
    Stopped {
        plan: Plan,
        not_before: Duration,
    },
}

struct Tender<C> {
    policy: Policy,
    grant: Grant,
    device: Rc<Device>,
    shared: Rc<SharedState>,
    poller: Poller,
    links: Links,
    /// For a disk, whichever its component.
    disk_state: Option<SharedDisk>,
    limits: Limits,
    /// The port that is asked for requests first.
    next_port: u16,
    /// At most one of these two.
    disk: Option<DiskCalls>,
    share: Option<Share>,
    /// With a disk of a sealed component's.
    storage: Option<Storage>,
    switching: Switching,
    component: C,
    requests: Requests,
    /// Slots that are yet to be offered, in submission order.
    waiting: VecDeque<usize>,
    life: Life,
    /// When this generation began, and how many requests had been completed by then.
    birth: (Duration, u64),
    /// Held until the new generation has answered its first probe.
    post_mortem: Option<PostMortem>,
    outage: Option<Outage>,
    /// The component has failed so often that requests are held.
    down: bool,
    detector: Detector,
    escalation: Escalation,
    injection: Option<Injection>,
    polling: Polling,
    next_housekeeping: Duration,
    /// The time at which this turn of the loop began. Reading the clock for each request would cost too much.
    last_look: Duration,
    stopping: bool,
    /// SIGTERM, which is blocked from birth.
    termination: SignalFd,
    roles: Roles,
}

impl<C: Component> Tender<C> {
    /// Returns when told to stop, once the requests in flight are done.
    fn serve(&mut self) -> Result<(), TenderError> {
        let mut now = clock::now();
        loop {
            let mut worked = self.attend_ports()?;
            if self.revive(now)? {
                (worked, now) = (true, clock::now());
            }
            worked |= self.move_requests(now);
            if now >= self.next_housekeeping {
                self.listen(Duration::ZERO);
                self.next_housekeeping = now + CHECK_INTERVAL / 2;
                self.housekeeping(now);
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
            } else if self.polling.goes_on(now, self.requests.len()) {
                // The tenant or the vCPU may be waiting for this very processor.
                std::thread::yield_now();
                let began = std::mem::replace(&mut now, clock::now());
                if self.polling.idled(began, now) {
                    self.announce_polling();
                }
            } else {
                let slept = self.sleep(now);
                now = clock::now();
                if slept {
                    self.housekeeping(now);
                }
            }
        }
    }

    fn announce_polling(&self) {
        self.component.set_polling(self.polling.window());
        self.share.iter().for_each(|share| share.set_polling(self.polling.window()));
    }

    fn review_polling(&mut self, now: Duration) {
        let advice = self
            .polling
            .review(now, self.requests.at_component() > 0, || self.component.take_absence());
        match advice {
            Advice::Stay => return,
            Advice::Gather => affinity::reserve_here(),
            Advice::Part => {}
            Advice::Release => affinity::release(),
        }
        affinity::take(if advice == Advice::Gather {
            CpuChoice::Reserved
        } else {
            CpuChoice::Common
        });
        self.announce_polling();
        self.component.update_affinity();
    }

    /// Returns whether there was anything to do.
    fn attend_ports(&mut self) -> Result<bool, PortError> {
        if self.links.has_taps {
            self.listen(Duration::ZERO);
        }
        let mut worked = false;
        for port in 0..self.links.limit() {
            worked |= self.links.get(port).map_or(Ok(false), Link::handle_messages)?;
            worked |= self.give_up_what_cannot_drain(port);
        }
        let was_behind = self.links.is_behind();
        if was_behind {
            self.links.follow_port_table()?;
            C::show_ports(self);
            self.links.acknowledge_port_table();
        }
        if (worked || was_behind) && !matches!(self.life, Life::Inheriting { .. }) {
            self.follow_frontends();
        }
        Ok(worked)
    }

    fn listen(&mut self, timeout: Duration) {
        for source in self.poller.wait(timeout) {
            match source {
                Source::Ring => {}
                Source::Port(number) => {
                    self.links.get(number).into_iter().for_each(Link::hear_news)
                }
                Source::Orders => {
                    self.next_housekeeping = Duration::ZERO;
                    // Stopping is the supervisor's business, while there is one.
                    if matches!(self.termination.read_signal(), Ok(Some(_)))
                        && self.roles.pid(Role::Supervisor).is_none()
                    {
                        self.shared.stop.set(true);
                    }
                }
            }
        }
    }

    fn housekeeping(&mut self, now: Duration) {
        self.shared.beat.set_time(now);
        self.component.set_time(now);
        self.stopping = self.shared.stop.is_set();
        self.read_injection(now);
        self.watch_outage(now);
        self.follow_disk();
        if matches!(self.life, Life::Running) && !self.notice_exit() {
            self.examine(now);
        }
        self.links.iter().for_each(|link| link.tidy(now));
        self.review_polling(now);
        self.show();
    }

    fn held_by_disk(&self) -> usize {
        let own = if self.component.waits_for_room() { self.requests.len().max(1) } else { 0 };
        self.disk.as_ref().map_or(own, DiskCalls::held)
    }

    /// When the oldest request was taken, of those that do not wait for a file lock by choice.
    fn oldest_taken(&self) -> Option<Duration> {
        let is_busy = |&(slot, _): &(usize, _)| {
            self.share.as_ref().is_none_or(|share| !share.has_waited_for_lock(slot))
        };
        self.requests.iter().filter(is_busy).map(|(_, request)| request.taken_at).min()
    }

    fn show(&self) {
        let shared = &self.shared;
        match self.life {
            // The last tender's figures stand until its requests are taken over.
            Life::Inheriting { .. } if shared.oldest_taken.is_set() => {}
            Life::Inheriting { since } => shared.oldest_taken.set_time(since),
            _ => {
                shared.in_flight.set(self.requests.len() as u64);
                shared.oldest_taken.set_time(self.oldest_taken().unwrap_or_default());
            }
        }
        self.share.iter().for_each(Share::show);
        shared.heap_used.set(self.component.heap_used());
        let held = if self.down || self.is_held_by_image_job() {
            self.requests.len()
        } else {
            self.held_by_disk()
        } as u64;
        let was_holding = shared.held.is_set();
        shared.held.set(held);
        if was_holding != (held > 0) {
            shared.announce();
        }
        shared.set_state(match self.life {
            _ if self.down => State::Down,
            Life::Starting(_) => State::Restoring,
            Life::Inheriting { .. } | Life::Settling | Life::Stopped { .. } => State::Fencing,
            Life::Running if self.escalation.is_isolating() => State::Isolating,
            Life::Running if self.held_by_disk() > 0 => State::DiskFull,
            Life::Running => State::Serving,
        });
    }

    /// Returns whether it did sleep.
    fn sleep(&mut self, now: Duration) -> bool {
        self.show();
        self.watch_outage(now);
        let has_commands = self.component.expect_doorbell() && matches!(self.life, Life::Running);
        let (takes_new, quota) = (self.takes_new_requests(), self.links.quota(self.requests.len()));
        let mut has_work =
            has_commands || self.share.as_ref().is_some_and(|share| share.expect_doorbell(true));
        if !matches!(self.life, Life::Inheriting { .. }) {
            for link in self.links.iter() {
                has_work |= takes_new && link.allowance(quota, now) > 0 && link.expect_requests();
                has_work |= link.expect_buffers(now);
            }
        }
        let idle = !has_work;
        if idle {
            let timeout = self.timeout(now);
            self.listen(timeout);
        }
        self.component.decline_doorbell();
        self.share.iter().for_each(|share| _ = share.expect_doorbell(false));
        self.links.iter().filter_map(Link::port).for_each(|port| port.decline_kicks());
        idle
    }

    fn timeout(&mut self, now: Duration) -> Duration {
        let awaits_memory = !self.requests.is_full() && self.links.inherited() > 0;
        let next_beat = (self.policy.stuck_after * 3 / 4).min(LONGEST_SILENCE);
        let owes_answer = self.owes_answer();
        let next_look = match self.life {
            // No event marks the end of another process's lock.
            Life::Inheriting { since } => {
                ((now - since) / 8).clamp(Duration::from_micros(20), Duration::from_millis(10))
            }
            Life::Starting(_) => CHECK_INTERVAL * 10,
            Life::Running if owes_answer => self.detector.timeout(),
            Life::Running if self.injection.is_some() => CHECK_INTERVAL,
            _ if self.stopping || awaits_memory || self.links.is_behind() => CHECK_INTERVAL,
            Life::Stopped { not_before, .. } if now < not_before => not_before - now,
            Life::Settling | Life::Running | Life::Stopped { .. } => next_beat,
        };
        let hold_deadline = self.hold_deadline();
        self.links
            .iter()
            .filter_map(|link| link.next_due(now))
            .chain(self.disk.as_ref().and_then(DiskCalls::next_due))
            .chain(self.share.as_ref().and_then(Share::next_due))
            .chain(self.component.next_due())
            .chain(hold_deadline)
            .map(|due| due.saturating_sub(now))
            .fold(next_look.min(next_beat), Duration::min)
    }

    /// A frontend waits for a ring to stop without a timeout, and held requests may never finish.
    /// They stay in the ledger, and are replayed when the ring starts again.
    fn give_up_what_cannot_drain(&mut self, port: u16) -> bool {
        let drain = self.links.get(port).and_then(|link| link.drain());
        if drain.is_none() && !self.stopping {
            return false;
        }
        // With every slot held, what the queue inherited cannot even be taken.
        let is_jammed =
            self.requests.is_full() && (self.down || self.held_by_disk() == self.requests.len());
        let disowned = match (drain, self.links.get(port).and_then(Link::port)) {
            (Some(Drain::Queue(queue)), Some(port)) => is_jammed && port.disown_inherited(queue),
            _ => false,
        };
        let hopeless = self.requests.iter().filter(|&(slot, request)| {
            let is_held = self.down
                || self.is_held_by_image_job()
                || self.component.waits_for_room()
                || self.disk.as_ref().is_some_and(|disk| disk.is_held(slot))
                || self.share.as_ref().is_some_and(|share| share.waits_for_lock(slot));
            request.port == port
                && (drain == Some(Drain::All)
                    || (is_held && (self.stopping || drain == Some(Drain::Queue(request.queue)))))
        });
        let slots: Vec<_> = hopeless.map(|(slot, _)| slot).collect();
        (!slots.is_empty() && self.abandon(&slots)) | disowned
    }

    fn has_drained(&mut self) -> bool {
        let fenced = !matches!(self.life, Life::Inheriting { .. });
        self.stopping && fenced && self.requests.len() == 0 && self.links.inherited() == 0
    }
}
