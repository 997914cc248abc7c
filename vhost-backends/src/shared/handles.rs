//! What the processes of one backend have in common, and how they learn who plays which role.

use std::io;

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlotReader;
use bulkhead_host::process::Process;
use bulkhead_host::{lock, memory};
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

use super::config::BackendConfig;
use super::state::SharedState;

/// The configuration and the descriptors that every backend has, whatever its service.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommonHandles {
    pub config: BackendConfig,
    /// The file of the [`SharedState`].
    pub shared: Fd,
    pub roles: Roles,
    /// The tender's *bell*: an eventfd that other processes write to wake the tender and have it read the shared
    /// state. It is not the *doorbell*, with which a component wakes the tender.
    pub bell: Fd,
    /// The [`crate::shared::port_table::PortTable`].
    pub port_table: FdSlotReader,
}

impl CommonHandles {
    pub fn new(config: BackendConfig, port_table: FdSlotReader) -> io::Result<Self> {
        Ok(Self {
            config,
            shared: SharedState::create("bulkhead-state")?.file().clone(),
            roles: Roles(memory::anonymous_file("bulkhead-roles", 0)?),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into(),
            port_table,
        })
    }

    pub fn ring_bell(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// The job that a process has in its backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Tender,
    Standby,
    Supervisor,
    Deputy,
}

/// The file whose locks stand for the roles. The kernel thus elects one holder for each role, and wakes the next in
/// line when the holder dies. It also reports the holder's pid, so nobody need trust a pid that a tender wrote
/// down.
#[derive(Clone, Serialize, Deserialize)]
pub struct Roles(Fd);

impl Roles {
    /// Waits until the role is free.
    pub fn assume(&self, role: Role) -> io::Result<()> {
        lock::process::acquire(&self.0, role as i64)
    }

    /// Waits for the holder of `to` to die, takes that role, and gives up `from`.
    pub fn succeed(&self, from: Role, to: Role) -> io::Result<()> {
        self.assume(to)?;
        lock::process::release(&self.0, from as i64)
    }

    pub fn pid(&self, role: Role) -> Option<i32> {
        lock::process::holder(&self.0, role as i64).ok().flatten()
    }

    pub fn holder(&self, role: Role) -> Option<Process> {
        let process = Process::open(self.pid(role)?).ok()?;
        // Look again, since the pid may have been reused before the pidfd was open.
        (self.pid(role) == Some(process.pid())).then_some(process)
    }
}

/// What a new tender is sent, after its backend's handles. The tender answers with a
/// `Result<Readiness, String>`, waits for `()`, and sends `()` once it is the standby.
#[derive(Serialize, Deserialize)]
pub struct TenderInit {
    pub revision: u64,
    /// The component image. It defaults to the image that the tender's own binary embeds.
    pub image: Option<Fd>,
    pub previous_image: Option<Fd>,
}

/// A new tender's report that it can serve, with the release that it runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Readiness {
    pub version: String,
    pub image: Fd,
    pub image_digest: String,
}
