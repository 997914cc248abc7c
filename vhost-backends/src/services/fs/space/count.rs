//! Counting a share's files, which gives the meter its first figure and corrects later ones.
//!
//! Calls that change the share wait only for a count that the meter requires. An optional count starts once
//! a share that has changed falls quiet, and is abandoned if the share changes again. An idle share is never
//! counted.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bulkhead_host::fdstore::FdStore;
use bulkhead_host::ipc::Fd;
use bulkhead_host::tree::{self, TreeEntry, Visitor};
use rustix::fs::{FileType, Statx};

use super::meter::{FILE_BYTES, Meter};
use super::open_inodes::OpenInodes;

const QUIET: Duration = Duration::from_secs(1);
/// The pause after a count is at least this multiple of the time that the count took.
const REST: u32 = 50;

/// Decides when the share's files are counted.
#[derive(Default)]
pub struct CountSchedule {
    /// How many calls that change the share are with a worker.
    pub changes_at_work: usize,
    /// The slots of the calls that wait for a required count.
    pub deferred: Vec<usize>,
    running_since: Option<Duration>,
    /// The value of [`Meter::changes`] when it was last read. `quiet_since` is when that value was first seen.
    last_changes: u64,
    quiet_since: Duration,
    /// The meter's number of changes and the directory's last change, at the last count.
    counted: Option<(u64, u64)>,
    not_before: Duration,
}

/// One count of the share's files: its input for a worker, and then its result.
pub struct UsageCount {
    changes: u64,
    root_change: u64,
    /// The inodes with handles that have not been found yet, each with its place in the fd store.
    unfound: HashMap<u64, u32>,
    /// The bytes of the files that have a name. None if they could not be counted.
    named: Option<u64>,
    /// The inode and the bytes of each file that has a handle and no name.
    unlinked: Vec<(u64, u64)>,
}

impl UsageCount {
    pub fn perform(&mut self, root: &Fd, meter: &Meter, fd_store: &FdStore) {
        let mut walk = Walk { meter, count: self, linked: HashSet::new(), bytes: 0 };
        let walked = tree::walk(root.as_fd(), c".", &mut walk);
        // The root directory's own minimum is left out, so that an empty share holds nothing.
        self.named = walked.ok().map(|()| walk.bytes.saturating_sub(FILE_BYTES));
        if self.named.is_none() {
            return;
        }
        self.unfound.retain(|&inode, &mut place| {
            let file = fd_store.get(place).ok().flatten();
            let found = file.and_then(|file| meter.measure(&file).ok());
            let Some(found) = found.filter(|found| found.inode == inode) else { return true };
            if found.links == 0 {
                self.unlinked.push((inode, found.bytes));
            }
            false
        });
    }
}

struct Walk<'a> {
    meter: &'a Meter,
    count: &'a mut UsageCount,
    /// The inodes with several hard links that have been counted already, so that each counts once.
    linked: HashSet<u64>,
    bytes: u64,
}

impl Visitor for Walk<'_> {
    fn visit(&mut self, _: &TreeEntry, file: BorrowedFd, status: &Statx) -> io::Result<bool> {
        if self.meter.changes() != self.count.changes {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let is_directory = FileType::from_raw_mode(status.stx_mode.into()).is_dir();
        if is_directory || status.stx_nlink == 1 || self.linked.insert(status.stx_ino) {
            self.bytes = self.bytes.saturating_add(self.meter.footprint(file, status).bytes);
        }
        self.count.unfound.remove(&status.stx_ino);
        Ok(true)
    }
}

impl CountSchedule {
    /// Returns a count for a worker to make, if one is due and can begin. `root_change` is the
    /// shared directory's last change, as the supervisor saw it.
    pub fn begin_if_due(
        &mut self,
        open_inodes: &OpenInodes,
        root_change: u64,
        now: Duration,
    ) -> Option<UsageCount> {
        let meter = &open_inodes.meter;
        let changes = meter.changes();
        if self.last_changes != changes {
            self.last_changes = changes;
            self.quiet_since = now;
        }
        let is_stale = self.counted != Some((changes, root_change)) || meter.has_refused();
        let is_due = is_stale && now >= self.not_before.max(self.quiet_since + QUIET);
        let can_begin =
            open_inodes.is_complete && self.running_since.is_none() && self.changes_at_work == 0;
        if !(can_begin && (is_due || meter.requires_count())) {
            return None;
        }
        self.running_since = Some(now);
        Some(UsageCount {
            changes,
            root_change,
            unfound: open_inodes.snapshot(),
            named: None,
            unlinked: Vec::new(),
        })
    }

    /// Gives the meter a finished count's result, if that is still valid.
    pub fn finish(&mut self, mut count: UsageCount, open_inodes: &mut OpenInodes, now: Duration) {
        let began = self.running_since.take().unwrap_or(now);
        self.not_before = now + QUIET.max(now.saturating_sub(began) * REST);
        // The count measures an unlinked file through one of its handles, which may have been closed meanwhile.
        // If the file still has another handle, the count has missed that file and is not used.
        count.unlinked.retain(|&(inode, _)| open_inodes.is_held(inode));
        let is_whole = !count.unfound.keys().any(|&inode| open_inodes.is_held(inode));
        let unlinked: u64 = count.unlinked.iter().map(|&(_, bytes)| bytes).sum();
        let held = count.named.filter(|_| is_whole).map(|named| named.saturating_add(unlinked));
        if open_inodes.meter.end_count(count.changes, held) && held.is_some() {
            self.counted = Some((count.changes, count.root_change));
            open_inodes.set_unlinked(count.unlinked.iter().map(|&(inode, _)| inode).collect());
        }
    }
}
