//! Watching the tender's heartbeat from outside.

use bulkhead_recovery::Cause;

use super::Supervisor;
use crate::kit::Role;

/// Looks are counted instead of time, so that a host that was paused accuses nobody.
const LOOKS: u32 = 4;

impl Supervisor {
    pub(super) fn watch_tender(&self) {
        let (mut last_seen, mut misses) = ((None, 0), 0);
        let mut cpu_ticks = 0;
        loop {
            std::thread::sleep(self.kit().config.policy.stuck_after / LOOKS);
            if self.has_lost_files() {
                return self.request_stop(true);
            }
            let seen = (self.kit().roles.pid(Role::Tender), self.board.beat.get());
            if std::mem::replace(&mut last_seen, seen) != seen {
                misses = 0;
                continue;
            }
            let Some(tender) =
                self.kit().roles.holder(Role::Tender).filter(|tender| Some(tender.pid()) == seen.0)
            else {
                continue;
            };
            let Some((state, ran)) = tender.main_thread() else { continue };
            let has_run = std::mem::replace(&mut cpu_ticks, ran) != ran;
            // A successor would wait for the same disk, or for the same processor.
            let is_excused = match state {
                'D' => true,
                'S' => self.board.in_host_call.is_set(),
                'R' => !has_run,
                _ => false,
            };
            misses += u32::from(!is_excused);
            if misses >= LOOKS {
                self.replace_tender(&tender, Cause::TenderStuck, self.board.beat.time());
                misses = 0;
            }
        }
    }
}
