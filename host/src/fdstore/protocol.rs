//! The messages between an fd store's user and its store processes.

use serde::{Deserialize, Serialize};

use crate::ipc::Fd;

/// A store process's own descriptors come before the places.
pub const RESERVED: u32 = 16;

/// One store process keeps and fetches. The other clears, since a close may be slow.
pub const FRONT: usize = 0;
pub const BACK: usize = 1;

#[derive(Serialize, Deserialize)]
pub enum StoreRequest {
    Put(u32, Fd),
    /// These two are answered, with their number.
    Fetch(u64, Option<u32>),
    Clear(u64, Vec<u32>),
}

#[derive(Serialize, Deserialize)]
pub enum StoreReply {
    Done(u64, Option<Fd>),
    /// The answer could not be sent, or may have died with a store process.
    AskAgain,
}
