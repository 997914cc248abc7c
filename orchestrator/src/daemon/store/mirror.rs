//! Keeps every row in two SQLite files, and repairs either file from the other.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::ErrorCode;
use serde::{Deserialize, Serialize};

use super::replica::{Replica, ReplicaContents, Row, Rows};
use crate::daemon::reserve::Reserve;
use crate::daemon::steps;

const FILES: [&str; 2] = ["store.db", "store-copy.db"];
const SUMMARY_KEY: &str = "summary";

/// Why the store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store has schema {0}, from a newer Bulkhead than this one")]
    TooNew(u32),
    #[error("the store holds {0}, of a kind from a newer Bulkhead than this one")]
    UnknownKind(String),
    #[error("cannot write the store")]
    Write(#[from] rusqlite::Error),
    #[error("cannot rebuild {}", .0.display())]
    Rebuild(PathBuf, #[source] io::Error),
}

/// The store's revision and counts. They are written with every change, so that loading can tell whether a copy is
/// complete.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub revision: u64,
    pub records: usize,
    pub last_deletion: u64,
}

impl Totals {
    fn of(records: &Rows) -> Option<Self> {
        serde_json::from_slice(&records.get(SUMMARY_KEY)?.body).ok()
    }

    fn record(self) -> (String, Row) {
        (
            SUMMARY_KEY.into(),
            Row { revision: self.revision, body: serde_json::json!(self).to_string().into() },
        )
    }
}

/// What the two copies held when they were opened.
pub struct Loaded {
    pub records: Rows,
    pub summary: Totals,
    /// The rows were pieced together from two damaged copies, and some may be old.
    pub is_doubtful: bool,
    /// What was wrong, and what came of it.
    pub repairs: Vec<String>,
}

/// The two copies of the store.
pub struct Mirror {
    paths: [PathBuf; 2],
    /// The open files. After a write that one file may have missed, this is empty until both have been rebuilt.
    copies: Vec<Replica>,
    /// The changes that the second copy lacks because the disk was full. They go with its next write.
    owed: BTreeMap<String, Option<Row>>,
    migrations: &'static [&'static str],
    reserve: Arc<Reserve>,
}

