//! The store of the desired state. Objects are read from memory, and each change is written to two files on disk.

mod mirror;
mod replica;
mod state;

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_host::{describe, locked};
use bulkhead_proto::{Key, Kind, Object, timestamp};
use prost::Message;
use tokio::sync::watch;

pub use self::mirror::StoreError;
use self::mirror::{Mirror, Totals};
use self::replica::{MIGRATIONS, Row, Rows};
pub use self::state::{StoreState, Stored, dependencies};
use super::queue::WorkQueue;
use super::reserve::Reserve;
use super::usage::QuotaUsage;

/// Added to the revision at each start, since the last daemon may have shown revisions that it did
/// not live to save.
const REVISION_GAP: u64 = 1 << 16;
/// After a failure to save, passes leave the next try to housekeeping for this long.
const SAVE_BACKOFF: Duration = Duration::from_secs(1);

/// All objects, in memory and on disk. `disk` is always locked before `memory`.
pub struct Store {
    memory: Mutex<InMemory>,
    disk: Mutex<OnDisk>,
    revision: watch::Sender<u64>,
    /// The objects that are due for a pass. Each change adds those that it affects.
    pub queue: WorkQueue,
}

#[derive(Default)]
struct InMemory {
    state: StoreState,
    /// The objects with recorded changes that the disk does not have yet.
    unsaved: BTreeSet<Key>,
}

struct OnDisk {
    mirror: Mirror,
    failed_at: Option<Instant>,
}

fn changes<'a>(
    state: &StoreState,
    keys: impl Iterator<Item = &'a Key>,
) -> Vec<(String, Option<Row>)> {
    keys.map(|key| (record_key(key), state.get(key).map(|object| record(object)))).collect()
}

fn summary(state: &StoreState) -> Totals {
    Totals {
        revision: state.revision,
        records: state.all().len(),
        last_deletion: state.last_deletion(),
    }
}

fn record_key(key: &Key) -> String {
    format!("{}/{}/{}", key.kind.name(), key.namespace, key.name)
}

fn record(object: &Object) -> Row {
    Row { revision: object.meta().resource_version, body: object.encode_to_vec() }
}

fn records(state: &StoreState) -> Rows {
    state.all().map(|(key, object)| (record_key(key), record(object))).collect()
}

impl Store {
    /// Loads the store. Also returns what had to be repaired.
    pub fn open(dir: &Path, reserve: Arc<Reserve>) -> Result<(Self, Vec<String>), StoreError> {
        let mut spared = Vec::new();
        let (mut mirror, loaded) = Mirror::open(dir, MIGRATIONS, reserve)?;
        let mut state = StoreState::default();
        let queue = WorkQueue::default();
        (state.revision, state.forgotten_until) =
            (loaded.summary.revision, loaded.summary.last_deletion);
        if state.revision > 0 {
            state.revision += REVISION_GAP;
        }
        for (key, stored) in loaded.records {
            // The row's checksum holds, so an unreadable object is of a kind that a later release
            // added.
            let object = Object::decode(stored.body.as_slice())
                .ok()
                .filter(|object| Kind::find(&object.kind).is_ok());
            let mut object = object.ok_or(StoreError::UnknownKind(key))?;
            // Cancel a deletion that may be out of date, since it could take the data of a later
            // object of the same name.
            if loaded.is_doubtful && object.is_being_deleted() && !object.kind().rule().derived {
                object.meta_mut().deletion_timestamp.clear();
                state.revision += 1;
                object.meta_mut().resource_version = state.revision;
                spared.push((record_key(&object.key()), Some(record(&object))));
            }
            queue.add(object.key(), Default::default());
            state.set(&object.key(), Some(Arc::new(object)));
        }
        if !spared.is_empty() {
            let summary = Totals { revision: state.revision, ..loaded.summary };
            mirror.write(&spared, summary, || (records(&state), summary))?;
        }
        Ok((
            Self {
                revision: watch::Sender::new(state.revision),
                memory: Mutex::new(InMemory { state, unsaved: BTreeSet::new() }),
                disk: Mutex::new(OnDisk { mirror, failed_at: None }),
                queue,
            },
            loaded.repairs,
        ))
    }

    pub fn read<T>(&self, look: impl FnOnce(&StoreState) -> T) -> T {
        look(&locked(&self.memory).state)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.read(|state| state.get(key).cloned())
    }

    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Makes all of the changes durably, or on an error none. This is for what a user has asked for.
    pub fn transact<T, E: From<StoreError>>(
        &self,
        change: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut disk = locked(&self.disk);
        let InMemory { state, unsaved } = &mut *locked(&self.memory);
        let mut transaction = Transaction::begin(state);
        let result = change(&mut transaction)?;
        if !transaction.undo.is_empty() {
            transaction.save(&mut disk.mirror, unsaved)?;
            unsaved.clear();
            self.commit(transaction);
        }
        Ok(result)
    }

    /// Makes all of the changes, or on an error none. They take effect in memory at once. They are saved before this
    /// returns if the disk allows, and otherwise later. This is for facts, such as a status, that are true whether or
    /// not they can be saved.
    pub fn record<T, E>(
        &self,
        change: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut memory = locked(&self.memory);
        let InMemory { state, unsaved } = &mut *memory;
        let mut transaction = Transaction::begin(state);
        let result = change(&mut transaction)?;
        if transaction.undo.is_empty() {
            return Ok(result);
        }
        unsaved.extend(transaction.undo.iter().map(|(key, _)| key.clone()));
        self.commit(transaction);
        drop(memory);
        self.save_recorded();
        Ok(result)
    }

