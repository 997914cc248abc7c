//! The node ids and file handles that the tenant holds, and finding them again in a new daemon.
//!
//! A node is journalled with its inode number and its name in its parent. During a rename it has
//! both names, and whichever leads to the inode is right. A file that loses its name while it can
//! still be used is first *parked*: linked into a hidden directory, under its id.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::File;

use bulkhead_fuse::{Attr, EntryOut, Opcode, ROOT};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bytes::{get, listed, text};
use super::journal::{self, SessionJournal, Table, slot_of};
use super::server::Server;

/// The prefix of the parking directories. A tenant can neither see nor make a name in the root that
/// begins with it.
pub const HIDDEN: &[u8] = b".bulkhead-parked-";
pub const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 50_000;
/// Beyond this many nodes, the daemon is told to forget the oldest, so that a large tree fits a
/// small domain.
const MAX_LIVE_NODES: usize = 10_000;
const NAME_STRIDE: u64 = 256;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Node {
    inode: u64,
    /// The tenant's lookup count.
    lookups: u64,
    /// The parent of each of the node's two names, or zero where it has no such name.
    parents: [u64; 2],
    is_parked: u32,
    /// The file's real mode, saved here while the mode is loosened to reopen the file. Otherwise zero.
    true_mode: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Handle {
    node: u64,
    flags: u32,
    is_directory: u32,
}

/// A name in a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place<'a> {
    pub parent: u64,
    pub name: &'a [u8],
}

/// The tenant's nodes and handles, and the present daemon's numbers for them.
pub struct Nodes {
    pub server: Server,
    pub journal: SessionJournal,
    parking: Vec<u8>,
    volume: Option<File>,
    nodes: Table<Node>,
    handles: Table<Handle>,
    /// How many handles and children each node has. A node is kept while it has any.
    users: HashMap<u64, u64>,
    by_inode: BTreeSet<(u64, u64)>,
    /// A cache of the names that this generation has read or written. The key is the node, and which of its two names
    /// it is.
    names: HashMap<(u64, usize), Vec<u8>>,
    /// The daemon's number for each of the tenant's nodes and handles, and in `ours` the reverse
    /// for nodes.
    live_nodes: HashMap<u64, u64>,
    live_handles: HashMap<u64, u64>,
    ours: HashMap<u64, u64>,
    /// The nodes that the daemon knows, oldest first. Some may have been forgotten since.
    bound: VecDeque<u64>,
    resolving: BTreeSet<u64>,
    /// The nodes that may have lost their last reference, for [`Self::sweep`] to check.
    unreferenced: Vec<u64>,
}

impl Nodes {
    /// Loads the tables from the journal, without asking the engine anything. Nodes and handles are found again as
    /// requests name them.
    pub fn load(
        server: Server,
        mut journal: SessionJournal,
        parking: u32,
        volume: Option<File>,
    ) -> Self {
        let nodes = Table::<Node>::load(&mut journal, journal::NODES);
        let handles = Table::<Handle>::load(&mut journal, journal::HANDLES);
        let mut users = HashMap::new();
        let used = nodes
            .iter()
            .flat_map(|(_, node)| node.parents)
            .chain(handles.iter().map(|(_, handle)| handle.node));
        used.for_each(|node| *users.entry(node).or_default() += 1);
        Self {
            parking: [HIDDEN, format!("{parking:08x}").as_bytes()].concat(),
            by_inode: nodes.iter().map(|(id, node)| (node.inode, id)).collect(),
            unreferenced: nodes
                .iter()
                .filter(|(_, node)| node.lookups == 0)
                .map(|(id, _)| id)
                .collect(),
            server,
            journal,
            nodes,
            handles,
            users,
            names: HashMap::new(),
            live_nodes: HashMap::new(),
            live_handles: HashMap::new(),
            ours: HashMap::new(),
            volume,
            bound: VecDeque::new(),
            resolving: BTreeSet::new(),
        }
    }

    /// Forgets every node and handle, for a new mount. Call [`Server::begin`] first.
    pub fn clear(&mut self) {
        self.nodes.clear(&mut self.journal);
        self.handles.clear(&mut self.journal);
        (self.users, self.by_inode, self.names, self.unreferenced) = Default::default();
        (self.live_nodes, self.live_handles, self.ours, self.bound) = Default::default();
        self.empty_parking();
        // On a volume the parking directory always exists, since there may be no room to make it
        // when it is needed.
        if self.volume.is_some() {
            self.make_parking();
        }
    }

