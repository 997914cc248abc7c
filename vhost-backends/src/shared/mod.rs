//! What every process of a backend compiles: its configuration, the control protocol and the shared state.

pub mod config;
pub mod control;
pub(crate) mod handles;
pub(crate) mod port_table;
pub(crate) mod state;
