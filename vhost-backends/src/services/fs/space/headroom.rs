//! Keeping a share's tenants out of the headroom of one filesystem: that of the daemon's state.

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
/// Other backends take from the same spare bytes, so one call takes only this part of them.
const PIECES: u64 = 64;
/// Likewise for what btrfs does not show yet.
const UNCOMMITTED_PARTS: u64 = 4;

/// Tells a filesystem's files from others. A descriptor would give the tender a way out of its share.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Filesystem {
    device: u64,
    /// Each subvolume has a device number of its own, so any btrfs is taken for the same one.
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

#[derive(Debug, Clone, Copy, Default)]
pub struct SpaceAmount {
    pub bytes: u64,
    pub inodes: u64,
}

pub struct Headroom {
    filesystem: Filesystem,
    state: Arc<SharedFsState>,
    /// What the calls under way may still take, which no measurement shows.
    unfinished: Mutex<SpaceAmount>,
}

impl Headroom {
    pub fn new(filesystem: Filesystem, state: Arc<SharedFsState>) -> Self {
        Self { filesystem, state, unfinished: Mutex::default() }
    }

    pub fn covers(&self, held: &HandleFile) -> bool {
        let is_btrfs =
            || fstatfs(&held.file).is_ok_and(|found| found.f_type == libc::BTRFS_SUPER_MAGIC);
        held.identity.device == self.filesystem.device || (self.filesystem.is_btrfs && is_btrfs())
    }

    pub fn is_xfs(&self) -> bool {
        self.filesystem.is_xfs
    }

    /// Whether the blocks that XFS would add to a file of this size could reach the headroom.
    pub fn may_overrun_by_preallocation(&self, held: &HandleFile, size: u64) -> bool {
        self.is_xfs() && space_of(&held.file).is_ok_and(|space| size > space.spare_bytes() / PIECES)
    }

    /// Lets a call through that takes at most so much.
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
            // A deletion takes nothing, but shows only after a commit too.
            self.state.uncommitted.add(reserved.bytes.max(1));
        }
    }

    /// The free space of btrfs leaves out what has not been committed. A commit is forced before
    /// that can hide a full disk.
    fn measure(&self, file: &Fd, wanted: u64) -> Result<Space> {
        let (space, uncommitted) = (space_of(file)?, self.state.uncommitted.get());
        let at_stake = uncommitted.saturating_add(wanted);
        if uncommitted == 0 || at_stake <= space.spare_bytes() / UNCOMMITTED_PARTS {
            return Ok(space);
        }
        // A new description hears of a failed writeback without hiding it from any other.
        let reopen = |access: i32| open_file(file, access as u32);
        let _ = reopen(libc::O_RDONLY).or_else(|_| reopen(libc::O_WRONLY)).and_then(syncfs);
        self.state.uncommitted.set(0u8);
        space_of(file)
    }
}

/// The most that one system call should take.
pub fn piece_bytes(space: &Space) -> u64 {
    (space.spare_bytes() / PIECES).max(MIN_PIECE_BYTES) / MIN_PIECE_BYTES * MIN_PIECE_BYTES
}

pub fn space_of(file: &Fd) -> Result<Space> {
    Space::of(file).map_err(errno_of)
}
