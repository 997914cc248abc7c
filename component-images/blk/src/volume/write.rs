//! Changing the first layer.
//!
//! A table's entry is written to the file, or to its log, before its request completes, so no completed write is recorded only in the
//! component.
//!
//! A power loss may lose any unflushed write. So a table points to a new cluster only once the cluster durably holds
//! the tenant's old bytes or the new ones. A fresh cluster is durably zeros, so where it replaces zeros it can be
//! linked without a wait. Any other waits in the log for the next flush. Without a log, it is written durably.
//!
//! An *own* cluster is one that no snapshot shares. It is never unlinked, so a call on it needs no lock. With
//! extended L2 entries the same holds for each of its subclusters, once that is allocated.

use alloc::boxed::Box;
use core::ops::Range;

use bulkhead_abi::blk::{Format, Op};
use bulkhead_abi::{Call, HostError};

use super::Volume;
use crate::error::{Error, Result};
use crate::host::BUFFER_BYTES;
use crate::locks::Lockable;
use crate::luks::Way;
use crate::qcow2::{
    OFFSET, OWN, Place, cluster_bytes, l1_place, l2_entry_bytes, l2_place, subcluster_bytes,
};
use crate::raw::MUST_READ_AS_ZEROS;

/// New bytes within one cluster.
#[derive(Clone, Copy)]
struct Change {
    offset: u64,
    len: usize,
    /// The offset of the new bytes in the request, or `None` if the new bytes are zeros.
    start: Option<usize>,
}

impl Volume {
    pub(super) async fn write(&self, call: Call) -> Result<Option<Call>> {
        let total = call.len as usize;
        let mut done = 0;
        while done < total {
            let offset = call.offset + done as u64;
            let start = call.start as usize + done;
            done += match self.place(0, offset, total - done).await? {
                (Place::Data { offset, is_own: true }, len) if self.is_encrypted(0) => {
                    self.write_encrypted(offset, start, len.min(BUFFER_BYTES)).await?
                }
                (Place::Data { offset, is_own: true }, len) if done + len == total => {
                    return Ok(Some(Call { offset, start: start as u32, len: len as u32, ..call }));
                }
                (Place::Data { offset, is_own: true }, len) => {
                    self.host.call(Op::Write, 0, offset, start, len).await.map(|()| len)?
                }
                (_, len) => {
                    Box::pin(self.own_cluster(self.change(offset, len, Some(start)))).await?
                }
            };
        }
        Ok(None)
    }

    async fn write_encrypted(&self, offset: u64, start: usize, len: usize) -> Result<usize> {
        let buffer = self.host.buffer().await?;
        self.host.call(Op::CopyToScratch, 0, buffer.at() as u64, start, len).await?;
        self.apply_cipher(0, Way::Encrypt, offset, buffer.at(), len);
        Ok(self.host.call(Op::WriteFromScratch, 0, offset, buffer.at(), len).await.map(|()| len)?)
    }

    /// Serves a discard or a write of zeros. A cluster that no snapshot shares stays linked, even when the host gets
    /// its space back.
    pub(super) async fn erase(&self, op: Op, call: Call) -> Result<()> {
        // Only unencrypted qcow2 offers discard and write-zeroes. Under encryption a hole would not read as zeros, and
        // would reveal which parts of the disk are in use.
        if self.is_encrypted(0) || self.top().format != Format::Qcow2 as u8 {
            return Err(HostError::Unsupported.into());
        }
        let is_advice = op == Op::Punch && call.start != MUST_READ_AS_ZEROS;
        let total = call.len as usize;
        let mut done = 0;
        while done < total {
            let offset = call.offset + done as u64;
            done += match self.find(0, offset, total - done).await? {
                (_, Place::Zeros, len) => self.host.heartbeat().await.map(|()| len)?,
                (0, Place::Data { offset, is_own: true }, len) => {
                    self.erase_own(op, is_advice, offset, len).await.map(|()| len)?
                }
                _ => {
                    let change = self.change(offset, total - done, None);
                    Box::pin(self.erase_foreign(change, is_advice)).await?
                }
            };
        }
        Ok(())
    }