impl Mirror {
    pub fn open(
        dir: &Path,
        migrations: &'static [&'static str],
        reserve: Arc<Reserve>,
    ) -> Result<(Self, Loaded), StoreError> {
        reserve.make_room();
        let paths = FILES.map(|file| dir.join(file));
        let mut found = paths.each_ref().map(|path| Replica::load(path, migrations));
        let is_usable = |contents: &ReplicaContents| {
            contents.newer_schema.is_none() && is_whole(contents) && !contents.records.is_empty()
        };
        // Refuse only if no copy is usable. A single copy with an unknown schema is damaged, or was
        // caught halfway through an upgrade.
        if let Some(schema) = found.iter().find_map(|(_, contents)| contents.newer_schema)
            && !found.iter().any(|(_, contents)| is_usable(contents))
        {
            return Err(StoreError::TooNew(schema));
        }

        let mut records = merge(&found.each_ref().map(|(_, contents)| contents));
        let mut repairs = Vec::new();
        let newest = records.values().map(|record| record.revision).max().unwrap_or(0);
        let recorded =
            Totals::of(&records).unwrap_or(Totals { last_deletion: newest, ..Totals::default() });
        let is_new = records.is_empty() && found.iter().all(|(_, contents)| is_whole(contents));
        records.remove(SUMMARY_KEY);
        let summary = Totals { revision: newest, records: records.len(), ..recorded };
        let is_doubtful = !is_new
            && !found.iter().any(|(_, contents)| {
                is_usable(contents)
                    && contents
                        .records
                        .get(SUMMARY_KEY)
                        .is_some_and(|summary| summary.revision == newest)
            });
        if is_doubtful {
            let lost = recorded.records.saturating_sub(records.len());
            let count = if recorded.records == 0 {
                "an unknown number of".into()
            } else {
                lost.to_string()
            };
            repairs.push(format!("neither copy of the store was whole and current, and {count} objects were lost; no volume's data is touched, so apply their manifests again"));
        }
        records.extend([summary.record()]);

        let mut copies = Vec::new();
        for ((copy, contents), (path, name)) in found.iter_mut().zip(paths.iter().zip(FILES)) {
            let is_damaged = !is_new && !is_usable(contents);
            let current = copy.take().filter(|_| !is_damaged && contents.records == records);
            match current
                .map_or_else(|| Replica::rebuild(path, &records, migrations, is_damaged), Ok)
            {
                Ok(copy) => copies.push(copy),
                // The other copy is whole, and the next write rebuilds both.
                Err(error) if !is_new && !is_doubtful => {
                    repairs.push(format!("{name} is behind, and cannot be rebuilt yet ({error})"));
                    continue;
                }
                Err(error) => return Err(StoreError::Rebuild(path.clone(), error)),
            }
            if is_damaged {
                repairs.push(format!(
                    "{name} was rebuilt ({})",
                    contents.damage.as_deref().unwrap_or("records were missing")
                ));
            }
        }
        records.remove(SUMMARY_KEY);
        if copies.len() < FILES.len() {
            copies.clear();
        }
        let mirror = Self { paths, copies, owed: BTreeMap::new(), migrations, reserve };
        Ok((mirror, Loaded { records, summary, is_doubtful, repairs }))
    }

    /// Writes the changes to both copies. They are committed once the first copy has them, since the newer copy wins at
    /// the next start. `everything` returns the whole state with the changes applied, in case a copy must be rebuilt.
    pub fn write(
        &mut self,
        changes: &[(String, Option<Row>)],
        summary: Totals,
        everything: impl FnOnce() -> (Rows, Totals),
    ) -> Result<(), StoreError> {
        let (summary_key, summary) = summary.record();
        let mut written = 0;
        for copy in &mut self.copies {
            let owed = if written == 0 { BTreeMap::new() } else { std::mem::take(&mut self.owed) };
            let mut write = || {
                let changes = changes.iter().map(|(key, record)| (key, record));
                let all = owed.iter().chain(changes).map(|(key, record)| (key, record.as_ref()));
                copy.write(all.chain([(&summary_key, Some(&summary))]))
            };
            let result = write()
                .or_else(|error| if self.reserve.make_room() { write() } else { Err(error) });
            match result {
                Ok(()) => written += 1,
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => {
                    if written == 0 {
                        return Err(error.into());
                    }
                    self.owed = owed.into_iter().chain(changes.iter().cloned()).collect();
                    return Ok(());
                }
                Err(_) => break,
            }
            steps::done();
        }
        if written < FILES.len() {
            let (mut records, summary) = everything();
            records.extend([summary.record()]);
            self.reserve.make_room();
            self.copies.clear();
            self.owed.clear();
            for path in &self.paths {
                match Replica::rebuild(path, &records, self.migrations, false) {
                    Ok(copy) => self.copies.push(copy),
                    Err(error) if written == 0 && self.copies.is_empty() => {
                        return Err(StoreError::Rebuild(path.clone(), error));
                    }
                    Err(error) => {
                        tracing::error!(
                            "the store has one current copy, since {} cannot be written: {error}",
                            path.display()
                        );
                        self.copies.clear();
                        break;
                    }
                }
            }
        }

        Ok(())
    }
}

fn is_whole(contents: &ReplicaContents) -> bool {
    let counted = Totals::of(&contents.records).map_or(0, |summary| summary.records + 1);
    contents.damage.is_none() && contents.records.len() == counted
}

