//! Calls on a file's bytes.

use bulkhead_abi::fs::Durability;
use bulkhead_host::parcel::Fd;
use rustix::fs::{
    AtFlags, FallocateFlags, FileType, OFlags, SeekFrom, StatxFlags, copy_file_range, fallocate,
    fdatasync, fsync, statx, syncfs,
};
use rustix::io::{Errno, Result};

use super::attributes::examine;
use super::{Given, Job, Performer, reopen};
use crate::share::handles::Kind;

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
        let written = match job.doubt().filter(|&before| before < size) {
            Some(before) => match open(file, libc::O_RDONLY as u32) {
                Ok(readable) => buffers.found_in(readable, before)?,
                Err(_) => buffers.len().min(size - before),
            },
            None => 0,
        };
        if written == 0 {
            self.intend(job, size);
        }
        buffers.write(file, None, written)
    }

    /// The kernel tells each description of a failed writeback once. So a second one is opened
    /// first, which a successor can still ask if the answer dies with this tender.
    pub(super) fn sync(&self, job: &Job, durability: Durability) -> Result<()> {
        // The witness too answers only once.
        const UNASKED: u64 = 0;
        const ASKED: u64 = 1;
        let sync = |file: &Fd| match durability {
            Durability::Data => fdatasync(file),
            Durability::File => fsync(file),
            Durability::Filesystem => syncfs(file),
        };
        let access =
            if job.on.kind == Kind::WritableFile { libc::O_WRONLY } else { libc::O_RDONLY };
        let describe = || {
            open(&job.on.file, access as u32).or_else(|_| open(&job.on.file, libc::O_RDONLY as u32))
        };
        let witnessed = match (&job.given, job.doubt()) {
            (Given::Witness(witness), Some(UNASKED)) => {
                self.intend(job, ASKED);
                sync(witness)
            }
            (_, Some(_)) => Err(Errno::IO),
            (given, None) => {
                if let (Given::PlaceForWitness(place), Ok(witness)) = (given, describe()) {
                    let _ = self.shelves.put(*place, &witness);
                }
                self.intend(job, UNASKED);
                Ok(())
            }
        };
        witnessed.and(if job.on.kind == Kind::Node {
            sync(&describe()?)
        } else {
            sync(&job.on.file)
        })
    }
}
