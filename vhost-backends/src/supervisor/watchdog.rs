//! Watching the tender's heartbeat from outside.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_host::{clock, locked};
use bulkhead_recovery::Cause;

use super::backend::SupervisedBackend;
use super::children::Children;
use super::clients::WaitingClients;
use super::fs::SupervisedShare;
use super::stop::StopRequest;
use crate::shared::handles::Role;

/// The tender is stuck after this many checks without a heartbeat. Counting checks and not time
/// keeps a pause of the whole host from looking like a stuck tender.
const MISSED_CHECKS: u32 = 4;
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Replaces a stuck tender, stops a share that has lost its files, and wakes watching clients.
pub struct Watchdog {
    backend: Arc<SupervisedBackend>,
    children: Arc<Children>,
    stop: Arc<StopRequest>,
    share: Option<Arc<SupervisedShare>>,
    watchers: Mutex<WaitingClients>,
}

impl Watchdog {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        children: Arc<Children>,
        stop: Arc<StopRequest>,
        share: Option<Arc<SupervisedShare>>,
    ) -> Self {
        Self { backend, children, stop, share, watchers: Mutex::default() }
    }

    /// Keeps the client's connection open until the next announcement in the shared state.
    pub fn add_watcher(&self, socket: &UnixStream) -> io::Result<()> {
        locked(&self.watchers).add(socket)
    }

    /// Checks the tender's heartbeat until the backend ends. Runs on its own thread.
    pub fn run(&self) {
        // The tender's pid and its heartbeat, at the last check.
        let mut last_seen = (None, 0);
        let mut misses = 0;
        let mut elected = Duration::ZERO;
        let mut cpu_ticks = 0;
        let mut announced = self.backend.shared.announcements();

        let policy = self.backend.handles.config.policy;
        // Checks are frequent only once a heartbeat is overdue.
        let overdue = policy.stuck_after.mul_f64(0.8);
        let step = policy.stuck_after / 12;

        loop {
            let due = (self.backend.shared.beat.time() + overdue).saturating_sub(clock::now());
            let sleep = if due.is_zero() { step } else { due.min(LONGEST_SLEEP).min(overdue) };
            std::thread::sleep(sleep);
            if std::mem::replace(&mut announced, self.backend.shared.announcements()) != announced {
                locked(&self.watchers).hang_up();
            }
            if self.share.as_deref().is_some_and(SupervisedShare::has_lost_files) {
                return self.stop.request(true);
            }
            let seen =
                (self.backend.handles.roles.pid(Role::Tender), self.backend.shared.beat.get());
            let now = clock::now();
            let before = std::mem::replace(&mut last_seen, seen);
            if before != seen {
                misses = 0;
            }
            // Give a new tender time for its first heartbeat.
            if before.0 != seen.0 {
                elected = now;
            }
            if now
                .checked_sub(self.backend.shared.beat.time().max(elected))
                .is_some_and(|age| age < overdue)
            {
                continue;
            }
            let Some(tender) = self
                .backend
                .handles
                .roles
                .holder(Role::Tender)
                .filter(|tender| Some(tender.pid()) == seen.0)
            else {
                continue;
            };
            let Some((state, ran)) = tender.main_thread() else { continue };
            let has_run = std::mem::replace(&mut cpu_ticks, ran) != ran;
            // Waiting for a disk or a processor is no fault, since a successor would have to wait too.
            let is_excused = match state {
                'D' => true,
                'S' => self.backend.shared.in_host_call.is_set(),
                'R' => !has_run,
                _ => false,
            };
            // Wake the tender, since its timer may be on a processor that the host is not running.
            self.backend.handles.ring_bell();
            misses += u32::from(!is_excused);
            if misses >= MISSED_CHECKS {
                self.children.replace_tender(
                    &tender,
                    Cause::TenderStuck,
                    self.backend.shared.beat.time(),
                );
                misses = 0;
            }
        }
    }
}
