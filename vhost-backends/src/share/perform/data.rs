//! Calls on a file's bytes.

use bulkhead_host::parcel::Fd;
use rustix::fs::{
    AtFlags, FallocateFlags, FileType, OFlags, SeekFrom, StatxFlags, copy_file_range, fallocate,
    fcntl_getfl, fsync, statx,
};
use rustix::io::{Errno, Result};

use super::attributes::examine;
use super::{Job, Performer, reopen};

/// Not `O_APPEND`: a mapped page may be written back through any open file.
pub fn open_flags(asked: u32) -> OFlags {
    OFlags::from_bits_retain(asked) & (OFlags::ACCMODE | OFlags::SYNC)
}

/// Opening anything but a regular file or a directory would reach a driver or a process of the host.
pub fn open(node: &Fd, flags: u32) -> Result<Fd> {
    let mode =
        statx(node, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?.stx_mode;
    match FileType::from_raw_mode(mode.into()) {
        FileType::RegularFile | FileType::Directory => reopen(
            node,
            open_flags(flags)
                | OFlags::from_bits_retain(flags) & (OFlags::DIRECTORY | OFlags::NONBLOCK),
        ),
        _ => Err(Errno::INVAL),
    }
}

/// Modes that move a file's bytes could not be done twice, and Linux sends none.
pub fn allocate(job: &Job, mode: u32, offset: u64, len: u64) -> Result<()> {
    let (mode, known) = (
        FallocateFlags::from_bits_retain(mode),
        FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE,
    );
    if known.contains(mode) {
        fallocate(&job.on.file, mode, offset, len)
    } else {
        Err(Errno::OPNOTSUPP)
    }
}

pub fn seek(file: &Fd, from: u64, to_hole: bool) -> Result<u64> {
    rustix::fs::seek(file, if to_hole { SeekFrom::Hole(from) } else { SeekFrom::Data(from) })
}

pub fn copy(job: &Job, mut from: u64, mut to: u64, len: u64) -> Result<u64> {
    copy_file_range(&job.on.file, Some(&mut from), job.other()?, Some(&mut to), len as usize)
        .map(|copied| copied as u64)
}

impl Performer {
    /// In doubt, it adds what is missing where the file ended then. It overwrites nothing.
    pub(super) fn append(&self, job: &Job) -> Result<u64> {
        let (file, buffers) = (&job.on.file, job.buffers()?);
        let size = examine(file)?.1.size;
        let began_at = job.doubt().filter(|&before| before < size);
        let written = match began_at {
            Some(before) => match open(file, libc::O_RDONLY as u32) {
                Ok(readable) => buffers.found_in(readable, before)?,
                Err(_) => buffers.len().min(size - before),
            },
            None => 0,
        };
        if written == 0 {
            self.intend(job, size);
        }
        if written == 0 || !fcntl_getfl(file)?.intersects(OFlags::SYNC) {
            return buffers.write(file, None, written);
        }
        // The bytes that were found may be only in the cache. If they are all there, the dead tender
        // may also have heard that they were lost, and only writing them again makes them durable.
        match written == buffers.len() {
            true => buffers.write(file, began_at, 0),
            false => {
                buffers.write(file, None, written).and_then(|count| fsync(file).and(Ok(count)))
            }
        }
    }
}
