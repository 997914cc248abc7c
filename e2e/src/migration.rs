//! A frontend's part in a migration: the dirty log, a copy of the tenant's memory, and the device's state.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory;
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserDirtyLogRegion};

pub const LOG_ALL: u64 = 1 << 26;
const PAGE_BYTES: usize = 4096;

/// A copy of a tenant's memory that learns of later writes only from the backend's log. The tenant itself must write
/// nothing meanwhile.
pub struct Replica {
    memory: Fd,
    copy: Vec<u8>,
    log: Fd,
}

impl Replica {
    /// Copies the memory, and gives the backend a first log.
    pub fn begin(frontend: &Frontend, memory: &Fd) -> Self {
        let copy = memory::read_whole(memory).unwrap();
        Self { log: send_log(frontend, copy.len()), memory: memory.clone(), copy }
    }

    /// Replaces the log, as Cloud Hypervisor does, and copies the pages that the old one has. Returns their number.
    pub fn pass(&mut self, frontend: &Frontend) -> usize {
        let old = std::mem::replace(&mut self.log, send_log(frontend, self.copy.len()));
        let bits = memory::read_whole(&old).unwrap();
        let pages = self.copy.chunks_mut(PAGE_BYTES).enumerate();
        let dirty = pages.filter(|(page, _)| bits[page / 8] & 1 << (page % 8) != 0);
        dirty
            .map(|(page, bytes)| {
                self.memory.read_exact_at(bytes, (page * PAGE_BYTES) as u64).unwrap()
            })
            .count()
    }

    /// The pages in which the copy differs from the memory.
    pub fn stale_pages(&self) -> Vec<usize> {
        let memory = memory::read_whole(&self.memory).unwrap();
        let pages = memory.chunks(PAGE_BYTES).zip(self.copy.chunks(PAGE_BYTES)).enumerate();
        pages.filter(|(_, (one, other))| one != other).map(|(page, _)| page).collect()
    }
}

/// Gives the backend an empty log for a memory of this size.
pub fn send_log(frontend: &Frontend, memory_bytes: usize) -> Fd {
    let bytes = memory_bytes.div_ceil(8 * PAGE_BYTES);
    let log = memory::anonymous_file("log", bytes).unwrap();
    let region = VhostUserDirtyLogRegion {
        mmap_size: bytes as u64,
        mmap_offset: 0,
        mmap_handle: log.as_raw_fd(),
    };
    frontend.set_log_base(0, Some(region)).unwrap();
    log
}

/// Offers the backend a socket, as Cloud Hypervisor does, and returns the channel that is to be used.
fn state_channel(
    frontend: &Frontend,
    direction: VhostTransferStateDirection,
) -> vhost::Result<File> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let other =
        frontend.set_device_state_fd(direction, VhostTransferStatePhase::STOPPED, theirs.into())?;
    Ok(other.unwrap_or_else(|| std::os::fd::OwnedFd::from(ours).into()))
}

pub fn save_state(frontend: &Frontend) -> vhost::Result<Vec<u8>> {
    let mut state = Vec::new();
    state_channel(frontend, VhostTransferStateDirection::SAVE)?.read_to_end(&mut state).unwrap();
    frontend.check_device_state().map(|()| state)
}

pub fn load_state(frontend: &Frontend, state: &[u8]) -> vhost::Result<()> {
    state_channel(frontend, VhostTransferStateDirection::LOAD)?.write_all(state).unwrap();
    frontend.check_device_state()
}
