//! The guest's checksummed write-and-verify load on one slice of a disk.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

pub const BLOCK_BYTES: usize = 4096;
const MAX_RUN: usize = 16;

/// The counts of a disk load or a file load.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    pub requests: u64,
    pub blocks_verified: u64,
    pub errors: u64,
    pub mismatches: u64,
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self {
            requests: a.requests + b.requests,
            blocks_verified: a.blocks_verified + b.blocks_verified,
            errors: a.errors + b.errors,
            mismatches: a.mismatches + b.mismatches,
        })
    }
}

#[repr(align(4096))]
struct Buffer([u8; MAX_RUN * BLOCK_BYTES]);

/// One thread's load on its own range of blocks.
pub struct DiskLoad<'a> {
    disk: &'a File,
    first_block: usize,
    /// The checksum of what was last written to each block.
    checksums: Vec<Option<u32>>,
    random: fastrand::Rng,
    buffer: Box<Buffer>,
    pub tally: Tally,
}

impl<'a> DiskLoad<'a> {
    pub fn new(disk: &'a File, blocks: Range<usize>) -> Self {
        let buffer = Box::new(Buffer([0; MAX_RUN * BLOCK_BYTES]));
        let (checksums, random) = (vec![None; blocks.len()], fastrand::Rng::new());
        Self { disk, first_block: blocks.start, checksums, random, buffer, tally: Tally::default() }
    }

    pub fn step(&mut self) {
        let start = self.random.usize(..self.checksums.len());
        let len = if self.random.u8(..8) == 0 { self.random.usize(1..=MAX_RUN) } else { 1 };
        let run = start..self.checksums.len().min(start + len);
        match self.random.u8(..100) {
            0 => _ = self.count(self.disk.sync_data().is_ok()),
            1..50 => self.write(run),
            _ => self.verify(run),
        }
    }

    pub fn verify_all(&mut self) {
        for start in (0..self.checksums.len()).step_by(MAX_RUN) {
            self.verify(start..self.checksums.len().min(start + MAX_RUN));
        }
    }

    fn write(&mut self, run: Range<usize>) {
        let offset = self.offset(&run);
        let bytes = &mut self.buffer.0[..run.len() * BLOCK_BYTES];
        self.random.fill(bytes);
        let written = self.disk.write_all_at(bytes, offset).is_ok();
        for (checksum, block) in self.checksums[run].iter_mut().zip(bytes.chunks(BLOCK_BYTES)) {
            *checksum = written.then(|| crc32fast::hash(block));
        }
        self.count(written);
    }

    fn verify(&mut self, run: Range<usize>) {
        let offset = self.offset(&run);
        let read =
            self.disk.read_exact_at(&mut self.buffer.0[..run.len() * BLOCK_BYTES], offset).is_ok();
        if self.count(read) {
            for (checksum, block) in
                self.checksums[run].iter().zip(self.buffer.0.chunks(BLOCK_BYTES))
            {
                self.tally.blocks_verified += u64::from(checksum.is_some());
                self.tally.mismatches +=
                    u64::from(checksum.is_some_and(|checksum| checksum != crc32fast::hash(block)));
            }
        }
    }

    fn offset(&self, run: &Range<usize>) -> u64 {
        ((self.first_block + run.start) * BLOCK_BYTES) as u64
    }

    fn count(&mut self, succeeded: bool) -> bool {
        self.tally.requests += 1;
        self.tally.errors += u64::from(!succeeded);
        succeeded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_write_and_a_failed_read_are_both_counted() {
        let disk = tempfile::tempfile().unwrap();
        let mut load = DiskLoad::new(&disk, 0..8);
        load.write(0..8);
        load.verify_all();
        assert_eq!(
            (load.tally.blocks_verified, load.tally.mismatches, load.tally.errors),
            (8, 0, 0)
        );
        disk.write_all_at(&[0; 512], 5000).unwrap();
        load.verify_all();
        disk.set_len(0).unwrap();
        load.verify_all();
        assert_eq!((load.tally.mismatches, load.tally.errors), (1, 1));
    }
}
