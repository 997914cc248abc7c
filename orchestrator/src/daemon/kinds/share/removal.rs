//! Deleting a share's own directory, and nothing that is mounted in it or that another object names.
//!
//! Each pass starts from the top and deletes what it finds, so any daemon can finish the job.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use bulkhead_host::tree::{self, TreeEntry, Visitor};
use bulkhead_proto::{CommonStatus, ConditionType, Key, Phase, Severity, ShareStatus};
use rustix::fs::{AtFlags, FileType, Statx, makedev, unlinkat};
use rustix::io::Errno;

use super::quota;
use crate::daemon::conditions::Unmet;
use crate::daemon::kinds::host_paths::host_paths;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::{origin, steps};

/// How often a blocked deletion is tried again, since nothing tells the daemon of an unmount.
const RETRY: Duration = Duration::from_secs(2);
const SHOWN_PATH_CHARS: usize = 200;

pub fn remove_directory(pass: &mut Pass) -> Next {
    let daemon = pass.daemon;
    let directory = pass.daemon.layout.share_directory(&pass.key);
    let identify = |(key, path): (Key, std::path::PathBuf)| {
        path.metadata().ok().map(|found| ((found.dev(), found.ino()), key))
    };
    let kept = daemon.store.read(host_paths).into_iter().filter_map(identify).collect();
    let mut removal = Removal { kept, is_root: daemon.host.is_root, obstacle: None };
    let removed = removal.remove(&directory.with_file_name(""), &pass.key.name);
    let failure = removed
        .err()
        .map(|error| ("CannotDelete", format!("its files cannot be deleted: {error}")));
    let Some((reason, message)) = removal.obstacle.or(failure) else {
        steps::done();
        origin::release(&pass.object, &directory)?;
        quota::write_limits(daemon, &pass.key.namespace, Some(&pass.key))?;
        return Ok(None);
    };
    if pass.object.status::<CommonStatus>().conditions.iter().all(|known| known.message != message)
    {
        pass.derive_event(Severity::Warning, reason, message.clone(), 1);
    }
    let ShareStatus { directory, held, .. } = pass.object.status();
    let common = pass.common(Phase::Terminating, &[(ConditionType::Ready, Err((reason, message)))]);
    pass.report(&common, &ShareStatus { directory, held, ..Default::default() })?;
    Ok(Some(RETRY))
}

struct Removal {
    /// The files that other objects name, by device and inode.
    kept: HashMap<(u64, u64), Key>,
    is_root: bool,
    /// Why the deletion is blocked: the reason for the first file that had to be left.
    obstacle: Option<Unmet>,
}

impl Removal {
    fn remove(&mut self, parent: &Path, name: &str) -> io::Result<()> {
        let parent = match File::open(parent) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        tree::walk(parent.as_fd(), &CString::new(name)?, self)?;
        // Sync before the object is removed from the store, or a power loss could bring its files back.
        parent.sync_all()
    }

    fn unlink(&mut self, entry: &TreeEntry, flags: AtFlags) -> io::Result<()> {
        match unlinkat(entry.parent, entry.name, flags) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::NOTEMPTY) if self.obstacle.is_some() => {}
            Err(Errno::BUSY) => self.visit_mount(entry),
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    }
}

/// An entry's path for a message. A guest chose the names in it, so it is escaped and cut short.
fn shown(entry: &TreeEntry) -> String {
    format!("{:?}", entry.path()).chars().take(SHOWN_PATH_CHARS).collect()
}

impl Visitor for Removal {
    fn visit(&mut self, entry: &TreeEntry, file: BorrowedFd, status: &Statx) -> io::Result<bool> {
        let identity = (makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino);
        if let Some(owner) = self.kept.get(&identity) {
            self.obstacle.get_or_insert_with(|| {
                (
                    "InUse",
                    format!(
                        "its deletion waits until {} is no longer the hostPath of a {}",
                        shown(entry),
                        owner.kind.lower()
                    ),
                )
            });
            return Ok(false);
        }
        if !FileType::from_raw_mode(status.stx_mode.into()).is_dir() {
            return self.unlink(entry, AtFlags::empty()).map(|()| false);
        }
        if !self.is_root && status.stx_mode & 0o700 != 0o700 {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            fs::set_permissions(path, PermissionsExt::from_mode(0o700))?;
        }
        Ok(true)
    }

    fn visit_mount(&mut self, entry: &TreeEntry) {
        self.obstacle.get_or_insert_with(|| {
            ("Mounted", format!("its deletion waits until nothing is mounted on {}", shown(entry)))
        });
    }

    fn leave(&mut self, entry: &TreeEntry) -> io::Result<()> {
        self.unlink(entry, AtFlags::REMOVEDIR)
    }
}
