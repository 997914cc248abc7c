//! What a share holds on the host's disk, kept up to date by each call and checked against its limit.
//!
//! A call reserves the most that it can add, and afterwards corrects that to what it did add. So a tender's
//! death leaves the figure too high and never too low, until the files are counted again.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_host::ipc::Fd;
use bulkhead_host::locked;
use rustix::buffer::spare_capacity;
use rustix::fs::{
    AtFlags, FileType, Statx, StatxFlags, fstatfs, getxattr_query, listxattr, listxattr_query,
    statx,
};
use rustix::io::{Errno, Result};

use super::quota::Quotas;
use crate::services::fs::file::{Identity, MAX_XATTR_BYTES, identify, path_of};
use crate::services::fs::state::SharedFsState;
use crate::shared::state::SharedState;

/// Every file counts as at least this many bytes, so that a limit of bytes limits inodes too.
pub const FILE_BYTES: u64 = 4096;
/// The daemon is woken only once the bytes that the share holds have changed by this much.
const ANNOUNCE_BYTES: u64 = 1 << 20;
/// The files must be counted again once this multiple of the share's limit has been freed. Writeback adds
/// extent-tree blocks that no call measures, and a deletion subtracts them, so the meter drifts down by under
/// 1% of what is deleted.
const MAX_TURNOVER: u64 = 16;
const REMOVAL_LOCKS: usize = 64;

/// The disk space that one file uses.
#[derive(Debug, Clone, Copy)]
pub struct FileFootprint {
    pub inode: u64,
    pub links: u32,
    pub bytes: u64,
}

#[derive(Default)]
struct MeterTotals {
    /// The share's limit, as the last reservation found it.
    limit: Option<u64>,
    /// The bytes freed since the last count.
    freed: u64,
    /// The bytes that the share held when the daemon was last told.
    announced: u64,
}

/// Tracks the bytes that a share holds. All of its workers use the same one.
pub struct Meter {
    state: Arc<SharedFsState>,
    shared: Arc<SharedState>,
    quotas: Fd,
    id: u64,
    root: Identity,
    /// The filesystem leaves extended attributes out of a file's blocks.
    adds_xattrs: bool,
    pub is_xfs: bool,
    /// Locked for each change to the bytes that the share holds.
    totals: Mutex<MeterTotals>,
    /// How many changes have been admitted. A count is valid only if this did not move while it ran.
    changes: AtomicU64,
    has_refused: AtomicBool,
    has_drifted: AtomicBool,
    removals: [Mutex<()>; REMOVAL_LOCKS],
}

impl Meter {
    pub fn new(
        root: &Fd,
        (quotas, id): (Fd, u64),
        state: Arc<SharedFsState>,
        shared: Arc<SharedState>,
    ) -> Result<Self> {
        let filesystem = fstatfs(root)?.f_type;
        Ok(Self {
            state,
            shared,
            quotas,
            id,
            root: identify(root)?,
            adds_xattrs: [libc::BTRFS_SUPER_MAGIC, libc::TMPFS_MAGIC].contains(&filesystem),
            is_xfs: filesystem == libc::XFS_SUPER_MAGIC,
            totals: Mutex::default(),
            changes: AtomicU64::new(0),
            has_refused: AtomicBool::new(false),
            has_drifted: AtomicBool::new(false),
            removals: [const { Mutex::new(()) }; REMOVAL_LOCKS],
        })
    }

    /// The file's inode number. None if the file is on another mount inside the share, which the quota does not
    /// cover.
    pub fn own_inode(&self, file: Identity) -> Option<u64> {
        file.is_on_mount_of(self.root).then_some(file.inode)
    }

    pub fn measure(&self, file: impl AsFd) -> Result<FileFootprint> {
        let status = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?;
        Ok(self.footprint(file, &status))
    }

    pub fn footprint(&self, file: impl AsFd, status: &Statx) -> FileFootprint {
        // On btrfs a directory has no blocks, and its size is what its names take.
        let is_directory = FileType::from_raw_mode(status.stx_mode.into()).is_dir();
        let names = if is_directory { status.stx_size } else { 0 };
        let xattrs = if self.adds_xattrs { xattr_bytes(file) } else { 0 };
        let bytes = status.stx_blocks.saturating_mul(512).max(names).saturating_add(xattrs);
        FileFootprint {
            inode: status.stx_ino,
            links: status.stx_nlink,
            bytes: bytes.max(FILE_BYTES),
        }
    }

    /// Refuses a new extended attribute that would make the file's list of attribute names too long to read.
    /// The meter needs that list to count the attributes' bytes.
    pub fn check_xattr(&self, file: impl AsFd, name: &[u8]) -> Result<()> {
        let fits = !self.adds_xattrs
            || listxattr_query(path_of(&file))? + name.len() < MAX_XATTR_BYTES
            || getxattr_query(path_of(&file), name).is_ok();
        if fits { Ok(()) } else { Err(Errno::NOSPC) }
    }

    pub fn held(&self) -> u64 {
        self.state.held.get()
    }

    pub fn limit(&self) -> Result<Option<u64>> {
        Ok(self.read_quotas()?.limit(self.id))
    }

