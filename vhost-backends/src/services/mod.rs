//! The tender's half of each service.

pub mod blk;
pub mod fs;
pub mod net;
