//! The `bulkhead` program. It is a library too, so that the end-to-end tests share the stage's guest.

mod chaos;
pub mod cli;
pub mod client;
pub mod daemon;
mod demo;

mod interruption;
pub mod linux;
pub mod local_process;
mod logging;
mod metrics;
mod pieces;

pub mod stage;
pub mod statistics;

use bulkhead_backend_main::{fleet, plain};
