//! The changes that must not be made twice.
//!
//! Before it asks the daemon, each change logs an [`Intent`] with the state that it expects to
//! change. A replay that finds the intent checks whether that state has changed, and if so only
//! builds the reply.

use std::mem::offset_of;

use bulkhead_fuse::{Attr, EntryOut, Opcode, Transfer};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::bytes::{get, put, text};
use super::nodes::{Place, place};
use super::replay::Intent;

use super::{Files, FuseRequest, Reply};

/// The file that a name refers to.
struct Occupant {
    attributes: Attr,
    /// The tenant's id for the file, or zero if the tenant does not know it.
    node: u64,
}

fn inode(occupant: &Option<Occupant>) -> u64 {
    occupant.as_ref().map_or(0, |occupant| occupant.attributes.inode)
}

fn node(occupant: &Option<Occupant>) -> u64 {
    occupant.as_ref().map_or(0, |occupant| occupant.node)
}

impl Files {
    fn occupant(&mut self, place: Place) -> Result<Option<Occupant>, Errno> {
        let parent = self.nodes.node(place.parent)?;
        let entry = match self.nodes.server.look_up(parent, place.name) {
            Err(Errno::NOENT) => return Ok(None),
            found => found?,
        };
        let node = self.nodes.known(&entry).unwrap_or(0);
        self.nodes.server.forget(entry.node, 1);
        Ok(Some(Occupant { attributes: entry.attr, node }))
    }

    fn intend(&mut self, request: &FuseRequest, intent: Intent) -> Intent {
        self.replay.intend(&mut self.nodes.journal, request.key, intent);
        intent
    }

    /// Parks a file that is about to lose its name, which means linking it into the hidden directory. The link is
    /// synced, since it must be durable before the journal records it.
    fn park(&mut self, victim: &Option<Occupant>) -> Result<(), Errno> {
        match victim {
            Some(Occupant { node, attributes })
                if *node != 0 && self.nodes.park_if_usable(*node, attributes) =>
            {
                self.nodes.sync()
            }
            _ => Ok(()),
        }
    }

    pub(super) fn make(
        &mut self,
        op: Opcode,
        mut request: FuseRequest,
        past: Option<Intent>,
    ) -> Reply {
        let name_at = match op {
            Opcode::Symlink => 0,
            Opcode::MkDir => 8,
            Opcode::Link => {
                let original = self.nodes.node(get(&request.body, 0)?)?;
                put(&mut request.body, 0, original).map(|()| 8)?
            }
            _ => {
                self.check_mode(&request, if op == Opcode::Create { 4 } else { 0 }).map(|()| 16)?
            }
        };
        let place = place(request.header.node, &request.body, name_at)?;
        let flags = if op == Opcode::Create { Some(get::<u32>(&request.body, 0)?) } else { None };
        self.nodes.check_room()?;
        let before = inode(&self.occupant(place)?);
        let mut reply = if past.is_some_and(|intent| intent.before != before) {
            let parent = self.nodes.node(place.parent)?;
            let entry = self.nodes.server.look_up(parent, place.name)?;
            let open = |flags| self.open_own(&entry, flags);
            let opened = flags.map(open).transpose()?;
            [entry.as_bytes(), &opened.unwrap_or_default()].concat()
        } else {
            self.intend(&request, Intent { before, ..Intent::default() });
            self.change(&request)?
        };
        let entry = self.nodes.admit(get(&reply, 0)?, place)?;
        put(&mut reply, 0, entry)?;
        if let Some(flags) = flags {
            let handle = self.nodes.add_handle(
                entry.node,
                get(&reply, size_of::<EntryOut>())?,
                flags,
                false,
            )?;
            put(&mut reply, size_of::<EntryOut>(), handle)?;
        }
        Ok(reply)
    }

    /// Opens a file that the tenant has just created. If the file's mode forbids these flags, the mode is loosened for
    /// a moment.
    fn open_own(&mut self, entry: &EntryOut, flags: u32) -> Reply {
        let server = &mut self.nodes.server;
        match server.open(entry.node, flags, false) {
            Err(Errno::ACCESS) => {
                server.set_mode(entry.node, entry.attr.mode | 0o600)?;
                let opened = server.open(entry.node, flags, false);
                server.set_mode(entry.node, entry.attr.mode).and(opened)
            }
            opened => opened,
        }
    }

