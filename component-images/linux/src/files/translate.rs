//! Each FUSE operation: which of its numbers are translated, and what a replay of it needs.

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::nodes::{HIDDEN, MAX_NAME_BYTES, Place};
use super::notes::{Intent, Past};
use super::server::USUAL_ROOM;
use super::wire::{self, Attributes, InHeader, Op, ROOT};
use super::{Files, Request};
use crate::window::Word;

pub type Reply = Result<Vec<u8>, Errno>;

/// A batch of more would not fit one commit.
const MAX_FORGETS: usize = 4096;

impl Files {
    pub(super) fn perform(&mut self, mut request: Request) -> Reply {
        let op = Op::from_repr(request.header.op).ok_or(Errno::NOSYS)?;
        match op {
            Op::Init => self.mount(request),
            Op::Destroy => {
                self.nodes.server.begin().map(|()| self.begin_mount(0)).map(|()| Vec::new())
            }
            // Nothing here waits for long.
            Op::Interrupt => Ok(Vec::new()),
            Op::Readlink | Op::Statfs | Op::Getxattr | Op::Listxattr | Op::Access | Op::Syncfs => {
                self.forward(&request)
            }
            Op::Read | Op::Fsync | Op::Flush | Op::Fsyncdir | Op::Lseek => {
                self.translate_handle(&mut request, 0).and_then(|()| self.forward(&request))
            }
            Op::Readdir => self.list(request),
            Op::Getattr => self.attributes(request, wire::GETATTR_HAS_HANDLE),

            // These have the same effect however often they are made.
            Op::Setattr => {
                if wire::get::<u32>(&request.body, 0)? & wire::SETATTR_HAS_MODE != 0 {
                    self.check_mode(&request, wire::SETATTR_MODE_AT)?;
                }
                self.attributes(request, wire::SETATTR_HAS_HANDLE)
                    .and_then(|reply| self.nodes.sync().map(|()| reply))
            }
            Op::Fallocate => {
                self.translate_handle(&mut request, 0).and_then(|()| self.change(&request))
            }
            Op::CopyFileRange => {
                let target = self.nodes.node(wire::get(&request.body, 16)?)?;
                wire::put(&mut request.body, 16, target)?;
                [0, 24].into_iter().try_for_each(|at| self.translate_handle(&mut request, at))?;
                self.change(&request)
            }
            Op::Write if !is_append(&request)? => {
                self.translate_handle(&mut request, 0).and_then(|()| self.change(&request))
            }

            Op::Lookup => self.once(request, |files, request, _| {
                let place = place(request.header.node, &request.body, 0)
                    .map_err(|errno| if errno == Errno::PERM { Errno::NOENT } else { errno })?;
                let entry = wire::get(&files.forward(&request)?, 0)?;
                Ok(files.nodes.admit(entry, place)?.as_bytes().into())
            }),
            Op::Forget => self.once(request, |files, request, _| {
                files.nodes.forget(request.header.node, wire::get(&request.body, 0)?);
                Ok(Vec::new())
            }),
            Op::BatchForget => self.once(request, |files, request, _| {
                let pairs =
                    (8..).step_by(16).map_while(|at| wire::get::<[u64; 2]>(&request.body, at).ok());
                let count = MAX_FORGETS.min(wire::get::<u32>(&request.body, 0)? as usize);
                pairs.take(count).for_each(|[node, lookups]| files.nodes.forget(node, lookups));
                Ok(Vec::new())
            }),
            Op::Open | Op::Opendir => self.once(request, |files, request, _| {
                files.nodes.check_room()?;
                let (flags, mut reply) = (wire::get(&request.body, 0)?, files.forward(&request)?);
                let handle = files.nodes.add_handle(
                    request.header.node,
                    wire::get(&reply, 0)?,
                    flags,
                    op == Op::Opendir,
                )?;
                wire::put(&mut reply, 0, handle).map(|()| reply)
            }),
            Op::Release | Op::Releasedir => self.once(request, |files, request, _| {
                files.nodes.close(wire::get(&request.body, 0)?).map(|()| Vec::new())
            }),
            Op::Write => self.once(request, Self::append),
            Op::Setxattr | Op::Removexattr => {
                self.once(request, |files, request, past| files.change_attribute(op, request, past))
            }
            Op::Mknod | Op::Mkdir | Op::Symlink | Op::Link | Op::Create => {
                self.once(request, |files, request, past| files.make(op, request, past))
            }
            Op::Unlink | Op::Rmdir => self.once(request, Self::remove),
            Op::Rename | Op::Rename2 => {
                self.once(request, |files, request, past| files.rename(op, request, past))
            }
        }
    }

