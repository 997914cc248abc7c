//! Listing, reading and deleting backups.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_proto::BackupRecord;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use crate::chunk::Pool;
use crate::error::{Damage, RepositoryError, Result};
use crate::job::{BackupName, ListedBackup, Report, Reporter};
use crate::record::{self, BACKUPS, GARBAGE, PINS};
use crate::store::{CONCURRENCY, Store, Tagged};

pub fn describe(name: &BackupName, found: Tagged) -> Box<ListedBackup> {
    let decoded = record::decode(&name.path(BACKUPS), &found.bytes);
    let damage = decoded.as_ref().err().map(Damage::to_string);
    let record = decoded.unwrap_or_default();
    Box::new(ListedBackup { name: name.clone(), tag: found.tag, record, damage })
}

pub async fn list(
    store: &Store,
    namespaces: &BTreeSet<String>,
    known: Vec<(BackupName, String)>,
    report: Reporter<'_>,
) -> Result<()> {
    let mut known = BTreeMap::from_iter(known);
    let mut new = Vec::new();
    for object in store.list(BACKUPS).await? {
        if let Some(name) = BackupName::of(&object)
            && namespaces.contains(&name.namespace)
            && known.remove(&name) != Some(object.e_tag.unwrap_or_default())
        {
            new.push(name);
        }
    }
    let read = async |name: BackupName| {
        if let Some(found) = store.get(&name.path(BACKUPS)).await? {
            let mut backup = describe(&name, found);
            backup.record.manifests.clear();
            report(Report::Found(backup));
        }
        Ok::<_, RepositoryError>(())
    };
    stream::iter(new).map(Ok).try_for_each_concurrent(CONCURRENCY, read).await?;
    // A directory that was unmounted meanwhile would seem to have lost every backup.
    store.identify(false).await?;
    known.into_keys().for_each(|name| report(Report::Gone(name)));
    let pins = store.list(PINS).await?;
    pins.iter().filter_map(BackupName::of).for_each(|pin| report(Report::Pinned(pin)));
    if std::pin::pin!(store.walk(GARBAGE)).try_next().await?.is_some() {
        report(Report::HasGarbage);
    }
    Ok(())
}

pub async fn read(store: &Store, name: &BackupName, report: Reporter<'_>) -> Result<()> {
    let path = name.path(BACKUPS);
    let found = store.get(&path).await?;
    let found = found.ok_or(Damage { what: "record", path, problem: "is missing" })?;
    report(Report::Found(describe(name, found)));
    Ok(())
}

pub async fn delete(store: &Store, name: &BackupName, id: &str) -> Result<()> {
    let path = name.path(BACKUPS);
    let Some(found) = store.get(&path).await? else { return Ok(()) };
    match record::decode(&path, &found.bytes) {
        Ok(record) if record.id != id => Ok(()),
        Ok(record) => remove(store, &name.namespace, path, Some(&record)).await,
        Err(_) => remove(store, &name.namespace, path, None).await,
    }
}

pub async fn unpin(store: &Store, pin: &BackupName) -> Result<()> {
    let path = pin.path(PINS);
    let Some(found) = store.get(&path).await? else { return Ok(()) };
    let record = record::decode(&path, &found.bytes).ok();
    remove(store, &pin.namespace, path, record.as_ref()).await
}

/// Deletes a record, and notes that its chunks may be garbage.
async fn remove(
    store: &Store,
    namespace: &str,
    path: String,
    record: Option<&BackupRecord>,
) -> Result<()> {
    let note = async || match record {
        Some(record) => record::note_dropped(store, namespace, record).await,
        None => {
            record::note_garbage(store, &Pool::of_images(), "").await?;
            record::note_garbage(store, &Pool(namespace.into()), "").await.map(drop)
        }
    };
    // The first note is in case this process dies. It may fail, so that a full repository can still be emptied. The
    // second is in case a collection has used the first while the record was still there.
    let _ = note().await;
    store.delete(vec![path]).await?;
    note().await
}
