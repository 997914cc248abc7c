//! What a port needs to know about its virtio device, and the limits that every device shares.

use super::chain::{Chain, Direction};

/// The most queues of one port. It keeps a session's descriptors within one IPC message.
pub const MAX_QUEUES: usize = 64;
/// The most memory regions of one port: as many as QEMU's and rust-vmm's backends take.
pub const MAX_REGIONS: usize = 509;
pub const MAX_QUEUE_SIZE: u16 = 4096;

/// What a device needs in order to go along when its tenant is saved or migrated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Migration {
    /// It holds something that it cannot save, so frontends are offered no dirty log.
    Refused,
    /// Its rings say all.
    Stateless,
    /// Its service saves and loads a state.
    Stateful,
    /// As `Stateful`, but as `Refused` for a frontend whose first message is `SET_OWNER`, as Cloud Hypervisor's is.
    /// Before version 54, that does not start a device again once it has saved its state.
    StatefulUnderQemu,
}

/// All that the tender knows of a device type.
#[derive(Clone)]
pub struct Device {
    pub features: u64,
    pub config_space: Vec<u8>,
    /// The offset of the one byte of the config space that a driver may write. Each frontend has its own value.
    pub writable_byte: Option<usize>,
    /// The status that fails a request when it is written to the request's last byte. Without one, a failed
    /// request is just handed back.
    pub failure_status: Option<u8>,
    /// The most descriptors in one request. There is a limit because other ports wait while a chain is walked.
    pub max_descriptors: u32,
    /// Whether the even queues hold receive buffers and no requests, as a network device's do.
    pub receives_on_even_queues: bool,
    /// The config space can change at run time, so `BACKEND_REQ` is offered.
    pub can_change: bool,
    /// The device holds something for its driver, which a reset must release, so `RESET_DEVICE` is offered.
    pub wants_resets: bool,
    pub migration: Migration,
    /// No ring is served until the service calls [`super::SocketPort::set_active`].
    pub starts_inactive: bool,
    /// How many of a request's first bytes are not payload.
    pub header_bytes: usize,
    /// Identifies the host resource and the host's boot, so that a ledger's requests are never replayed on a
    /// different resource or after a reboot.
    pub identity: u64,
}

impl Device {
    /// Writes the status that fails a request, if the device has one. Returns how many bytes that is.
    pub fn write_failure(&self, chain: &Chain) -> u32 {
        let last_byte = chain.len(Direction::Writable).checked_sub(1);
        let Some((last_byte, status)) = last_byte.zip(self.failure_status) else { return 0 };
        chain.write(last_byte, &[status]);
        1
    }

    pub(super) fn receives_on(&self, queue: usize) -> bool {
        self.receives_on_even_queues && queue.is_multiple_of(2)
    }
}
