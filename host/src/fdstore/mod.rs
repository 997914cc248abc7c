//! Numbered places for open files, which outlive the process that fills them.
//!
//! An fd store is a table of descriptors that two store processes share, each ready to replace the other. A file
//! is safe once it has been sent there, since a socket's queue keeps it open too. A successor has
//! every fd store at once, and fetches each file when it needs it.

mod client;
mod process;
mod protocol;

pub use self::client::{FdStore, FdStoreSockets};
pub use self::process::{FdStoreError, FdStoreInit, run_fd_store};
