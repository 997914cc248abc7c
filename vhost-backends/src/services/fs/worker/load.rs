//! Opening the files of a saved session again.

use std::io;
use std::os::unix::fs::FileExt;

use bulkhead_abi::fs::Owner;
use bulkhead_host::ipc::Fd;
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, chmod, unlinkat, utimensat,
};
use rustix::io::Errno;

use super::executor::Executor;
use super::names::open_beneath;
use super::transfer::{TransferProgress, shown};
use crate::services::fs::file::{HandleFile, HandleKind, identify, open_file, path_of, reopen};
use crate::services::fs::grant::is_for_writing;
use crate::services::fs::journal::MAX_HANDLES;
use crate::services::fs::saved::{
    DeletedFile, LastingIdentity, MAX_DELETED_BYTES, MAX_DELETED_FILES, SavedHandle, SavedSession,
    TransferError, Whereabouts,
};

/// How many files one task opens. They stay open in the tender until the I/O thread has made their handles.
const OPEN_BATCH: usize = 32;
/// The highest serial that a loaded session may have. It leaves as many again before a handle's number would overflow.
const MAX_SERIAL: u64 = u64::MAX / MAX_HANDLES as u64 / 2;

/// What is left of a load.
pub struct Loading {
    unopened: Vec<SavedHandle>,
    /// The copies of the session's deleted files.
    copies: Vec<Fd>,
    read_only: bool,
}

impl Loading {
    pub fn is_done(&self) -> bool {
        self.unopened.is_empty()
    }
}

impl Executor {
    pub(super) fn begin_load(
        &mut self,
        from: &Fd,
        read_only: bool,
    ) -> Result<TransferProgress, TransferError> {
        let SavedSession { options, last_serial, root, handles, deleted } =
            SavedSession::read(from)?;
        let is_sound = |saved: &SavedHandle| {
            let serial = saved.handle / MAX_HANDLES as u64;
            options != 0 && saved.count > 0 && (1..=last_serial).contains(&serial)
        };
        if last_serial > MAX_SERIAL
            || !handles.iter().all(is_sound)
            || deleted.len() > MAX_DELETED_FILES
            || deleted.iter().map(|file| file.content.len()).sum::<usize>() > MAX_DELETED_BYTES
        {
            return Err(TransferError::Unreadable);
        }
        if options != 0 && !root.matches(LastingIdentity::of(&self.root)?) {
            return Err(TransferError::OtherDirectory);
        }
        if read_only && !deleted.is_empty() {
            return Err(TransferError::Copy(Errno::ROFS.into()));
        }
        let copies: io::Result<_> = deleted.iter().map(|file| self.make_copy(file)).collect();
        let rest =
            Loading { unopened: handles, copies: copies.map_err(TransferError::Copy)?, read_only };
        Ok(TransferProgress::Read { options, last_serial, rest })
    }

    fn make_copy(&mut self, deleted: &DeletedFile) -> io::Result<Fd> {
        self.act_as(Owner { uid: deleted.uid, gid: deleted.gid }, false)?;
        let file = match open_beneath(&self.root, b".", OFlags::TMPFILE | OFlags::WRONLY, 0o600) {
            // NFS cannot make a file without a name.
            Err(Errno::OPNOTSUPP) => {
                let name = format!(".bulkhead-{:x}", fastrand::u128(..));
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY;
                let file = open_beneath(&self.root, name.as_bytes(), flags, 0o600)?;
                unlinkat(&self.root, name, AtFlags::empty()).map(|()| file)
            }
            made => made,
        }?;
        file.write_all_at(&deleted.content, 0)?;
        let time = Timespec { tv_sec: deleted.modified.0, tv_nsec: deleted.modified.1.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        utimensat(CWD, path_of(&file), &times, AtFlags::empty())?;
        chmod(path_of(&file), Mode::from_raw_mode(deleted.mode & 0o777))?;
        Ok(reopen(&file, OFlags::PATH)?)
    }

    pub(super) fn open_some(&self, mut rest: Loading) -> Result<TransferProgress, TransferError> {
        let mut opened = Vec::new();
        for saved in rest.unopened.split_off(rest.unopened.len().saturating_sub(OPEN_BATCH)) {
            match self.open_again(&saved, &rest) {
                Ok(file) => opened.push((saved, file)),
                // A name that the tenant only remembers may have changed, as it can at any time.
                Err(
                    TransferError::Replaced(_)
                    | TransferError::Open(
                        _,
                        Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS,
                    ),
                ) if saved.open_flags.is_none() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(TransferProgress::Opened { opened, rest })
    }

    fn open_again(&self, saved: &SavedHandle, load: &Loading) -> Result<HandleFile, TransferError> {
        let unopened = |errno| match &saved.whereabouts {
            Whereabouts::Named(path, _) => TransferError::Open(shown(path), errno),
            Whereabouts::Deleted(_) => TransferError::Copy(errno.into()),
        };
        let node = match &saved.whereabouts {
            Whereabouts::Named(path, identity) => {
                let node = Fd::from(self.follow(path, ResolveFlags::empty()).map_err(unopened)?);
                if !identity.matches(LastingIdentity::of(&node)?) {
                    return Err(TransferError::Replaced(shown(path)));
                }
                node
            }
            Whereabouts::Deleted(index) => {
                load.copies.get(*index as usize).ok_or(TransferError::Unreadable)?.clone()
            }
        };
        let identity = identify(&node)?;
        let (kind, file) = match saved.open_flags {
            None => (HandleKind::Node, Ok(node)),
            Some(flags) if !is_for_writing(flags) => (HandleKind::File, open_file(&node, flags)),
            Some(_) if load.read_only => return Err(unopened(Errno::ROFS)),
            Some(flags) => (HandleKind::WritableFile, open_file(&node, flags)),
        };
        Ok(HandleFile { file: file.map_err(unopened)?, kind, identity })
    }
}
