//! The `bulkhead` program. It is a library too, so that the end-to-end tests share the demo's parts.

pub mod cli;
pub mod client;
pub mod daemon;
pub mod demo;
mod fleet;
pub mod linux;
pub mod local_process;
mod logging;
mod metrics;
