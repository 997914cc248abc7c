//! The `bulkhead` program: the command line and the daemon.

pub mod cli;
mod convert;
mod daemon;
mod logging;
mod metrics;
mod pieces;
mod qcow2_writer;
mod settings;

use bulkhead_backend_main::{fleet, plain};