    /// Saves what `record` has left unsaved. Readers are not blocked meanwhile, and one write
    /// serves all callers.
    pub fn save_recorded(&self) {
        let mut disk = locked(&self.disk);
        if disk.failed_at.is_some_and(|at| at.elapsed() < SAVE_BACKOFF) {
            return;
        }
        let mut memory = locked(&self.memory);
        if memory.unsaved.is_empty() {
            return;
        }
        let keys = std::mem::take(&mut memory.unsaved);
        let changes = changes(&memory.state, keys.iter());
        let totals = summary(&memory.state);
        drop(memory);
        let everything = || self.read(|state| (records(state), summary(state)));
        match disk.mirror.write(&changes, totals, everything) {
            Ok(()) => disk.failed_at = None,
            Err(error) => {
                if disk.failed_at.replace(Instant::now()).is_none() {
                    tracing::error!("statuses are kept in memory for now: {}", describe(&error));
                }
                locked(&self.memory).unsaved.extend(keys);
            }
        }
    }

    fn commit(&self, mut transaction: Transaction) {
        for key in transaction.commit() {
            self.queue.add(key, Duration::ZERO);
        }
        self.revision.send_replace(transaction.revision);
    }

    /// Adds bytes that belong to no object yet to a namespace's usage, if `check` allows.
    pub fn reserve_storage<E>(
        &self,
        namespace: &str,
        bytes: u64,
        check: impl FnOnce(&StoreState) -> Result<(), E>,
    ) -> Result<(), E> {
        let state = &mut locked(&self.memory).state;
        check(state)?;
        state.count(namespace, QuotaUsage { storage: bytes, ..QuotaUsage::default() }, true);
        self.queue.add(Key::of_namespace(namespace), Duration::ZERO);
        Ok(())
    }

    pub fn release_storage(&self, namespace: &str, bytes: u64) {
        let usage = QuotaUsage { storage: bytes, ..QuotaUsage::default() };
        locked(&self.memory).state.count(namespace, usage, false);
        self.queue.add(Key::of_namespace(namespace), Duration::ZERO);
    }
}

/// A set of changes to the store. Reads through the transaction already see them. Dropping it undoes them, unless it
/// has been committed.
pub struct Transaction<'a> {
    state: &'a mut StoreState,
    first_revision: u64,
    undo: Vec<(Key, Option<Arc<Object>>)>,
    deletions: Vec<(u64, Arc<Object>)>,
}

impl Deref for Transaction<'_> {
    type Target = StoreState;

    fn deref(&self) -> &StoreState {
        self.state
    }
}

impl<'a> Transaction<'a> {
    fn begin(state: &'a mut StoreState) -> Self {
        Self { first_revision: state.revision, state, undo: Vec::new(), deletions: Vec::new() }
    }

    /// Stores the object, and sets its generation, versions and creation time. Does nothing if the object is unchanged.
    pub fn put(&mut self, mut object: Object) -> Arc<Object> {
        let key = object.key();
        let revision = self.state.revision + 1;
        let old = self.state.get(&key).cloned();
        let has_new_spec = old.as_ref().is_none_or(|old| old.spec != object.spec);
        let metadata = object.meta_mut();
        let before = old.as_deref().map(Object::meta);
        metadata.generation =
            before.map_or(0, |before| before.generation).wrapping_add(has_new_spec.into());
        metadata.created_version = before.map_or(revision, |before| before.created_version);
        metadata.creation_timestamp =
            before.map_or_else(timestamp, |before| before.creation_timestamp.clone());
        metadata.resource_version = before.map_or(0, |before| before.resource_version);
        if let Some(old) = old.filter(|old| **old == object) {
            return old;
        }
        (object.meta_mut().resource_version, self.state.revision) = (revision, revision);
        let object = Arc::new(object);
        let old = self.state.set(&key, Some(Arc::clone(&object)));
        self.undo.push((key, old));
        object
    }

    /// Removes the object and all that is derived from it.
    pub fn remove(&mut self, key: &Key) {
        for key in self.state.derived(key).chain([key]).cloned().collect::<Vec<_>>() {
            if let Some(old) = self.state.set(&key, None) {
                self.state.revision += 1;
                self.deletions.push((self.state.revision, Arc::clone(&old)));
                self.undo.push((key, Some(old)));
            }
        }
    }

    pub fn roll_back(&mut self) {
        for (key, old) in self.undo.drain(..).rev() {
            self.state.set(&key, old);
        }
        self.deletions.clear();
        self.state.revision = self.first_revision;
    }

    /// Writes the changes to disk. The `unsaved` objects are written too, since the [`Totals`] count every object.
    fn save(&self, mirror: &mut Mirror, unsaved: &BTreeSet<Key>) -> Result<(), StoreError> {
        let changes = changes(self, self.undo.iter().map(|(key, _)| key).chain(unsaved));
        let last_deletion =
            self.deletions.last().map_or(self.state.last_deletion(), |&(revision, _)| revision);
        let summary = Totals { last_deletion, ..summary(self) };
        mirror.write(&changes, summary, || (records(self), summary))
    }

    /// Makes the changes final. Returns the objects that need a pass: those that changed, and their dependencies and
    /// dependents.
    fn commit(&mut self) -> Vec<Key> {
        self.first_revision = self.state.revision;
        self.deletions
            .drain(..)
            .for_each(|(revision, object)| self.state.remember_deletion(revision, object));
        let mut affected = Vec::new();
        for (key, old) in std::mem::take(&mut self.undo) {
            affected.extend(
                old.iter().chain(self.get(&key)).flat_map(|object| state::dependencies(object)),
            );
            // Do not wake the dependents of a namespace or an image: there may be thousands, and
            // none waits for its status.
            affected
                .extend(self.dependents(&key).take_while(|_| !key.kind.rule().host_wide).cloned());
            affected.push(key);
        }
        affected
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.roll_back();
    }
}
