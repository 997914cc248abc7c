//! The files of a restore: which chunks they lack, and bringing one of those.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;

use blake3::Hash;
use bulkhead_backends::{Arrival, Arrivals, CHUNK_BYTES, ChunkAddress};
use bulkhead_host::space::Space;
use bulkhead_proto::StoredLayer;
use futures_util::stream::{self, StreamExt};
use tokio::sync::OnceCell;

use super::FetchJob;
use crate::chunk::{self, Pool};
use crate::error::{Damage, RepositoryError, Result, blocking};
use crate::index::{self, Index, LEAF_CHUNKS};
use crate::store::Store;

/// Zeros of at least this length stay a hole.
const HOLE_BYTES: usize = 64 << 10;
const LEAVES_AT_ONCE: usize = 8;

/// A leaf, which is read when it is first needed. It is empty if it is damaged.
struct Leaf {
    name: Hash,
    index: OnceCell<Index>,
}

struct RestoredFile {
    layer: StoredLayer,
    pool: Pool,
    /// It has `O_DSYNC`, so a write does not wait for all that the guest has written.
    file: Arc<File>,
    leaves: OnceCell<BTreeMap<u64, Leaf>>,
    /// Whether each chunk has yet to be tried.
    lacks: RefCell<Vec<bool>>,
}

/// The files of one volume, and their arrival map.
pub struct RestoredFiles {
    pub arrivals: Arrivals,
    files: Vec<RestoredFile>,
    lacking: Cell<u64>,
    damage: RefCell<Option<Damage>>,
}

impl RestoredFiles {
    pub fn open(job: &FetchJob, arrivals: Arrivals) -> io::Result<Self> {
        // An earlier fetcher may have died before it synced the map.
        arrivals.sync()?;
        let mut files = Vec::new();
        for (number, (layer, path)) in job.volume.layers.iter().zip(&job.files).enumerate() {
            let found = arrivals.get(number, 0..u64::MAX)?;
            for (chunk, _) in (0..).zip(&found).filter(|(_, it)| **it == Arrival::Readable) {
                arrivals.set(number, chunk..chunk + 1, Arrival::Writable)?;
            }
            let lacks = found.iter().map(|it| matches!(it, Arrival::Missing | Arrival::Damaged));
            files.push(RestoredFile {
                layer: layer.clone(),
                pool: Pool::of_layer(&job.pin.namespace, layer),
                file: File::options().write(true).custom_flags(libc::O_DSYNC).open(path)?.into(),
                leaves: OnceCell::new(),
                lacks: RefCell::new(lacks.collect()),
            });
        }
        // That must be measured once before the process is confined.
        Space::of(&*files[0].file)?;
        let lacking = |file: &RestoredFile| file.lacks.borrow().iter().filter(|it| **it).count();
        let lacking = Cell::new(files.iter().map(lacking).sum::<usize>() as u64);
        Ok(Self { arrivals, files, lacking, damage: RefCell::default() })
    }

    pub fn layers(&self) -> u32 {
        self.files.len() as u32
    }

