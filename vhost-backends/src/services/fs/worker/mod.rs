//! A share's worker threads, and the host calls that they make.
//!
//! No call resolves more than one name, and none follows a symbolic link.

mod acl;
mod append;
mod attributes;
pub mod buffers;
pub mod cached;
mod data;
mod dispatch;
pub mod executor;
pub mod extents;
mod inside;
pub mod job;
mod limits;
pub mod load;
mod locks;
mod names;
pub mod pool;
mod save;
mod sync;
pub mod transfer;
