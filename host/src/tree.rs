//! Walking a directory tree that a tenant has made, without crossing a mount or following a link.
//!
//! A tree may be deeper than any stack or limit of descriptors, so the walk keeps only the
//! directory that it is in, and goes back up through `..`.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, Statx, StatxFlags, openat2, statx,
};
use rustix::io::Errno;

const LISTING_BYTES: usize = 32 << 10;

/// A name in the tree.
pub struct TreeEntry<'a> {
    pub parent: BorrowedFd<'a>,
    pub name: &'a CStr,
    above: &'a [Level],
}

impl TreeEntry<'_> {
    /// The path from the directory that the walk was given.
    pub fn path(&self) -> PathBuf {
        let names = self.above.iter().map(|level| &*level.name).chain([self.name]);
        names.map(|name| OsStr::from_bytes(name.to_bytes())).collect()
    }
}

/// What a [`walk`] calls for each name.
pub trait Visitor {
    /// Sees a file through an `O_PATH` descriptor. For a directory, returns whether to enter it.
    fn visit(&mut self, entry: &TreeEntry, file: BorrowedFd, status: &Statx) -> io::Result<bool>;

    /// Sees a name on which something is mounted, even a part of the same filesystem.
    fn visit_mount(&mut self, _: &TreeEntry) {}

    /// Sees a directory again, after all that is in it, or at once if it may not be listed.
    fn leave(&mut self, _: &TreeEntry) -> io::Result<()> {
        Ok(())
    }
}

/// A directory that the walk is in or beneath.
struct Level {
    name: CString,
    identity: (u32, u32, u64),
    /// The names that may be directories, and have yet to be visited.
    unvisited: Vec<CString>,
}

/// Visits `name` in `top`, and all that is beneath it.
pub fn walk(top: BorrowedFd, name: &CStr, visitor: &mut impl Visitor) -> io::Result<()> {
    let mut levels = Vec::new();
    let Some(mut current) = enter(top, name.into(), &mut levels, visitor)? else { return Ok(()) };
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.unvisited.pop() {
            if let Some(child) = enter(current.as_fd(), name, &mut levels, visitor)? {
                current = child;
            }
            continue;
        }
        let name = std::mem::take(&mut level.name);
        levels.pop();
        let Some(parent) = levels.last() else {
            return visitor.leave(&TreeEntry { parent: top, name: &name, above: &[] });
        };
        current = open(&current, c"..", OFlags::PATH)?;
        if identity(&examine(&current)?) != parent.identity {
            return Err(io::Error::other("a directory was moved during the walk"));
        }
        visitor.leave(&TreeEntry { parent: current.as_fd(), name: &name, above: &levels })?;
    }
    Ok(())
}

/// Visits a name. If it is a directory to enter, also visits its files, adds its level and returns it.
fn enter(
    parent: BorrowedFd,
    name: CString,
    levels: &mut Vec<Level>,
    visitor: &mut impl Visitor,
) -> io::Result<Option<OwnedFd>> {
    let entry = TreeEntry { parent, name: &name, above: levels };
    let Some((file, status)) = visit(&entry, visitor)? else { return Ok(None) };
    let directory = match open(&file, c".", OFlags::RDONLY | OFlags::DIRECTORY) {
        Err(Errno::ACCESS) => return visitor.leave(&entry).map(|()| None),
        opened => opened?,
    };
    levels.push(Level { name, identity: identity(&status), unvisited: Vec::new() });

    let mut buffer = Vec::with_capacity(LISTING_BYTES);
    let mut listing = RawDir::new(&directory, buffer.spare_capacity_mut());
    let mut unvisited = Vec::new();
    while let Some(listed) = listing.next().transpose()? {
        let name = listed.file_name();
        match listed.file_type() {
            _ if name == c"." || name == c".." => {}
            FileType::Directory | FileType::Unknown => unvisited.push(name.into()),
            _ => _ = visit(&TreeEntry { parent: directory.as_fd(), name, above: levels }, visitor)?,
        }
    }
    levels.last_mut().expect("a level was just added").unvisited = unvisited;
    Ok(Some(directory))
}

/// Shows one name to the visitor. Returns the file if it is a directory to enter.
fn visit(entry: &TreeEntry, visitor: &mut impl Visitor) -> io::Result<Option<(OwnedFd, Statx)>> {
    let file = match open(entry.parent, entry.name, OFlags::PATH) {
        Err(Errno::NOENT) => return Ok(None),
        Err(Errno::XDEV) => {
            visitor.visit_mount(entry);
            return Ok(None);
        }
        opened => opened?,
    };
    let status = examine(&file)?;
    let is_directory = FileType::from_raw_mode(status.stx_mode.into()).is_dir();
    let enters = visitor.visit(entry, file.as_fd(), &status)? && is_directory;
    Ok(enters.then_some((file, status)))
}

fn open(parent: impl AsFd, name: &CStr, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(parent, name, flags, Mode::empty(), ResolveFlags::NO_XDEV)
}

fn examine(file: impl AsFd) -> Result<Statx, Errno> {
    statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
}

fn identity(status: &Statx) -> (u32, u32, u64) {
    (status.stx_dev_major, status.stx_dev_minor, status.stx_ino)
}
