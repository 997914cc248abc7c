//! An atomic number in shared memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use zerocopy::FromBytes;

/// A number with one writer at a time.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    /// Reads the word with no memory ordering, for a check on a hot path.
    #[inline]
    pub fn get_relaxed(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, value: impl Into<u64>) {
        self.0.store(value.into(), Release);
    }

    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Compare and swap. Returns whether the word had the expected value.
    pub fn replace_if(&self, expected: u64, value: u64) -> bool {
        self.0.compare_exchange(expected, value, Release, Acquire).is_ok()
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, Acquire)
    }

    pub fn is_set(&self) -> bool {
        self.get() != 0
    }

    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.get())
    }

    pub fn set_time(&self, time: Duration) {
        self.set(time.as_nanos() as u64);
    }
}
