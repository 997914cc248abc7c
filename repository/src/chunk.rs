//! Chunks: pieces of at most a mebibyte, compressed, and named by the BLAKE3 hash of their content.

use std::fmt;

use blake3::Hash;
use bulkhead_backends::CHUNK_BYTES;
use bulkhead_proto::StoredLayer;

use crate::error::{Damage, Result, blocking};
use crate::store::Store;

/// The fastest level that still codes entropy. A backup should cost its host little.
const LEVEL: i32 = 1;

/// The chunks that backups may share: one namespace's, or those of all images.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pool(pub String);

impl Pool {
    /// No namespace has an underscore in its name.
    pub fn of_images() -> Self {
        Self("_images".into())
    }

    pub fn of_layer(namespace: &str, layer: &StoredLayer) -> Self {
        if layer.image { Self::of_images() } else { Self(namespace.into()) }
    }

    pub fn folder(&self) -> String {
        format!("chunks/{self}")
    }

    pub fn path(&self, name: &Hash) -> String {
        let name = name.to_hex();
        format!("{}/{}/{name}", self.folder(), &name[..2])
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

pub fn is_zeros(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; _];
    bytes.chunks(ZEROS.len()).all(|part| ZEROS.starts_with(part))
}

/// Stores a chunk unless the pool has it. Returns how many bytes that has added to the repository.
pub async fn put(store: &Store, pool: &Pool, name: &Hash, content: Vec<u8>) -> Result<u64> {
    let path = pool.path(name);
    if store.has(&path).await? {
        return Ok(0);
    }
    let compressed = blocking(move || zstd::bulk::compress(&content, LEVEL)).await?;
    let added = compressed.len();
    store.require_room(added)?;
    store.put(&path, compressed).await.map(|()| added as u64)
}

/// Reads a chunk and checks it against its name. `what` is what a message calls it.
pub async fn get(store: &Store, pool: &Pool, name: Hash, what: &'static str) -> Result<Vec<u8>> {
    let path = pool.path(&name);
    let mut problem = "";
    // Read twice before calling it damaged, in case that happened on the way.
    for _ in 0..2 {
        let Some(found) = store.get(&path).await? else {
            // Every chunk is missing from a directory that is no longer mounted.
            store.identify(false).await?;
            problem = "is missing";
            break;
        };
        let check = move || match zstd::bulk::decompress(&found.bytes, CHUNK_BYTES as usize) {
            Ok(content) if blake3::hash(&content) == name => Ok(content),
            Ok(_) => Err("is damaged"),
            Err(_) => Err("is damaged or truncated"),
        };
        match blocking(check).await {
            Ok(content) => return Ok(content),
            Err(found) => problem = found,
        }
    }
    Err(Damage { what, path, problem }.into())
}
