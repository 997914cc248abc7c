//! The files that the tender holds for its tenants. Each handle has a *place*: the index of its entry in the
//! journal, and of its descriptor in the fd store.
//!
//! A successor reads an entry or fetches a descriptor only when a request needs it. It rebuilds its private
//! bookkeeping, such as the free places, with a sweep that runs between requests.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bulkhead_abi::MAX_PORTS;
use bulkhead_abi::fs::Handle;
use bulkhead_host::fdstore::FdStore;
use bulkhead_host::ipc::Fd;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::directory::SharedDirectory;
use super::file::{FoundNode, HandleFile, HandleKind, Identity, identify};
use super::journal::{BUCKETS, HandleEntry, MAX_HANDLES, SharedJournal, hash, load, store};
use super::saved::TransferError;
use super::space::open_inodes::OpenInodes;
use crate::shared::state::Word;

const SWEEP_BATCH: usize = 512;
const MAX_OWNERS_PER_NODE: usize = 1024;
const MAX_CACHED: u32 = 4096;

/// Descriptors and fd store places that a worker closes later, since a close may block.
#[derive(Default)]
pub struct DeferredClose {
    pub places: Vec<u32>,
    pub files: Vec<Fd>,
}

/// The tender's view of the handles in the journal and their files in the fd store.
pub struct HandleTable {
    journal: Arc<SharedJournal>,
    fd_store: Arc<FdStore>,
    root: (Fd, Identity),
    capacity: u32,
    max_open: usize,
    /// The descriptors of recently used handles, indexed by place modulo the cache's length.
    cache: Vec<Option<(Handle, Fd)>>,
    unswept: Range<u32>,
    free: BTreeSet<u32>,
    closing: HashSet<u32>,
    /// The places of open files, locks and error-check fds: every kind but a node.
    open: HashSet<u32>,
    /// For each pinned handle, how many requests and intents keep it alive even if its count is zero.
    pins: HashMap<u64, u32>,
    /// How many calls under way have two places reserved, for a node and an open file. Such a call cannot be
    /// undone, so it must not run out of places afterwards.
    pub reserved: usize,
    pub deferred_close: DeferredClose,
    /// None unless the share has a quota file.
    pub open_inodes: Option<OpenInodes>,
}

/// How much of the handle table is in use.
pub struct HandleUsage {
    pub handles: u64,
    pub open_files: u64,
}

/// A handle that a tenant has, for a save of its session.
pub struct HeldHandle {
    pub handle: Handle,
    pub kind: HandleKind,
    pub count: u64,
    /// For the description of an owner's locks: the open file that they were taken through.
    pub locks_through: Option<Handle>,
}

pub fn place_of(handle: Handle) -> u32 {
    (handle.0 % MAX_HANDLES as u64) as u32
}

impl HandleEntry {
    fn kind(&self) -> HandleKind {
        HandleKind::from_repr(self.kind.get() as u8).unwrap_or(HandleKind::Closing)
    }

    fn is_live(&self) -> bool {
        !matches!(self.kind(), HandleKind::Free | HandleKind::Closing)
    }
}

impl HandleTable {
    pub fn new(
        directory: &SharedDirectory,
        journal: Arc<SharedJournal>,
        fd_store: Arc<FdStore>,
        open_inodes: Option<OpenInodes>,
    ) -> Result<Self, Errno> {
        Ok(Self {
            journal,
            fd_store,
            root: (directory.root.clone(), identify(&directory.root)?),
            capacity: directory.fd_store.places(),
            max_open: directory.max_open_files as usize,
            cache: vec![None; MAX_CACHED.min(directory.descriptors / 4) as usize],
            unswept: 0..0,
            free: BTreeSet::new(),
            closing: HashSet::new(),
            open: HashSet::new(),
            pins: HashMap::new(),
            reserved: 0,
            deferred_close: DeferredClose::default(),
            open_inodes,
        })
    }

    fn at(&self, place: u32) -> &HandleEntry {
        &self.journal.entries[place as usize]
    }

