//! Measuring for how long a recovery keeps a request waiting.
//!
//! A component that fails and comes back while no request needs it has stalled nobody.

use std::time::Duration;

use super::component::Component;
use super::{Life, Tender};
use crate::tender::ports::Link;

/// The time from a fault until a generation answers, however many fail to start on the way.
#[derive(Debug, Clone, Copy)]
pub struct Outage {
    began: Duration,
    /// Since when a request is known to have waited.
    first_wait: Option<Duration>,
}

impl<C: Component> Tender<C> {
    pub(super) fn begin_outage(&mut self, began: Duration) {
        self.outage.get_or_insert(Outage { began, first_wait: None });
    }

    /// Notes whether a request waits. One that is still in its ring is taken to have come at `arrived`.
    pub(super) fn watch_outage(&mut self, arrived: Duration) {
        let Some(Outage { began, first_wait: None }) = self.outage else { return };
        if matches!(self.life, Life::Inheriting { .. }) {
            return;
        }
        let first_wait = self.oldest_taken().or_else(|| {
            self.links
                .iter()
                .fold(false, |found, link| Link::has_requests(link) | found)
                .then_some(arrived)
        });
        self.outage = Some(Outage { began, first_wait });
    }

    /// Nobody watched the rings while there was no tender, so what they hold counts from the start.
    pub(super) fn inherit_outage(&mut self) {
        let Some(Outage { began, .. }) = self.outage else { return };
        self.watch_outage(began);
        if let Some(outage) = &mut self.outage {
            outage.first_wait = outage.first_wait.map(|_| began);
        }
    }

    pub(super) fn end_outage(&mut self, now: Duration) {
        self.watch_outage(now);
        if let Some(Outage { began, first_wait: Some(first_wait) }) = self.outage.take() {
            self.shared.recoveries.stall.observe(now.saturating_sub(first_wait.max(began)));
        }
    }
}
