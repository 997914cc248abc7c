//! The `bulkhead` program. It is a library too, so that the end-to-end tests share the stage's guest.

mod chaos;
pub mod cli;
pub mod client;
pub mod daemon;
mod demo;
mod fleet;
mod interruption;
pub mod linux;
pub mod local_process;
mod logging;
mod metrics;
mod pieces;
mod plain;
pub mod stage;
pub mod statistics;
