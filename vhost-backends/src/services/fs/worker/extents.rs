//! How much of a range of a file has no blocks yet, and so would take room if it were written.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, FromZeros};

const EXTENTS_PER_CALL: usize = 32;
pub const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b;

/// `struct fiemap_extent` of `linux/fiemap.h`.
#[derive(FromBytes)]
#[repr(C)]
struct Extent {
    offset: u64,
    _physical: u64,
    len: u64,
    _rest: [u64; 4],
}

/// `struct fiemap`, and the room for its extents.
#[derive(FromBytes)]
#[repr(C)]
struct ExtentMap {
    offset: u64,
    len: u64,
    _flags: u32,
    found: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; EXTENTS_PER_CALL],
}

/// The bytes of the range that have no blocks. When in doubt, the result is too high.
pub fn unallocated_bytes(file: impl AsFd, range: Range<u64>) -> u64 {
    // Try `FIEMAP` first. Seeking works on every filesystem, but mistakes blocks that `fallocate` reserved for
    // a hole.
    let allocated =
        mapped_bytes(&file, range.clone()).or_else(|_| data_bytes(&file, range.clone()));
    (range.end - range.start).saturating_sub(allocated.unwrap_or(0))
}

fn mapped_bytes(file: impl AsFd, Range { mut start, end }: Range<u64>) -> Result<u64> {
    let mut mapped = 0;
    while start < end {
        let mut map = ExtentMap::new_zeroed();
        (map.offset, map.len, map.room) = (start, end - start, EXTENTS_PER_CALL as u32);
        // SAFETY: the kernel writes the header and at most `room` extents, which the map has.
        if unsafe { libc::ioctl(file.as_fd().as_raw_fd(), FS_IOC_FIEMAP, &raw mut map) } != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let before = start;
        for extent in map.extents.iter().take(map.found as usize) {
            let until = extent.offset.saturating_add(extent.len).clamp(start, end);
            mapped += until.saturating_sub(extent.offset.max(start));
            start = until;
        }
        if start == before {
            break;
        }
    }
    Ok(mapped)
}

fn data_bytes(file: impl AsFd, Range { mut start, end }: Range<u64>) -> Result<u64> {
    let mut data = 0;
    while start < end {
        let from = match seek(&file, SeekFrom::Data(start)) {
            Ok(from) if from < end => from,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(errno) => return Err(errno),
        };
        // A file's last block is allocated as a whole.
        start = seek(&file, SeekFrom::Hole(from))?.max(from + 1).next_multiple_of(4096).min(end);
        data += start - from;
    }
    Ok(data)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{FallocateFlags, fallocate};

    use super::*;

    const MEBIBYTE: u64 = 1 << 20;

    #[test]
    fn holes_take_room_and_data_and_reserved_blocks_do_not() {
        let file = tempfile::tempfile_in("/var/tmp").unwrap();
        let pieces = 2 * EXTENTS_PER_CALL as u64 + 1;
        file.set_len(100 * MEBIBYTE).unwrap();
        (0..pieces).for_each(|index| file.write_all_at(&[1; 4096], index * MEBIBYTE).unwrap());
        assert_eq!(data_bytes(&file, 0..100 * MEBIBYTE), Ok(pieces * 4096));
        assert_eq!(unallocated_bytes(&file, 0..100 * MEBIBYTE), 100 * MEBIBYTE - pieces * 4096);
        assert_eq!(unallocated_bytes(&file, MEBIBYTE..MEBIBYTE + 4096), 0);

        fallocate(&file, FallocateFlags::empty(), 80 * MEBIBYTE, MEBIBYTE).unwrap();
        // Not every filesystem maps its extents.
        if let Ok(mapped) = mapped_bytes(&file, 79 * MEBIBYTE..82 * MEBIBYTE) {
            assert_eq!(mapped, MEBIBYTE);
        }
    }
}