    fn entry(&self, handle: Handle) -> Option<&HandleEntry> {
        Some(self.at(place_of(handle)))
            .filter(|entry| entry.handle.get() == handle.0 && entry.is_live())
    }

    /// The handle's lookup or open count. None unless the handle was given to this session.
    pub fn count(&self, session: u64, handle: Handle) -> Option<&Word> {
        let is_visible = |entry: &&HandleEntry| {
            matches!(entry.kind(), HandleKind::Node | HandleKind::File | HandleKind::WritableFile)
        };
        self.entry(handle)
            .filter(is_visible)
            .filter(|entry| entry.session.get() == session)
            .map(|entry| &entry.count)
    }

    pub fn set_count(&self, handle: Handle, count: u64) {
        if let Some(entry) = self.entry(handle) {
            entry.count.set(count);
        }
    }

    pub fn identity(&self, handle: Handle) -> Option<Identity> {
        if handle == Handle::ROOT {
            Some(self.root.1)
        } else {
            self.entry(handle).map(|entry| Identity::from_key(load(&entry.key)))
        }
    }

    /// The file of a handle that a component named for this session.
    pub fn resolve(&mut self, session: u64, handle: Handle) -> Result<HandleFile, Errno> {
        if handle == Handle::ROOT {
            return Ok(HandleFile {
                file: self.root.0.clone(),
                kind: HandleKind::Node,
                identity: self.root.1,
            });
        }
        // With `ESTALE`, Linux looks the name up again.
        let unknown =
            if self.journal.sessions[session as u8 as usize % MAX_PORTS].was_loaded.is_set() {
                Errno::STALE
            } else {
                Errno::BADF
            };
        self.count(session, handle).ok_or(unknown)?;
        let entry = self.at(place_of(handle));
        Ok(HandleFile {
            kind: entry.kind(),
            identity: Identity::from_key(load(&entry.key)),
            file: self.file(handle)?,
        })
    }

    /// The handle's descriptor, from the cache or else from the fd store.
    pub fn file(&mut self, handle: Handle) -> Result<Fd, Errno> {
        match &self.cache[place_of(handle) as usize % self.cache.len()] {
            Some((cached, file)) if *cached == handle => Ok(file.clone()),
            _ => {
                let file = self.fd_store.get(place_of(handle)).ok().flatten().ok_or(Errno::IO)?;
                self.remember(handle, file.clone());
                Ok(file)
            }
        }
    }

    fn remember(&mut self, handle: Handle, file: Fd) {
        let cache_index = place_of(handle) as usize % self.cache.len();
        // Closing an open file may wait for the host's filesystem, so a worker does it.
        if let Some((evicted, file)) = self.cache[cache_index].replace((handle, file))
            && self.at(place_of(evicted)).kind() != HandleKind::Node
        {
            self.deferred_close.files.push(file);
        }
    }

    /// The head of the hash chain for this key. All the locks on one node are in the same chain.
    fn bucket(&self, kind: HandleKind, session: u64, key: [u64; 3]) -> &Word {
        let key = if kind == HandleKind::Lock { [key[0], 0, 0] } else { key };
        let hashed = hash(self.journal.seed.get(), [session, key[0], key[1], key[2]].as_bytes());
        &self.journal.buckets[hashed as usize % BUCKETS]
    }

    fn chain<'a>(&'a self, bucket: &'a Word) -> impl Iterator<Item = &'a HandleEntry> {
        let follow = |link: &Word| link.is_set().then(|| self.at(place_of(Handle(link.get()))));
        std::iter::successors(follow(bucket), move |entry| follow(&entry.next))
    }

    fn find(
        &self,
        kind: HandleKind,
        session: u64,
        key: [u64; 3],
    ) -> impl Iterator<Item = (Handle, [u64; 3])> {
        let entries = self.chain(self.bucket(kind, session, key));
        let ours =
            entries.filter(move |entry| entry.kind() == kind && entry.session.get() == session);
        ours.map(|entry| (Handle(entry.handle.get()), load(&entry.key)))
    }

