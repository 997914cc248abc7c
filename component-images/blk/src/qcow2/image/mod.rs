//! What image jobs do to a qcow2 file: check it, free its leaked clusters, and give it tables that
//! need not grow while it is served.

mod audit;
mod bitmaps;
mod references;

use alloc::vec;
use alloc::vec::Vec;
use core::mem::offset_of;

use bulkhead_abi::blk::{BootId, Layer, Op, SECTOR_BYTES};
use zerocopy::IntoBytes;

use self::audit::{Audit, Findings};
use self::references::pieces;
use super::allocator::unclaimed_pool;
use super::header::{Beneath, Fields, Header, MAX_L1_ENTRIES, MAX_REFCOUNT_TABLE_BYTES};
use super::{log, refcounts};
use crate::error::{Error, Result, ensure};
use crate::host::Host;
use crate::locks::CLAIMS;

/// The most clusters in a file, which bounds the time of a check.
const MAX_CLUSTERS: u64 = 1 << 28;

/// A qcow2 file that an image job has opened.
pub struct Image<'a> {
    host: &'a Host,
    index: usize,
    file_bytes: u64,
    header: Header,
    first_free_cluster: u64,
    own_clusters: u64,
    retained_bytes: u64,
    findings: Findings,
    /// If set, leaked clusters are not freed and the file is not checked again, since the image is in use or still
    /// arriving, or the host's disk is full.
    keeps_leaks: bool,
}

impl<'a> Image<'a> {
    /// Reads the header. Either [`Self::check_tables`] or [`Self::keep_leaks`] must follow.
    pub async fn open(
        host: &'a Host,
        index: usize,
        layer: &Layer,
        beneath: Beneath,
        is_writable: bool,
    ) -> Result<Self> {
        let header = Header::read(host, index, beneath, is_writable).await?;
        let file_bytes = layer.file_bytes;
        ensure(file_bytes >> header.cluster_bits < MAX_CLUSTERS, Error::TooLarge)?;
        Ok(Self {
            host,
            index,
            file_bytes,
            header,
            first_free_cluster: 0,
            own_clusters: 0,
            retained_bytes: 0,
            findings: Findings::default(),
            keeps_leaks: false,
        })
    }

    pub async fn check_tables(&mut self, is_writable: bool) -> Result<()> {
        self.check(if is_writable { Audit::Compare } else { Audit::Skip }).await
    }

    pub async fn forget_backing(&mut self) -> Result<()> {
        self.header.forget_backing(self.host).await
    }

    /// Opens the first layer of an image that is being served. Only its header is read.
    pub async fn resume(host: &'a Host, layer: &Layer, beneath: Beneath) -> Result<Self> {
        let header = Header::read(host, 0, beneath, true).await?;
        let file_end = layer.file_bytes.div_ceil(1 << header.cluster_bits);
        // A pool's unclaimed clusters are zeros, so allocation can go on there. If there are none, it starts at the
        // file's end, since a fault may have left any bytes before that.
        let pool = unclaimed_pool(host, layer);
        let first_free_cluster =
            if pool.is_empty() { file_end.max(pool.start) } else { pool.start };
        Ok(Self {
            host,
            index: 0,
            file_bytes: layer.file_bytes,
            header,
            first_free_cluster,
            own_clusters: 0,
            retained_bytes: layer.retained_bytes,
            findings: Findings::default(),
            keeps_leaks: true,
        })
    }

    async fn pending_entries(&self, boot: BootId) -> Result<log::Entries> {
        match self.header.log_bytes {
            Some(bytes) => log::entries(self.host, self.index, bytes, boot).await,
            None => Ok(log::Entries::new()),
        }
    }

    /// Refuses a layer that cannot be written, and lacks the writes that are in its log.
    pub async fn require_no_pending(&self, boot: BootId) -> Result<()> {
        ensure(self.pending_entries(boot).await?.is_empty(), Error::Pending)
    }

