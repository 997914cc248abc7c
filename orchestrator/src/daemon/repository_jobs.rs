//! What the daemon remembers of its work on repositories. A new daemon begins with none of it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_host::locked;

/// The most backups and verifications that run at once. Each has a worker that compresses on every processor.
const MAX_JOBS: usize = 4;
const MAX_JOBS_OF_NAMESPACE: usize = 2;

/// What a repository's backups were listed for.
#[derive(PartialEq)]
pub struct ListingScope {
    pub created_version: u64,
    pub generation: u32,
    pub namespaces: BTreeSet<String>,
}

/// The long jobs under way, and when each repository was last listed.
#[derive(Default)]
pub struct RepositoryJobs {
    /// The namespace of each job.
    running: Mutex<Vec<String>>,
    listed: Mutex<HashMap<String, (ListingScope, Instant)>>,
}

/// Leave to run one long job. Dropping it lets another run.
pub struct JobPermit<'a> {
    jobs: &'a RepositoryJobs,
    namespace: String,
}

impl RepositoryJobs {
    /// None while the host or the namespace has as many jobs as it may.
    pub fn permit(&self, namespace: &str) -> Option<JobPermit<'_>> {
        let mut running = locked(&self.running);
        let own = running.iter().filter(|other| *other == namespace).count();
        (running.len() < MAX_JOBS && own < MAX_JOBS_OF_NAMESPACE).then(|| {
            running.push(namespace.into());
            JobPermit { jobs: self, namespace: namespace.into() }
        })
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
        let mut running = locked(&self.jobs.running);
        if let Some(index) = running.iter().position(|other| *other == self.namespace) {
            running.swap_remove(index);
        }
    }
}
