//! Chaos runs and the demo, with the daemon and the Linux guests that they inject faults into.

pub mod demo;
pub mod local_process;
pub mod run;
pub mod statistics;
pub mod test_bed;
