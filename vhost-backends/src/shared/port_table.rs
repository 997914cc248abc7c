//! The ports that a backend has, as its supervisor tells its tenders.

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::{FdSlot, FdSlotReader};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct PortTable {
    pub version: u64,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// What the component calls it. A later port may get the same one.
    pub number: u16,
    /// No other port of the backend has had it.
    pub id: u64,
    pub settings: [u64; 8],
    /// A [`PortHandles`], folded into one descriptor so that a whole port table fits an IPC message.
    pub handles: FdSlotReader,
}

#[derive(Serialize, Deserialize)]
pub enum PortHandles {
    Socket {
        listener: Fd,
        /// The connection, and all that was negotiated on it.
        connection: FdSlot,
        /// See [`crate::vhost_user::Device::identity`].
        identity: u64,
        backlog: Option<Fd>,
    },
    Tap {
        device: Fd,
        memory: Fd,
    },
}
