//! What the I/O thread gives a worker, and what it gets back.

use bulkhead_abi::fs::{Answer, FileCall, Listed};
use bulkhead_host::ipc::Fd;
use rustix::io::{Errno, Result};

use super::buffers::Buffers;
use super::transfer::{TransferProgress, TransferTask};
use crate::services::fs::file::{FoundNode, HandleFile};
use crate::services::fs::handles::DeferredClose;
use crate::services::fs::intents::{IntentRef, IntentState};
use crate::services::fs::saved::TransferError;
use crate::services::fs::space::count::UsageCount;

/// One host call, with its handles resolved to files.
pub struct CallJob {
    pub call: FileCall,
    pub on: HandleFile,
    pub other: Option<HandleFile>,
    pub intent: Option<IntentRef>,
    pub input: CallInput,
    pub session: u64,
    /// The file whose last name the call removed, if that file counts towards the share's quota.
    pub unlinked: Option<FoundNode>,
}

impl CallJob {
    /// The one or two files that the call names.
    pub fn files(&self) -> impl Iterator<Item = &HandleFile> {
        [&self.on].into_iter().chain(&self.other)
    }

    /// The state that a dead tender logged just before the call, which it may or may not have made. None unless
    /// the call is unresolved.
    pub(super) fn earlier_attempt(&self) -> Option<u64> {
        self.intent
            .as_ref()
            .filter(|intent| intent.state() == IntentState::Intended)
            .map(|intent| intent.before.get())
    }

    pub(super) fn other(&self) -> Result<&Fd> {
        self.other.as_ref().map(|held| &held.file).ok_or(Errno::BADF)
    }

    pub(super) fn buffers(&self) -> Result<&Buffers> {
        if let CallInput::Buffers(buffers) = &self.input { Ok(buffers) } else { Err(Errno::INVAL) }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        if let CallInput::Bytes(bytes) = &self.input { bytes } else { &[] }
    }
}

/// What a call needs beyond its handles.
pub enum CallInput {
    Nothing,
    Buffers(Buffers),
    Bytes(Vec<u8>),
    /// The descriptions that hold the locks which the call works on.
    Descriptions(Vec<Fd>),
    /// For a sync: the place in the fd store for its error-check fd.
    PlaceForErrorCheck(u32),
    /// For an unresolved sync: the error-check fd that the dead tender stored.
    ErrorCheck(Fd),
}

/// A call's result, before the I/O thread has made handles for its files.
pub enum Found {
    Answer(Answer),
    /// Bytes to copy into the request's buffers.
    Bytes(Vec<u8>),
    Node(FoundNode),
    Opened(Fd),
    Created(FoundNode, Fd),
    Listing(Vec<(Listed, Option<FoundNode>)>),
    /// The description that was opened for an owner's first lock on a file, and whether it got the lock.
    Description(Fd, Result<()>),
}

/// One piece of work for a worker. A call comes with its request's slot, and a transfer with its port.
pub enum WorkerTask {
    Call(usize, Box<CallJob>),
    CloseFiles(DeferredClose),
    Count(Box<UsageCount>),
    Transfer(u16, Box<TransferTask>),
}

/// A finished [`WorkerTask`].
pub enum TaskResult {
    Call(usize, Box<CallJob>, Result<Found>),
    FilesClosed(Vec<u32>),
    Counted(Box<UsageCount>),
    Transfer(u16, Box<std::result::Result<TransferProgress, TransferError>>),
}
