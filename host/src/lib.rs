//! Linux plumbing shared by the host side.

mod btrfs;
pub mod cell;
pub mod clock;
pub mod confine;
pub mod enclosure;
pub mod keeper;
pub mod lock;
pub mod memory;
pub mod parcel;
pub mod placement;
pub mod process;
pub mod program;
pub mod receipt;
pub mod seating;
pub mod secret;
pub mod shelf;
pub mod signaller;
pub mod space;
pub mod staging;
pub mod tap;
pub mod tree;
pub mod truncation;
pub mod vault;
pub mod writeback;

use std::error::Error;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// For what is whole at every point, so that a panic elsewhere leaves it usable.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An error and its causes on one line.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