    /// The handles of the descriptions that hold locks on a node. `chosen` is given each description's owner
    /// and open file, and picks those to return.
    pub fn locks(
        &self,
        session: u64,
        node: Handle,
        chosen: impl Fn(u64, Handle) -> bool,
    ) -> Vec<Handle> {
        let all = self.find(HandleKind::Lock, session, [node.0, 0, 0]);
        all.filter(|&(_, [on, owner, file])| on == node.0 && chosen(owner, Handle(file)))
            .map(|(handle, _)| handle)
            .collect()
    }

    /// Whether the node has reached its limit of lock owners. There is a limit because one close may have to
    /// fetch the descriptors of all the owners.
    pub fn has_too_many_locks(&self, session: u64, node: Handle) -> bool {
        self.locks(session, node, |_, _| true).len() >= MAX_OWNERS_PER_NODE.min(self.cache.len())
    }

    /// Whether places can be reserved for one more call. `opens` says that the call opens a file.
    pub fn has_room(&mut self, opens: bool) -> bool {
        let fits = |this: &Self| {
            let spare =
                this.free.len() + (this.capacity - this.journal.untouched.get() as u32) as usize;
            spare >= 2 * (this.reserved + 1)
                && !(opens && this.open.len() + this.reserved >= this.max_open)
        };
        while !fits(self) && self.sweep() {}
        fits(self)
    }

    /// The session's handle for this file, which is made if there is none.
    pub fn node(&mut self, session: u64, found: FoundNode) -> Result<Handle, Errno> {
        let key = found.identity.to_key();
        let known = self.find(HandleKind::Node, session, key).find(|&(_, other)| other == key);
        let handle = match known {
            Some((handle, _)) => handle,
            None => {
                self.insert(HandleKind::Node, session, key, Some((&found.file, found.identity)))?
            }
        };
        // The stored descriptor may have been opened through another hard link, which may since have left the
        // share. Replace it with the descriptor that was just found.
        if known.is_some()
            && found.status.links > 1
            && found.status.mode & libc::S_IFMT != libc::S_IFDIR
        {
            let _ = self.fd_store.put(place_of(handle), &found.file);
        }
        self.remember(handle, found.file);
        Ok(handle)
    }

    /// Makes a handle for an open file or a lock's description.
    pub fn keep(
        &mut self,
        kind: HandleKind,
        session: u64,
        key: [u64; 3],
        file: Fd,
        identity: Identity,
    ) -> Result<Handle, Errno> {
        let kept = self.insert(kind, session, key, Some((&file, identity)));
        match kept {
            Ok(handle) => self.remember(handle, file),
            Err(_) => self.deferred_close.files.push(file),
        }
        kept
    }

    /// Makes a handle for a sync's error-check fd. Also returns its place, which the worker fills.
    pub fn error_check_fd(&mut self, session: u64) -> Option<(Handle, u32)> {
        let handle = self.insert(HandleKind::ErrorCheck, session, [0; 3], None).ok()?;
        Some((handle, place_of(handle)))
    }

    fn insert(
        &mut self,
        kind: HandleKind,
        session: u64,
        key: [u64; 3],
        file: Option<(&Fd, Identity)>,
    ) -> Result<Handle, Errno> {
        let place = self.take_free_place().ok_or(Errno::NFILE)?;
        let handle = self.journal.next_serial() * MAX_HANDLES as u64 + u64::from(place);
        self.insert_as(Handle(handle), kind, session, key, file)
    }

