//! One of the store's two SQLite files: checksummed rows under text keys.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rusqlite::{Connection, params};

/// Entry `n` takes a file from schema `n` to schema `n + 1`. Released entries never change.
pub const MIGRATIONS: &[&str] = &[
    "CREATE TABLE records (key TEXT PRIMARY KEY, revision INTEGER NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL)",
];

/// One encoded object, with the revision at which it was written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    pub revision: u64,
    pub body: Vec<u8>,
}

impl Row {
    fn checksum(&self, key: &str) -> u32 {
        crc32fast::hash(&[key.as_bytes(), &[0], &self.revision.to_le_bytes(), &self.body].concat())
    }
}

/// Rows by their keys.
pub type Rows = BTreeMap<String, Row>;

/// All that could be read from a file.
#[derive(Default)]
pub struct ReplicaContents {
    pub records: Rows,
    pub damage: Option<String>,
    /// The schema, if it is one that this release does not know.
    pub newer_schema: Option<u32>,
}

/// An open SQLite file of the store.
pub struct Replica(Connection);

impl Replica {
    fn open(path: &Path) -> rusqlite::Result<Self> {
        let connection = Connection::open(path)?;
        // No write-ahead log, since damage to one would undo commits without a trace. This way
        // every commit is in the one file, under the rows' checksums. The rollback journal keeps
        // its blocks between commits, so that a full disk seldom stops a commit.
        connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL",
        )?;
        Ok(Self(connection))
    }

    /// Migrates the file to the latest schema. If the file's schema is newer than that, returns its number.
    fn migrate(&mut self, migrations: &[&str]) -> rusqlite::Result<Option<u32>> {
        let schema: u32 = self.0.pragma_query_value(None, "user_version", |row| row.get(0))?;
        for (migration, next) in migrations.iter().zip(1u32..).skip(schema as usize) {
            let transaction = self.0.transaction()?;
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", next)?;
            transaction.commit()?;
        }
        Ok((schema as usize > migrations.len()).then_some(schema))
    }

    /// Opens the file, making or migrating it as needed, and reads every sound record.
    pub fn load(path: &Path, migrations: &[&str]) -> (Option<Self>, ReplicaContents) {
        let mut contents = ReplicaContents::default();
        let loaded = Self::open(path).and_then(|mut copy| {
            contents.newer_schema = copy.migrate(migrations)?;
            if contents.newer_schema.is_none() {
                copy.read(&mut contents)?;
            }
            Ok(copy)
        });
        let copy = loaded.inspect_err(|error| contents.damage = Some(error.to_string())).ok();
        (copy, contents)
    }

    fn read(&self, contents: &mut ReplicaContents) -> rusqlite::Result<()> {
        let mut statement = self.0.prepare("SELECT key, revision, body, checksum FROM records")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let fields = <(String, i64, Vec<u8>, u32)>::try_from(row);
            let record = fields.map(|(key, revision, body, checksum)| {
                (key, Row { revision: revision as u64, body }, checksum)
            });
            match record {
                Ok((key, record, checksum)) if record.checksum(&key) == checksum => {
                    _ = contents.records.insert(key, record)
                }
                _ => contents.damage = Some("a record fails its checksum".into()),
            }
        }
        let verdict: String =
            self.0.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            contents.damage = Some(verdict.replace('\n', " "));
        }
        Ok(())
    }

    /// Writes all of the changes or none. A key with no row is removed.
    pub fn write<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a String, Option<&'a Row>)>,
    ) -> rusqlite::Result<()> {
        let transaction = self.0.transaction()?;
        let mut put = transaction.prepare(
            "INSERT OR REPLACE INTO records (key, revision, body, checksum) VALUES (?, ?, ?, ?)",
        )?;
        let mut remove = transaction.prepare("DELETE FROM records WHERE key = ?")?;
        for (key, record) in changes {
            match record {
                Some(record) => put.execute(params![
                    key,
                    record.revision as i64,
                    record.body,
                    record.checksum(key)
                ])?,
                None => remove.execute([key])?,
            };
        }
        drop((put, remove));
        transaction.commit()
    }

    /// Replaces the file at `path`, which must be closed, with a new file that has these records. If the old file was
    /// damaged, a copy is kept with the suffix `.damaged`.
    pub fn rebuild(
        path: &Path,
        records: &Rows,
        migrations: &[&str],
        was_damaged: bool,
    ) -> io::Result<Self> {
        let beside = |suffix: &str| PathBuf::from(format!("{}{suffix}", path.display()));
        let build = || -> rusqlite::Result<()> {
            let mut fresh = Self::open(&beside(".new"))?;
            fresh.migrate(migrations)?;
            fresh.write(records.iter().map(|(key, record)| (key, Some(record))))?;
            fresh.0.close().map_err(|(_, error)| error)
        };
        let remove_new = || {
            for stale in [".new", ".new-journal"] {
                let _ = fs::remove_file(beside(stale));
            }
        };
        remove_new();
        build().inspect_err(|_| remove_new()).map_err(io::Error::other)?;
        if was_damaged {
            let _ = fs::copy(path, beside(".damaged"));
        }
        let _ = fs::remove_file(beside("-journal"));
        fs::rename(beside(".new"), path)?;
        remove_new();
        fs::File::open(path.with_file_name("."))?.sync_all()?;
        Self::open(path).map_err(io::Error::other)
    }
}
