//! The ways in which a port can fail.

use std::io;

use bulkhead_host::ipc::IpcError;

use super::{ledger_file, memory, message, queue, session};

/// Why a connection or one of its queues cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum PortError {
    #[error("a call descriptor is not an eventfd")]
    Call(#[source] io::Error),
    #[error("the frontend closed the connection")]
    Closed,
    #[error("the tenant's memory shrank, or ran out of huge pages")]
    Truncated,
    #[error("queue {0} is misaligned or lies outside the tenant's memory")]
    RingOutsideMemory(usize),
    #[error("queue {0} has stopped")]
    Queue(usize, #[source] queue::QueueError),
    #[error(transparent)]
    Message(#[from] message::MessageError),
    #[error(transparent)]
    Session(#[from] session::SessionError),
    #[error(transparent)]
    Memory(#[from] memory::MemoryError),
    #[error(transparent)]
    Ledger(#[from] ledger_file::LedgerFileError),
    #[error("cannot keep the session")]
    FdSlot(#[from] IpcError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
