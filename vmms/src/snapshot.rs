//! The memory of an image that has booted and has seen no tenant: sparse, checksummed, immutable.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, PAGE_BYTES};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::layout::Layout;

/// The memory from which every generation of an image starts.
pub struct Snapshot {
    pub(crate) layout: Layout,
    pub(crate) memory: Fd,
    checksum: u32,
}

impl Snapshot {
    pub(crate) fn take(layout: Layout, booted: &File) -> io::Result<Self> {
        let memory = memory::anonymous_file("bulkhead-snapshot", layout.memory_bytes)?;
        let checksum =
            for_each_used_page(booted, |offset, page| memory.write_all_at(page, offset))?;
        memory::make_immutable(&memory)?;
        Ok(Self { layout, memory, checksum })
    }

    pub fn bytes(&self) -> u64 {
        rustix::fs::fstat(&self.memory).map_or(0, |stat| stat.st_blocks as u64 * 512)
    }

    pub(crate) fn is_intact(&self) -> io::Result<bool> {
        Ok(for_each_used_page(&self.memory, |_, _| Ok(()))? == self.checksum)
    }
}

/// Visits the pages that are not all zeros, and returns a checksum of their places and contents.
pub(crate) fn for_each_used_page(
    file: &File,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<u32> {
    let mut checksum = crc32fast::Hasher::new();
    let mut offset = 0;
    let mut pages = vec![0; 16 * PAGE_BYTES];
    loop {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(checksum.finalize()),
            next => next?,
        };
        let end = seek(file, SeekFrom::Hole(offset))?;
        while offset < end {
            let len = pages.len().min((end - offset) as usize);
            file.read_exact_at(&mut pages[..len], offset)?;
            for page in pages[..len].chunks(PAGE_BYTES) {
                if page != [0; PAGE_BYTES] {
                    checksum.update(&offset.to_le_bytes());
                    checksum.update(page);
                    visit(offset, page)?;
                }
                offset += page.len() as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_sparse_immutable_and_checked() {
        let layout = Layout { base: 0, regions: Vec::new(), memory_bytes: 1 << 20, entry: 0 };
        let booted = memory::anonymous_file("test", 1 << 20).unwrap();
        booted.write_all_at(&[0; 1 << 16], 0).unwrap();
        booted.write_all_at(b"state", 9000).unwrap();
        let snapshot = Snapshot::take(layout, &booted).unwrap();
        assert_eq!(rustix::fs::fstat(&snapshot.memory).unwrap().st_blocks, 8);
        assert!(snapshot.memory.write_all_at(b"x", 9000).is_err());
        assert!(snapshot.is_intact().unwrap());

        booted.write_all_at(b"x", 9000).unwrap();
        assert!(!Snapshot { memory: booted, ..snapshot }.is_intact().unwrap());
    }
}
