//! Each FUSE operation: which of its numbers are translated, and what a replay of it needs.

use std::mem::offset_of;

use bulkhead_fuse::{
    Attr, AttrOut, CopyRange, GETATTR_FH, InHeader, Init, Opcode, ROOT, SetAttr, Transfer,
    WRITE_CACHE, valid,
};
use bulkhead_linux_abi::window::Word;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::bytes::{get, listed, put};
use super::nodes::{HIDDEN, place};
use super::replay::{Intent, Progress};
use super::server::{FEATURES, USUAL_ROOM};
use super::{Files, FuseRequest, Reply};

/// The most nodes that one `BATCH_FORGET` forgets. More would not fit one commit.
const MAX_FORGETS: usize = 4096;

impl Files {
    pub(super) fn perform(&mut self, mut request: FuseRequest) -> Reply {
        let op = Opcode::from_repr(request.header.opcode).ok_or(Errno::NOSYS)?;
        match op {
            Opcode::Init => self.mount(request),
            Opcode::Destroy => {
                self.nodes.server.begin().map(|()| self.begin_mount(0)).map(|()| Vec::new())
            }
            // No request waits for long here, so there is nothing to interrupt.
            Opcode::Interrupt => Ok(Vec::new()),
            // These are refused, since the journal has no record for the state that they would create.
            Opcode::GetLk
            | Opcode::SetLk
            | Opcode::SetLkW
            | Opcode::ReadDirPlus
            | Opcode::TmpFile => Err(Errno::NOSYS),
            Opcode::ReadLink
            | Opcode::StatFs
            | Opcode::GetXattr
            | Opcode::ListXattr
            | Opcode::Access
            | Opcode::SyncFs => self.forward(&request),
            Opcode::Read | Opcode::Fsync | Opcode::Flush | Opcode::FsyncDir | Opcode::Lseek => {
                self.translate_handle(&mut request, 0).and_then(|()| self.forward(&request))
            }
            Opcode::ReadDir => self.list(request),
            Opcode::GetAttr => self.attributes(request, GETATTR_FH),

            // These are idempotent, so a replay can simply repeat them.
            Opcode::SetAttr => {
                if get::<u32>(&request.body, 0)? & valid::MODE != 0 {
                    self.check_mode(&request, offset_of!(SetAttr, mode))?;
                }
                self.attributes(request, valid::FH)
                    .and_then(|reply| self.nodes.sync().map(|()| reply))
            }
            Opcode::Fallocate => {
                self.translate_handle(&mut request, 0).and_then(|()| self.change(&request))
            }
            Opcode::CopyFileRange => {
                let target =
                    self.nodes.node(get(&request.body, offset_of!(CopyRange, other_node))?)?;
                put(&mut request.body, offset_of!(CopyRange, other_node), target)?;
                self.translate_handle(&mut request, offset_of!(CopyRange, file))?;
                self.translate_handle(&mut request, offset_of!(CopyRange, other_file))?;
                self.change(&request)
            }
            Opcode::Write if !is_append(&request)? => {
                self.translate_handle(&mut request, 0).and_then(|()| self.change(&request))
            }

            Opcode::Lookup => self.once(request, |files, request, _| {
                let place = place(request.header.node, &request.body, 0)
                    .map_err(|errno| if errno == Errno::PERM { Errno::NOENT } else { errno })?;
                let entry = get(&files.forward(&request)?, 0)?;
                Ok(files.nodes.admit(entry, place)?.as_bytes().into())
            }),
            Opcode::Forget => self.once(request, |files, request, _| {
                files.nodes.forget(request.header.node, get(&request.body, 0)?);
                Ok(Vec::new())
            }),
            Opcode::BatchForget => self.once(request, |files, request, _| {
                let pairs =
                    (8..).step_by(16).map_while(|at| get::<[u64; 2]>(&request.body, at).ok());
                let count = MAX_FORGETS.min(get::<u32>(&request.body, 0)? as usize);
                pairs.take(count).for_each(|[node, lookups]| files.nodes.forget(node, lookups));
                Ok(Vec::new())
            }),
            Opcode::Open | Opcode::OpenDir => self.once(request, |files, request, _| {
                files.nodes.check_room()?;
                let flags = get(&request.body, 0)?;
                let mut reply = files.forward(&request)?;
                let handle = files.nodes.add_handle(
                    request.header.node,
                    get(&reply, 0)?,
                    flags,
                    op == Opcode::OpenDir,
                )?;
                put(&mut reply, 0, handle).map(|()| reply)
            }),
            Opcode::Release | Opcode::ReleaseDir => self.once(request, |files, request, _| {
                files.nodes.close(get(&request.body, 0)?).map(|()| Vec::new())
            }),
            Opcode::Write => self.once(request, Self::append),
            Opcode::SetXattr | Opcode::RemoveXattr => {
                self.once(request, |files, request, past| files.change_attribute(op, request, past))
            }
            Opcode::MkNod | Opcode::MkDir | Opcode::Symlink | Opcode::Link | Opcode::Create => {
                self.once(request, |files, request, past| files.make(op, request, past))
            }
            Opcode::Unlink | Opcode::RmDir => self.once(request, Self::remove),
            Opcode::Rename | Opcode::Rename2 => {
                self.once(request, |files, request, past| files.rename(op, request, past))
            }
        }
    }

