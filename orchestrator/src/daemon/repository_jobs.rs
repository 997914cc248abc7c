//! What the daemon remembers of its work on repositories. A new daemon begins with none of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use bulkhead_proto::Key;

use super::queue::WorkQueue;

/// The most backups and verifications that run at once. Each has a worker that compresses on every processor.
const MAX_JOBS: usize = 8;
/// A namespace gets a second job only while fewer than this run, which leaves room for the others' first.
const MAX_JOBS_FOR_SECOND: usize = 4;

/// What a repository's backups were listed for.
#[derive(PartialEq)]
pub struct ListingScope {
    pub created_version: u64,
    pub generation: u32,
    pub namespaces: BTreeSet<String>,
}

#[derive(Default)]
struct Jobs {
    /// What each job reads: a volume, a machine, a backup or a repository.
    running: BTreeSet<Key>,
    /// For each of those, the backups that wait for it, by their `created_version`.
    waiting: BTreeMap<Key, BTreeMap<u64, Key>>,
}

/// The long jobs under way, and when each repository was last listed.
#[derive(Default)]
pub struct RepositoryJobs {
    jobs: Mutex<Jobs>,
    listed: Mutex<HashMap<String, (ListingScope, Instant)>>,
}

/// Leave to run one long job. Dropping it queues a pass for the backups that are next.
pub struct JobPermit<'a> {
    jobs: &'a Mutex<Jobs>,
    queue: &'a WorkQueue,
    subject: Key,
}

impl RepositoryJobs {
    /// None while the subject is being read, or the host or the namespace has as many jobs as it may. `backup`, with
    /// its `created_version`, then gets a pass in its turn.
    pub fn permit<'a>(
        &'a self,
        queue: &'a WorkQueue,
        subject: &Key,
        backup: Option<(u64, &Key)>,
    ) -> Option<JobPermit<'a>> {
        let mut jobs = locked(&self.jobs);
        let most = match jobs
            .running
            .iter()
            .filter(|other| other.namespace == subject.namespace)
            .count()
        {
            0 => MAX_JOBS,
            1 => MAX_JOBS_FOR_SECOND,
            _ => 0,
        };
        if jobs.running.len() < most && jobs.running.insert(subject.clone()) {
            return Some(JobPermit { jobs: &self.jobs, queue, subject: subject.clone() });
        }
        if let Some((version, key)) = backup {
            jobs.waiting.entry(subject.clone()).or_default().insert(version, key.clone());
        }
        None
    }

    /// Returns true, and takes the repository for listed, unless it has been for this scope within `interval`.
    pub fn is_listing_due(&self, name: &str, scope: ListingScope, interval: Duration) -> bool {
        let mut listed = locked(&self.listed);
        let is_due =
            listed.get(name).is_none_or(|(last, at)| *last != scope || at.elapsed() > interval);
        if is_due {
            listed.insert(name.into(), (scope, Instant::now()));
        }
        is_due
    }

    /// Makes the repository's next pass list it.
    pub fn forget_listing(&self, name: &str) {
        locked(&self.listed).remove(name);
    }
}

impl Drop for JobPermit<'_> {
    fn drop(&mut self) {
        let Jobs { running, waiting } = &mut *locked(self.jobs);
        running.remove(&self.subject);
        waiting.retain(|subject, backups| {
            if !running.contains(subject)
                && let Some((_, oldest)) = backups.pop_first()
            {
                self.queue.add(oldest, Duration::ZERO);
            }
            !backups.is_empty()
        });
    }
}