    /// Makes changes on a volume durable. Until then they would be lost with the domain's kernel.
    pub fn sync(&self) -> Result<(), Errno> {
        self.volume.as_ref().map_or(Ok(()), rustix::fs::syncfs)
    }

    /// Fails if a table is full. Call it before a change that will make a node or a handle.
    pub fn check_room(&self) -> Result<(), Errno> {
        if self.nodes.is_full() || self.handles.is_full() { Err(Errno::NFILE) } else { Ok(()) }
    }

    /// Translates the tenant's node id to the engine's. A new engine is made to look the node up on first use.
    pub fn node(&mut self, id: u64) -> Result<u64, Errno> {
        if let Some(live) = self.live_nodes.get(&id).copied().or((id == ROOT).then_some(ROOT)) {
            return Ok(live);
        }
        let node = self.nodes.get(id).ok_or(Errno::STALE)?;
        // Stop at a cycle: a directory in the middle of a move can seem to be its own ancestor.
        if self.resolving.len() > MAX_DEPTH || !self.resolving.insert(id) {
            return Err(Errno::STALE);
        }
        let found = self.search(id, node);
        self.resolving.remove(&id);
        found.inspect(|&live| self.bind(id, live))
    }

    fn search(&mut self, id: u64, node: Node) -> Result<u64, Errno> {
        let mut failure = Errno::STALE;
        for candidate in 0..=node.parents.len() {
            let entry = match node.parents.get(candidate) {
                Some(0) => continue,
                Some(&parent) => {
                    let name = self.name(id, candidate);
                    self.node(parent).and_then(|parent| self.server.look_up(parent, &name))
                }
                None => self.in_parking(|server, parking| {
                    server.look_up(parking, id.to_string().as_bytes())
                }),
            };
            match entry {
                Ok(entry) if entry.attr.inode == node.inode => return Ok(entry.node),
                Ok(other) => self.server.forget(other.node, 1),
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                Err(other) => failure = other,
            }
        }
        Err(failure)
    }

    fn bind(&mut self, id: u64, live: u64) {
        self.live_nodes.insert(id, live);
        self.ours.insert(live, id);
        self.bound.push_back(id);
    }

    fn unbind(&mut self, id: u64) {
        if let Some(live) = self.live_nodes.remove(&id) {
            self.ours.remove(&live);
            self.server.forget(live, u64::MAX);
        }
        for which in 0..2 {
            self.names.remove(&(id, which));
        }
    }

    fn name(&mut self, id: u64, which: usize) -> Vec<u8> {
        let read = || {
            text(&self.journal.read::<[u8; NAME_STRIDE as usize]>(name_at(id, which)), 0)
                .unwrap_or_default()
                .to_vec()
        };
        self.names.entry((id, which)).or_insert_with(read).clone()
    }

    /// The tenant's id for the file that the daemon has found, if the tenant knows that file.
    pub fn known(&mut self, entry: &EntryOut) -> Option<u64> {
        let inode = entry.attr.inode;
        // Resolve every node with this inode number, and then match by the engine's id. The inode number alone is
        // ambiguous, since another filesystem beneath the shared directory may have the same one.
        for (_, id) in Vec::from_iter(self.by_inode.range((inode, 0)..=(inode, u64::MAX)).copied())
        {
            let _ = self.node(id);
        }
        self.ours.get(&entry.node).copied()
    }

    /// Counts a lookup, and returns the entry as the tenant is to see it.
    pub fn admit(&mut self, mut entry: EntryOut, place: Place) -> Result<EntryOut, Errno> {
        let id = match self.known(&entry) {
            Some(id) => id,
            None => {
                let node = Node { inode: entry.attr.inode, ..Node::default() };
                let id = self
                    .nodes
                    .insert(&mut self.journal, node)
                    .inspect_err(|_| self.server.forget(entry.node, 1))?;
                self.by_inode.insert((node.inode, id));
                self.bind(id, entry.node);
                id
            }
        };
        self.change(id, |node| node.lookups += 1);
        self.set_places(id, [Some(place), None]);
        self.adjust(id, &mut entry.attr);
        entry.node = id;
        Ok(entry)
    }