    /// The work's changes to the journal are committed with its reply, which is all that a replay then gets.
    fn once(
        &mut self,
        request: Request,
        work: impl FnOnce(&mut Self, Request, Option<Intent>) -> Reply,
    ) -> Reply {
        let key = request.key;
        let reply = match self.notes.past(&mut self.nodes.journal, key) {
            Past::Done(reply) => return reply,
            Past::Intended(intent) => work(self, request, Some(intent)),
            Past::Nothing => work(self, request, None),
        };
        self.notes.conclude(&mut self.nodes.journal, key, &reply);
        reply
    }

    pub(super) fn forward(&mut self, request: &Request) -> Reply {
        let node = self.nodes.node(request.header.node)?;
        // With too little room the daemon would make the change and then say nothing.
        self.nodes.server.ask(
            InHeader { node, ..request.header },
            &request.body,
            request.room.max(USUAL_ROOM),
        )
    }

    pub(super) fn change(&mut self, request: &Request) -> Reply {
        self.forward(request).and_then(|reply| self.nodes.sync().map(|()| reply))
    }

    pub(super) fn translate_handle(
        &mut self,
        request: &mut Request,
        at: usize,
    ) -> Result<(), Errno> {
        let live = self.nodes.handle(wire::get(&request.body, at)?)?;
        wire::put(&mut request.body, at, live)
    }

    /// On the host, a set-id program would work for the host's users too.
    pub(super) fn check_mode(&mut self, request: &Request, at: usize) -> Result<(), Errno> {
        let mode: u32 = wire::get(&request.body, at)?;
        if self.allows_privilege || mode & (libc::S_ISUID | libc::S_ISGID) == 0 {
            return Ok(());
        }
        let node = self.nodes.node(request.header.node)?;
        let is_directory = request.header.op == Op::Setattr as u32
            && self.nodes.server.attributes(node)?.is_directory();
        if is_directory { Ok(()) } else { Err(Errno::PERM) }
    }

    fn mount(&mut self, mut request: Request) -> Reply {
        let features: u32 = wire::get(&request.body, wire::INIT_FEATURES_AT)?;
        wire::put(&mut request.body, wire::INIT_FEATURES_AT, features & wire::FEATURES)?;
        self.nodes.server.begin()?;
        self.begin_mount(self.nodes.server.link.window.get(Word::Connection));
        self.nodes.server.ask(request.header, &request.body, USUAL_ROOM)
    }

    fn attributes(&mut self, mut request: Request, has_handle: u32) -> Reply {
        if wire::get::<u32>(&request.body, 0)? & has_handle != 0 {
            self.translate_handle(&mut request, 8)?;
        }
        let mut reply = self.forward(&request)?;
        let mut attributes: Attributes = wire::get(&reply, wire::ATTRIBUTES_AT)?;
        self.nodes.adjust(request.header.node, &mut attributes);
        wire::put(&mut reply, wire::ATTRIBUTES_AT, attributes).map(|()| reply)
    }

    fn list(&mut self, mut request: Request) -> Reply {
        self.translate_handle(&mut request, 0)?;
        loop {
            let listing = self.forward(&request)?;
            let shown = wire::listed(&listing)
                .filter(|(name, ..)| request.header.node != ROOT || !name.starts_with(HIDDEN));
            let shown: Vec<u8> = shown.flat_map(|(.., entry)| entry).copied().collect();
            match wire::listed(&listing).last() {
                // An empty reply would end the listing.
                Some((_, offset, _)) if shown.is_empty() => {
                    wire::put(&mut request.body, 8, offset)?
                }
                _ => return Ok(shown),
            }
        }
    }
}

/// As virtiofsd judges it.
fn is_append(request: &Request) -> Result<bool, Errno> {
    let [from_cache, flags] = [wire::WRITE_IS_FROM_CACHE_AT, wire::WRITE_FLAGS_AT]
        .map(|at| wire::get::<u32>(&request.body, at));
    Ok(from_cache? & 1 == 0 && flags? & libc::O_APPEND as u32 != 0)
}

/// The name at this place of a request, if it is one that a tenant may use.
pub fn place(parent: u64, body: &[u8], at: usize) -> Result<Place<'_>, Errno> {
    match wire::text(body, at)? {
        b"" | b"." | b".." => Err(Errno::INVAL),
        name if name.contains(&b'/') => Err(Errno::INVAL),
        name if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG),
        name if parent == ROOT && name.starts_with(HIDDEN) => Err(Errno::PERM),
        name => Ok(Place { parent, name }),
    }
}
