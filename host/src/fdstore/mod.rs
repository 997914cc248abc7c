//! The fd store, both its client and the store processes: numbered places for open files, which outlive the process
//! that fills them.
//!
//! An fd store has one or more *shards*. Each is a descriptor table that two store processes share, so that
//! either can replace the other. A file is safe as soon as it has been sent, since a socket's queue keeps it
//! open too. A successor can use the store at once, and fetches each file when it needs it.

mod client;
mod process;
mod protocol;

pub use self::client::{FdStore, FdStoreSockets};
pub use self::process::{FdStoreError, FdStoreInit, run_fd_store};
