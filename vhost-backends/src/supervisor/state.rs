//! What a supervisor passes to its deputy.

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlot;
use serde::{Deserialize, Serialize};

use super::socket_file::SocketFile;
use super::users::Users;
use crate::handles::BackendHandles;

/// All that a deputy needs to become the supervisor.
#[derive(Serialize, Deserialize)]
pub struct SupervisorState {
    pub handles: BackendHandles,
    pub control_listener: Fd,
    pub control_file: SocketFile,
    /// Holds the current and the previous release.
    pub releases: FdSlot,
    /// Holds the supervisor's own list of ports.
    pub ports: FdSlot,
    /// The writing end of the port table that tenders read through `handles`.
    pub port_table: FdSlot,
    pub users: Users,
}
