//! A file that remembers what each sector may hold after a power loss.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use bulkhead_abi::HostError;

const SECTOR: usize = 512;
const MAX_BYTES: u64 = 64 << 20;

/// A file in memory, with the history that a power loss needs.
pub struct Medium {
    pub content: Vec<u8>,
    durable_len: usize,
    /// What each sector held before each of its writes since it was last durable.
    pasts: BTreeMap<usize, Vec<[u8; SECTOR]>>,
}

fn sectors(offset: u64, len: usize) -> Range<usize> {
    offset as usize / SECTOR..(offset as usize + len).div_ceil(SECTOR)
}

impl Medium {
    pub fn new(content: Vec<u8>) -> Self {
        Self { durable_len: content.len(), content, pasts: BTreeMap::new() }
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        let rest = self.content.get(offset as usize..).unwrap_or_default();
        let (inside, beyond) = bytes.split_at_mut(rest.len().min(bytes.len()));
        inside.copy_from_slice(&rest[..inside.len()]);
        beyond.fill(0);
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), HostError> {
        self.set_len((offset + bytes.len() as u64).max(self.content.len() as u64))?;
        self.remember(sectors(offset, bytes.len()));
        self.content[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    pub fn zero(&mut self, offset: u64, len: usize) {
        let inside = self.content.len().saturating_sub(offset as usize).min(len);
        let _ = (inside > 0).then(|| self.write(offset, &vec![0; inside]));
    }

    pub fn set_len(&mut self, len: u64) -> Result<(), HostError> {
        self.remember(len as usize / SECTOR..self.content.len().div_ceil(SECTOR));
        (len <= MAX_BYTES).then(|| self.content.resize(len as usize, 0)).ok_or(HostError::Failed)
    }

    fn remember(&mut self, sectors: Range<usize>) {
        for sector in sectors {
            let mut past = [0; SECTOR];
            self.read((sector * SECTOR) as u64, &mut past);
            self.pasts.entry(sector).or_default().push(past);
        }
    }

    /// Makes these bytes durable, and no others.
    pub fn commit(&mut self, offset: u64, len: usize) {
        sectors(offset, len).for_each(|sector| _ = self.pasts.remove(&sector));
        self.durable_len = self.durable_len.max(offset as usize + len);
    }

    pub fn flush(&mut self) {
        (self.durable_len, self.pasts) = (self.content.len(), BTreeMap::new());
    }

    /// Returns one possible content of the file after a power loss. Each sector loses its writes independently of the
    /// others. `choose(n)` must pick a number below `n`.
    pub fn after_power_loss(&self, mut choose: impl FnMut(usize) -> usize) -> Vec<u8> {
        let mut content = self.content.clone();
        content.resize([self.durable_len, self.content.len()][choose(2)], 0);
        for (sector, pasts) in &self.pasts {
            let past = pasts.get(choose(pasts.len() + 1)).into_iter().flatten();
            content.iter_mut().skip(sector * SECTOR).zip(past).for_each(|(to, from)| *to = *from);
        }
        content
    }
}
