//! Saving and loading what a device holds for its tenant, in a snapshot or a migration.
//!
//! A frontend offers a pipe for the state, and a backend may answer with a channel of its own. That is a memory file here.
//! So no side waits for the other, and a tender that dies leaves nothing half read or half written.

use std::io;

use bulkhead_host::ipc::Fd;
use rustix::fs::{MemfdFlags, memfd_create};

/// In the reply to `SET_DEVICE_STATE_FD`: no descriptor comes with it.
pub(super) const NO_DESCRIPTOR: u64 = 1 << 8;
pub(super) const FAILED: u64 = 1;

/// What a frontend waits for its device's service to do.
#[derive(Debug)]
pub enum Transfer {
    /// Write the state to this empty file, and leave its position at the start.
    Save(Fd),
    Load(Fd),
}

/// How far the transfer that the frontend's present message asks for has come.
#[derive(Default)]
pub(super) enum TransferStep {
    #[default]
    None,
    Asked(Transfer),
    /// The service is at work on this file.
    Begun(Fd),
    Succeeded(Fd),
    Failed,
}

pub(super) fn new_file() -> io::Result<Fd> {
    Ok(memfd_create("bulkhead-device-state", MemfdFlags::CLOEXEC)?.into())
}
