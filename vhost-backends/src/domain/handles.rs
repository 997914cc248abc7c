//! The descriptors through which a supervisor, a runner and a tender pass a domain on.

use std::io;

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::memory;
use bulkhead_host::process::Process;
use bulkhead_linux_abi::bell::Bell;
use bulkhead_linux_abi::offer::Offer;
use bulkhead_linux_abi::window::JOURNAL_BYTES;
use serde::{Deserialize, Serialize};

use super::state::SharedDomain;

/// What all of a backend's domains have in common.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DomainHandles {
    /// The next [`Spare`], if one is ready.
    pub spares: FdSlot,
    /// A file that passes from each domain to the next, and that only domains interpret. Domains that
    /// run on the host also fence each other with a lock on it.
    pub journal: Fd,
    /// The device that the first engine offered. Tenants negotiate against it, so every later engine's offer must
    /// cover it.
    pub offer: Option<Offer>,
    /// The file of a [`SharedDomain`].
    state: Fd,
}

impl DomainHandles {
    pub fn new() -> io::Result<Self> {
        let journal = memory::anonymous_file("bulkhead-journal", JOURNAL_BYTES as usize)?;
        Ok(Self {
            spares: FdSlot::new()?,
            journal,
            offer: None,
            state: SharedDomain::create("bulkhead-domain")?.file().clone(),
        })
    }

    pub fn state(&self) -> io::Result<SharedDomain> {
        SharedDomain::open(self.state.clone())
    }
}

/// How a tender and a domain reach each other. Each `Bell` is an eventfd that one side writes to wake the other.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DomainChannels {
    pub window: Fd,
    /// Tells the domain of new requests.
    pub kick: Bell,
    /// Tells the domain of anything else.
    pub bell: Bell,
    /// Wakes the tender.
    pub call: Bell,
}

/// A domain that is ready, and has seen no data.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Spare {
    pub channels: DomainChannels,
    /// The socket to the runner. Writing a byte claims the domain, and a hang-up tells either side
    /// that the other has died.
    pub runner_socket: Fd,
    pub runner: Process,
    /// The pid of the domain's VMM, or else of its engine, or else of its runner.
    pub pid: i32,
    pub snapshot_bytes: u64,
}