    pub(super) fn remove(&mut self, request: FuseRequest, past: Option<Intent>) -> Reply {
        let place = place(request.header.node, &request.body, 0)?;
        let victim = self.occupant(place)?;
        let intent = match past.filter(|intent| intent.before != inode(&victim)) {
            Some(done) => done,
            None => {
                self.park(&victim)?;
                let intent = self.intend(
                    &request,
                    Intent { before: inode(&victim), source: 0, victim: node(&victim) },
                );
                self.change(&request).map(|_| intent)?
            }
        };
        self.nodes.unplace(intent.victim, place);
        Ok(Vec::new())
    }

    pub(super) fn rename(
        &mut self,
        op: Opcode,
        mut request: FuseRequest,
        past: Option<Intent>,
    ) -> Reply {
        let (names_at, flags) =
            if op == Opcode::Rename2 { (16, get::<u32>(&request.body, 8)?) } else { (8, 0) };
        // A whiteout is a device node, which may be forbidden.
        if flags & libc::RENAME_WHITEOUT != 0 && !self.allows_privilege {
            return Err(Errno::PERM);
        }
        let body = request.body.clone();
        let exchanges = flags & libc::RENAME_EXCHANGE != 0;
        let from = place(request.header.node, &body, names_at)?;
        let to = place(get(&body, 0)?, &body, names_at + from.name.len() + 1)?;
        put(&mut request.body, 0, self.nodes.node(to.parent)?)?;
        let victim = self.occupant(to)?;
        let (Intent { source, victim, .. }, result) =
            match past.filter(|intent| intent.before != inode(&victim)) {
                Some(done) => (done, Ok(Vec::new())),
                None => {
                    let source = node(&self.occupant(from)?);
                    self.nodes.set_places(source, [Some(from), Some(to)]);
                    if exchanges {
                        self.nodes.set_places(node(&victim), [Some(to), Some(from)]);
                    } else if flags & libc::RENAME_NOREPLACE == 0 {
                        self.park(&victim)?;
                    }
                    let intent = self.intend(
                        &request,
                        Intent { before: inode(&victim), source, victim: node(&victim) },
                    );
                    (intent, self.change(&request))
                }
            };
        let [of_source, of_victim] = if result.is_ok() { [to, from] } else { [from, to] };
        if exchanges {
            self.nodes.set_places(victim, [Some(of_victim), None]);
        } else if result.is_ok() {
            self.nodes.unplace(victim, to);
        }
        self.nodes.set_places(source, [Some(of_source), None]);
        result
    }

    /// Serves an appending write. If an earlier attempt wrote anything, the replay overwrites those bytes and does not
    /// append again.
    pub(super) fn append(&mut self, mut request: FuseRequest, past: Option<Intent>) -> Reply {
        self.translate_handle(&mut request, 0)?;
        let node = self.nodes.node(request.header.node)?;
        let size = self.nodes.server.attributes(node)?.size;
        match past.filter(|intent| intent.before < size) {
            Some(Intent { before, .. }) => {
                let flags = get::<u32>(&request.body, offset_of!(Transfer, flags))?
                    & !libc::O_APPEND as u32;
                put(&mut request.body, offset_of!(Transfer, flags), flags)?;
                put(&mut request.body, offset_of!(Transfer, offset), before)?;
            }
            None => _ = self.intend(&request, Intent { before: size, ..Intent::default() }),
        }
        self.change(&request)
    }

    pub(super) fn change_attribute(
        &mut self,
        op: Opcode,
        request: FuseRequest,
        past: Option<Intent>,
    ) -> Reply {
        let name = text(&request.body, if op == Opcode::SetXattr { 8 } else { 0 })?;
        let node = self.nodes.node(request.header.node)?;
        let before = self
            .nodes
            .server
            .ask_own(Opcode::GetXattr, node, &[&[0; 8], name, &[0]])
            .is_ok()
            .into();
        if past.is_some_and(|intent| intent.before != before) {
            return Ok(Vec::new());
        }
        self.intend(&request, Intent { before, ..Intent::default() });
        self.change(&request)
    }
}