/// Merges the rows of the two copies. If a copy is undamaged and up to date, its rows are used alone, so that deleted
/// rows stay deleted. Otherwise the result has every key of either copy, each with its newest row.
fn merge(replicas: &[&ReplicaContents; 2]) -> Rows {
    let newest =
        |contents: &ReplicaContents| contents.records.values().map(|record| record.revision).max();
    let latest = replicas.iter().map(|contents| newest(contents)).max().flatten();
    if let Some(truth) =
        replicas.iter().find(|contents| is_whole(contents) && newest(contents) == latest)
    {
        return truth.records.clone();
    }
    let mut all: Vec<_> = replicas.iter().flat_map(|contents| contents.records.clone()).collect();
    all.sort_by_key(|(_, record)| record.revision);
    let mut merged = Rows::new();
    merged.extend(all);
    merged
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::replica::MIGRATIONS;
    use super::*;

    const RECORDS: u64 = 60;

    fn record(number: u64) -> (String, Row) {
        (
            format!("key-{number:03}"),
            Row { revision: number, body: format!("body-{number:03}-").repeat(20).into() },
        )
    }

    fn open(
        dir: &Path,
        migrations: &'static [&'static str],
    ) -> Result<(Mirror, Loaded), StoreError> {
        Mirror::open(dir, migrations, Arc::new(Reserve::new(dir)))
    }

    fn filled() -> (tempfile::TempDir, Rows) {
        let dir = tempfile::tempdir().unwrap();
        let records = Rows::from_iter((1..=RECORDS).map(record));
        let (mut mirror, loaded) = open(dir.path(), MIGRATIONS).unwrap();
        assert!(loaded.repairs.is_empty());
        let changes: Vec<_> =
            records.iter().map(|(key, record)| (key.clone(), Some(record.clone()))).collect();
        mirror
            .write(
                &changes,
                Totals { revision: RECORDS, records: records.len(), last_deletion: 0 },
                Default::default,
            )
            .unwrap();
        (dir, records)
    }

    fn load(dir: &tempfile::TempDir) -> Loaded {
        open(dir.path(), MIGRATIONS).unwrap().1
    }

    fn spoil_record(dir: &tempfile::TempDir, file: &str, number: u64) {
        let mut bytes = fs::read(dir.path().join(file)).unwrap();
        let needle = format!("body-{number:03}");
        let places: Vec<_> =
            (0..bytes.len()).filter(|&at| bytes[at..].starts_with(needle.as_bytes())).collect();
        places.into_iter().for_each(|at| bytes[at] ^= 1);
        fs::write(dir.path().join(file), bytes).unwrap();
    }

    #[test]
    fn any_damage_to_one_copy_is_repaired_from_the_other() {
        let ((dir, records), mut random, mut repaired) = (filled(), fastrand::Rng::with_seed(1), 0);
        for round in 0..200 {
            let path = dir.path().join(FILES[round % 2]);
            let mut bytes = fs::read(&path).unwrap();
            let at = random.usize(..if round % 3 == 0 { 100 } else { bytes.len() });
            match round % 7 {
                0 => bytes.truncate(at),
                1 => random.fill(&mut bytes[at..]),
                _ => bytes[at] ^= random.u8(1..),
            }
            fs::write(&path, bytes).unwrap();
            let loaded = load(&dir);
            assert!(loaded.records == records, "round {round}");
            repaired += loaded.repairs.len();
        }
        assert!(repaired > 60 && load(&dir).repairs.is_empty(), "{repaired}");
    }

    #[test]
    fn two_damaged_copies_give_all_that_either_has() {
        let (dir, mut records) = filled();
        [(0, 3), (0, 9), (1, 9), (1, 20)]
            .into_iter()
            .for_each(|(file, number)| spoil_record(&dir, FILES[file], number));
        records.remove(&record(9).0);
        let loaded = load(&dir);
        assert!(
            loaded.records == records && loaded.repairs[0].contains("1 objects were lost"),
            "{:?}",
            loaded.repairs
        );
        assert!(dir.path().join("store.db.damaged").exists());
    }

    #[test]
    fn a_copy_that_is_behind_brings_back_nothing() {
        for file in FILES {
            let (dir, mut records) = filled();
            let old = fs::read(dir.path().join(file)).unwrap();
            records.remove(&record(5).0);
            let summary = Totals {
                revision: RECORDS + 1,
                records: records.len(),
                last_deletion: RECORDS + 1,
            };
            open(dir.path(), MIGRATIONS)
                .unwrap()
                .0
                .write(&[(record(5).0, None)], summary, Default::default)
                .unwrap();
            fs::write(dir.path().join(file), old).unwrap();
            let loaded = load(&dir);
            assert!(loaded.records == records && loaded.summary == summary);
        }
    }

    #[test]
    fn a_later_schema_migrates_the_store_and_an_earlier_release_leaves_it_alone() {
        const LATER: &[&str] = &[MIGRATIONS[0], "ALTER TABLE records ADD COLUMN note TEXT"];
        let (dir, records) = filled();
        for _ in 0..2 {
            let (_, loaded) = open(dir.path(), LATER).unwrap();
            assert!(loaded.records == records && loaded.repairs.is_empty());
        }
        assert!(matches!(open(dir.path(), MIGRATIONS), Err(StoreError::TooNew(2))));
        assert!(open(dir.path(), LATER).unwrap().1.records == records);
    }
}
