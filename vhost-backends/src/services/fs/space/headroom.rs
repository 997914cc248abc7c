//! Keeps a share's tenants from using the *headroom*: the free space that is kept for the daemon on the
//! filesystem that has its state.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bulkhead_host::ipc::Fd;
use bulkhead_host::locked;
use bulkhead_host::space::Space;
use rustix::fs::{Mode, OFlags, fstatfs, open, syncfs};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::services::fs::file::{HandleFile, errno_of, identify, open_file};
use crate::services::fs::state::SharedFsState;

const MIN_PIECE_BYTES: u64 = 1 << 20;
/// Other backends use the same spare bytes, so one call takes at most this fraction of them (1/64).
const PIECES: u64 = 64;
/// Writes that btrfs does not show yet may add up to this fraction of the spare bytes (1/4) before a commit
/// is forced.
const UNCOMMITTED_PARTS: u64 = 4;

/// Identifies a filesystem without a descriptor on it, which would give the tender a way out of its share.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Filesystem {
    device: u64,
    /// Each btrfs subvolume has a device number of its own, so all btrfs filesystems are treated as one.
    is_btrfs: bool,
    is_xfs: bool,
}

impl Filesystem {
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let kind = fstatfs(&file)?.f_type;
        Ok(Self {
            device: identify(&file)?.device,
            is_btrfs: kind == libc::BTRFS_SUPER_MAGIC,
            is_xfs: kind == libc::XFS_SUPER_MAGIC,
        })
    }

    pub fn is_same(self, other: Self) -> bool {
        self.device == other.device || (self.is_btrfs && other.is_btrfs)
    }
}

/// A number of bytes and of inodes.
#[derive(Debug, Clone, Copy, Default)]
pub struct SpaceAmount {
    pub bytes: u64,
    pub inodes: u64,
}

/// Refuses the calls that would use the headroom.
pub struct Headroom {
    filesystem: Filesystem,
    state: Arc<SharedFsState>,
    /// What the calls under way may still use, which `statfs` does not show yet.
    unfinished: Mutex<SpaceAmount>,
}

impl Headroom {
    pub fn new(filesystem: Filesystem, state: Arc<SharedFsState>) -> Self {
        Self { filesystem, state, unfinished: Mutex::default() }
    }

    /// Whether the file is on the protected filesystem.
    pub fn covers(&self, held: &HandleFile) -> bool {
        let is_btrfs =
            || fstatfs(&held.file).is_ok_and(|found| found.f_type == libc::BTRFS_SUPER_MAGIC);
        held.identity.device == self.filesystem.device || (self.filesystem.is_btrfs && is_btrfs())
    }

    pub fn is_xfs(&self) -> bool {
        self.filesystem.is_xfs
    }

    /// Whether XFS's speculative preallocation for a file of this size could reach the headroom.
    pub fn may_overrun_by_preallocation(&self, held: &HandleFile, size: u64) -> bool {
        self.is_xfs() && space_of(&held.file).is_ok_and(|space| size > space.spare_bytes() / PIECES)
    }

    /// Reserves space for a call that uses at most `wanted`, or fails with `ENOSPC`.
    pub fn reserve(&self, file: &Fd, wanted: SpaceAmount) -> Result<()> {
        let mut unfinished = locked(&self.unfinished);
        let bytes = unfinished.bytes.saturating_add(wanted.bytes);
        let inodes = unfinished.inodes + wanted.inodes;
        if wanted.bytes > 0 {
            let space = self.measure(file, wanted.bytes)?;
            if bytes > space.spare_bytes() || (wanted.inodes > 0 && inodes > space.spare_inodes()) {
                return Err(Errno::NOSPC);
            }
        }
        *unfinished = SpaceAmount { bytes, inodes };
        Ok(())
    }

    pub fn release(&self, reserved: SpaceAmount, was_made: bool) {
        let mut unfinished = locked(&self.unfinished);
        unfinished.bytes = unfinished.bytes.saturating_sub(reserved.bytes);
        unfinished.inodes -= reserved.inodes;
        if self.filesystem.is_btrfs && was_made {
            // A deletion reserves nothing, but counts as a byte since its effect also shows only after a
            // commit.
            self.state.uncommitted.add(reserved.bytes.max(1));
        }
    }

    /// Measures the filesystem's free space. On btrfs that figure leaves out writes that are not committed yet,
    /// so this forces a commit first if such writes could hide a full disk.
    fn measure(&self, file: &Fd, wanted: u64) -> Result<Space> {
        let space = space_of(file)?;
        let uncommitted = self.state.uncommitted.get();
        let at_stake = uncommitted.saturating_add(wanted);
        if uncommitted == 0 || at_stake <= space.spare_bytes() / UNCOMMITTED_PARTS {
            return Ok(space);
        }
        // Sync through a new description, so that no existing description loses its report of a failed
        // writeback.
        let reopen = |access: i32| open_file(file, access as u32);
        let _ = reopen(libc::O_RDONLY).or_else(|_| reopen(libc::O_WRONLY)).and_then(syncfs);
        self.state.uncommitted.set(0u8);
        space_of(file)
    }
}

/// The most bytes that one system call should allocate.
pub fn piece_bytes(space: &Space) -> u64 {
    (space.spare_bytes() / PIECES).max(MIN_PIECE_BYTES) / MIN_PIECE_BYTES * MIN_PIECE_BYTES
}

pub fn space_of(file: &Fd) -> Result<Space> {
    Space::of(file).map_err(errno_of)
}
