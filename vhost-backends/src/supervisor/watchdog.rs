//! Watching the tender's heartbeat from outside.

use std::time::Duration;

use bulkhead_host::{clock, locked};
use bulkhead_recovery::Cause;

use super::Supervisor;
use crate::shared::handles::Role;

/// Looks are counted instead of time, so that a host that was paused accuses nobody.
const LOOKS: u32 = 4;
const LONGEST_NAP: Duration = Duration::from_secs(1);

impl Supervisor {
    pub(super) fn watch_tender(&self) {
        let (mut last_seen, mut misses, mut elected) = ((None, 0), 0, Duration::ZERO);
        let (mut cpu_ticks, mut announced) = (0, self.shared.announcements());
        let policy = self.handles().config.policy;
        // It looks closely only from when a beat is overdue.
        let (overdue, step) = (policy.stuck_after.mul_f64(0.8), policy.stuck_after / 12);
        loop {
            let due = (self.shared.beat.time() + overdue).saturating_sub(clock::now());
            let nap = if due.is_zero() { step } else { due.min(LONGEST_NAP).min(overdue) };
            std::thread::sleep(nap);
            if std::mem::replace(&mut announced, self.shared.announcements()) != announced {
                locked(&self.watchers).clear();
            }
            if self.has_lost_files() {
                return self.request_stop(true);
            }
            let seen = (self.handles().roles.pid(Role::Tender), self.shared.beat.get());
            let (now, before) = (clock::now(), std::mem::replace(&mut last_seen, seen));
            if before != seen {
                misses = 0;
            }
            // A successor has not yet had the time to beat.
            elected = if before.0 == seen.0 { elected } else { now };
            if now
                .checked_sub(self.shared.beat.time().max(elected))
                .is_some_and(|age| age < overdue)
            {
                continue;
            }
            let Some(tender) = self
                .handles()
                .roles
                .holder(Role::Tender)
                .filter(|tender| Some(tender.pid()) == seen.0)
            else {
                continue;
            };
            let Some((state, ran)) = tender.main_thread() else { continue };
            let has_run = std::mem::replace(&mut cpu_ticks, ran) != ran;
            // A successor would wait for the same disk, or for the same processor.
            let is_excused = match state {
                'D' => true,
                'S' => self.shared.in_host_call.is_set(),
                'R' => !has_run,
                _ => false,
            };
            // Its timer may be on a processor that the host withholds.
            self.handles().ring_bell();
            misses += u32::from(!is_excused);
            if misses >= LOOKS {
                self.replace_tender(&tender, Cause::TenderStuck, self.shared.beat.time());
                misses = 0;
            }
        }
    }
}