    /// Refuses an image whose log is another boot's. Its tenant has come from that host, and still counts on the entries.
    pub async fn require_no_foreign_log(&self, boot: BootId) -> Result<()> {
        let is_foreign = self.header.log_bytes.is_some() && !log::is_of(self.host, boot).await?;
        ensure(!is_foreign, Error::PendingElsewhere)
    }

    /// Frees the pool's unclaimed clusters, if the file ends with them.
    pub async fn free_pool(&mut self, layer: &Layer) -> Result<()> {
        let pool = unclaimed_pool(self.host, layer);
        let size = self.cluster_bytes();
        if pool.is_empty() || self.file_bytes > pool.end * size {
            return Ok(());
        }
        // One refcount block covers a whole pool.
        let table = self.header.fields.shape.refcount_table.get();
        let block = self.block_of(table, pool.start).await?;
        ensure(block != 0, Error::Damaged("its spare clusters have no refcounts"))?;
        let mut counts = self.host.read(0, block, size as usize).await?;
        for cluster in pool.clone() {
            let index = (cluster % self.reach()) as usize;
            refcounts::set(&mut counts, self.header.refcount_order, index, 0);
        }
        self.host.write(Op::WriteFromScratch, block, &counts).await?;
        self.set_length(pool.start * size).await?;
        Ok(self.host.flush().await?)
    }

    /// Writes the pending entries to their tables, drops those of an earlier boot, and checks the result.
    pub async fn commit_log(&mut self, boot: BootId) -> Result<()> {
        if self.header.log_bytes.is_none() {
            return Ok(());
        }
        let entries = self.pending_entries(boot).await?;
        for &place in entries.keys() {
            let is_inside = (self.cluster_bytes()..self.file_bytes).contains(&place);
            ensure(is_inside && place.is_multiple_of(8), Error::Outside("a pending entry", place))?;
        }
        self.host.flush().await?;
        for (&place, entry) in &entries {
            self.host.write(Op::WriteFromScratch, place, &entry.to_be_bytes()).await?;
        }
        self.header.close_log(self.host).await?;
        self.host.flush().await?;
        if entries.is_empty() || self.keeps_leaks {
            Ok(())
        } else {
            self.check(Audit::Compare).await
        }
    }

    /// Leaves leaked clusters as they are. Those at the file's end may not be zeros, so allocation
    /// starts after them.
    pub fn keep_leaks(&mut self) {
        let file_end = self.file_bytes.div_ceil(self.cluster_bytes());
        self.first_free_cluster = self.first_free_cluster.max(file_end);
        self.keeps_leaks = true;
    }

    pub fn keys(&self) -> Option<(u64, u64)> {
        self.header.keys
    }

    pub fn describe(&self, layer: &mut Layer) {
        let fields = &self.header.fields;
        let shape = &self.header.fields.shape;
        *layer = Layer {
            bytes: shape.bytes.get() & !(SECTOR_BYTES - 1),
            start: shape.l1_table.get(),
            refcount_table: shape.refcount_table.get(),
            first_free_cluster: self.first_free_cluster,
            cluster_limit: self.clusters_needed(shape.bytes.get()).min(self.clusters_reached()),
            retained_bytes: self.retained_bytes,
            version: fields.version.get() as u8,
            cluster_bits: self.header.cluster_bits,
            refcount_order: self.header.refcount_order,
            compression: fields.compression,
            has_subclusters: fields.has_subclusters().into(),
            ..*layer
        };
    }

    fn cluster_bytes(&self) -> u64 {
        1 << self.header.cluster_bits
    }

    async fn entries(&self, offset: u64, len: usize) -> Result<Vec<u64>> {
        let bytes = self.host.read(self.index, offset, len).await?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
    }

    fn reach(&self) -> u64 {
        refcounts::per_block(self.header.cluster_bits, self.header.refcount_order)
    }

    /// How many clusters the refcount table can cover.
    fn clusters_reached(&self) -> u64 {
        u64::from(self.header.fields.shape.refcount_clusters) * self.cluster_bytes() / 8
            * self.reach()
    }

