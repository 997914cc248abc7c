//! Counting a share's files, which gives the meter its first figure and corrects later ones.
//!
//! Changes wait only for a count that the meter requires. Any other is made once a share that has
//! changed falls quiet, and is given up if it changes again. An idle share is never counted.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bulkhead_host::fdstore::FdStore;
use bulkhead_host::ipc::Fd;
use bulkhead_host::tree::{self, TreeEntry, Visitor};
use rustix::fs::{FileType, Statx};

use super::Share;
use super::meter::{FILE_BYTES, Meter};
use super::perform::Task;

const QUIET: Duration = Duration::from_secs(1);
/// After a count, the next waits for so many times as long as that one took.
const REST: u32 = 50;

#[derive(Default)]
pub struct Schedule {
    /// The calls that change the share and that a worker has.
    pub changes_at_work: usize,
    /// The slots of the calls that wait for a required count.
    pub deferred: Vec<usize>,
    running_since: Option<Duration>,
    /// The meter's number of changes, and since when it has been that.
    quiet: (u64, Duration),
    /// The meter's number of changes and the directory's last change, at the last count.
    counted: Option<(u64, u64)>,
    not_before: Duration,
}

/// A worker's orders for a count, and then what it found.
pub struct Count {
    changes: u64,
    root_change: u64,
    /// The inodes with handles that have not been found yet, each with its place on the fd stores.
    unfound: HashMap<u64, u32>,
    /// What the files with names take. None if they could not be counted.
    named: Option<u64>,
    unlinked: Vec<(u64, u64)>,
}

impl Count {
    pub fn perform(&mut self, root: &Fd, meter: &Meter, fd_store: &FdStore) {
        let mut walk = Walk { meter, count: self, linked: HashSet::new(), bytes: 0 };
        let walked = tree::walk(root.as_fd(), c".", &mut walk);
        // An empty share holds nothing.
        self.named = walked.ok().map(|()| walk.bytes.saturating_sub(FILE_BYTES));
        if self.named.is_none() {
            return;
        }
        self.unfound.retain(|&inode, &mut place| {
            let file = fd_store.get(place).ok().flatten();
            let found = file.and_then(|file| meter.measure(&file).ok());
            let Some(found) = found.filter(|found| found.inode == inode) else { return true };
            self.unlinked.extend((found.links == 0).then_some((inode, found.bytes)));
            false
        });
    }
}

struct Walk<'a> {
    meter: &'a Meter,
    count: &'a mut Count,
    /// The files with several names that have been counted.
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

impl Share {
    pub(super) fn requires_count(&self) -> bool {
        self.handles.holdings.as_ref().is_some_and(|holdings| holdings.meter.requires_count())
    }

    pub(super) fn count_if_due(&mut self, now: Duration) {
        let (schedule, Some(holdings)) = (&mut self.schedule, &self.handles.holdings) else {
            return;
        };
        let meter = &holdings.meter;
        let (changes, root_change) = (meter.changes(), self.state.location.last_change());
        if schedule.quiet.0 != changes {
            schedule.quiet = (changes, now);
        }
        let is_stale = schedule.counted != Some((changes, root_change)) || meter.has_refused();
        let is_due = is_stale && now >= schedule.not_before.max(schedule.quiet.1 + QUIET);
        let can_begin = holdings.is_complete
            && schedule.running_since.is_none()
            && schedule.changes_at_work == 0;
        if can_begin && (is_due || meter.requires_count()) {
            schedule.running_since = Some(now);
            let (unfound, unlinked) = (holdings.snapshot(), Vec::new());
            let count = Count { changes, root_change, unfound, named: None, unlinked };
            self.workers.submit(Task::Count(Box::new(count)));
        }
    }

    pub(super) fn end_count(&mut self, mut count: Count, now: Duration) {
        let (schedule, Some(holdings)) = (&mut self.schedule, &mut self.handles.holdings) else {
            return;
        };
        let began = schedule.running_since.take().unwrap_or(now);
        schedule.not_before = now + QUIET.max(now.saturating_sub(began) * REST);
        // A handle may have been closed meanwhile. If it was not its file's last, that file was missed.
        count.unlinked.retain(|&(inode, _)| holdings.is_held(inode));
        let is_whole = !count.unfound.keys().any(|&inode| holdings.is_held(inode));
        let unlinked: u64 = count.unlinked.iter().map(|&(_, bytes)| bytes).sum();
        let held = count.named.filter(|_| is_whole).map(|named| named.saturating_add(unlinked));
        if holdings.meter.end_count(count.changes, held) && held.is_some() {
            schedule.counted = Some((count.changes, count.root_change));
            holdings.set_unlinked(count.unlinked.iter().map(|&(inode, _)| inode).collect());
        }
        for slot in std::mem::take(&mut self.schedule.deferred) {
            self.attempt(slot, now);
        }
    }
}
