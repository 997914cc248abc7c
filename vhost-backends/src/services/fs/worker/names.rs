//! Calls on the entries of a directory.

use std::mem::MaybeUninit;

use bulkhead_abi::fs::{LISTING_BYTES, Listed, NewFile};
use bulkhead_host::ipc::Fd;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RawDir, RenameFlags, ResolveFlags, SeekFrom, StatxFlags,
    chmod, linkat, makedev, mkdirat, mknodat, openat2, readlinkat, renameat_with, seek, statx,
    symlinkat, unlinkat,
};
use rustix::io::{Errno, Result};

use super::acl::masked;
use super::attributes::is_privileged;
use super::executor::Executor;
use super::job::{CallJob, Found};
use crate::services::fs::file::{
    FoundNode, HandleFile, examine, identify, open_file, open_flags, path_of, reopen,
};
use crate::services::fs::grant::check_name;

pub(super) fn open_beneath(directory: &Fd, name: &[u8], flags: OFlags, mode: u32) -> Result<Fd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(directory, name, flags, Mode::from_raw_mode(mode), ResolveFlags::BENEATH).map(Fd::from)
}

fn node(file: Fd, directory: &HandleFile) -> Result<FoundNode> {
    let (identity, mut status) = examine(&file)?;
    status.is_mount = !identity.is_on_mount_of(directory.identity);
    Ok(FoundNode { file, identity, status })
}

pub fn look_up(directory: &HandleFile, name: &[u8]) -> Result<FoundNode> {
    look_up_with(directory, name, ResolveFlags::empty())
}

pub fn look_up_with(
    directory: &HandleFile,
    name: &[u8],
    resolve: ResolveFlags,
) -> Result<FoundNode> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file =
        openat2(&directory.file, name, flags, Mode::empty(), resolve | ResolveFlags::BENEATH)?;
    node(file.into(), directory)
}

/// A number that identifies the file at this name, even if its inode number is a reused one. Zero if the
/// name does not exist.
fn mark(directory: &Fd, name: &[u8]) -> Result<u64> {
    match statx(
        directory,
        name,
        AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT,
        StatxFlags::INO | StatxFlags::BTIME,
    ) {
        Ok(found) => {
            let born = (found.stx_btime.tv_sec as u64) << 30 | u64::from(found.stx_btime.tv_nsec);
            Ok((found.stx_ino ^ born.reverse_bits()).max(1))
        }
        Err(Errno::NOENT) => Ok(0),
        Err(errno) => Err(errno),
    }
}

/// The file type in a `mknod` mode. A mode with no type bits means a regular file.
fn special_type(mode: u32) -> FileType {
    if mode & libc::S_IFMT == 0 { FileType::RegularFile } else { FileType::from_raw_mode(mode) }
}

/// Whether the name has a file of this type that looks newly made.
fn is_new(directory: &HandleFile, name: &[u8], kind: FileType) -> Result<bool> {
    let status = look_up(directory, name)?.status;
    Ok(FileType::from_raw_mode(status.mode) == kind
        && (kind != FileType::RegularFile || status.size == 0))
}

impl Executor {
    /// Creates the name with `make`, unless a dead tender already has. If the name has appeared since that
    /// tender's attempt, `is_own` says whether the tender made the file or another program did.
    fn make_once(
        &self,
        job: &CallJob,
        name: &[u8],
        is_own: impl FnOnce() -> Result<bool>,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let present = mark(&job.on.file, name)?;
        if job.earlier_attempt() == Some(0) && present != 0 && is_own() == Ok(false) {
            return Err(Errno::EXIST);
        }
        self.once(job, present, true, make)
    }

    pub(super) fn make(&self, job: &CallJob, name: &[u8], making: NewFile) -> Result<FoundNode> {
        let directory = &job.on.file;
        // A link to a privileged file would keep it in the share after the host has removed its first name.
        if making == NewFile::Link && !self.allows_privilege && is_privileged(job.other()?, None)? {
            return Err(Errno::PERM);
        }
        let is_own = || match making {
            NewFile::Link => {
                Ok(identify(&look_up(&job.on, name)?.file)? == identify(job.other()?)?)
            }
            NewFile::Symlink(_) => {
                Ok(readlinkat(directory, name, Vec::new())?.as_bytes_with_nul() == job.bytes())
            }
            NewFile::Directory { .. } => is_new(&job.on, name, FileType::Directory),
            NewFile::Special { mode, .. } => is_new(&job.on, name, special_type(mode)),
        };
        self.make_once(job, name, is_own, || match making {
            NewFile::Directory { mode } => {
                mkdirat(directory, name, Mode::from_raw_mode(masked(job, mode)))
            }
            NewFile::Special { mode, device: (major, minor) } => {
                let permissions = Mode::from_raw_mode(masked(job, mode));
                mknodat(directory, name, special_type(mode), permissions, makedev(major, minor))
            }
            NewFile::Symlink(_) => {
                symlinkat(job.bytes().strip_suffix(&[0]).ok_or(Errno::INVAL)?, directory, name)
            }
            NewFile::Link => {
                linkat(CWD, path_of(job.other()?), directory, name, AtFlags::SYMLINK_FOLLOW)
            }
        })?;
        look_up(&job.on, name)
    }