    async fn erase_own(&self, first: Op, is_advice: bool, offset: u64, len: usize) -> Result<()> {
        for op in [Op::Punch, Op::Zero, Op::Fill].into_iter().skip_while(|&op| op != first) {
            match self.host.call(op, 0, offset, 0, len).await {
                Err(HostError::Unsupported) if is_advice => return Ok(()),
                Err(HostError::Unsupported) => {}
                done => return Ok(done?),
            }
        }
        Err(HostError::Failed.into())
    }

    /// Erases bytes that are not in an own cluster. Returns how many bytes it has dealt with.
    async fn erase_foreign(&self, change: Change, is_advice: bool) -> Result<usize> {
        let top = self.top();
        let skip = change.offset as usize % cluster_bytes(top);
        let guard = self.host.lock(Lockable::Cluster(change.offset - skip as u64)).await?;
        // `unit` is the least that an entry can mark as zeros.
        let (unit, len) = match self.place(0, change.offset, change.len).await? {
            (Place::Data { is_own: true, .. }, _) => return Ok(0),
            (Place::Compressed { .. }, len) => (cluster_bytes(top), len),
            (_, len) => (subcluster_bytes(top), len),
        };
        if top.version == 2 || !skip.is_multiple_of(unit) || len < unit {
            drop(guard);
            let change = Change { len: len.min(unit - skip % unit), ..change };
            if !is_advice {
                return self.own_cluster(change).await;
            }
            self.host.heartbeat().await?;
            return Ok(change.len);
        }
        let len = len - len % unit;
        let place = self.own_table(change.offset).await?;
        let _claim = self.host.claim().await?;
        let new = self.tables.mapping(top, place).await?.with_zeros(top, skip..skip + len);
        self.tables.set(top, place, new.entry, new.bitmap(top)).await.map(|()| len)
    }

    /// The part of a change that lies in its first cluster.
    fn change(&self, offset: u64, len: usize, start: Option<usize>) -> Change {
        let bytes = cluster_bytes(self.top());
        Change { offset, len: len.min(bytes - offset as usize % bytes), start }
    }

    /// Gives the first layer its own copy of the byte at `offset`, and changes nothing that a tenant sees.
    pub(super) async fn copy_up(&self, offset: u64) -> Result<()> {
        self.own_cluster(Change { offset, len: 0, start: None }).await.map(drop)
    }

    /// Gives the first layer its own copy of the cluster, or the subclusters, that a change begins in. Returns how many
    /// bytes of the change were written along with the copy.
    async fn own_cluster(&self, change: Change) -> Result<usize> {
        let top = self.top();
        let bytes = cluster_bytes(top);
        let skip = change.offset as usize % bytes;
        let first = change.offset - skip as u64;
        let _guard = self.host.lock(Lockable::Cluster(first)).await?;
        let change = match self.place(0, change.offset, change.len.max(1)).await? {
            (Place::Data { is_own: true, .. }, _) => return Ok(0),
            (_, len) => Change { len: len.min(change.len), ..change },
        };
        let unit = subcluster_bytes(top);
        let touched = skip - skip % unit..(skip + change.len.max(1)).next_multiple_of(unit);
        let place = self.own_table(first).await?;
        let old = self.tables.mapping(top, place).await?;
        if top.has_subclusters != 0 && old.is_own() {
            // An unallocated subcluster may hold anything in the file, so it is filled even if it reads as zeros.
            self.fill_part(Op::WriteDurably, first, old.entry & OFFSET, touched.clone(), change)
                .await?;
            let bitmap = old.with_data(top, touched).bitmap(top);
            return self.tables.set(top, place, old.entry, bitmap).await.map(|()| change.len);
        }
        let is_blank = !self.is_encrypted(0) && self.is_blank(first, bytes).await?;
        if !is_blank && self.tables.log.is_full() {
            // If this fails, the log stays full and the cluster is written durably.
            let _ = self.tables.commit(top).await;
        }
        let claim = self.allocator.claim(&self.tables, place).await?;
        let must_fill = !is_blank || !claim.is_zeros;
        // Allocate the whole cluster where that costs nothing, or where the old one has data that must move.
        let part = if must_fill && old.allocated == 0 { touched } else { 0..bytes };
        if must_fill && let Some(record) = self.tables.log.reserve() {
            self.fill_part(Op::WriteFromScratch, first, claim.offset, part, change).await?;
            return self
                .allocator
                .link_pending(&self.tables, claim, record)
                .await
                .map(|()| change.len);
        }
        if must_fill {
            self.fill_part(Op::WriteDurably, first, claim.offset, part.clone(), change).await?;
        }
        self.allocator.link(&self.tables, claim, old.with_data(top, part).bitmap(top)).await?;
        Ok(if must_fill { change.len } else { 0 })
    }

