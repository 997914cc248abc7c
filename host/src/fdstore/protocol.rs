//! The messages between an fd store's client and its store processes.

use serde::{Deserialize, Serialize};

use crate::ipc::Fd;

/// How many descriptor numbers a store process keeps for itself. The places follow them.
pub const RESERVED: u32 = 16;

/// The index of the store process that puts and fetches files.
pub const FRONT: usize = 0;
/// The index of the store process that closes files, which may be slow.
pub const BACK: usize = 1;

/// A request to a store process. Places are numbered within the shard.
#[derive(Serialize, Deserialize)]
pub enum StoreRequest {
    Put(u32, Fd),
    /// Asks for the file at a place. Without a place, it only waits for the earlier requests. The reply
    /// repeats the request's number.
    Fetch(u64, Option<u32>),
    /// Closes the files at these places. The reply repeats the request's number.
    Clear(u64, Vec<u32>),
}

/// A store process's reply.
#[derive(Serialize, Deserialize)]
pub enum StoreReply {
    Done(u64, Option<Fd>),
    /// The client must repeat its request: the reply could not be sent, or may have died with a store process.
    AskAgain,
}
