//! What a controller works with while it reconciles one object.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_proto::{CommonStatus, ConditionType, Key, Object, Phase, Severity, without_paths};
use prost::Message;

use super::conditions::{Unmet, common, own_fields};
use super::context::Daemon;
use super::events::put_event;
use super::store::{StoreError, Transaction};
use super::timers::Timers;

/// A failure that ends a pass early. The pass is tried again later.
#[derive(Debug, thiserror::Error)]
pub enum ReconcileError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// When to look at the object again, if nothing changes meanwhile.
pub type Next = Result<Option<Duration>, ReconcileError>;

/// One run of a controller over one object.
pub struct Pass<'a> {
    pub daemon: &'a Daemon,
    pub object: Arc<Object>,
    pub key: Key,
    pub timers: Timers,
    pub began: Instant,
    /// Writes that are deferred to the transaction that stores the status. They are batched because each transaction
    /// waits for the disk.
    derived: Vec<DeferredWrite>,
    /// If set, the next status is saved to disk before anyone can see it, as far as the disk allows. This is for a
    /// fact, such as a lost write, that must not be shown and then forgotten in a crash.
    pub saves_status_first: bool,
}

type DeferredWrite = Box<dyn FnOnce(&mut Transaction)>;

impl<'a> Pass<'a> {
    pub fn new(daemon: &'a Daemon, object: Arc<Object>, timers: Timers) -> Self {
        let key = object.key();
        Self {
            daemon,
            object,
            key,
            timers,
            began: Instant::now(),
            derived: Vec::new(),
            saves_status_first: false,
        }
    }

    /// After a pass has failed, marks a Ready volume, network or share as Degraded, since the pass could not confirm
    /// that it works.
    pub fn report_error(&mut self, message: String) {
        let Some(object) = self.daemon.store.get(&self.key) else { return };
        if !self.key.kind.has_backend() || object.phase() != Some(Phase::Ready) {
            return;
        }
        let mut common: CommonStatus = object.status();
        let failed = self.common(
            Phase::Degraded,
            &[(ConditionType::Ready, Err(("Error", without_paths(&message))))],
        );
        common.conditions.retain(|condition| !condition.is(ConditionType::Ready));
        let conditions = [failed.conditions, common.conditions].concat();
        let common = CommonStatus { phase: failed.phase, conditions, ..common };
        let _ = self.store_status([common.encode_to_vec(), own_fields(&object.status)].concat());
    }

    /// Whether the object still has the spec that the pass began with, and is not being deleted. A long pass polls this.
    pub fn is_current(&self) -> bool {
        self.daemon.still_has(&self.object)
            && self.daemon.store.get(&self.key).is_some_and(|now| now.spec == self.object.spec)
    }

    /// The status with this phase, for the present spec, and with these conditions.
    pub fn common(
        &self,
        phase: Phase,
        conditions: &[(ConditionType, Result<(), Unmet>)],
    ) -> CommonStatus {
        common(&self.object, phase, conditions)
    }

    /// Stores the status, and returns false if the spec has changed meanwhile.
    pub fn report(
        &mut self,
        common: &CommonStatus,
        own: &impl Message,
    ) -> Result<bool, StoreError> {
        // Concatenating two encoded protobuf messages merges their fields.
        self.store_status([common.encode_to_vec(), own.encode_to_vec()].concat())
    }

    /// As [`Self::report`], for a status that is encoded already.
    pub fn store_status(&mut self, status: Vec<u8>) -> Result<bool, StoreError> {
        let generation = self.object.meta().generation;
        let put = |transaction: &mut Transaction, status| {
            let now =
                transaction.get(&self.key).filter(|now| now.meta().generation == generation)?;
            Some(transaction.put(Object { status, ..Object::clone(now) }))
        };
        if std::mem::take(&mut self.saves_status_first) {
            // Ignore a failure to save. The `record` below then still makes the status visible.
            let _ = self
                .daemon
                .store
                .transact(|transaction| Ok::<_, StoreError>(put(transaction, status.clone())));
        }
        self.daemon.store.record(|transaction| {
            self.derived.drain(..).for_each(|change| change(transaction));
            let Some(object) = put(transaction, status) else { return Ok(false) };
            self.object = object;
            Ok(true)
        })
    }

    /// Defers a write until the next [`Self::report`].
    pub fn derive(&mut self, change: impl FnOnce(&mut Transaction) + 'static) {
        self.derived.push(Box::new(change));
    }

    pub fn derive_event(
        &mut self,
        severity: Severity,
        reason: &'static str,
        message: String,
        times: u64,
    ) {
        let about = self.key.clone();
        self.derive(move |transaction| {
            put_event(transaction, &about, severity, reason, &message, times)
        });
    }

    pub fn note(&self, reason: &str, message: &str) -> Result<(), StoreError> {
        self.daemon.record_event(&self.key, Severity::Normal, reason, message, 1)
    }

    pub fn warn(&self, reason: &str, message: &str) -> Result<(), StoreError> {
        self.daemon.record_event(&self.key, Severity::Warning, reason, message, 1)
    }
}
