//! A disk's limits on requests and bytes a second.
//!
//! Requests beyond the limits stay in the tenant's ring, so the tender's fault detectors do not take them for
//! stuck.

use std::time::Duration;

use super::state::DiskState;
use crate::shared::config::Limits;
use crate::tender::data_path::DataPath;
use crate::vhost_user::{Chain, Direction, SocketPort};

/// The limits that the tender has in force.
#[derive(Default)]
pub struct RateLimit(Limits);

impl RateLimit {
    /// Applies the limits from the shared state if the operator has changed them. Any delay that a port still
    /// owed under the old limits is cancelled.
    pub fn follow(&mut self, state: &DiskState, path: &mut DataPath<SocketPort>) {
        if std::mem::replace(&mut self.0, state.limits()) != self.0 {
            for port in path.ports.iter() {
                port.pace.forgive();
            }
        }
    }

    /// A request's price is known only once it has been taken, so a limited disk takes one at a time.
    #[inline]
    pub fn max_taken_at_once(&self) -> usize {
        if self.is_unlimited() { usize::MAX } else { 1 }
    }

    /// Charges a port for the last `count` waiting requests.
    #[inline]
    pub fn charge(&self, path: &mut DataPath<SocketPort>, port: u16, count: usize, now: Duration) {
        if !self.is_unlimited()
            && let Some(port) = path.ports.get(port)
        {
            for &slot in path.waiting.iter().rev().take(count) {
                port.pace.spend(self.price(&path.requests[slot].chain), now);
            }
        }
    }

    fn is_unlimited(&self) -> bool {
        self.0 == Limits::default()
    }

    /// A request's price: how long the tighter of the two limits takes to allow a request of this size.
    fn price(&self, chain: &Chain) -> Duration {
        let bytes =
            u64::from(chain.len(Direction::Readable)) + u64::from(chain.len(Direction::Writable));
        let nanos = |amount: u64, rate| (amount * 1_000_000_000).checked_div(rate).unwrap_or(0);
        Duration::from_nanos(nanos(1, self.0.requests).max(nanos(bytes, self.0.bytes)))
    }
}
