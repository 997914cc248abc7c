//! Calls on a file's bytes.

use bulkhead_host::ipc::Fd;
use rustix::fs::{
    AtFlags, FallocateFlags, FileType, OFlags, SeekFrom, StatxFlags, copy_file_range, fallocate,
    statx,
};
use rustix::io::{Errno, Result};

use super::{CallJob, reopen};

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
pub fn allocate(job: &CallJob, mode: u32, offset: u64, len: u64) -> Result<()> {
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

pub fn copy(job: &CallJob, mut from: u64, mut to: u64, len: u64) -> Result<u64> {
    copy_file_range(&job.on.file, Some(&mut from), job.other()?, Some(&mut to), len as usize)
        .map(|copied| copied as u64)
}
