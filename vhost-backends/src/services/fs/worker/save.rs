//! Finding a way back to each of a session's files, so that another backend can open them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;

use bulkhead_abi::fs::Handle;
use bulkhead_host::ipc::Fd;
use bulkhead_host::memory;
use bulkhead_host::tree::{self, TreeEntry, Visitor};
use rustix::fs::{CWD, ResolveFlags, Statx, fcntl_getfl, fdatasync, fstatfs, readlinkat};
use rustix::io::Errno;

use super::executor::Executor;
use super::locks;
use super::transfer::shown;
use crate::services::fs::file::{
    HandleKind, Identity, examine, identify, open_file, open_flags, path_of,
};
use crate::services::fs::handles::{HeldHandle, place_of};
use crate::services::fs::saved::{
    DeletedFile, LastingIdentity, MAX_DELETED_BYTES, MAX_DELETED_FILES, SavedHandle, SavedSession,
    TransferError, Whereabouts,
};

impl Executor {
    pub(super) fn save(
        &self,
        options: u64,
        handles: &[HeldHandle],
    ) -> Result<SavedSession, TransferError> {
        let mut session = SavedSession {
            options,
            last_serial: self.journal.last_serial.get(),
            root: LastingIdentity::of(&self.root)?,
            handles: Vec::new(),
            deleted: Vec::new(),
        };
        // The files that have lost the name by which they were found. Some have another hard link.
        let mut unnamed = Vec::new();
        let mut search = Search(HashMap::new());
        for held in handles {
            let file = self.stored(held.locks_through.unwrap_or(held.handle))?;
            if self.journal.flocks.has(held.handle)
                || held.kind == HandleKind::Lock && locks::is_locked_by_another(&file)?
            {
                return Err(TransferError::Locked(self.name_of(&file)));
            } else if held.kind == HandleKind::Lock {
                continue;
            }
            match self.named(self.path_beneath(&file).ok().flatten(), &file) {
                Some(named) => session.handles.push(self.describe(held, &file, named)?),
                None => {
                    let (identity, status) = examine(&file)?;
                    if status.links > 0 && !self.is_deleted_on_nfs(&file) {
                        search.0.insert(identity.inode, None);
                    }
                    unnamed.push((held, identity));
                }
            }
        }
        if !search.0.is_empty() {
            tree::walk(self.root.as_fd(), c".", &mut search)?;
        }
        // Open files go first, since a deleted file that is only looked up needs no copy.
        unnamed.sort_by_key(|(held, _)| held.kind == HandleKind::Node);
        let mut copied: Vec<Identity> = Vec::new();
        for (held, identity) in unnamed {
            let file = self.stored(held.handle)?;
            let found = search.0.get(&identity.inode);
            let copy = copied.iter().position(|&other| other == identity);
            let whereabouts = match (self.named(found.cloned().flatten(), &file), copy) {
                (Some(named), _) => named,
                (None, Some(index)) => Whereabouts::Deleted(index as u32),
                (None, None) if held.kind == HandleKind::Node => continue,
                (None, None) if found.is_some() => {
                    return Err(TransferError::Unnamed(self.name_of(&file)));
                }
                (None, None) => {
                    session.deleted.push(self.copy(&file, &session.deleted)?);
                    copied.push(identity);
                    Whereabouts::Deleted(copied.len() as u32 - 1)
                }
            };
            session.handles.push(self.describe(held, &file, whereabouts)?);
        }
        Ok(session)
    }

    fn stored(&self, handle: Handle) -> Result<Fd, Errno> {
        self.fd_store.get(place_of(handle)).ok().flatten().ok_or(Errno::IO)
    }

    /// The path that the kernel has for the file, for a message.
    fn name_of(&self, file: &Fd) -> String {
        let path = self.path_beneath(file).ok().flatten();
        let path = path.or_else(|| Some(readlinkat(CWD, path_of(file), []).ok()?.into_bytes()));
        shown(path.as_deref().unwrap_or(b"a file with too long a path"))
    }

    /// The path as the file's whereabouts, if it leads there and will go on doing so.
    fn named(&self, path: Option<Vec<u8>>, file: &Fd) -> Option<Whereabouts> {
        let path = path.filter(|path| !is_kept_by_nfs(path, file))?;
        let found = self.follow(&path, ResolveFlags::empty()).and_then(identify).ok()?;
        let identity = LastingIdentity::of(file).ok().filter(|_| identify(file) == Ok(found))?;
        Some(Whereabouts::Named(path, identity))
    }

    fn is_deleted_on_nfs(&self, file: &Fd) -> bool {
        self.path_beneath(file).ok().flatten().is_some_and(|path| is_kept_by_nfs(&path, file))
    }

    fn copy(&self, file: &Fd, earlier: &[DeletedFile]) -> Result<DeletedFile, TransferError> {
        let (_, status) = examine(file)?;
        if status.mode & libc::S_IFMT != libc::S_IFREG {
            return Err(TransferError::Unnamed(self.name_of(file)));
        }
        let earlier_bytes: usize = earlier.iter().map(|file| file.content.len()).sum();
        if earlier.len() == MAX_DELETED_FILES
            || status.size > MAX_DELETED_BYTES.saturating_sub(earlier_bytes) as u64
        {
            return Err(TransferError::TooMuchDeleted);
        }
        let readable = open_file(file, libc::O_RDONLY as u32).map_err(io::Error::from);
        let [_, modified, _] = status.times;
        Ok(DeletedFile {
            content: readable
                .and_then(|file| memory::read_whole(&file))
                .map_err(TransferError::Copy)?,
            mode: status.mode,
            uid: status.owner.uid,
            gid: status.owner.gid,
            modified: (modified.seconds, modified.nanos),
        })
    }

    fn describe(
        &self,
        held: &HeldHandle,
        file: &Fd,
        whereabouts: Whereabouts,
    ) -> Result<SavedHandle, Errno> {
        // Another host must find what the tenant has written. Linux reports a failure only once to this description,
        // so it is kept for the tenant's next sync, here and there.
        if held.kind == HandleKind::WritableFile && fdatasync(file).is_err() {
            self.journal.record_failure();
            self.journal.unreported_failures.set(held.handle, true);
        }
        let is_open = held.kind != HandleKind::Node;
        Ok(SavedHandle {
            handle: held.handle.0,
            count: held.count,
            whereabouts,
            open_flags: is_open
                .then(|| fcntl_getfl(file))
                .transpose()?
                .map(|flags| open_flags(flags.bits()).bits()),
            has_failed: self.journal.unreported_failures.has(held.handle),
        })
    }
}

/// Whether this is the name that an NFS client gives a deleted file. It removes that when the file is closed here.
fn is_kept_by_nfs(path: &[u8], file: &Fd) -> bool {
    path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b".nfs"))
        && fstatfs(file).is_ok_and(|filesystem| filesystem.f_type == libc::NFS_SUPER_MAGIC)
}

/// Finds a path for each of some inodes.
struct Search(HashMap<u64, Option<Vec<u8>>>);

impl Visitor for Search {
    fn visit(&mut self, entry: &TreeEntry, _: BorrowedFd, status: &Statx) -> io::Result<bool> {
        if let Some(path) = self.0.get_mut(&status.stx_ino) {
            *path = Some(entry.path().into_os_string().into_vec());
        }
        Ok(true)
    }
}
