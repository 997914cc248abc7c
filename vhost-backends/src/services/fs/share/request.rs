//! What a share's tender keeps for one request, and what it reports about it.

use std::rc::Rc;

use bulkhead_abi::fs::{FileCall, Handle};

use super::call_queue::CallClaims;
use crate::services::fs::intents::IntentRef;
use crate::services::fs::journal::RequestKey;
use crate::services::fs::worker::buffers::BufferLease;
use crate::vhost_user::Chain;

/// One request, across generations.
pub struct FsRequest {
    pub port: u16,
    pub key: RequestKey,
    pub chain: Rc<Chain>,
    /// The handles that it has been given.
    pub pins: Vec<Handle>,
    /// Changes of counts that wait for its completion.
    pub staged: Vec<(Handle, i64)>,
    pub intent: Option<IntentRef>,
    pub is_interrupted: bool,
    pub call: Option<PendingCall>,
}

/// A call from its order to its outcome.
pub struct PendingCall {
    pub order: FileCall,
    pub session: u64,
    pub claims: CallClaims,
    pub lease: Option<BufferLease>,
    pub has_reserved_handles: bool,
    /// The descriptions of the locks that it concerns.
    pub locks: Vec<Handle>,
    /// Requests that have interrupted it, and end after it does.
    pub interrupters: Vec<usize>,
}

pub enum CallReport {
    /// With its outcome, encoded.
    Finished(Vec<u8>),
    /// It waits for a lock, and will be tried again until it gets it.
    Waiting,
}

/// What a dead tender had done for a request.
pub enum EarlierProgress {
    Nothing,
    /// All but handing it back, with this length.
    Committed(u32),
    /// It may or may not have made a call, which is now being settled.
    Unresolved,
}
