//! Rejuvenation: deciding when to restore a healthy component, so that it sheds the state that it has accumulated.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The heap limit applies only from this age on. Otherwise a component that reports a full heap from its start
/// would be restored without pause.
const MIN_AGE_FOR_HEAP: Duration = Duration::from_millis(1);

/// The limits at which a generation is replaced. None means no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub age: Option<Duration>,
    pub requests: Option<u64>,
    pub heap_bytes: Option<u32>,
}

/// The age, requests and heap of one generation so far.
#[derive(Debug, Clone, Copy)]
pub struct GenerationUsage {
    pub age: Duration,
    pub requests: u64,
    pub heap_bytes: u32,
}

impl Limits {
    /// The limit that has been reached, in words.
    pub fn reached(&self, usage: GenerationUsage) -> Option<&'static str> {
        if self.age.is_some_and(|limit| usage.age >= limit) {
            Some("age limit")
        } else if self.requests.is_some_and(|limit| usage.requests >= limit) {
            Some("request limit")
        } else {
            let worked = usage.requests > 0 && usage.age >= MIN_AGE_FOR_HEAP;
            self.heap_bytes
                .is_some_and(|limit| worked && usage.heap_bytes >= limit)
                .then_some("heap limit")
        }
    }
}
