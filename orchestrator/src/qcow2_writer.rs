//! Writing a qcow2 file from a disk's data, which comes in the order of its offsets.
//!
//! Each cluster is appended as it comes, and each table after the clusters that it maps. The header is written last.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::pieces::{Output, is_zeros};

const CLUSTER_BITS: u32 = 16;
const CLUSTER_BYTES: u64 = 1 << CLUSTER_BITS;
const TABLE_ENTRIES: u64 = CLUSTER_BYTES / 8;
/// Counts have 2^4 bits.
const REFCOUNT_ORDER: u32 = 4;
const COUNTS_PER_BLOCK: u64 = CLUSTER_BYTES / 2;
const HEADER_BYTES: u32 = 104;
/// Set in an entry whose cluster has a count of one.
const COPIED: u64 = 1 << 63;

/// An empty file that becomes an image of version 3, with no backing file.
pub struct Qcow2Writer<'a> {
    file: &'a File,
    file_bytes: u64,
    l1: Vec<u64>,
    /// The table that maps `cluster`, and the bytes of that cluster so far.
    l2: Vec<u64>,
    cluster: u64,
    data: Vec<u8>,
}

fn table(entries: &[u64]) -> Vec<u8> {
    entries.iter().flat_map(|entry| entry.to_be_bytes()).collect()
}

impl<'a> Qcow2Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        let (l2, data) = (vec![0; TABLE_ENTRIES as usize], vec![0; CLUSTER_BYTES as usize]);
        Self { file, file_bytes: CLUSTER_BYTES, l1: Vec::new(), l2, cluster: 0, data }
    }

    /// Returns the offset of the new clusters.
    fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let offset = self.file_bytes;
        self.file_bytes += (bytes.len() as u64).next_multiple_of(CLUSTER_BYTES);
        self.file.write_all_at(bytes, offset).map(|()| offset)
    }

    /// Ends the present cluster, and its table unless that maps `next` too.
    fn move_to(&mut self, next: u64) -> io::Result<()> {
        if !is_zeros(&self.data) {
            let data = std::mem::replace(&mut self.data, vec![0; CLUSTER_BYTES as usize]);
            self.l2[(self.cluster % TABLE_ENTRIES) as usize] = self.append(&data)? | COPIED;
        }
        let index = self.cluster / TABLE_ENTRIES;
        if next / TABLE_ENTRIES != index && self.l2.iter().any(|&entry| entry != 0) {
            let offset = self.append(&table(&self.l2))?;
            self.l1.resize(index as usize, 0);
            self.l1.push(offset | COPIED);
            self.l2.fill(0);
        }
        self.cluster = next;
        Ok(())
    }

    /// Gives every cluster of the file a count of one. Returns the offset and the clusters of the counts' table.
    fn append_counts(&mut self) -> io::Result<(u64, u64)> {
        let used = self.file_bytes / CLUSTER_BYTES;
        let total = |blocks: u64| used + blocks + blocks.div_ceil(TABLE_ENTRIES);
        // The blocks and their table are counted too.
        let blocks = (1..).find(|&blocks| blocks * COUNTS_PER_BLOCK >= total(blocks)).unwrap_or(1);
        let mut offsets = Vec::new();
        for block in 0..blocks {
            let counts = COUNTS_PER_BLOCK.min(total(blocks) - block * COUNTS_PER_BLOCK);
            offsets.push(self.append(&1u16.to_be_bytes().repeat(counts as usize))?);
        }
        Ok((self.append(&table(&offsets))?, blocks.div_ceil(TABLE_ENTRIES)))
    }
}

impl Output for Qcow2Writer<'_> {
    fn write_at(&mut self, mut data: &[u8], mut offset: u64) -> io::Result<()> {
        while !data.is_empty() {
            if offset / CLUSTER_BYTES != self.cluster {
                self.move_to(offset / CLUSTER_BYTES)?;
            }
            let room = &mut self.data[(offset % CLUSTER_BYTES) as usize..];
            let (part, rest) = data.split_at(data.len().min(room.len()));
            room[..part.len()].copy_from_slice(part);
            (data, offset) = (rest, offset + part.len() as u64);
        }
        Ok(())
    }

    fn end(&mut self, disk_bytes: u64) -> io::Result<()> {
        self.move_to(u64::MAX)?;
        let l1_entries = disk_bytes.div_ceil(CLUSTER_BYTES * TABLE_ENTRIES);
        let l1_entries = u32::try_from(l1_entries).map_err(|_| io::ErrorKind::FileTooLarge)?;
        self.l1.resize(l1_entries as usize, 0);
        let l1_offset = self.append(&table(&self.l1))?;
        let (counts_offset, counts_clusters) = self.append_counts()?;
        let header: &[&[u8]] = &[
            b"QFI\xfb",
            &3u32.to_be_bytes(),
            // The name of a backing file.
            &[0; 12],
            &CLUSTER_BITS.to_be_bytes(),
            &disk_bytes.to_be_bytes(),
            // Encryption.
            &[0; 4],
            &l1_entries.to_be_bytes(),
            &l1_offset.to_be_bytes(),
            &counts_offset.to_be_bytes(),
            &(counts_clusters as u32).to_be_bytes(),
            // Snapshots, and the three sets of features.
            &[0; 36],
            &REFCOUNT_ORDER.to_be_bytes(),
            &HEADER_BYTES.to_be_bytes(),
        ];
        self.file.write_all_at(&header.concat(), 0)?;
        self.file.set_len(self.file_bytes)
    }
}
