//! The file through which the shares of one namespace divide its quota of storage.
//!
//! The daemon writes the limits, and each tender what its own share holds. So the limits change
//! without a restart, and hold for all of the shares together while no daemon runs. The file is not
//! mapped, since a store to a mapping on a full filesystem would kill the tender.
//!
//! Backends of different releases use one file, so its layout never changes.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const HEADER_BYTES: usize = size_of::<U64>();
/// The most records that are read, which is more than a namespace can have shares.
const MAX_RECORDS: usize = 1 << 14;
const FIRST_READ_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct QuotaRecord {
    /// Zero in a free record.
    id: U64,
    /// Zero for a share without a size.
    size: U64,
    held: U64,
}

const _: () = assert!(size_of::<QuotaRecord>() == 24, "running backends read this layout");

/// What the daemon knows of a share.
#[derive(Debug, Clone, Copy)]
pub struct ShareQuota {
    /// Identifies the share in the file. Never zero.
    pub id: u64,
    pub size: Option<u64>,
    /// The bytes that the share last reported. Used only to initialize a new record.
    pub held: u64,
}

/// The file's content at one moment.
#[derive(Debug, Default)]
pub struct Quotas {
    /// The bytes that the shares may hold together. The file stores the bitwise complement, so that a file of
    /// zeros sets no limit.
    total: Option<u64>,
    records: Vec<QuotaRecord>,
}

impl Quotas {
    pub fn read(file: &File) -> io::Result<Self> {
        let mut bytes = vec![0; FIRST_READ_BYTES];
        let mut len = file.read_at(&mut bytes, 0)?;
        while len == bytes.len() && len < record_offset(MAX_RECORDS) as usize {
            bytes.resize(4 * len, 0);
            len = file.read_at(&mut bytes, 0)?;
        }
        let Ok((header, rest)) = U64::read_from_prefix(&bytes[..len]) else {
            return Ok(Self::default());
        };
        let records =
            rest.chunks_exact(size_of::<QuotaRecord>()).flat_map(QuotaRecord::read_from_bytes);
        Ok(Self { total: (header != 0).then(|| !header.get()), records: records.collect() })
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.records.iter().position(|record| record.id == id)
    }

    /// How many shares have a record.
    pub fn shares(&self) -> usize {
        self.records.iter().filter(|record| record.id != 0).count()
    }

    /// The bytes that a share's tender last reported. None if the share has no record.
    pub fn held(&self, id: u64) -> Option<u64> {
        self.position(id).map(|index| self.records[index].held.get())
    }

    /// The most that a share may hold: its size, or else what the other shares leave of the total.
    pub fn limit(&self, id: u64) -> Option<u64> {
        let size = self.position(id).map_or(0, |index| self.records[index].size.get());
        if size > 0 {
            return Some(size);
        }
        let others = self.records.iter().filter(|record| record.id != 0 && record.id != id);
        let taken = others.map(|record| record.size.get().max(record.held.get()));
        Some(taken.fold(self.total?, u64::saturating_sub))
    }

    /// Whether the namespace has a quota, so that what one share holds can limit another.
    pub(super) fn has_total(&self) -> bool {
        self.total.is_some()
    }

    /// For a tender: tells the other tenders and the daemon what its share holds.
    pub(super) fn write_held(&self, file: &File, id: u64, held: u64) -> io::Result<()> {
        let Some(index) = self.position(id) else { return Ok(()) };
        let offset = record_offset(index) + offset_of!(QuotaRecord, held) as u64;
        file.write_all_at(U64::new(held).as_bytes(), offset)
    }

    /// For the daemon: sets the total and the shares' sizes. It writes only what differs, and never a field
    /// that a tender writes.
    pub fn write_limits(
        mut self,
        file: &File,
        total: Option<u64>,
        shares: &[ShareQuota],
    ) -> io::Result<()> {
        for (index, record) in self.records.iter_mut().enumerate() {
            if record.id != 0 && shares.iter().all(|share| record.id != share.id) {
                *record = QuotaRecord::default();
                file.write_all_at(record.as_bytes(), record_offset(index))?;
            }
        }
        for share in shares {
            let size = U64::new(share.size.unwrap_or(0));
            match self.position(share.id) {
                Some(index) if self.records[index].size == size => {}
                Some(index) => {
                    let offset = record_offset(index) + offset_of!(QuotaRecord, size) as u64;
                    file.write_all_at(size.as_bytes(), offset)?
                }
                None => {
                    let index = self.position(0).unwrap_or(self.records.len());
                    self.records.resize(self.records.len().max(index + 1), QuotaRecord::default());
                    self.records[index] =
                        QuotaRecord { id: share.id.into(), size, held: share.held.into() };
                    file.write_all_at(self.records[index].as_bytes(), record_offset(index))?
                }
            }
        }
        if total != self.total {
            file.write_all_at(U64::new(total.map_or(0, |total| !total)).as_bytes(), 0)?;
        }
        Ok(())
    }
}

fn record_offset(index: usize) -> u64 {
    (HEADER_BYTES + index * size_of::<QuotaRecord>()) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_without_a_size_gets_what_the_others_leave() {
        let file = tempfile::tempfile().unwrap();
        let read = || Quotas::read(&file).unwrap();
        let share = |id, size| ShareQuota { id, size, held: 0 };
        // More than the first read takes.
        let mut shares: Vec<_> = (10..100).map(|id| share(id, None)).collect();
        shares.extend([share(1, Some(30)), share(2, None), share(3, None)]);
        read().write_limits(&file, Some(100), &shares).unwrap();
        read().write_held(&file, 2, 25).unwrap();
        assert_eq!([1, 2, 3].map(|id| read().limit(id)), [30, 70, 45].map(Some));

        read().write_held(&file, 1, 40).unwrap();
        assert_eq!(read().limit(3), Some(35));
        read().write_limits(&file, Some(0), &[share(2, None), share(4, None)]).unwrap();
        assert_eq!([1, 2, 4].map(|id| read().held(id)), [None, Some(25), Some(0)]);
        assert_eq!(read().limit(2), Some(0));
        read().write_limits(&file, None, &[share(2, None)]).unwrap();
        assert_eq!(read().limit(2), None);
    }
}
