//! The objects that are due to be reconciled. An object has one pass at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use bulkhead_proto::Key;

/// The most passes that run at once. A pass that has lasted `FRESH_FOR` is taken to be waiting, as for a backend that
/// does not answer, and no longer counts. So slow objects, however many, do not hold up the others.
const MAX_FRESH: usize = 8;
const FRESH_FOR: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Schedule {
    by_time: BTreeSet<(Instant, Key)>,
    by_key: BTreeMap<Key, Instant>,
    taken: BTreeSet<Key>,
    /// The passes that count against the limit, with when each began.
    fresh: Vec<(Instant, Key)>,
}

/// Hands out objects in the order in which their passes are due.
#[derive(Default)]
pub struct WorkQueue {
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

impl WorkQueue {
    /// Schedules a pass after `delay`, unless one is due sooner.
    pub fn add(&self, key: Key, delay: Duration) {
        let mut schedule = locked(&self.schedule);
        let due = Instant::now() + delay;
        match schedule.by_key.get(&key).copied() {
            Some(sooner) if sooner <= due => return,
            Some(later) => _ = schedule.by_time.remove(&(later, key.clone())),
            None => {}
        }
        schedule.by_key.insert(key.clone(), due);
        schedule.by_time.insert((due, key));
        self.changed.notify_one();
    }

    /// Waits until an object's pass is due, and returns its key. Call `release` when the pass has ended.
    pub fn take(&self) -> Key {
        let mut schedule = locked(&self.schedule);
        loop {
            let now = Instant::now();
            schedule.fresh.retain(|&(began, _)| now < began + FRESH_FOR);
            let has_room_at = match schedule.fresh.first() {
                Some(&(began, _)) if schedule.fresh.len() >= MAX_FRESH => began + FRESH_FOR,
                _ => now,
            };
            let next =
                schedule.by_time.iter().find(|(_, key)| !schedule.taken.contains(key)).cloned();
            let wait = next.as_ref().map_or(Duration::from_secs(3600), |&(due, _)| {
                due.max(has_room_at).saturating_duration_since(now)
            });
            if let Some(next) = next.filter(|_| wait.is_zero()) {
                schedule.by_time.remove(&next);
                schedule.by_key.remove(&next.1);
                schedule.taken.insert(next.1.clone());
                schedule.fresh.push((now, next.1.clone()));
                return next.1;
            }
            schedule =
                self.changed.wait_timeout(schedule, wait).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub fn release(&self, key: &Key) {
        let mut schedule = locked(&self.schedule);
        schedule.taken.remove(key);
        schedule.fresh.retain(|(_, fresh)| fresh != key);
        self.changed.notify_one();
    }
}
