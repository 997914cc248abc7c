//! What keeps an item from being placed.

use bulkhead_proto::Phase;

/// Why an item cannot be placed: a phase, a reason and a message.
pub type Obstacle = (Phase, &'static str, String);

pub fn pending(reason: &'static str, message: impl Into<String>) -> Obstacle {
    (Phase::Pending, reason, message.into())
}
