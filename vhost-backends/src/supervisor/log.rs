//! The log, written from the shared state. A tender writes none, so a blocked log stalls no tenant, and a
//! tenant or a component can cause only so many lines a second.

use std::collections::BTreeSet;
use std::time::Duration;

use bulkhead_host::locked;

use super::Supervisor;
use super::status::recovery;
use crate::shared::control::State;

const ROUND: Duration = Duration::from_millis(250);
const RECOVERIES_PER_ROUND: u64 = 5;

#[derive(PartialEq, Eq)]
struct Seen {
    recoveries: u64,
    port_errors: u64,
    /// By name.
    connected: BTreeSet<String>,
    holding: Option<State>,
    flush_failed: bool,
    trouble: Option<String>,
}

impl Supervisor {
    fn look(&self) -> Seen {
        Seen {
            recoveries: self.shared.records.count(),
            port_errors: self.shared.port_errors.count(),
            connected: self
                .port_statuses()
                .into_iter()
                .filter(|port| port.connected)
                .map(|port| port.name)
                .collect(),
            holding: Some(self.state()).filter(|state| {
                matches!(state, State::Down | State::DiskFull | State::FileMissing)
            }),
            flush_failed: self.disk_state.as_ref().is_some_and(|disk| disk.flush_failed.is_set()),
            trouble: locked(&self.trouble).clone(),
        }
    }

    pub(super) fn write_log(&self, greeting: &str) {
        let mut before = Seen { trouble: None, flush_failed: false, ..self.look() };
        tracing::info!("{greeting}");
        loop {
            self.shared.await_that(Duration::from_secs(3600), || self.look() != before);
            // Later rather than now: the tender may be in the middle of a replay.
            std::thread::sleep(ROUND);
            let now = self.look();
            self.log_recoveries(before.recoveries, now.recoveries);
            if now.port_errors != before.port_errors {
                tracing::warn!(
                    "bad input from the tenant: {}",
                    self.last_port_error().unwrap_or_default()
                );
            }
            for port in now.connected.symmetric_difference(&before.connected) {
                let change =
                    if now.connected.contains(port) { "connected" } else { "disconnected" };
                tracing::info!(port, "the frontend has {change}");
            }
            match now.holding {
                same if same == before.holding => {}
                Some(State::DiskFull) => {
                    tracing::error!("the host disk is full; writes are held until there is room")
                }
                Some(State::FileMissing) => tracing::error!(
                    "the image has been removed, renamed or replaced; writes are held until it is back"
                ),
                Some(_) => tracing::error!("{}; requests are held", self.status(0).why_down()),
                None => tracing::info!("requests are no longer held"),
            }
            if now.flush_failed && !before.flush_failed {
                tracing::error!(
                    "the host has lost writes to the disk; every flush fails until `bulkhead volume acknowledge`"
                );
            }
            if let Some(trouble) = now.trouble.as_ref().filter(|_| now.trouble != before.trouble) {
                tracing::error!("cannot start a process: {trouble}");
            }
            before = now;
        }
    }

    fn log_recoveries(&self, from: u64, to: u64) {
        let first_shown = from.max(to.saturating_sub(RECOVERIES_PER_ROUND));
        if first_shown > from {
            tracing::warn!("{} recoveries are left out of this log", first_shown - from);
        }
        for recovery in (first_shown..to).filter_map(|index| recovery(&self.shared.record(index)?))
        {
            tracing::info!(
                generation = recovery.generation,
                cause = %recovery.cause,
                step = recovery.step,
                detect_micros = recovery.detect_micros,
                restore_micros = recovery.restore_micros,
                replayed = recovery.requests_replayed,
                detail = recovery.message,
                "recovery"
            );
        }
    }
}
