//! Storing one file: the chunks that differ from an earlier backup's, and then its indexes.

use std::cell::RefCell;
use std::collections::BTreeMap;

use blake3::Hash;
use bulkhead_proto::StoredLayer;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use tokio::sync::OnceCell;

use super::Backup;
use super::source::Piece;
use crate::chunk::{self, Pool};
use crate::error::{Result, blocking};
use crate::index::{self, Index, LEAF_CHUNKS};
use crate::store::CONCURRENCY;

/// A leaf of the earlier backup, which is read when it is first needed.
struct BaseLeaf {
    name: Hash,
    index: OnceCell<Index>,
}

/// One file on its way into the repository.
pub struct LayerWriter<'a> {
    backup: &'a Backup<'a>,
    pool: Pool,
    layer: StoredLayer,
    base: BTreeMap<u64, BaseLeaf>,
    /// A chunk before this one is as in the base unless it is read. One from here on is zeros unless it is read.
    kept_chunks: u64,
    /// The name of each chunk that has been read, or None if it is zeros.
    read: RefCell<BTreeMap<u64, Option<Hash>>>,
}

impl<'a> LayerWriter<'a> {
    pub async fn new(
        backup: &'a Backup<'a>,
        mut layer: StoredLayer,
        base: Option<&StoredLayer>,
        kept_chunks: u64,
    ) -> Result<Self> {
        let pool = Pool::of_layer(backup.namespace, &layer);
        let mut top = Index::new();
        if let Some(base) = base {
            top = index::get(backup.store, &pool, index::top_of(base)).await?;
            layer.chunks = if kept_chunks > 0 { base.chunks } else { 0 };
        }
        let leaf = |(number, name)| (number, BaseLeaf { name, index: OnceCell::new() });
        let base = top.into_iter().map(leaf).collect();
        Ok(Self { backup, pool, layer, base, kept_chunks, read: RefCell::default() })
    }

    pub async fn write(self, pieces: impl Stream<Item = Result<Piece>>) -> Result<StoredLayer> {
        pieces.try_for_each_concurrent(CONCURRENCY, |piece| self.take(piece)).await?;
        self.write_indexes().await
    }

    async fn base_leaf(&self, number: u64) -> Result<Option<&Index>> {
        let Some(BaseLeaf { name, index }) = self.base.get(&number) else { return Ok(None) };
        index.get_or_try_init(|| index::get(self.backup.store, &self.pool, *name)).await.map(Some)
    }

    async fn take(&self, piece: Piece) -> Result<()> {
        let Backup { store, progress, .. } = self.backup;
        let (number, bytes) = match piece {
            Piece::Chunk(number, bytes) => (number, bytes),
            Piece::Planned(bytes) => {
                progress.plan(bytes);
                return Ok(());
            }
        };
        let len = bytes.len() as u64;
        let name = move || ((!chunk::is_zeros(&bytes)).then(|| blake3::hash(&bytes)), bytes);
        let (name, bytes) = blocking(name).await;
        let before = self.base_leaf(number / LEAF_CHUNKS).await?.and_then(|leaf| leaf.get(&number));
        if let Some(name) = name.filter(|name| Some(name) != before) {
            progress.add(chunk::put(store, &self.pool, &name, bytes).await?);
        }
        self.read.borrow_mut().insert(number, name);
        progress.read(len);
        Ok(())
    }

    async fn write_indexes(self) -> Result<StoredLayer> {
        let read = self.read.take();
        // The leaves that may differ: those with a chunk that was read, and those that reach beyond what is kept.
        let cut = self.base.range(self.kept_chunks / LEAF_CHUNKS..).map(|(&number, _)| number);
        let cut = cut.filter(|_| self.kept_chunks > 0);
        let touched = std::collections::BTreeSet::from_iter(
            read.keys().map(|chunk| chunk / LEAF_CHUNKS).chain(cut),
        );
        let kept = self.base.range(..self.kept_chunks / LEAF_CHUNKS);
        let mut top = Index::from_iter(kept.map(|(&number, leaf)| (number, leaf.name)));
        let mut chunks = self.layer.chunks;
        let leaves = stream::iter(touched).map(|number| self.write_leaf(number, &read));
        let mut leaves = leaves.buffer_unordered(CONCURRENCY);
        while let Some((number, name, more_chunks)) = leaves.try_next().await? {
            _ = match name {
                Some(name) => top.insert(number, name),
                None => top.remove(&number),
            };
            chunks = chunks.saturating_add_signed(more_chunks);
        }
        let (name, added) = index::put(self.backup.store, &self.pool, &top).await?;
        self.backup.progress.add(added);
        Ok(StoredLayer { index: name.to_string(), chunks, ..self.layer.clone() })
    }

    /// Returns the leaf's number, its name unless it is empty, and how many more chunks it has than before.
    async fn write_leaf(
        &self,
        number: u64,
        read: &BTreeMap<u64, Option<Hash>>,
    ) -> Result<(u64, Option<Hash>, i64)> {
        let base = if self.kept_chunks > 0 { self.base_leaf(number).await? } else { None };
        let mut leaf = base.cloned().unwrap_or_default();
        let had = leaf.len() as i64;
        leaf.split_off(&self.kept_chunks);
        for (&chunk, &name) in read.range(number * LEAF_CHUNKS..(number + 1) * LEAF_CHUNKS) {
            _ = match name {
                Some(name) => leaf.insert(chunk, name),
                None => leaf.remove(&chunk),
            };
        }
        if leaf.is_empty() {
            return Ok((number, None, -had));
        }
        let (name, added) = index::put(self.backup.store, &self.pool, &leaf).await?;
        self.backup.progress.add(added);
        Ok((number, Some(name), leaf.len() as i64 - had))
    }
}