    /// Subtracts a parked file's hidden link from the link count that the tenant sees.
    pub fn adjust(&self, id: u64, attributes: &mut Attr) {
        let parked = self.nodes.get(id).map_or(0, |node| node.is_parked);
        attributes.links = attributes.links.saturating_sub(parked);
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.nodes.get(id) {
            change(&mut node);
            self.nodes.set(&mut self.journal, id, node);
        }
    }

    pub fn set_places(&mut self, id: u64, places: [Option<Place>; 2]) {
        let Some(old) = self.nodes.get(id) else { return };
        let parents = places.map(|place| place.map_or(0, |place| place.parent));
        for (which, place) in
            places.iter().enumerate().filter_map(|(which, place)| Some((which, (*place)?)))
        {
            if self
                .names
                .insert((id, which), place.name.to_vec())
                .is_none_or(|old| old != place.name)
            {
                self.journal.write(name_at(id, which), &[place.name, &[0]].concat());
            }
        }
        if parents != old.parents {
            for parent in parents {
                *self.users.entry(parent).or_default() += 1;
            }
            for parent in old.parents {
                self.drop_user(parent);
            }
            self.change(id, |node| node.parents = parents);
        }
    }

    /// Records that the node has lost this name. Otherwise a new file with the same name and inode number would be
    /// taken for the node.
    pub fn unplace(&mut self, id: u64, place: Place) {
        if self.nodes.get(id).is_some_and(|node| node.parents[0] == place.parent)
            && self.name(id, 0) == place.name
        {
            self.set_places(id, [None, None]);
        }
    }

    fn drop_user(&mut self, id: u64) {
        if let Some(users) = self.users.get_mut(&id) {
            *users -= 1;
            if *users == 0 {
                self.users.remove(&id);
                self.unreferenced.push(id);
            }
        }
    }

    pub fn forget(&mut self, id: u64, count: u64) {
        self.change(id, |node| node.lookups = node.lookups.saturating_sub(count));
        self.unreferenced.push(id);
    }

    /// Drops unreferenced nodes, and has the engine forget the oldest nodes if it knows too many. Call it between
    /// commits. If the domain dies meanwhile, the next generation finds the remaining unreferenced nodes again.
    pub fn sweep(&mut self) {
        for _ in 0..self.bound.len().saturating_sub(MAX_LIVE_NODES).min(4) {
            match self.bound.pop_front() {
                Some(id) if self.users.contains_key(&id) => self.bound.push_back(id),
                Some(id) => self.unbind(id),
                None => {}
            }
        }
        while let Some(id) = self.unreferenced.pop() {
            let Some(node) = self
                .nodes
                .get(id)
                .filter(|node| node.lookups == 0 && !self.users.contains_key(&id))
            else {
                continue;
            };
            if node.is_parked != 0 {
                self.unpark(id.to_string().as_bytes());
            }
            self.unbind(id);
            self.set_places(id, [None, None]);
            self.by_inode.remove(&(node.inode, id));
            self.nodes.remove(&mut self.journal, id);
            self.journal.commit();
        }
    }

    /// Records a file that the daemon has opened, and returns the tenant's handle for it.
    pub fn add_handle(
        &mut self,
        node: u64,
        live: u64,
        flags: u32,
        is_directory: bool,
    ) -> Result<u64, Errno> {
        let id = self
            .handles
            .insert(&mut self.journal, Handle { node, flags, is_directory: is_directory.into() })?;
        *self.users.entry(node).or_default() += 1;
        self.live_handles.insert(id, live);
        Ok(id)
    }

    /// Translates the tenant's file handle to the engine's. A new engine is made to reopen the file on first use.
    pub fn handle(&mut self, id: u64) -> Result<u64, Errno> {
        if let Some(&live) = self.live_handles.get(&id) {
            return Ok(live);
        }
        let Handle { node, flags, is_directory } = self.handles.get(id).ok_or(Errno::BADF)?;
        let live = get(&self.reopen(node, flags, is_directory != 0)?, 0)?;
        self.live_handles.insert(id, live);
        Ok(live)
    }

    /// Opens a file that an earlier daemon had open. A daemon that is not root needs permissions
    /// that the file may no longer have, so they are granted for a moment. This may commit, so call
    /// it before any other change to the journal.
    fn reopen(&mut self, id: u64, flags: u32, is_directory: bool) -> Result<Vec<u8>, Errno> {
        let live = self.node(id)?;
        let mut opened = self.server.open(live, flags, is_directory);
        if opened == Err(Errno::ACCESS) {
            let mode = self.server.attributes(live)?.mode;
            self.change(id, |node| node.true_mode = mode);
            self.journal.commit();
            opened = self
                .server
                .set_mode(live, mode | 0o600)
                .and_then(|()| self.server.open(live, flags, is_directory));
        }
        if let Some(Node { true_mode: mode @ 1.., .. }) = self.nodes.get(id) {
            let _ = self.server.set_mode(live, mode);
            self.change(id, |node| node.true_mode = 0);
            self.journal.commit();
        }
        opened
    }