    /// Fills a part of the file's cluster at `to`, from the volume's cluster at `from`, one buffer at a time.
    async fn fill_part(
        &self,
        write: Op,
        from: u64,
        to: u64,
        part: Range<usize>,
        change: Change,
    ) -> Result<()> {
        for done in part.clone().step_by(BUFFER_BYTES) {
            let len = BUFFER_BYTES.min(part.end - done);
            self.fill(write, from + done as u64, to + done as u64, len, change).await?;
        }
        Ok(())
    }

    async fn is_blank(&self, mut offset: u64, mut len: usize) -> Result<bool> {
        while len > 0 {
            let (_, Place::Zeros, run) = self.find(0, offset, len).await? else { return Ok(false) };
            (offset, len) = (offset + run as u64, len - run);
        }
        Ok(true)
    }

    /// Reads `len` bytes of the volume at `from`, applies the change to them, and writes them to the file at
    /// `to`.
    async fn fill(&self, write: Op, from: u64, to: u64, len: usize, change: Change) -> Result<()> {
        let host = &self.host;
        let buffer = self.host.buffer().await?;
        let [begin, end] = [change.offset, change.offset + change.len as u64]
            .map(|edge| edge.saturating_sub(from).min(len as u64) as usize);
        // One read costs less than two around a short change.
        let is_short = 0 < begin && end < len && end - begin < len / 2;
        for mut kept in if is_short { [0..len, len..len] } else { [0..begin, end..len] } {
            while !kept.is_empty() {
                let (layer, place, run) =
                    self.find(0, from + kept.start as u64, kept.len()).await?;
                self.load(layer, place, buffer.at() + kept.start, run).await?;
                kept.start += run;
            }
        }
        match change.start.filter(|_| begin < end) {
            Some(start) => {
                let start = start + (from + begin as u64 - change.offset) as usize;
                host.call(Op::CopyToScratch, 0, (buffer.at() + begin) as u64, start, end - begin)
                    .await?;
            }
            None => host.zero(buffer.at() + begin, end - begin),
        }
        self.apply_cipher(0, Way::Encrypt, to, buffer.at(), len);
        Ok(host.call(write, 0, to, buffer.at(), len).await?)
    }

    /// Returns where in the file the L2 entry for `offset` is. First allocates the L2 table if it is missing, or copies
    /// it if a snapshot shares it.
    async fn own_table(&self, offset: u64) -> Result<u64> {
        let host = &self.host;
        let top = self.top();
        let place = l1_place(top, offset);
        let _guard = host.lock(Lockable::Table(place)).await?;
        let entry = self.tables.get(0, top, place).await?;
        let old = entry & OFFSET;
        if old != 0 && entry & OWN != 0 {
            return Ok(l2_place(top, old, offset));
        }
        let claim = self.allocator.claim(&self.tables, place).await?;
        let new = claim.offset;
        let bytes = cluster_bytes(top);
        for done in (0..bytes as u64).step_by(BUFFER_BYTES).filter(|_| old != 0 || !claim.is_zeros)
        {
            let buffer = host.buffer().await?;
            let len = bytes.min(BUFFER_BYTES);
            match old {
                0 => host.zero(buffer.at(), len),
                _ => host.call(Op::ReadToScratch, 0, old + done, buffer.at(), len).await?,
            }
            for at in (buffer.at()..buffer.at() + len).step_by(l2_entry_bytes(top)) {
                host.set_entry(at, host.entry(at) & !OWN);
            }
            host.call(Op::WriteDurably, 0, new + done, buffer.at(), len)
                .await
                .map_err(Error::Host)?;
        }
        self.allocator.link(&self.tables, claim, None).await.map(|()| l2_place(top, new, offset))
    }
}
