//! The files that the tender holds for its tenants: an entry in the journal, and a place on the fd stores.
//!
//! A successor reads neither until it needs to. What it keeps in its own memory, such as which
//! places are free, it learns from a sweep that goes on between requests.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bulkhead_abi::fs::Handle;
use bulkhead_host::fdstore::FdStore;
use bulkhead_host::ipc::Fd;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::directory::SharedDirectory;
use super::holdings::Holdings;
use super::journal::{BUCKETS, Entry, MAX_HANDLES, SharedJournal, hash, load, store};
use super::perform::{FoundNode, Identity, identify};
use crate::shared::state::Word;

const SWEEP_BATCH: usize = 512;
const MAX_OWNERS_PER_NODE: usize = 1024;
const MAX_CACHED: u32 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Kind {
    Free,
    /// Nobody's, but its place may have a file in it.
    Doomed,
    /// Its key is its file's identity, as is that of the next two.
    Node,
    File,
    WritableFile,
    /// The description that holds one owner's locks. Its key is the node, the owner, and the open
    /// file through which it was made.
    Lock,
    /// A second description of a file that is being synced.
    Witness,
}

pub struct Held {
    pub file: Fd,
    pub kind: Kind,
    pub identity: Identity,
}

/// What a worker is to close.
#[derive(Default)]
pub struct Litter {
    pub places: Vec<u32>,
    pub files: Vec<Fd>,
}

pub struct Handles {
    journal: Arc<SharedJournal>,
    fd_store: Arc<FdStore>,
    root: (Fd, Identity),
    capacity: u32,
    max_open: usize,
    /// Descriptors for the places that were used last.
    cache: Vec<Option<(Handle, Fd)>>,
    unswept: Range<u32>,
    free: BTreeSet<u32>,
    doomed: HashSet<u32>,
    /// The places of all that is not a node.
    open: HashSet<u32>,
    /// How many requests and notes keep each of these.
    pins: HashMap<u64, u32>,
    /// Calls under way that may each bring a node and an open file, and cannot be undone.
    pub promised: usize,
    pub litter: Litter,
    /// For a share whose files are counted.
    pub holdings: Option<Holdings>,
}

fn place_of(handle: Handle) -> u32 {
    (handle.0 % MAX_HANDLES as u64) as u32
}

impl Entry {
    fn kind(&self) -> Kind {
        Kind::from_repr(self.kind.get() as u8).unwrap_or(Kind::Doomed)
    }

    fn is_live(&self) -> bool {
        !matches!(self.kind(), Kind::Free | Kind::Doomed)
    }
}