    pub fn stored_chunks(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum + file.layer.chunks.min(u32::MAX.into()))
    }

    /// How many chunks have yet to be tried. Until every index has been read, that includes zeros.
    pub fn lacking(&self) -> u64 {
        self.lacking.get()
    }

    pub fn damage(&self) -> Option<String> {
        self.damage.borrow().as_ref().map(Damage::to_string)
    }

    /// The address may be anything, since a tender sent it.
    pub fn lacks(&self, ChunkAddress { layer, chunk }: ChunkAddress) -> bool {
        let file = self.files.get(layer as usize);
        file.is_some_and(|file| file.lacks.borrow().get(chunk as usize) == Some(&true))
    }

    /// The first chunk from `start` on, and then from the first file's beginning, that is lacking and `is_free`.
    pub fn next_lacking(
        &self,
        start: ChunkAddress,
        is_free: impl Fn(ChunkAddress) -> bool,
    ) -> Option<ChunkAddress> {
        let starts = (0..self.layers()).map(|layer| ChunkAddress { layer, chunk: 0 });
        [start].into_iter().chain(starts).find_map(|ChunkAddress { layer, chunk }| {
            let lacks = self.files[layer as usize].lacks.borrow();
            let lacking = (chunk..lacks.len() as u32).filter(|&chunk| lacks[chunk as usize]);
            lacking.map(|chunk| ChunkAddress { layer, chunk }).find(|&address| is_free(address))
        })
    }

    /// Says of the lacking chunks in this range that they are zeros, which needs no sync, or that they are damaged.
    fn settle(&self, layer: usize, chunks: Range<u64>, arrival: Arrival) -> Result<()> {
        let mut lacks = self.files[layer].lacks.borrow_mut();
        let end = chunks.end.min(lacks.len() as u64);
        let mut first = chunks.start.min(end);
        for run in lacks[first as usize..end as usize].chunk_by_mut(|one, next| one == next) {
            let run_end = first + run.len() as u64;
            if run[0] {
                self.arrivals
                    .set(layer, first..run_end, arrival)
                    .map_err(RepositoryError::Local)?;
                self.lacking.update(|lacking| lacking - run.len() as u64);
                run.fill(false);
            }
            first = run_end;
        }
        Ok(())
    }

    /// Passes on what has been read. If that is damaged, so are these chunks, and there is None.
    fn unless_damaged<T>(
        &self,
        layer: usize,
        chunks: Range<u64>,
        read: Result<T>,
    ) -> Result<Option<T>> {
        let Err(RepositoryError::Damaged(damage)) = read else { return read.map(Some) };
        self.damage.borrow_mut().get_or_insert(damage);
        self.settle(layer, chunks, Arrival::Damaged).map(|()| None)
    }

    /// Reads an index of these chunks, with entries for `step` chunks each, and settles the zeros that it leaves out.
    async fn read_index(
        &self,
        store: &Store,
        layer: usize,
        name: Hash,
        (chunks, step): (Range<u64>, u64),
    ) -> Result<Index> {
        let read = index::get(store, &self.files[layer].pool, name).await;
        let Some(mut index) = self.unless_damaged(layer, chunks.clone(), read)? else {
            return Ok(Index::new());
        };
        index.retain(|number, _| chunks.contains(&(number * step)));
        let mut first_zero = chunks.start;
        for with_data in index.keys().map(|number| number * step).chain([chunks.end]) {
            self.settle(layer, first_zero..with_data, Arrival::Writable)?;
            first_zero = with_data + step;
        }
        Ok(index)
    }

    async fn leaves(&self, store: &Store, layer: usize) -> Result<&BTreeMap<u64, Leaf>> {
        let file = &self.files[layer];
        let read = async || {
            let all = (0..self.arrivals.chunks(layer), LEAF_CHUNKS);
            let top = self.read_index(store, layer, index::top_of(&file.layer), all).await?;
            let leaf = |(number, name)| (number, Leaf { name, index: OnceCell::new() });
            Ok(top.into_iter().map(leaf).collect())
        };
        file.leaves.get_or_try_init(read).await
    }

    async fn leaf(&self, store: &Store, layer: usize, number: u64) -> Result<Option<&Index>> {
        let Some(leaf) = self.leaves(store, layer).await?.get(&number) else { return Ok(None) };
        let chunks = number * LEAF_CHUNKS..(number + 1) * LEAF_CHUNKS;
        let read = || self.read_index(store, layer, leaf.name, (chunks, 1));
        leaf.index.get_or_try_init(read).await.map(Some)
    }

    /// Reads the indexes ahead of need, so that a chunk costs one request and zeros cost none. It never returns. What
    /// fails here is read again, and reported, when it is needed.
    pub async fn read_all_indexes(&self, store: &Store) {
        for layer in 0..self.files.len() {
            let numbers = self.leaves(store, layer).await.into_iter().flat_map(BTreeMap::keys);
            let read = async |&number: &u64| _ = self.leaf(store, layer, number).await;
            stream::iter(numbers).for_each_concurrent(LEAVES_AT_ONCE, read).await;
        }
        std::future::pending().await
    }

    /// Brings one chunk, or finds that it is zeros or damaged. No two calls for a chunk may be under way.
    pub async fn fetch(&self, store: &Store, address: ChunkAddress) -> Result<()> {
        let (layer, chunk) = (address.layer as usize, u64::from(address.chunk));
        let restored = &self.files[layer];
        let leaf = self.leaf(store, layer, chunk / LEAF_CHUNKS).await?;
        let Some(&name) = leaf.and_then(|leaf| leaf.get(&chunk)) else { return Ok(()) };
        let len = CHUNK_BYTES.min(restored.layer.file_bytes - chunk * CHUNK_BYTES);
        let read = chunk::get(store, &restored.pool, name, "chunk").await.and_then(|bytes| {
            let path = restored.pool.path(&name);
            let misfit = Damage { what: "chunk", path, problem: "does not fit its place" };
            if bytes.len() as u64 == len { Ok(bytes) } else { Err(misfit.into()) }
        });
        let Some(bytes) = self.unless_damaged(layer, chunk..chunk + 1, read)? else {
            return Ok(());
        };
        let (file, arrivals) = (Arc::clone(&restored.file), self.arrivals.clone());
        let store_it = move || {
            // An earlier try may have got as far as the map, and a guest may since have read the chunk.
            if arrivals.get(layer, chunk..chunk + 1)? != [Arrival::Readable] {
                Space::of(&*file)?.require(len)?;
                write_sparsely(&file, chunk * CHUNK_BYTES, &bytes)?;
            }
            arrivals.set(layer, chunk..chunk + 1, Arrival::Readable)?;
            arrivals.sync()
        };
        blocking(store_it).await.map_err(RepositoryError::Local)?;
        self.settle(layer, chunk..chunk + 1, Arrival::Writable)
    }
}

fn write_sparsely(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let holes = Vec::from_iter(bytes.chunks(HOLE_BYTES).map(chunk::is_zeros));
    let mut start = 0;
    for run in holes.chunk_by(|one, next| one == next) {
        let end = bytes.len().min(start + run.len() * HOLE_BYTES);
        if !run[0] {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}
