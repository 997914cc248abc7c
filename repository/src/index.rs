//! Indexes, which say which chunk is where in a file. They are stored as chunks themselves.
//!
//! A file has one top index, which names a leaf for each gibibyte that has data. A leaf names that gibibyte's chunks.
//! What an index leaves out is zeros. So a small change to any file stores one leaf and the top index anew.

use std::collections::BTreeMap;

use blake3::Hash;
use bulkhead_proto::StoredLayer;

use crate::chunk::{self, Pool};
use crate::error::{Damage, Result};
use crate::store::Store;

pub const LEAF_CHUNKS: u64 = 1024;
/// An entry is a number of 32 bits, little-endian, and a name.
const ENTRY_BYTES: usize = 4 + blake3::OUT_LEN;

/// The names in a top index by leaf, or in a leaf by chunk. Both are counted from the file's start.
pub type Index = BTreeMap<u64, Hash>;

/// The name of a layer's top index. [`crate::record`] has checked that it is one.
pub fn top_of(layer: &StoredLayer) -> Hash {
    Hash::from_hex(&layer.index).unwrap_or(Hash::from_bytes([0; _]))
}

pub async fn get(store: &Store, pool: &Pool, name: Hash) -> Result<Index> {
    let bytes = chunk::get(store, pool, name, "index").await?;
    let (entries, []) = bytes.as_chunks::<ENTRY_BYTES>() else {
        return Err(Damage { what: "index", path: pool.path(&name), problem: "is no index" }.into());
    };
    let decode = |&[a, b, c, d, name @ ..]: &[u8; ENTRY_BYTES]| {
        (u32::from_le_bytes([a, b, c, d]).into(), Hash::from_bytes(name))
    };
    Ok(entries.iter().map(decode).collect())
}

/// Returns the index's name, and how many bytes it has added to the repository.
pub async fn put(store: &Store, pool: &Pool, index: &Index) -> Result<(Hash, u64)> {
    let mut bytes = Vec::with_capacity(index.len() * ENTRY_BYTES);
    for (&number, name) in index {
        bytes.extend((number as u32).to_le_bytes());
        bytes.extend(name.as_bytes());
    }
    let name = blake3::hash(&bytes);
    Ok((name, chunk::put(store, pool, &name, bytes).await?))
}