impl Handles {
    pub fn new(
        directory: &SharedDirectory,
        journal: Arc<SharedJournal>,
        fd_store: Arc<FdStore>,
        holdings: Option<Holdings>,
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
            doomed: HashSet::new(),
            open: HashSet::new(),
            pins: HashMap::new(),
            promised: 0,
            litter: Litter::default(),
            holdings,
        })
    }

    fn at(&self, place: u32) -> &Entry {
        &self.journal.entries[place as usize]
    }

    fn entry(&self, handle: Handle) -> Option<&Entry> {
        Some(self.at(place_of(handle)))
            .filter(|entry| entry.handle.get() == handle.0 && entry.is_live())
    }

    /// The count of a handle that this session was given.
    pub fn count(&self, session: u64, handle: Handle) -> Option<&Word> {
        let is_given =
            |entry: &&Entry| matches!(entry.kind(), Kind::Node | Kind::File | Kind::WritableFile);
        self.entry(handle)
            .filter(is_given)
            .filter(|entry| entry.session.get() == session)
            .map(|entry| &entry.count)
    }

    pub fn set_count(&self, handle: Handle, count: u64) {
        self.entry(handle).iter().for_each(|entry| entry.count.set(count));
    }

    pub fn identity(&self, handle: Handle) -> Option<Identity> {
        if handle == Handle::ROOT {
            Some(self.root.1)
        } else {
            self.entry(handle).map(|entry| load(&entry.key))
        }
    }

    pub fn resolve(&mut self, session: u64, handle: Handle) -> Result<Held, Errno> {
        if handle == Handle::ROOT {
            return Ok(Held { file: self.root.0.clone(), kind: Kind::Node, identity: self.root.1 });
        }
        self.count(session, handle).ok_or(Errno::BADF)?;
        let entry = self.at(place_of(handle));
        Ok(Held { kind: entry.kind(), identity: load(&entry.key), file: self.file(handle)? })
    }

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
        let line = place_of(handle) as usize % self.cache.len();
        // Any close of an open file may wait for the host's filesystem.
        if let Some((evicted, file)) = self.cache[line].replace((handle, file))
            && self.at(place_of(evicted)).kind() != Kind::Node
        {
            self.litter.files.push(file);
        }
    }

    /// All the locks on a node share one.
    fn bucket(&self, kind: Kind, session: u64, key: [u64; 3]) -> &Word {
        let key = if kind == Kind::Lock { [key[0], 0, 0] } else { key };
        let hashed = hash(self.journal.seed.get(), [session, key[0], key[1], key[2]].as_bytes());
        &self.journal.buckets[hashed as usize % BUCKETS]
    }

    fn chain<'a>(&'a self, bucket: &'a Word) -> impl Iterator<Item = &'a Entry> {
        let follow = |link: &Word| link.is_set().then(|| self.at(place_of(Handle(link.get()))));
        std::iter::successors(follow(bucket), move |entry| follow(&entry.next))
    }

    fn find(
        &self,
        kind: Kind,
        session: u64,
        key: [u64; 3],
    ) -> impl Iterator<Item = (Handle, [u64; 3])> {
        let entries = self.chain(self.bucket(kind, session, key));
        let ours =
            entries.filter(move |entry| entry.kind() == kind && entry.session.get() == session);
        ours.map(|entry| (Handle(entry.handle.get()), load(&entry.key)))
    }

    /// The descriptions of a node's locks that `chosen` picks, by their owner and their open file.
    pub fn locks(
        &self,
        session: u64,
        node: Handle,
        chosen: impl Fn(u64, Handle) -> bool,
    ) -> Vec<Handle> {
        let all = self.find(Kind::Lock, session, [node.0, 0, 0]);
        all.filter(|&(_, [on, owner, file])| on == node.0 && chosen(owner, Handle(file)))
            .map(|(handle, _)| handle)
            .collect()
    }

    /// One close may have to fetch them all.
    pub fn has_too_many_locks(&self, session: u64, node: Handle) -> bool {
        self.locks(session, node, |_, _| true).len() >= MAX_OWNERS_PER_NODE.min(self.cache.len())
    }

    /// Whether one more call may be promised its handles.
    pub fn has_room(&mut self, opens: bool) -> bool {
        let fits = |this: &Self| {
            let spare =
                this.free.len() + (this.capacity - this.journal.untouched.get() as u32) as usize;
            spare >= 2 * (this.promised + 1)
                && !(opens && this.open.len() + this.promised >= this.max_open)
        };
        while !fits(self) && self.sweep() {}
        fits(self)
    }

    pub fn node(&mut self, session: u64, found: FoundNode) -> Result<Handle, Errno> {
        let known =
            self.find(Kind::Node, session, found.identity).find(|&(_, key)| key == found.identity);
        let handle = known.map_or_else(
            || {
                self.insert(
                    Kind::Node,
                    session,
                    found.identity,
                    Some((&found.file, found.identity)),
                )
            },
            |(known, _)| Ok(known),
        )?;
        // The name that it was last found by may since have left the share.
        if known.is_some()
            && found.status.links > 1
            && found.status.mode & libc::S_IFMT != libc::S_IFDIR
        {
            let _ = self.fd_store.put(place_of(handle), &found.file);
        }
        self.remember(handle, found.file);
        Ok(handle)
    }

    pub fn keep(
        &mut self,
        kind: Kind,
        session: u64,
        key: [u64; 3],
        file: Fd,
        identity: Identity,
    ) -> Result<Handle, Errno> {
        let kept = self.insert(kind, session, key, Some((&file, identity)));
        match kept {
            Ok(handle) => self.remember(handle, file),
            Err(_) => self.litter.files.push(file),
        }
        kept
    }

    /// Returns its place too, which is for a worker to fill.
    pub fn witness(&mut self, session: u64) -> Option<(Handle, u32)> {
        let handle = self.insert(Kind::Witness, session, [0; 3], None).ok()?;
        Some((handle, place_of(handle)))
    }

    fn insert(
        &mut self,
        kind: Kind,
        session: u64,
        key: [u64; 3],
        file: Option<(&Fd, Identity)>,
    ) -> Result<Handle, Errno> {
        let place = self.vacancy().ok_or(Errno::NFILE)?;
        let (entry, handle) =
            (self.at(place), self.journal.next_serial() * MAX_HANDLES as u64 + u64::from(place));
        entry.kind.set(Kind::Doomed as u8);
        if file.is_some_and(|(file, _)| self.fd_store.put(place, file).is_err()) {
            self.doom(place);
            return Err(Errno::IO);
        }
        let meter = self.holdings.as_ref().map(|holdings| &holdings.meter);
        let inode = meter.zip(file).and_then(|(meter, (_, identity))| meter.own_inode(identity));
        if meter.is_some() {
            self.journal.inodes[place as usize].set(inode.unwrap_or(0));
        }
        let bucket = self.bucket(kind, session, key);
        entry.handle.set(handle);
        entry.session.set(session);
        store(&entry.key, key);
        // No request counts a lock: it lasts until it is dropped.
        entry.count.set(kind == Kind::Lock);
        entry.next.set(bucket.get());
        if matches!(kind, Kind::Node | Kind::Lock) {
            bucket.set(handle);
        }
        entry.kind.set(kind as u8);
        if kind != Kind::Node {
            self.open.insert(place);
        }
        if let (Some(holdings), Some(inode), Some((file, _))) = (&mut self.holdings, inode, file) {
            holdings.add(inode, place, file);
        }
        Ok(Handle(handle))
    }

    fn vacancy(&mut self) -> Option<u32> {
        let fresh = self.journal.untouched.get() as u32;
        while self.free.len() + ((self.capacity - fresh) as usize) <= 2 * self.promised {
            self.sweep().then_some(())?;
        }
        self.free.pop_first().or_else(|| {
            self.journal.untouched.add(1);
            Some(fresh)
        })
    }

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
        let is_wanted = |entry: &Entry| {
            self.journal.is_current(entry.session.get())
                && (entry.count.is_set() || self.pins.contains_key(&handle.0))
        };
        // A worker may be about to fill a witness's place.
        let is_busy =
            |entry: &Entry| entry.kind() == Kind::Witness && self.pins.contains_key(&handle.0);
        if self.entry(handle).is_some_and(|entry| !is_wanted(entry) && !is_busy(entry)) {
            self.doom(place_of(handle));
        }
    }

    /// A dead tender may have left it doomed and still in its bucket.
    fn doom(&mut self, place: u32) {
        let inode = &self.journal.inodes[place as usize];
        if self.holdings.as_mut().is_some_and(|holdings| holdings.remove(inode.get(), place))
            && let Ok(file) = self.file(Handle(self.at(place).handle.get()))
            && let Some(holdings) = &self.holdings
        {
            holdings.free(&file);
        }
        let entry = self.at(place);
        entry.kind.set(Kind::Doomed as u8);
        for kind in [Kind::Node, Kind::Lock] {
            let bucket = self.bucket(kind, entry.session.get(), load(&entry.key));
            let mut links = [bucket].into_iter().chain(self.chain(bucket).map(|other| &other.next));
            if let Some(link) = links.find(|link| link.is_set() && link.get() == entry.handle.get())
            {
                link.set(entry.next.get());
            }
        }
        let line = place as usize % self.cache.len();
        let cached = self.cache[line].take_if(|(cached, _)| place_of(*cached) == place);
        self.litter.files.extend(cached.map(|(_, file)| file));
        self.open.remove(&place);
        if self.doomed.insert(place) {
            self.litter.places.push(place);
        }
    }

    /// A worker has emptied these.
    pub fn vacate(&mut self, places: &[u32]) {
        for &place in places {
            self.at(place).kind.set(Kind::Free as u8);
            self.doomed.remove(&place);
            self.free.insert(place);
        }
    }

    /// After a takeover, and after the end of a session.
    pub fn begin_sweep(&mut self) {
        self.unswept = 0..self.journal.untouched.get() as u32;
    }

    /// Returns whether there was anything left to look at.
    pub fn sweep(&mut self) -> bool {
        let batch: Vec<_> = self.unswept.by_ref().take(SWEEP_BATCH).collect();
        for &place in &batch {
            match self.at(place).kind() {
                Kind::Free => _ = self.free.insert(place),
                Kind::Doomed => self.doom(place),
                kind => {
                    self.open.extend((kind != Kind::Node).then_some(place));
                    let inode = &self.journal.inodes[place as usize];
                    if let Some(holdings) = self.holdings.as_mut().filter(|_| inode.is_set()) {
                        holdings.inherit(inode.get(), place);
                    }
                    self.drop_if_unused(Handle(self.at(place).handle.get()));
                }
            }
        }
        if let Some(holdings) = &mut self.holdings {
            holdings.is_complete |= self.unswept.is_empty();
        }
        !batch.is_empty()
    }

    /// How many handles there are, and how many of them are open files. Unknown during a sweep.
    pub fn census(&self) -> Option<[u64; 2]> {
        let all = self.journal.untouched.get() - self.free.len() as u64;
        self.unswept.is_empty().then_some([all, self.open.len() as u64])
    }
}
