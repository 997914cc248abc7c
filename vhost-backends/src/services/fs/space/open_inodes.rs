//! Which of a share's files its handles keep alive. A file without a name takes room, and so counts,
//! until the last handle of any tenant lets go of it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use bulkhead_host::ipc::Fd;

use super::meter::{FileFootprint, Meter};
use crate::services::fs::file::{FoundNode, HandleFile};
use crate::services::fs::journal::MAX_HANDLES;

/// The inodes that the share's handles keep open, for charging unlinked files to its quota.
pub struct OpenInodes {
    pub meter: Arc<Meter>,
    /// Each inode, with the place of each handle that has it open.
    places: BTreeSet<(u64, u32)>,
    /// The inodes that have a handle and no name.
    unlinked: HashSet<u64>,
    /// Whether every handle is known here, which a new tender achieves with its first sweep. Until then no
    /// file's bytes are subtracted from the meter.
    pub is_complete: bool,
}

impl OpenInodes {
    pub fn new(meter: Arc<Meter>) -> Self {
        Self { meter, places: BTreeSet::new(), unlinked: HashSet::new(), is_complete: false }
    }

    pub fn is_held(&self, inode: u64) -> bool {
        self.places.range((inode, 0)..=(inode, u32::MAX)).next().is_some()
    }

    /// Records a new handle, and charges its file if that has no name.
    pub fn add(&mut self, inode: u64, place: u32, file: &Fd) {
        // A file with no name and no other handle is not in the meter. It is a temporary file, or it lost its
        // last name and was subtracted while it was being looked up.
        if !self.is_held(inode)
            && let Ok(FileFootprint { links: 0, bytes, .. }) = self.meter.measure(file)
        {
            self.meter.charge(bytes);
            self.unlinked.insert(inode);
        }
        self.inherit(inode, place);
    }

    /// Records a handle that may be known already. It charges nothing.
    pub fn inherit(&mut self, inode: u64, place: u32) {
        self.places.insert((inode, place));
    }

    /// Forgets a handle. Returns whether it was the last of a file without a name, which the caller then
    /// passes to [`Self::free`].
    pub fn remove(&mut self, inode: u64, place: u32) -> bool {
        self.places.remove(&(inode, place))
            && !self.is_held(inode)
            && self.unlinked.remove(&inode)
            && self.is_complete
    }

    /// Treats a call as a handle of its files, so that none is freed while the call changes its size.
    pub fn begin_change<'a>(&mut self, slot: usize, files: impl Iterator<Item = &'a HandleFile>) {
        for held in files {
            if let Some(inode) = self.meter.own_inode(held.identity) {
                self.inherit(inode, place_of_call(slot));
            }
        }
    }

    /// Ends what [`Self::begin_change`] began, and subtracts the files that now have neither a name nor a
    /// handle. `linked` is the file that the call gave a new name, and `unlinked` the file that lost its last
    /// name.
    pub fn end_change<'a>(
        &mut self,
        slot: usize,
        files: impl Iterator<Item = &'a HandleFile>,
        linked: Option<&FoundNode>,
        unlinked: Option<&FoundNode>,
    ) {
        if let Some(inode) = linked.and_then(|linked| self.meter.own_inode(linked.identity)) {
            self.unlinked.remove(&inode);
        }
        match unlinked {
            Some(victim) if self.is_held(victim.status.inode) => {
                self.unlinked.insert(victim.status.inode);
            }
            Some(victim) if self.is_complete => self.free(&victim.file),
            _ => {}
        }
        for held in files {
            let inode = self.meter.own_inode(held.identity);
            if inode.is_some_and(|inode| self.remove(inode, place_of_call(slot))) {
                self.free(&held.file);
            }
        }
    }

    /// Subtracts the file's bytes from the meter, if it has no name.
    pub fn free(&self, file: &Fd) {
        if let Ok(FileFootprint { links: 0, bytes, .. }) = self.meter.measure(file) {
            self.meter.free(bytes);
        }
    }

    /// One place for each inode, from which a count can fetch its descriptor.
    pub fn snapshot(&self) -> HashMap<u64, u32> {
        self.places.iter().copied().collect()
    }

    /// Replaces the set of inodes without a name by what a count has found.
    pub fn set_unlinked(&mut self, inodes: HashSet<u64>) {
        self.unlinked = inodes;
    }
}

/// A pseudo-place for a call, beyond the place of any handle.
fn place_of_call(slot: usize) -> u32 {
    (MAX_HANDLES + slot) as u32
}