    /// Fills in the entry of a handle whose place has been taken.
    fn insert_as(
        &mut self,
        Handle(handle): Handle,
        kind: HandleKind,
        session: u64,
        key: [u64; 3],
        file: Option<(&Fd, Identity)>,
    ) -> Result<Handle, Errno> {
        let place = place_of(Handle(handle));
        let entry = self.at(place);
        entry.kind.set(HandleKind::Closing as u8);
        if file.is_some_and(|(file, _)| self.fd_store.put(place, file).is_err()) {
            self.begin_close(place);
            return Err(Errno::IO);
        }
        let meter = self.open_inodes.as_ref().map(|open_inodes| &open_inodes.meter);
        let inode = meter.zip(file).and_then(|(meter, (_, identity))| meter.own_inode(identity));
        if meter.is_some() {
            self.journal.inodes[place as usize].set(inode.unwrap_or(0));
        }
        let bucket = self.bucket(kind, session, key);
        entry.handle.set(handle);
        entry.session.set(session);
        store(&entry.key, key);
        // No request changes a lock's count, so it starts at one and the lock lasts until it is closed.
        entry.count.set(kind == HandleKind::Lock);
        entry.next.set(bucket.get());
        if matches!(kind, HandleKind::Node | HandleKind::Lock) {
            bucket.set(handle);
        }
        entry.kind.set(kind as u8);
        if kind != HandleKind::Node {
            self.open.insert(place);
        }
        if let (Some(open_inodes), Some(inode), Some((file, _))) =
            (&mut self.open_inodes, inode, file)
        {
            open_inodes.add(inode, place, file);
        }
        Ok(Handle(handle))
    }

    /// The handles that the session's tenant has.
    pub fn held_by(&self, session: u64) -> Vec<HeldHandle> {
        let entries = self.journal.entries.iter().take(self.journal.untouched.get() as usize);
        let held = entries.filter(|entry| {
            entry.is_live()
                && entry.kind() != HandleKind::ErrorCheck
                && entry.session.get() == session
                && entry.count.is_set()
        });
        held.map(|entry| HeldHandle {
            handle: Handle(entry.handle.get()),
            kind: entry.kind(),
            count: entry.count.get(),
            locks_through: (entry.kind() == HandleKind::Lock).then(|| Handle(entry.key[2].get())),
        })
        .collect()
    }

    /// Whether every place that no handle has is known to be free.
    pub fn is_settled(&self) -> bool {
        self.unswept.is_empty() && self.closing.is_empty()
    }

    /// Gives the session a handle that its tenant has from another backend. The handle's number says its place.
    pub fn adopt(
        &mut self,
        session: u64,
        (handle, count): (Handle, u64),
        HandleFile { file, kind, identity }: HandleFile,
    ) -> Result<(), TransferError> {
        let place = place_of(handle);
        if place >= self.capacity || (kind != HandleKind::Node && self.open.len() >= self.max_open)
        {
            return Err(TransferError::TooManyFiles);
        }
        let untouched = self.journal.untouched.get() as u32;
        self.free.extend(untouched..=place);
        self.journal.untouched.set(untouched.max(place + 1));
        // The calls under way have been promised places.
        if !self.has_room(false) {
            return Err(TransferError::TooManyFiles);
        }
        if !self.free.remove(&place) {
            return Err(TransferError::Taken);
        }
        self.insert_as(handle, kind, session, identity.to_key(), Some((&file, identity)))?;
        self.set_count(handle, count);
        self.remember(handle, file);
        Ok(())
    }

    fn take_free_place(&mut self) -> Option<u32> {
        let fresh = self.journal.untouched.get() as u32;
        while self.free.len() + ((self.capacity - fresh) as usize) <= 2 * self.reserved {
            if !self.sweep() {
                return None;
            }
        }
        self.free.pop_first().or_else(|| {
            self.journal.untouched.add(1);
            Some(fresh)
        })
    }

    /// Keeps the handle alive until [`Self::unpin`], even with a count of zero.
    pub fn pin(&mut self, handle: Handle) {
        *self.pins.entry(handle.0).or_default() += 1;
    }

    pub fn unpin(&mut self, handle: Handle) {
        if let Some(pins) = self.pins.remove(&handle.0).filter(|&pins| pins > 1) {
            self.pins.insert(handle.0, pins - 1);
        }
        self.drop_if_unused(handle);
    }

