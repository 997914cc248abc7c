//! A write-through cache of the layers' tables, in the scratch. A new generation starts with none.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;

use bulkhead_abi::blk::{Layer, Op};

use super::{
    COMPRESSED, Compressed, OFFSET, OWN, Place, ZEROS, cluster_bytes, l1_place, l2_place, span_bits,
};
use crate::error::Result;
use crate::host::{Host, TABLES_AT, TABLES_BYTES};
use crate::locks::Lockable;

const LINE_BYTES: usize = 4096;
const LINES: usize = TABLES_BYTES / LINE_BYTES;

/// A layer's index, and an offset in its file.
type Page = (usize, u64);

#[derive(Default)]
struct Lines {
    loaded: BTreeMap<Page, usize>,
    /// The page that each line was last assigned to.
    owners: Vec<Page>,
    next: usize,
}

/// The cache of L1, L2 and refcount table entries.
pub struct Tables {
    host: Rc<Host>,
    alignment: usize,
    lines: RefCell<Lines>,
}

/// The size of a cached page. It is never more than a cluster, so a page holds nothing but its
/// table.
pub(super) fn page_bytes(layer: &Layer) -> usize {
    cluster_bytes(layer).min(LINE_BYTES)
}

fn page_of(layer: &Layer, place: u64) -> u64 {
    place & !(page_bytes(layer) as u64 - 1)
}

impl Tables {
    pub fn new(host: Rc<Host>, alignment: usize) -> Self {
        Self { host, alignment, lines: RefCell::default() }
    }

    /// The entry's offset in the scratch, if it is cached. The offset is valid until the task's
    /// next call.
    fn cached(&self, index: usize, layer: &Layer, place: u64) -> Option<usize> {
        let page = page_of(layer, place);
        let line = *self.lines.borrow().loaded.get(&(index, page))?;
        Some(TABLES_AT + line * LINE_BYTES + (place - page) as usize)
    }

    async fn locate(&self, index: usize, layer: &Layer, place: u64) -> Result<usize> {
        loop {
            match self.cached(index, layer, place) {
                Some(at) => return Ok(at),
                None => Box::pin(self.load(index, layer, page_of(layer, place))).await?,
            }
        }
    }

    async fn load(&self, index: usize, layer: &Layer, page: u64) -> Result<()> {
        let _guard = self.host.lock(Lockable::Page(index, page)).await?;
        if self.cached(index, layer, page).is_none() {
            let line = self.vacate((index, page));
            self.host
                .call(
                    Op::ReadToScratch,
                    index,
                    page,
                    TABLES_AT + line * LINE_BYTES,
                    page_bytes(layer),
                )
                .await?;
            self.lines.borrow_mut().loaded.insert((index, page), line);
        }
        Ok(())
    }

    /// Assigns a cache line to the page, round robin, and skips lines that are being loaded. The search ends, because
    /// there are more lines than tasks.
    fn vacate(&self, page: Page) -> usize {
        let Lines { loaded, owners, next } = &mut *self.lines.borrow_mut();
        loop {
            let line = core::mem::replace(next, (*next + 1) % LINES);
            let Some(owner) = owners.get_mut(line) else {
                owners.push(page);
                return line;
            };
            if !self.host.locks.is_held(Lockable::Page(owner.0, owner.1)) {
                if loaded.get(owner) == Some(&line) {
                    loaded.remove(owner);
                }
                *owner = page;
                return line;
            }
        }
    }

    pub async fn get(&self, index: usize, layer: &Layer, place: u64) -> Result<u64> {
        Ok(self.host.entry(self.locate(index, layer, place).await?))
    }

    /// Writes an entry of the first layer.
    pub async fn set(&self, layer: &Layer, place: u64, entry: u64) -> Result<()> {
        let host = &self.host;
        let len = self.alignment.max(8);
        let first = place & !(len as u64 - 1);
        let _guard = host.lock(Lockable::Sector(first)).await?;
        let buffer = host.buffer().await?;
        if len > 8 {
            let cached = self.locate(0, layer, first).await?;
            (0..len)
                .step_by(8)
                .for_each(|at| host.set_entry(buffer.at() + at, host.entry(cached + at)));
        }
        host.set_entry(buffer.at() + (place - first) as usize, entry);
        let stored = host.call(Op::WriteFromScratch, 0, first, buffer.at(), len).await;
        // Wait for any load of this page, which may have read the old entry.
        let _loaded = host.lock(Lockable::Page(0, page_of(layer, place))).await?;
        match stored {
            Ok(()) => {
                if let Some(at) = self.cached(0, layer, place) {
                    host.set_entry(at, entry);
                }
            }
            Err(_) => _ = self.lines.borrow_mut().loaded.remove(&(0, page_of(layer, place))),
        }
        Ok(stored?)
    }

    /// Where the byte at `offset` is, and how many of the `len` bytes lie there contiguously. The
    /// entries are trusted, since an image job has checked them.
    pub async fn place(
        &self,
        index: usize,
        layer: &Layer,
        offset: u64,
        len: usize,
    ) -> Result<(Place, usize)> {
        let table = self.get(index, layer, l1_place(layer, offset)).await?;
        if table & OFFSET == 0 {
            let span = 1 << span_bits(layer.cluster_bits);
            return Ok((Place::Below, (span - offset % span).min(len as u64) as usize));
        }
        let bytes = cluster_bytes(layer);
        let place = l2_place(layer, table & OFFSET, offset);
        let at = self.locate(index, layer, place).await?;
        let skip = offset as usize % bytes;
        let entry = self.host.entry(at);
        let (found, stride) = match Compressed::of(entry, layer.cluster_bits) {
            Some(cluster) => {
                return Ok((Place::Compressed { cluster, skip }, len.min(bytes - skip)));
            }
            None if entry & ZEROS != 0 => (Place::Zeros, 0),
            None if entry & OFFSET == 0 => (Place::Below, 0),
            None => {
                let is_own = entry & table & OWN != 0;
                (Place::Data { offset: (entry & OFFSET) + skip as u64, is_own }, bytes as u64)
            }
        };
        let in_page = (page_bytes(layer) - place as usize % page_bytes(layer)) / 8;
        let follows = |&step: &usize| {
            self.host.entry(at + 8 * step)
                == (entry & !COMPRESSED).wrapping_add(stride * step as u64)
        };
        let more = (1..in_page.min((skip + len).div_ceil(bytes))).take_while(follows).count();
        Ok((found, len.min((1 + more) * bytes - skip)))
    }
}
