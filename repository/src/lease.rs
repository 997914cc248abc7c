//! Locks on a pool, which keep a collection from freeing a chunk that a backup under way counts on.
//!
//! Whoever wants a lock stores an object, and then lists the others. Of two that conflict, at least one sees the other.
//! A holder rewrites its object every few seconds, and commits nothing once it has failed to for a while. Others take
//! a lock for dead after they have watched it stay the same for longer than that. So no two hosts' clocks are compared.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::chunk::Pool;
use crate::error::{RepositoryError, Result};
use crate::store::{Store, random_name};

const RENEWAL: Duration = Duration::from_secs(5);
/// A holder gives up after this long without a renewal.
const VALID_FOR: Duration = Duration::from_secs(30);
/// The rest of this time is for a dead holder's last requests.
const DEAD_AFTER: Duration = Duration::from_secs(60);
const RECHECK: Duration = Duration::from_millis(500);

/// What a lock is for. Only backups go together.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Purpose {
    Backup,
    Collection,
}

/// The time since the boot, which goes on while the host is suspended.
fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// A lock that is held.
pub struct Lease<'a> {
    store: &'a Store,
    path: String,
    /// When the last renewal was sent.
    renewed_at: Cell<Duration>,
}

impl<'a> Lease<'a> {
    /// Waits for the lock. A collection does not wait for a holder that is alive, and gets None.
    pub async fn take(store: &'a Store, pool: &Pool, purpose: Purpose) -> Result<Option<Self>> {
        let folder = format!("locks/{pool}");
        let path = format!("{folder}/{purpose}-{}", random_name());
        let conflicts = async || {
            let mut others = store.list(&folder).await?;
            others.retain(|other| {
                let is_backup =
                    other.location.filename().is_some_and(|it| it.starts_with("backup"));
                other.location.as_ref() != path && !(is_backup && purpose == Purpose::Backup)
            });
            Ok::<_, RepositoryError>(others)
        };
        let mut watched = HashMap::new();
        loop {
            let lease = Self { store, path: path.clone(), renewed_at: now().into() };
            store.put(&path, random_name()).await?;
            let mut others = conflicts().await?;
            if others.is_empty() {
                return Ok(Some(lease));
            }
            lease.release().await;
            while !others.is_empty() {
                for other in others {
                    let version = (other.e_tag, other.last_modified);
                    let first = || (version.clone(), now());
                    let (seen, since) = watched.entry(other.location.clone()).or_insert_with(first);
                    if *seen != version && purpose == Purpose::Collection {
                        return Ok(None);
                    } else if *seen != version {
                        (*seen, *since) = first();
                    } else if now() > *since + DEAD_AFTER {
                        store.delete(vec![other.location.to_string()]).await?;
                    }
                }
                tokio::time::sleep(RECHECK.mul_f64(fastrand::f64() + 0.1)).await;
                others = conflicts().await?;
            }
        }
    }

    fn left(&self) -> Duration {
        (self.renewed_at.get() + VALID_FOR).saturating_sub(now())
    }

    /// Fails if the lock may have lapsed. Call it right before anything that only the holder may do.
    pub fn check(&self) -> Result<()> {
        if self.left().is_zero() { Err(RepositoryError::LeaseLapsed) } else { Ok(()) }
    }

    /// Renews the lock for as long as `work` takes, and then releases it. The work is dropped if the lock lapses.
    pub async fn hold<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let renew = async {
            while self.check().is_ok() {
                tokio::time::sleep(RENEWAL.min(self.left())).await;
                let sent_at = now();
                let renewal = self.store.put(&self.path, random_name());
                let renewed = tokio::time::timeout(self.left(), renewal).await;
                if matches!(renewed, Ok(Ok(()))) && self.check().is_ok() {
                    self.renewed_at.set(sent_at);
                }
            }
        };
        let result = tokio::select! {
            biased;
            () = renew => return Err(RepositoryError::LeaseLapsed),
            result = work => result,
        };
        self.release().await;
        result
    }

    /// A lock that cannot be removed is taken for dead in time.
    async fn release(&self) {
        let _ = tokio::time::timeout(RENEWAL, self.store.delete(vec![self.path.clone()])).await;
    }
}
