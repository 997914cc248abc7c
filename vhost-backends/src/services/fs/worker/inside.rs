//! Telling a file in the share from one that the host has moved out of it.

use std::os::fd::OwnedFd;

use bulkhead_host::ipc::Fd;
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, ResolveFlags, accessat, openat2, readlinkat};
use rustix::io::{Errno, Result};

use super::executor::Executor;
use crate::services::fs::file::{identify, open_file, path_of};

/// How many times the check by path is tried. A rename between reading a file's path and following it makes the
/// file seem to be outside the share.
const TRIES: usize = 32;

impl Executor {
    /// Refuses a file that is no longer beneath the share's root. Landlock checks that on each open, so this
    /// opens the file. A file that cannot be opened is looked for by its path.
    pub(super) fn check_inside(&self, file: &Fd) -> Result<()> {
        let may = |access| accessat(CWD, path_of(file), access, AtFlags::EACCESS).is_ok();
        let is_inside = match open_file(file, (libc::O_RDONLY | libc::O_NONBLOCK) as u32) {
            Err(Errno::ACCESS) if may(Access::READ_OK) => false,
            Err(Errno::ACCESS | Errno::INVAL) => {
                (0..TRIES).any(|_| self.finds(file, ResolveFlags::empty()) == Ok(true))
            }
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(errno),
            _ => true,
        };
        if is_inside { Ok(()) } else { Err(Errno::ACCESS) }
    }

    /// Whether the path that the kernel has for the file leads to it from the share's root.
    pub(super) fn finds(&self, file: &Fd, resolve: ResolveFlags) -> Result<bool> {
        let Some(beneath) = self.path_beneath(file)? else { return Ok(false) };
        if beneath == b"." {
            return Ok(identify(file)? == identify(&self.root)?);
        }
        match self.follow(&beneath, resolve) {
            Ok(found) => Ok(identify(found)? == identify(file)?),
            // The name that the file was opened by has been deleted. The file counts as inside if that name's
            // directory is.
            Err(_) if beneath.ends_with(b" (deleted)") => {
                let directory = beneath.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
                Ok(self.follow(&beneath[..directory], resolve).is_ok())
            }
            Err(errno) => Err(errno),
        }
    }

    /// The path that the kernel has for the file, with a dot in place of the share's root. None if it lies elsewhere.
    pub(super) fn path_beneath(&self, file: &Fd) -> Result<Option<Vec<u8>>> {
        let path_to =
            |file| readlinkat(CWD, path_of(file), Vec::new()).map(|path| path.into_bytes());
        let (root, path) = (path_to(&self.root)?, path_to(file)?);
        if path == root {
            return Ok(Some(b".".into()));
        }
        let beneath = path.strip_prefix(root.strip_suffix(b"/").unwrap_or(&root));
        Ok(beneath
            .filter(|beneath| beneath.starts_with(b"/"))
            .map(|beneath| [b".", beneath].concat()))
    }

    /// Opens a path from the share's root with `O_PATH`, and follows no link.
    pub(super) fn follow(&self, path: &[u8], resolve: ResolveFlags) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = resolve | ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        openat2(&self.root, path, flags, Mode::empty(), resolve)
    }
}
