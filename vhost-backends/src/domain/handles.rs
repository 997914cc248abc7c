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
    /// Only a domain knows what is in it. Domains that run on the host also fence each other with a lock on it.
    pub journal: Fd,
    /// The first daemon's, which tenants negotiate with and every later one must cover.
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

/// How a tender and a domain reach each other.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Wiring {
    pub window: Fd,
    /// To the domain: for requests, and for all else.
    pub kick: Bell,
    pub bell: Bell,
    pub call: Bell,
}

/// A domain that is ready, and has seen no data.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Spare {
    pub wiring: Wiring,
    /// A byte on it claims the domain. Each end is closed when the other's owner dies.
    pub lifeline: Fd,
    pub runner: Process,
    /// Its VMM's, or else its daemon's, or else its runner's.
    pub pid: i32,
    pub snapshot_bytes: u64,
}
