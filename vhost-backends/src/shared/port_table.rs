//! The ports that a backend has, as its supervisor tells its tenders.

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::{FdSlot, FdSlotReader};
use serde::{Deserialize, Serialize};

/// Every port. A tender follows the newest version.
#[derive(Serialize, Deserialize)]
pub struct PortTable {
    pub version: u64,
    pub entries: Vec<PortEntry>,
}

/// One port of the table.
#[derive(Clone, Serialize, Deserialize)]
pub struct PortEntry {
    /// The number by which the component knows the port. A later port may get the same number.
    pub number: u16,
    /// No other port of the backend has had this id.
    pub id: u64,
    /// Settings whose meaning is up to the service.
    pub settings: [u64; 8],
    /// The port's descriptors, kept in a descriptor slot so that a whole table fits one IPC message. They are
    /// [`SocketHandles`], unless the service has a type of its own.
    pub handles: FdSlotReader,
}

/// The descriptors of a vhost-user socket.
#[derive(Serialize, Deserialize)]
pub struct SocketHandles {
    pub listener: Fd,
    /// Keeps the frontend's connection, and all that was negotiated on it, from one tender to the next.
    pub connection: FdSlot,
    /// Names the resource that is served, so that a frontend's ledger is replayed on no other.
    pub identity: u64,
}
