//! Reading and checking all that backups need.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use blake3::Hash;
use bulkhead_proto::BackupRecord;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use crate::chunk::{self, Pool};
use crate::error::{Damage, RepositoryError, Result};
use crate::index;
use crate::job::{BackupName, Report, Reporter};
use crate::record::{self, BACKUPS};
use crate::store::{CONCURRENCY, Store};

/// The most problems that are named for one index or one backup.
const MAX_PROBLEMS: usize = 100;

/// Where in a file's tree an object is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Level {
    Top,
    Leaf,
    Chunk,
}

type Problems = HashMap<Hash, Vec<Damage>>;

struct Verifier<'a> {
    store: &'a Store,
    /// The problems of each object and of all beneath it, so that what backups share is read once.
    checked: RefCell<HashMap<(Pool, Level), Problems>>,
    chunks: Cell<u64>,
}

pub async fn verify(store: &Store, only: Option<BackupName>, report: Reporter<'_>) -> Result<()> {
    let names = match &only {
        Some(name) => vec![name.clone()],
        None => store.list(BACKUPS).await?.iter().filter_map(BackupName::of).collect(),
    };
    let verifier = Verifier { store, checked: RefCell::default(), chunks: Cell::new(0) };
    let total_backups = names.len() as u64;
    for (backups, name) in (0..).zip(names) {
        let progress = |backups| {
            report(Report::Checking { chunks: verifier.chunks.get(), backups, total_backups })
        };
        let path = name.path(BACKUPS);
        let problems = match record::get(store, &path).await {
            Ok(Some(record)) => verifier.backup(&name, &record, &|| progress(backups)).await?,
            Ok(None) if only.is_none() => continue,
            Ok(None) => vec![Damage { what: "record", path, problem: "is missing" }],
            Err(RepositoryError::Damaged(damage)) => vec![damage],
            Err(error) => return Err(error),
        };
        report(Report::Checked(name, problems.iter().map(Damage::to_string).collect()));
        progress(backups + 1);
    }
    Ok(())
}

impl Verifier<'_> {
    async fn backup(
        &self,
        name: &BackupName,
        record: &BackupRecord,
        progress: &dyn Fn(),
    ) -> Result<Vec<Damage>> {
        let mut problems = Vec::new();
        for layer in record::layers(record) {
            let pool = Pool::of_layer(&name.namespace, layer);
            problems.extend(self.check(&pool, Level::Top, index::top_of(layer), progress).await?);
        }
        // A backup that was deleted meanwhile has lost its chunks by right.
        if !problems.is_empty() && !self.store.has(&name.path(BACKUPS)).await? {
            self.checked.take();
            problems.clear();
        }
        problems.truncate(MAX_PROBLEMS);
        Ok(problems)
    }

    async fn check(
        &self,
        pool: &Pool,
        level: Level,
        name: Hash,
        progress: &dyn Fn(),
    ) -> Result<Vec<Damage>> {
        let key = (pool.clone(), level);
        if let Some(known) = self.checked.borrow().get(&key).and_then(|known| known.get(&name)) {
            return Ok(known.clone());
        }
        let problems = match self.read(pool, level, name, progress).await {
            Err(RepositoryError::Damaged(damage)) => {
                // With credentials that may only read, the damage is still reported.
                let _ = self.store.set_aside(&damage).await;
                vec![damage]
            }
            other => other?,
        };
        self.checked.borrow_mut().entry(key).or_default().insert(name, problems.clone());
        Ok(problems)
    }

    /// Fails if the object itself is damaged, and returns the problems beneath it.
    async fn read(
        &self,
        pool: &Pool,
        level: Level,
        name: Hash,
        progress: &dyn Fn(),
    ) -> Result<Vec<Damage>> {
        let (beneath, at_once) = match level {
            Level::Top => (Level::Leaf, 2),
            Level::Leaf => (Level::Chunk, CONCURRENCY),
            Level::Chunk => {
                self.chunks.set(self.chunks.get() + 1);
                progress();
                return chunk::get(self.store, pool, name, "chunk").await.map(|_| Vec::new());
            }
        };
        let mut names = Vec::from_iter(index::get(self.store, pool, name).await?.into_values());
        names.sort_by_key(|name| *name.as_bytes());
        names.dedup();
        let check = |name| Box::pin(self.check(pool, beneath, name, progress));
        let mut problems: Vec<_> =
            stream::iter(names).map(check).buffer_unordered(at_once).try_concat().await?;
        problems.truncate(MAX_PROBLEMS);
        Ok(problems)
    }
}