    fn read_quotas(&self) -> Result<Quotas> {
        Quotas::read(&self.quotas).map_err(|_| Errno::IO)
    }

    /// Admits a call that adds at most this many bytes, or fails with `ENOSPC`. Returns whether the share
    /// has a limit.
    pub fn reserve(&self, bytes: u64) -> Result<bool> {
        let mut totals = locked(&self.totals);
        if bytes > 0 {
            let before = self.held();
            let quotas = self.read_quotas()?;
            let after = before.saturating_add(bytes);
            let fits = |quotas: &Quotas| quotas.limit(self.id).is_none_or(|limit| after <= limit);
            // Each tender writes its new figure to the quota file and then reads the file again, so two tenders
            // cannot both take the last of a quota.
            let is_granted = fits(&quotas)
                && (!quotas.has_total()
                    || (quotas.write_held(&self.quotas, self.id, after).is_ok()
                        && self.read_quotas().is_ok_and(|quotas| fits(&quotas))));
            totals.limit = quotas.limit(self.id);
            if !is_granted {
                let _ = self.publish();
                self.has_refused.store(true, SeqCst);
                return Err(Errno::NOSPC);
            }
            self.state.held.set(after);
        }
        self.changes.fetch_add(1, SeqCst);
        Ok(totals.limit.is_some())
    }

    /// Ends a reservation. `before` and `after` are the bytes that the call's files used before and after
    /// it.
    pub fn settle(&self, reserved: u64, before: u64, after: u64) {
        let mut totals = locked(&self.totals);
        totals.freed = totals.freed.saturating_add(before.saturating_sub(after));
        if totals.limit.is_some_and(|limit| totals.freed / MAX_TURNOVER > limit.max(ANNOUNCE_BYTES))
        {
            self.has_drifted.store(true, SeqCst);
        }
        let held =
            self.held().saturating_add(after).saturating_sub(reserved).saturating_sub(before);
        if held != self.held() {
            self.set_held(&mut totals, held);
        }
    }

    /// Adds a file's bytes to the meter without checking the limit, for a file that takes that room already.
    pub fn charge(&self, bytes: u64) {
        self.changes.fetch_add(1, SeqCst);
        self.settle(0, 0, bytes);
    }

    pub fn free(&self, bytes: u64) {
        self.settle(0, bytes, 0);
    }

    fn set_held(&self, totals: &mut MeterTotals, held: u64) {
        self.state.held.set(held);
        // If the quota file cannot be written now, the next reservation tries again. Under a namespace's quota,
        // that reservation is refused if its write fails too.
        let _ = self.publish();
        if held.abs_diff(totals.announced) >= ANNOUNCE_BYTES {
            totals.announced = held;
            self.shared.announce();
        }
    }

    fn publish(&self) -> io::Result<()> {
        let quotas = Quotas::read(&self.quotas)?;
        let least_change = if quotas.has_total() { 1 } else { ANNOUNCE_BYTES };
        match quotas.held(self.id) {
            Some(known) if known.abs_diff(self.held()) >= least_change => {
                quotas.write_held(&self.quotas, self.id, self.held())
            }
            _ => Ok(()),
        }
    }

    /// Serializes the calls that remove names of one file, so that only one of them finds that it removed
    /// the last.
    pub fn lock_for_removal(&self, inode: u64) -> MutexGuard<'_, ()> {
        locked(&self.removals[inode as usize % REMOVAL_LOCKS])
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// Whether a call was refused since the last count. A host program may have deleted files that the
    /// figure still includes.
    pub fn has_refused(&self) -> bool {
        self.has_refused.load(SeqCst)
    }

    /// Whether changes have to wait for a count.
    pub fn requires_count(&self) -> bool {
        !self.state.is_counted.is_set() || self.has_drifted.load(SeqCst)
    }

    /// Takes the result of a count of the files, and returns true. If the share has changed since
    /// [`Self::changes`] returned `changes`, it does nothing and returns false. `held` is none for a count that
    /// failed, which leaves the meter's figure as it is.
    pub fn end_count(&self, changes: u64, held: Option<u64>) -> bool {
        let mut totals = locked(&self.totals);
        if changes != self.changes() {
            return false;
        }
        self.set_held(&mut totals, held.unwrap_or(self.held()));
        totals.freed = 0;
        self.has_refused.store(false, SeqCst);
        self.has_drifted.store(false, SeqCst);
        if !self.state.is_counted.is_set() {
            self.state.is_counted.set(true);
            self.shared.announce();
        }
        true
    }
}

fn xattr_bytes(file: impl AsFd) -> u64 {
    /// What a filesystem keeps with each attribute, beside its name and its value.
    const OVERHEAD: usize = 64;
    let path = path_of(&file);
    let len = listxattr_query(&path).unwrap_or(0);
    let mut names = Vec::with_capacity(len);
    if len == 0 || listxattr(&path, spare_capacity(&mut names)).is_err() {
        return 0;
    }
    let bytes = |name: &[u8]| OVERHEAD + name.len() + getxattr_query(&path, name).unwrap_or(0);
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(bytes).sum::<usize>() as u64
}
