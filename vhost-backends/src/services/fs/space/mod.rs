//! The limits on a share's disk space: its quota, and the headroom that tenants leave to the daemon.

pub mod count;
pub mod headroom;
pub mod meter;
pub mod open_inodes;
pub mod quota;