    /// How many clusters the file can come to have, once every part of a volume of this size has been written.
    fn clusters_needed(&self, bytes: u64) -> u64 {
        let tables = bytes.div_ceil(self.header.fields.span());
        let data = bytes.div_ceil(self.cluster_bytes()).saturating_sub(self.own_clusters);
        let more = data + tables + CLAIMS as u64;
        self.first_free_cluster + more + more.div_ceil(self.reach() - 1) + 1
    }

    /// The offset of the refcount block that counts this cluster, or zero if there is no such block.
    async fn block_of(&self, table: u64, cluster: u64) -> Result<u64> {
        Ok(self.entries(table + 8 * (cluster / self.reach()), 8).await?[0])
    }

    /// Prepares the image for writing at this size. An image that is ready already is not touched.
    pub async fn prepare(&mut self, bytes: u64) -> Result<()> {
        let fields = &self.header.fields;
        let bytes = bytes.max(fields.shape.bytes.get());
        let l1_entries = bytes.div_ceil(fields.span());
        let is_growing = bytes > fields.shape.bytes.get();
        ensure(l1_entries <= MAX_L1_ENTRIES, Error::CannotGrow("its clusters are too small"))?;
        ensure(self.clusters_needed(bytes) < MAX_CLUSTERS, Error::TooLarge)?;
        let forgets_size = is_growing && fields.version == 2 && fields.snapshots != 0;
        ensure(!forgets_size, Error::CannotGrow("it is of version 2 and has snapshots"))?;

        self.outdate_bitmaps(is_growing).await?;
        self.repair_refcounts().await?;
        self.free_leaks().await?;
        let used_bytes = self.first_free_cluster * self.cluster_bytes();
        if is_growing && self.file_bytes < used_bytes {
            // The file may end within the volume's last cluster, all of which will now be in use.
            self.extend_to(used_bytes).await?;
        }
        let shape = self.header.fields.shape;
        let lacks_entries = l1_entries > shape.l1_entries.into();
        let lacks_blocks = self.clusters_needed(bytes) > self.clusters_reached()
            && u64::from(shape.refcount_clusters) * self.cluster_bytes() < MAX_REFCOUNT_TABLE_BYTES;
        if lacks_entries || lacks_blocks {
            self.move_tables(bytes, lacks_entries.then_some(l1_entries)).await?;
        }
        if is_growing || lacks_blocks {
            self.header.fields.shape.bytes.set(bytes);
            let shape = self.header.fields.shape;
            self.host
                .write(Op::WriteDurably, offset_of!(Fields, shape) as u64, shape.as_bytes())
                .await?;
        }
        if (lacks_entries || lacks_blocks) && !self.keeps_leaks {
            self.check(Audit::Compare).await?;
            self.free_leaks().await?;
        }
        Ok(())
    }

    /// Grows the image by rewriting only its header, which no request uses. That works if the
    /// refcount table reaches far enough and the L1 table's last cluster has room. Returns whether
    /// the image has grown.
    pub async fn grow_in_place(&mut self, bytes: u64) -> Result<bool> {
        let fields = &self.header.fields;
        let size = self.cluster_bytes();
        let mut shape = fields.shape;
        let had = u64::from(shape.l1_entries);
        let entries = bytes.div_ceil(self.header.fields.span()).max(had);
        let fits = 8 * entries <= (8 * had).next_multiple_of(size)
            && self.clusters_needed(bytes) <= self.clusters_reached().min(MAX_CLUSTERS - 1)
            // A file that ends in mid-cluster may lack the part of its last L1 or data cluster that the growth would
            // use.
            && self.file_bytes.is_multiple_of(size)
            && (fields.version != 2 || fields.snapshots == 0);
        if !fits {
            return Ok(false);
        }
        let added =
            self.entries(shape.l1_table.get() + 8 * had, 8 * (entries - had) as usize).await?;
        if added.iter().any(|&entry| entry != 0) {
            return Ok(false);
        }
        self.outdate_bitmaps(bytes > shape.bytes.get()).await?;
        shape.bytes.set(bytes.max(shape.bytes.get()));
        shape.l1_entries.set(entries as u32);
        self.host
            .write(Op::WriteDurably, offset_of!(Fields, shape) as u64, shape.as_bytes())
            .await?;
        self.header.fields.shape = shape;
        Ok(true)
    }

