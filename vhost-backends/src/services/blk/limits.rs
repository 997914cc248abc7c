//! A disk's limits on requests and bytes a second.
//!
//! What cannot be paid for yet stays in the tenant's ring, where no detector sees it.

use std::time::Duration;

use super::state::DiskState;
use crate::shared::config::Limits;
use crate::tender::data_path::DataPath;
use crate::vhost_user::{Chain, Direction, SocketPort};

/// The limits that the tender has in force.
#[derive(Default)]
pub struct RateLimit(Limits);

impl RateLimit {
    /// Takes up limits that the operator has changed. What was owed under the old ones is cancelled.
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

    /// The time that a request takes out of the tighter of the two limits.
    fn price(&self, chain: &Chain) -> Duration {
        let bytes =
            u64::from(chain.len(Direction::Readable)) + u64::from(chain.len(Direction::Writable));
        let nanos = |amount: u64, rate| (amount * 1_000_000_000).checked_div(rate).unwrap_or(0);
        Duration::from_nanos(nanos(1, self.0.requests).max(nanos(bytes, self.0.bytes)))
    }
}
