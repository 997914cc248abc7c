//! The supervisor writes the log, from the shared state. A tender logs nothing, so a blocked log stalls no tenant.
//! A tenant or a component can cause only a bounded number of lines a second.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::backend::SupervisedBackend;
use super::children::Children;
use super::recoveries::recoveries;
use super::status::Reporter;
use crate::shared::control::State;

const ROUND: Duration = Duration::from_millis(250);
const RECOVERIES_PER_ROUND: u64 = 5;

/// The facts whose changes are logged.
#[derive(PartialEq, Eq)]
struct Seen {
    recoveries: u64,
    port_errors: u64,
    /// The names of the ports that have a frontend.
    connected: BTreeSet<String>,
    /// The backend's state, if that is a state in which requests are held.
    holding: Option<State>,
    flush_failed: bool,
    start_error: Option<String>,
}

/// Writes the log, on its own thread. A write to the log may block, so other threads only change the state that
/// this thread reads.
pub struct LogWriter {
    backend: Arc<SupervisedBackend>,
    children: Arc<Children>,
    reporter: Arc<Reporter>,
}

impl LogWriter {
    pub fn new(
        backend: Arc<SupervisedBackend>,
        children: Arc<Children>,
        reporter: Arc<Reporter>,
    ) -> Self {
        Self { backend, children, reporter }
    }

    fn look(&self) -> Seen {
        Seen {
            recoveries: self.backend.shared.records.count(),
            port_errors: self.backend.shared.port_errors.count(),
            connected: self
                .reporter
                .port_statuses()
                .into_iter()
                .filter(|port| port.connected)
                .map(|port| port.name)
                .collect(),
            holding: Some(self.reporter.state()).filter(|state| {
                matches!(
                    state,
                    State::Down
                        | State::DiskFull
                        | State::FileMissing
                        | State::Fetching
                        | State::AwaitingImage
                )
            }),
            flush_failed: self.reporter.flush_failed(),
            start_error: self.children.start_error(),
        }
    }

    /// Logs `greeting` and then every change, for ever. Runs on its own thread.
    pub fn run(&self, greeting: &str) {
        let mut before = Seen { start_error: None, flush_failed: false, ..self.look() };
        tracing::info!("{greeting}");
        loop {
            self.backend.shared.await_that(Duration::from_secs(3600), || self.look() != before);
            // Wait before logging, since logging takes a processor that a replay may need. One round for each
            // interval also bounds the size of the log.
            std::thread::sleep(ROUND);
            let now = self.look();
            self.log_recoveries(before.recoveries, now.recoveries);
            if now.port_errors != before.port_errors {
                tracing::warn!(
                    "refused on a port: {}",
                    self.reporter.last_port_error().unwrap_or_default()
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
                Some(State::AwaitingImage) => {
                    tracing::error!(
                        "requests wait until this backend has the image; see its status"
                    )
                }
                Some(State::Fetching) => {
                    tracing::error!("requests are held until their chunks arrive from the backup")
                }
                Some(State::FileMissing) => tracing::error!(
                    "the image has been removed, renamed or replaced; writes are held until it is back"
                ),
                Some(_) => {
                    tracing::error!("{}; requests are held", self.reporter.status(0).why_down())
                }
                None => tracing::info!("requests are no longer held"),
            }
            if now.flush_failed && !before.flush_failed {
                tracing::error!(
                    "the host has lost writes to the disk; every flush fails until `bulkhead volume acknowledge`"
                );
            }
            if let Some(start_error) =
                now.start_error.as_ref().filter(|_| now.start_error != before.start_error)
            {
                tracing::error!("cannot start a process: {start_error}");
            }
            before = now;
        }
    }

    fn log_recoveries(&self, from: u64, to: u64) {
        let first_shown = from.max(to.saturating_sub(RECOVERIES_PER_ROUND));
        if first_shown > from {
            tracing::warn!("{} recoveries are left out of this log", first_shown - from);
        }
        for recovery in recoveries(&self.backend.shared, first_shown..to) {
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
