//! Making a file that appears whole or not at all, and copying one without filling its holes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open, seek};
use rustix::io::Errno;

/// Makes a private file with no name in this directory, so that a death leaves nothing behind.
pub fn stage(dir: &Path) -> io::Result<File> {
    Ok(open(dir, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
}

/// A path by which this process can open the file again.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Gives a staged file its name, durably. It replaces nothing.
pub fn publish(file: &File, path: &Path) -> io::Result<()> {
    file.sync_all()?;
    linkat(CWD, path_of(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?;
    sync_name(path)
}

/// Makes a new name durable. It syncs three directories upwards, since the file's directory and the one
/// above that may be new too.
pub fn sync_name(path: &Path) -> io::Result<()> {
    let dirs = path.ancestors().skip(1).take(3);
    dirs.flat_map(File::open).try_for_each(|dir| dir.sync_all())
}

/// The first byte from here on that is not in a hole, or `u64::MAX`.
pub fn next_data(file: &File, offset: u64) -> io::Result<u64> {
    match seek(file, rustix::fs::SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(u64::MAX),
        // A block device has no holes.
        Err(Errno::INVAL) => Ok(offset),
        found => Ok(found?),
    }
}

/// Copies the data in a range to the same offsets of `to`, which must have a hole there.
pub fn copy_sparsely(mut from: &File, mut to: &File, mut range: Range<u64>) -> io::Result<()> {
    loop {
        range.start = next_data(from, range.start)?;
        if range.is_empty() {
            return Ok(());
        }
        let hole = seek(from, rustix::fs::SeekFrom::Hole(range.start)).unwrap_or(range.end);
        let end = hole.clamp(range.start + 1, range.end);
        from.seek(SeekFrom::Start(range.start))?;
        to.seek(SeekFrom::Start(range.start))?;
        io::copy(&mut from.take(end - range.start), &mut to)?;
        range.start = end;
    }
}