    async fn set_length(&mut self, bytes: u64) -> Result<()> {
        self.file_bytes = bytes;
        Ok(self.host.call(Op::SetLength, 0, bytes, 0, 0).await?)
    }

    /// Makes the file durably at least this long, without a flush of all that a tenant has written.
    async fn extend_to(&mut self, bytes: u64) -> Result<()> {
        let last = self.host.read(0, bytes - SECTOR_BYTES, SECTOR_BYTES as usize).await?;
        self.host.write(Op::WriteDurably, bytes - SECTOR_BYTES, &last).await?;
        self.file_bytes = self.file_bytes.max(bytes);
        Ok(())
    }

    /// Appends a new refcount table, a longer L1 table if `l1_entries` is given, and the refcount blocks that count
    /// them. None of these takes effect until the header's shape is written.
    async fn move_tables(&mut self, bytes: u64, l1_entries: Option<u64>) -> Result<()> {
        let host = self.host;
        let size = self.cluster_bytes();
        let reach = self.reach();
        let old = self.header.fields.shape;
        let l1_clusters = (8 * l1_entries.unwrap_or(0)).div_ceil(size);
        // Make the table twice as large as needed, so that it also covers the new tables' own clusters.
        let table_bytes = 16 * (self.clusters_needed(bytes) + l1_clusters).div_ceil(reach);
        let table_clusters = table_bytes
            .min(MAX_REFCOUNT_TABLE_BYTES)
            .div_ceil(size)
            .max(old.refcount_clusters.into());
        let first = self.first_free_cluster;
        let table = first * size;
        let l1_table = (first + table_clusters) * size;
        self.copy(old.refcount_table.get(), table, u64::from(old.refcount_clusters) * size).await?;
        if let Some(entries) = l1_entries {
            self.copy(old.l1_table.get(), l1_table, 8 * u64::from(old.l1_entries)).await?;
            let shape = &mut self.header.fields.shape;
            (shape.l1_table, shape.l1_entries) = (l1_table.into(), (entries as u32).into());
        }
        let mut next = first;
        let mut end = first + table_clusters + l1_clusters;
        while next < end {
            ensure(next / reach < table_clusters * size / 8, Error::TooLarge)?;
            let (block, mut counts) = match self.block_of(table, next).await? {
                0 => {
                    host.write(
                        Op::WriteDurably,
                        table + 8 * (next / reach),
                        &(end * size).to_be_bytes(),
                    )
                    .await?;
                    end += 1;
                    ((end - 1) * size, vec![0; size as usize])
                }
                block => (block, host.read(0, block, size as usize).await?),
            };
            let covered = next..(next + 1).next_multiple_of(reach).min(end);
            next = covered.end;
            for cluster in covered {
                refcounts::set(
                    &mut counts,
                    self.header.refcount_order,
                    (cluster % reach) as usize,
                    1,
                );
            }
            host.write(Op::WriteDurably, block, &counts).await?;
        }
        self.extend_to(end * size).await?;
        self.first_free_cluster = end;
        let shape = &mut self.header.fields.shape;
        (shape.refcount_table, shape.refcount_clusters) =
            (table.into(), (table_clusters as u32).into());
        Ok(())
    }

    async fn copy(&self, from: u64, to: u64, len: u64) -> Result<()> {
        for (done, len) in pieces(0, len) {
            self.host
                .write(Op::WriteDurably, to + done, &self.host.read(0, from + done, len).await?)
                .await?;
        }
        Ok(())
    }
}