    /// Does the work at most once. Its changes to the journal are committed together with its
    /// reply, and a replay gets that reply.
    fn once(
        &mut self,
        request: FuseRequest,
        work: impl FnOnce(&mut Self, FuseRequest, Option<Intent>) -> Reply,
    ) -> Reply {
        let key = request.key;
        let reply = match self.replay.past(&mut self.nodes.journal, key) {
            Progress::Done(reply) => return reply,
            Progress::Intended(intent) => work(self, request, Some(intent)),
            Progress::Nothing => work(self, request, None),
        };
        self.replay.conclude(&mut self.nodes.journal, key, &reply);
        reply
    }

    pub(super) fn forward(&mut self, request: &FuseRequest) -> Reply {
        let node = self.nodes.node(request.header.node)?;
        // Give at least the usual room. With too little, the engine would make the change and then send no reply.
        self.nodes.server.ask(
            InHeader { node, ..request.header },
            &request.body,
            request.room.max(USUAL_ROOM),
        )
    }

    pub(super) fn change(&mut self, request: &FuseRequest) -> Reply {
        self.forward(request).and_then(|reply| self.nodes.sync().map(|()| reply))
    }

    pub(super) fn translate_handle(
        &mut self,
        request: &mut FuseRequest,
        at: usize,
    ) -> Result<(), Errno> {
        let live = self.nodes.handle(get(&request.body, at)?)?;
        put(&mut request.body, at, live)
    }

    /// Refuses a set-id mode unless privilege is allowed, because the host's users could run such a
    /// program too.
    pub(super) fn check_mode(&mut self, request: &FuseRequest, at: usize) -> Result<(), Errno> {
        let mode: u32 = get(&request.body, at)?;
        if self.allows_privilege || mode & (libc::S_ISUID | libc::S_ISGID) == 0 {
            return Ok(());
        }
        let node = self.nodes.node(request.header.node)?;
        let is_directory = request.header.opcode == Opcode::SetAttr as u32
            && self.nodes.server.attributes(node)?.is_directory();
        if is_directory { Ok(()) } else { Err(Errno::PERM) }
    }

    fn mount(&mut self, mut request: FuseRequest) -> Reply {
        let features: u32 = get(&request.body, offset_of!(Init, flags))?;
        put(&mut request.body, offset_of!(Init, flags), features & FEATURES)?;
        self.nodes.server.begin()?;
        self.begin_mount(self.nodes.server.link.window.get(Word::Connection));
        self.nodes.server.ask(request.header, &request.body, USUAL_ROOM)
    }

    fn attributes(&mut self, mut request: FuseRequest, has_handle: u32) -> Reply {
        if get::<u32>(&request.body, 0)? & has_handle != 0 {
            self.translate_handle(&mut request, 8)?;
        }
        let mut reply = self.forward(&request)?;
        let mut attributes: Attr = get(&reply, offset_of!(AttrOut, attr))?;
        self.nodes.adjust(request.header.node, &mut attributes);
        put(&mut reply, offset_of!(AttrOut, attr), attributes).map(|()| reply)
    }

    fn list(&mut self, mut request: FuseRequest) -> Reply {
        self.translate_handle(&mut request, 0)?;
        loop {
            let listing = self.forward(&request)?;
            let shown = listed(&listing)
                .filter(|(name, ..)| request.header.node != ROOT || !name.starts_with(HIDDEN));
            let shown: Vec<u8> = shown.flat_map(|(.., entry)| entry).copied().collect();
            match listed(&listing).last() {
                // Every entry was hidden. Read on, since the tenant would take an empty reply for the end of the
                // listing.
                Some((_, offset, _)) if shown.is_empty() => {
                    put(&mut request.body, offset_of!(Transfer, offset), offset)?
                }
                _ => return Ok(shown),
            }
        }
    }
}

/// Whether virtiofsd would treat the write as an append.
fn is_append(request: &FuseRequest) -> Result<bool, Errno> {
    let write: Transfer = get(&request.body, 0)?;
    Ok(write.io_flags & WRITE_CACHE == 0 && write.flags & libc::O_APPEND as u32 != 0)
}
