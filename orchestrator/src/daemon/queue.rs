//! The objects that are due to be reconciled. One worker at a time has any object.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use bulkhead_proto::Key;

#[derive(Default)]
struct Agenda {
    by_time: BTreeSet<(Instant, Key)>,
    by_key: BTreeMap<Key, Instant>,
    taken: BTreeSet<Key>,
}

#[derive(Default)]
pub struct Queue {
    agenda: Mutex<Agenda>,
    changed: Condvar,
}

impl Queue {
    /// An object that is due sooner stays due sooner.
    pub fn add(&self, key: Key, delay: Duration) {
        let (mut agenda, due) = (locked(&self.agenda), Instant::now() + delay);
        match agenda.by_key.get(&key).copied() {
            Some(sooner) if sooner <= due => return,
            Some(later) => _ = agenda.by_time.remove(&(later, key.clone())),
            None => {}
        }
        agenda.by_key.insert(key.clone(), due);
        agenda.by_time.insert((due, key));
        self.changed.notify_one();
    }

    /// Waits for an object. Call `release` when done with it.
    pub fn take(&self) -> Key {
        let mut agenda = locked(&self.agenda);
        loop {
            let next = agenda.by_time.iter().find(|(_, key)| !agenda.taken.contains(key)).cloned();
            let wait = next.as_ref().map_or(Duration::from_secs(3600), |(due, _)| {
                due.saturating_duration_since(Instant::now())
            });
            if let Some(next) = next.filter(|_| wait.is_zero()) {
                agenda.by_time.remove(&next);
                agenda.by_key.remove(&next.1);
                agenda.taken.insert(next.1.clone());
                // Another worker takes over the watch for the next one.
                self.changed.notify_one();
                return next.1;
            }
            agenda =
                self.changed.wait_timeout(agenda, wait).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub fn release(&self, key: &Key) {
        locked(&self.agenda).taken.remove(key);
    }
}
