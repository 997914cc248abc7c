//! Calls on a file's bytes.

use bulkhead_host::ipc::Fd;
use rustix::fs::{FallocateFlags, SeekFrom, copy_file_range, fallocate};
use rustix::io::{Errno, Result};

use super::job::CallJob;

/// Calls `fallocate`. It refuses the modes that shift a file's bytes: a replay could not repeat them safely,
/// and a Linux tenant sends none.
pub fn allocate(job: &CallJob, mode: u32, offset: u64, len: u64) -> Result<()> {
    let mode = FallocateFlags::from_bits_retain(mode);
    let known = FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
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