    pub fn drop_if_unused(&mut self, handle: Handle) {
        let is_wanted = |entry: &HandleEntry| {
            self.journal.is_current(entry.session.get())
                && (entry.count.is_set() || self.pins.contains_key(&handle.0))
        };
        // Keep a pinned error-check fd even if its session has ended: a worker may be about to fill its place.
        let is_busy = |entry: &HandleEntry| {
            entry.kind() == HandleKind::ErrorCheck && self.pins.contains_key(&handle.0)
        };
        if self.entry(handle).is_some_and(|entry| !is_wanted(entry) && !is_busy(entry)) {
            self.begin_close(place_of(handle));
        }
    }

    /// Removes the handle at this place, and queues its file for closing. It is safe to repeat, since a dead
    /// tender may have marked the entry as closing and left it in its hash chain.
    fn begin_close(&mut self, place: u32) {
        let inode = &self.journal.inodes[place as usize];
        if self
            .open_inodes
            .as_mut()
            .is_some_and(|open_inodes| open_inodes.remove(inode.get(), place))
            && let Ok(file) = self.file(Handle(self.at(place).handle.get()))
            && let Some(open_inodes) = &self.open_inodes
        {
            open_inodes.free(&file);
        }
        let entry = self.at(place);
        entry.kind.set(HandleKind::Closing as u8);
        for kind in [HandleKind::Node, HandleKind::Lock] {
            let bucket = self.bucket(kind, entry.session.get(), load(&entry.key));
            let mut links = [bucket].into_iter().chain(self.chain(bucket).map(|other| &other.next));
            if let Some(link) = links.find(|link| link.is_set() && link.get() == entry.handle.get())
            {
                link.set(entry.next.get());
            }
        }
        let cache_index = place as usize % self.cache.len();
        let cached = self.cache[cache_index].take_if(|(cached, _)| place_of(*cached) == place);
        self.deferred_close.files.extend(cached.map(|(_, file)| file));
        self.open.remove(&place);
        if self.closing.insert(place) {
            self.deferred_close.places.push(place);
        }
    }

    /// Frees places whose files a worker has closed.
    pub fn mark_free(&mut self, places: &[u32]) {
        for &place in places {
            self.at(place).kind.set(HandleKind::Free as u8);
            self.closing.remove(&place);
            self.free.insert(place);
        }
    }

    /// Starts a pass over every entry. It is needed after a takeover, and after the end of a session.
    pub fn begin_sweep(&mut self) {
        self.unswept = 0..self.journal.untouched.get() as u32;
    }

    /// Looks at the next batch of entries, and drops the unused ones. Returns false once the sweep is over.
    pub fn sweep(&mut self) -> bool {
        let batch: Vec<_> = self.unswept.by_ref().take(SWEEP_BATCH).collect();
        for &place in &batch {
            match self.at(place).kind() {
                HandleKind::Free => _ = self.free.insert(place),
                HandleKind::Closing => self.begin_close(place),
                kind => {
                    if kind != HandleKind::Node {
                        self.open.insert(place);
                    }
                    let inode = &self.journal.inodes[place as usize];
                    if let Some(open_inodes) = self.open_inodes.as_mut().filter(|_| inode.is_set())
                    {
                        open_inodes.inherit(inode.get(), place);
                    }
                    self.drop_if_unused(Handle(self.at(place).handle.get()));
                }
            }
        }
        if let Some(open_inodes) = &mut self.open_inodes {
            open_inodes.is_complete |= self.unswept.is_empty();
        }
        !batch.is_empty()
    }

    /// Counts the handles and the open files. None during a sweep, when the figures are not known.
    pub fn usage(&self) -> Option<HandleUsage> {
        let all = self.journal.untouched.get() - self.free.len() as u64;
        self.unswept
            .is_empty()
            .then_some(HandleUsage { handles: all, open_files: self.open.len() as u64 })
    }
}
