//! When a healthy component is restored anyway, to leave behind what it has accumulated.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Keeps a component that reports a full heap from birth from being restored without pause.
const MIN_AGE_FOR_HEAP: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub age: Option<Duration>,
    pub requests: Option<u64>,
    pub heap_bytes: Option<u32>,
}

/// What one generation has been through.
#[derive(Debug, Clone, Copy)]
pub struct Wear {
    pub age: Duration,
    pub requests: u64,
    pub heap_bytes: u32,
}

impl Limits {
    /// The limit that has been reached, in words.
    pub fn reached(&self, wear: Wear) -> Option<&'static str> {
        if self.age.is_some_and(|limit| wear.age >= limit) {
            Some("age limit")
        } else if self.requests.is_some_and(|limit| wear.requests >= limit) {
            Some("request limit")
        } else {
            let worked = wear.requests > 0 && wear.age >= MIN_AGE_FOR_HEAP;
            self.heap_bytes
                .is_some_and(|limit| worked && wear.heap_bytes >= limit)
                .then_some("heap limit")
        }
    }
}