    pub fn close(&mut self, id: u64) -> Result<(), Errno> {
        let Handle { node, is_directory, .. } = self.handles.get(id).ok_or(Errno::BADF)?;
        if let Some(live) = self.live_handles.remove(&id) {
            let node = self.node(node)?;
            self.server.release(node, live, is_directory != 0);
        }
        self.handles.remove(&mut self.journal, id);
        self.drop_user(node);
        Ok(())
    }

    /// Parks a file that is about to lose a name, if it could still be used. Returns whether
    /// anything was changed.
    pub fn park_if_usable(&mut self, id: u64, attributes: &Attr) -> bool {
        let is_usable =
            !attributes.is_directory() && (attributes.links > 1 || self.users.contains_key(&id));
        let Ok(live) = self.node(id) else { return false };
        if !is_usable || self.nodes.get(id).is_none_or(|node| node.is_parked != 0) {
            return false;
        }
        self.make_parking();
        let name = [id.to_string().as_bytes(), &[0]].concat();
        let link = |server: &mut Server, parking| {
            // An earlier attempt may have left a link of this name.
            let _ = server.ask_own(Opcode::Unlink, parking, &[&name]);
            server.ask_own(Opcode::Link, parking, &[live.as_bytes(), &name])
        };
        // If no link can be made, the file stays usable only as long as this engine runs.
        if self.in_parking(link).is_ok() {
            self.change(id, |node| node.is_parked = 1);
        }
        true
    }

    fn make_parking(&mut self) {
        let made = self.server.ask_own(
            Opcode::MkDir,
            ROOT,
            &[[0o700u32, 0].as_bytes(), &self.parking, &[0]],
        );
        if let Ok(entry) = made.and_then(|made| get::<EntryOut>(&made, 0)) {
            self.server.forget(entry.node, 1);
        }
    }

    fn unpark(&mut self, name: &[u8]) {
        let _ = self
            .in_parking(|server, parking| server.ask_own(Opcode::Unlink, parking, &[name, &[0]]));
        if self.volume.is_none() {
            // This fails unless the parking directory is now empty.
            let _ = self.server.ask_own(Opcode::RmDir, ROOT, &[&self.parking, &[0]]);
        }
        let _ = self.sync();
    }

    fn empty_parking(&mut self) {
        let list = |server: &mut Server, parking| {
            let handle = get::<u64>(&server.open(parking, 0, true)?, 0)?;
            let mut names = Vec::new();
            let mut offset = 0;
            let room = super::server::USUAL_ROOM as u64;
            while let Ok(listing) =
                server.ask_own(Opcode::ReadDir, parking, &[[handle, offset, room, 0, 0].as_bytes()])
            {
                let Some((_, last, _)) = listed(&listing).last() else { break };
                names.extend(listed(&listing).map(|(name, ..)| name.to_vec()));
                offset = last;
            }
            server.release(parking, handle, true);
            Ok(names)
        };
        for name in self.in_parking(list).unwrap_or_default() {
            self.unpark(&name);
        }
    }

    fn in_parking<T>(
        &mut self,
        work: impl FnOnce(&mut Server, u64) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let parking = self.server.look_up(ROOT, &self.parking)?.node;
        let result = work(&mut self.server, parking);
        self.server.forget(parking, 1);
        result
    }
}

fn name_at(id: u64, which: usize) -> u64 {
    journal::PLACES + (2 * slot_of(id) + which) as u64 * NAME_STRIDE
}

/// Reads the name at offset `at` of a request's body, and refuses a name that a tenant may not use.
pub fn place(parent: u64, body: &[u8], at: usize) -> Result<Place<'_>, Errno> {
    match text(body, at)? {
        b"" | b"." | b".." => Err(Errno::INVAL),
        name if name.contains(&b'/') => Err(Errno::INVAL),
        name if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG),
        name if parent == ROOT && name.starts_with(HIDDEN) => Err(Errno::PERM),
        name => Ok(Place { parent, name }),
    }
}