    pub(super) fn create(
        &self,
        job: &CallJob,
        name: Option<&[u8]>,
        mode: u32,
        flags: u32,
    ) -> Result<Found> {
        let directory = &job.on.file;
        let access = open_flags(flags);
        let mode = masked(job, mode);
        let mut created = None;
        match name {
            Some(name) => self.make_once(
                job,
                name,
                || is_new(&job.on, name, FileType::RegularFile),
                || {
                    created = Some(open_beneath(
                        directory,
                        name,
                        access | OFlags::CREATE | OFlags::EXCL,
                        mode,
                    )?);
                    Ok(())
                },
            )?,
            None => {
                let unlinkable = OFlags::from_bits_retain(flags) & OFlags::EXCL;
                created = Some(open_beneath(
                    &self.redoable(job).on.file,
                    b".",
                    access | OFlags::TMPFILE | unlinkable,
                    mode,
                )?);
            }
        }
        match created {
            Some(file) => Ok(Found::Created(node(reopen(&file, OFlags::PATH)?, &job.on)?, file)),
            None => {
                let node = look_up(&job.on, name.unwrap_or_default())?;
                self.open_as_its_maker(&node, flags).map(|file| Found::Created(node, file))
            }
        }
    }

    pub(super) fn remove(&self, job: &CallJob, name: &[u8], is_directory: bool) -> Result<()> {
        let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.once(job, mark(&job.on.file, name)?, false, || unlinkat(&job.on.file, name, flags))
    }

    pub(super) fn rename(
        &self,
        job: &CallJob,
        name: &[u8],
        new_name: &[u8],
        flags: u32,
    ) -> Result<()> {
        let (from, to) = (&job.on.file, job.other()?);
        self.once(job, mark(from, name)?, false, || {
            renameat_with(from, name, to, new_name, RenameFlags::from_bits_retain(flags))
        })
    }

    /// Opens a file that a dead tender created. Whoever creates a file may write to it, whatever mode they
    /// give it, so the mode is relaxed for the open if need be. The claim on the directory keeps other calls
    /// from replacing the file meanwhile.
    fn open_as_its_maker(&self, node: &FoundNode, flags: u32) -> Result<Fd> {
        let path = path_of(&node.file);
        let mode = Mode::from_raw_mode(node.status.mode);
        match open_file(&node.file, flags) {
            Err(Errno::ACCESS)
                if node.status.size == 0 && !mode.intersects(Mode::SUID | Mode::SGID) =>
            {
                self.check_inside(&node.file)?;
                chmod(&path, mode | Mode::RUSR | Mode::WUSR)?;
                let opened = open_file(&node.file, flags);
                chmod(&path, mode).and(opened)
            }
            opened => opened,
        }
    }
}

pub fn list(directory: &HandleFile, from: u64, room: u32, with_nodes: bool) -> Result<Found> {
    seek(&directory.file, SeekFrom::Start(from))?;
    let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES as usize];
    // A listing with nodes holds fewer entries, so read less. Entries beyond what fits would be wasted, since
    // the next listing seeks back.
    let useful = if with_nodes { buffer.len() / 4 } else { buffer.len() };
    let mut entries = RawDir::new(&directory.file, &mut buffer[..useful]);
    let mut listing = Vec::new();
    let mut room = room.min(LISTING_BYTES);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        match room.checked_sub(Listed::cost(name.len(), with_nodes)) {
            Some(left) => room = left,
            // The tenant would take an empty listing for the end of the directory.
            None if listing.is_empty() => return Err(Errno::INVAL),
            None => break,
        }
        let kind = match entry.file_type() {
            FileType::Unknown => 0,
            known => (known.as_raw_mode() >> 12) as u8,
        };
        let node = (with_nodes && check_name(name).is_ok()).then(|| look_up(directory, name).ok());
        let listed = Listed {
            name: name.into(),
            inode: entry.ino(),
            kind,
            next: entry.next_entry_cookie(),
            node: None,
        };
        listing.push((listed, node.flatten()));
    }
    Ok(Found::Listing(listing))
}

pub fn read_link(link: &Fd, room: u32) -> Result<Found> {
    let target = readlinkat(link, "", Vec::new())?.into_bytes();
    if target.len() > room as usize { Err(Errno::NAMETOOLONG) } else { Ok(Found::Bytes(target)) }
}
