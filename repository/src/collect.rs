//! Freeing the chunks that no backup and no restore needs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::time::{Duration, SystemTime};

use blake3::Hash;
use bulkhead_proto::{BackupRecord, rules};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};

use crate::chunk::Pool;
use crate::error::Result;
use crate::index;
use crate::job::{BackupName, Report, Reporter};
use crate::lease::{Lease, Purpose};
use crate::record::{self, BACKUPS, GARBAGE, PINS};
use crate::store::{CONCURRENCY, Store};

/// A pin that has not been renewed for this long is of a host that is gone.
const PIN_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
/// The most objects that S3 deletes in one request.
const DELETED_AT_ONCE: usize = 1000;

/// Collects each pool that has a note of garbage. A pool that fails does not keep the others from it.
pub async fn collect(store: &Store, report: Reporter<'_>) -> Result<()> {
    let mut notes = BTreeMap::<Pool, Vec<String>>::new();
    for note in store.list(GARBAGE).await? {
        let pool = Pool(note.location.as_ref().split('/').nth(1).unwrap_or_default().into());
        if rules::is_name(&pool.0) || pool == Pool::of_images() {
            notes.entry(pool).or_default().push(note.location.into());
        }
    }
    let mut outcome = Ok(());
    for (pool, notes) in notes {
        match collect_pool(store, &pool, notes).await {
            Ok(true) => {}
            Ok(false) => report(Report::HasGarbage),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// Returns false if the pool is in use.
async fn collect_pool(store: &Store, pool: &Pool, notes: Vec<String>) -> Result<bool> {
    // Nearly every deleted backup of a clone leaves others that have the same image. That needs no lock, which every
    // host's backups would have to wait for.
    if *pool == Pool::of_images() && are_all_in_use(store, pool, &notes).await? {
        return store.delete(notes).await.map(|()| true);
    }
    let Some(lease) = Lease::take(store, pool, Purpose::Collection).await? else {
        return Ok(false);
    };
    lease.hold(sweep(store, pool, &lease, notes)).await.map(|()| true)
}

/// The records in a folder that can name a chunk of the pool. A damaged one is an error, since any chunk may be its.
fn records<'a>(
    store: &'a Store,
    folder: &'a str,
    pool: &Pool,
) -> impl Stream<Item = Result<BackupRecord>> + use<'a> {
    let within =
        if *pool == Pool::of_images() { folder.into() } else { format!("{folder}/{pool}") };
    let read = move |object: object_store::ObjectMeta| async move {
        let Some(name) = BackupName::of(&object) else { return Ok(None) };
        let age = SystemTime::from(object.last_modified).elapsed().unwrap_or_default();
        if folder == PINS && age > PIN_LIFE {
            return store.delete(vec![name.path(PINS)]).await.map(|()| None);
        }
        record::get(store, &name.path(folder)).await
    };
    let read = store.walk(&within).map_ok(read).try_buffer_unordered(CONCURRENCY);
    read.try_filter_map(async |record| Ok(record))
}

async fn are_all_in_use(store: &Store, pool: &Pool, notes: &[String]) -> Result<bool> {
    let top = |note: &String| Some(note.rsplit('/').next()?.split('-').next()?.to_owned());
    let mut unseen = BTreeSet::from_iter(notes.iter().filter_map(top));
    let mut records = std::pin::pin!(records(store, BACKUPS, pool));
    while !unseen.is_empty()
        && let Some(record) = records.try_next().await?
    {
        record::layers(&record).filter(|it| it.image).for_each(|it| _ = unseen.remove(&it.index));
    }
    Ok(unseen.is_empty())
}

/// The names of all that is in use.
async fn mark(store: &Store, pool: &Pool) -> Result<HashSet<Hash>> {
    let mut level = HashSet::new();
    // The pins come last. A restore that began while its backup existed has one by the time that the backup is missed.
    for folder in [BACKUPS, PINS] {
        let mut records = std::pin::pin!(records(store, folder, pool));
        while let Some(record) = records.try_next().await? {
            let own = record::layers(&record).filter(|it| it.image == (*pool == Pool::of_images()));
            level.extend(own.map(index::top_of));
        }
    }
    let mut used = HashSet::<blake3::Hash>::new();
    for _ in ["top indexes", "leaves"] {
        let names = std::mem::take(&mut level);
        let indexes = stream::iter(&names).map(|&name| index::get(store, pool, name));
        let mut indexes = indexes.buffer_unordered(CONCURRENCY);
        while let Some(index) = indexes.try_next().await? {
            level.extend(index.into_values());
        }
        used.extend(&names);
    }
    level.extend(used);
    Ok(level)
}

async fn sweep(store: &Store, pool: &Pool, lease: &Lease<'_>, notes: Vec<String>) -> Result<()> {
    let used = mark(store, pool).await?;
    let mut unused = Vec::new();
    let mut chunks = std::pin::pin!(store.walk(&pool.folder()));
    while let Some(chunk) = chunks.try_next().await? {
        let name = chunk.location.filename().and_then(|name| Hash::from_hex(name).ok());
        unused.extend(name.filter(|name| !used.contains(name)));
    }
    // A directory that was unmounted for a moment would have seemed to have no backups.
    store.identify(false).await?;
    for names in unused.chunks(DELETED_AT_ONCE) {
        lease.check()?;
        store.delete(names.iter().map(|name| pool.path(name)).collect()).await?;
    }
    lease.check()?;
    remove_partial_files(store, pool);
    store.delete(notes).await
}

/// Removes what a killed backup was writing to a directory. Such a file has `#` in its name, and no listing shows it.
fn remove_partial_files(store: &Store, pool: &Pool) {
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten();
    let Some(directory) = store.location.directory() else { return };
    for file in entries(directory.join(pool.folder())).flat_map(|dir| entries(dir.path())) {
        if file.file_name().as_encoded_bytes().contains(&b'#') {
            let _ = fs::remove_file(file.path());
        }
    }
}
