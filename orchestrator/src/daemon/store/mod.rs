//! The desired state. It is read from memory, and a change counts once two files on disk have it.

mod copy;
mod mirror;
mod state;

use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bulkhead_host::locked;
use bulkhead_proto::{Key, Kind, Object};
use prost::Message;
use tokio::sync::watch;

use self::copy::{MIGRATIONS, Record, Records};
pub use self::mirror::StoreError;
use self::mirror::{Mirror, Summary};
pub use self::state::{State, Stored};
use super::queue::Queue;
use super::timestamp;

pub struct Store {
    inner: Mutex<(State, Mirror)>,
    revision: watch::Sender<u64>,
    /// The objects that a change has given something to do.
    pub queue: Queue,
}

fn record_key(key: &Key) -> String {
    format!("{}/{}/{}", key.kind.name, key.namespace, key.name)
}

fn record(object: &Object) -> Record {
    Record { revision: object.meta().resource_version, body: object.encode_to_vec() }
}

fn records(state: &State) -> Records {
    state.all().map(|(key, object)| (record_key(key), record(object))).collect()
}

impl Store {
    /// Also returns what had to be repaired.
    pub fn open(dir: &Path) -> Result<(Self, Vec<String>), StoreError> {
        let mut spared = Vec::new();
        let (mut mirror, loaded) = Mirror::open(dir, MIGRATIONS)?;
        let (mut state, queue) = (State::default(), Queue::default());
        (state.revision, state.forgotten_until) =
            (loaded.summary.revision, loaded.summary.last_deletion);
        for (key, stored) in loaded.records {
            // Its checksum holds, so it is of a kind that a later release added.
            let object = Object::decode(stored.body.as_slice())
                .ok()
                .filter(|object| Kind::find(&object.kind).is_ok());
            let mut object = object.ok_or(StoreError::UnknownKind(key))?;
            // An old record of a deletion could take the data of a later object of the same name.
            if loaded.is_doubtful && object.is_being_deleted() && !object.schema().rule.derived {
                object.meta_mut().deletion_timestamp.clear();
                state.revision += 1;
                object.meta_mut().resource_version = state.revision;
                spared.push((record_key(&object.key()), Some(record(&object))));
            }
            queue.add(object.key(), Default::default());
            state.set(&object.key(), Some(Arc::new(object)));
        }
        if !spared.is_empty() {
            let summary = Summary { revision: state.revision, ..loaded.summary };
            mirror.write(&spared, summary, || records(&state))?;
        }
        Ok((
            Self {
                revision: watch::Sender::new(state.revision),
                inner: Mutex::new((state, mirror)),
                queue,
            },
            loaded.repairs,
        ))
    }

    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&locked(&self.inner).0)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.read(|state| state.get(key).cloned())
    }

    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Makes all of the changes, or on an error none.
    pub fn transact<T, E: From<StoreError>>(
        &self,
        change: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let (state, mirror) = &mut *locked(&self.inner);
        let mut transaction = Transaction {
            first_revision: state.revision,
            state,
            undo: Vec::new(),
            deletions: Vec::new(),
        };
        let result = change(&mut transaction)?;
        if !transaction.undo.is_empty() {
            transaction.save(mirror)?;
            transaction
                .commit()
                .into_iter()
                .for_each(|key| self.queue.add(key, Default::default()));
            self.revision.send_replace(transaction.revision);
        }
        Ok(result)
    }
}

/// Reads see its changes. They are undone when it is dropped, unless it has been committed.
pub struct Transaction<'a> {
    state: &'a mut State,
    first_revision: u64,
    undo: Vec<(Key, Option<Arc<Object>>)>,
    deletions: Vec<(u64, Arc<Object>)>,
}

impl Deref for Transaction<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state
    }
}

impl Transaction<'_> {
    /// Stores the object, with the metadata that is the store's to set, unless nothing has changed.
    pub fn put(&mut self, mut object: Object) -> Arc<Object> {
        let (key, revision) = (object.key(), self.state.revision + 1);
        let old = self.state.get(&key).cloned();
        let has_new_spec = old.as_ref().is_none_or(|old| old.spec != object.spec);
        let (metadata, before) = (object.meta_mut(), old.as_deref().map(Object::meta));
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

    fn save(&self, mirror: &mut Mirror) -> Result<(), StoreError> {
        let changes: Vec<_> = self
            .undo
            .iter()
            .map(|(key, _)| (record_key(key), self.get(key).map(|object| record(object))))
            .collect();
        let last_deletion =
            self.deletions.last().map_or(self.state.last_deletion(), |&(revision, _)| revision);
        let summary = Summary { revision: self.revision, records: self.all().len(), last_deletion };
        mirror.write(&changes, summary, || records(self))
    }

    /// Returns the objects that may have something to do now.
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
            // A namespace or an image may have thousands, and none of them waits for its status.
            affected
                .extend(self.dependents(&key).take_while(|_| !key.kind.rule.host_wide).cloned());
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
