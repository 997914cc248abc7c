//! Bringing the world in line with one object at a time.
//!
//! A pass assumes nothing of the one before it, which may have been another daemon's and may have
//! been cut short. It looks at the processes and files, takes the next step, and reports.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_host::{describe, locked};
use bulkhead_proto::{
    CommonStatus, Condition, ConditionType, EventSpec, Key, Kind, Object, Phase, Severity,
    timestamp, without_paths,
};
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use super::store::{StoreError, Transaction};
use super::{Daemon, kinds};

const RETRY: Duration = Duration::from_secs(2);
/// What has run for this long starts again without delay.
const STEADY: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ReconcileError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// When to look at the object again, if nothing changes meanwhile.
pub type Next = Result<Option<Duration>, ReconcileError>;

/// Timers for one object. A new daemon starts them afresh, which only makes it wait a little longer or less.
#[derive(Debug, Default, Clone, Copy)]
pub struct Timers {
    /// The last start, and the generation of the spec that it was for.
    started: Option<(Instant, u32)>,
    quick_failures: u32,
    stopping_since: Option<Instant>,
    checked: Option<Instant>,
    silent_since: Option<Instant>,
}

pub type TimersByObject = HashMap<u64, Timers>;

impl Timers {
    pub fn since_start(&self) -> Option<Duration> {
        self.started.map(|(at, _)| at.elapsed())
    }

    /// How long until the next start is due.
    pub fn backoff(&self, generation: u32) -> Duration {
        let Some((at, _)) = self.started.filter(|&(_, started_for)| started_for == generation)
        else {
            return Duration::ZERO;
        };
        Duration::from_secs(1 << self.quick_failures.min(8))
            .min(MAX_BACKOFF)
            .saturating_sub(at.elapsed())
    }

    pub fn start(&mut self, generation: u32) {
        let is_repeat = self.started.is_some_and(|(_, started_for)| started_for == generation);
        *self = Self {
            started: Some((Instant::now(), generation)),
            quick_failures: if is_repeat { self.quick_failures + 1 } else { 0 },
            ..Self::default()
        };
    }

    /// How long its backend has not answered, from the first pass that found it so.
    pub fn silent_for(&mut self, pass_began: Instant) -> Duration {
        self.silent_since.get_or_insert(pass_began).elapsed()
    }

    pub fn seen_running(&mut self) {
        self.silent_since = None;
        if self.since_start().is_some_and(|age| age > STEADY) {
            self.started = None;
        }
    }

    /// How long it has been stopping, from the first call.
    pub fn stopping_for(&mut self) -> Duration {
        self.started = None;
        self.stopping_since.get_or_insert_with(Instant::now).elapsed()
    }

    /// For a look that costs too much to take in every pass. It is due at once after a start.
    pub fn is_check_due(&mut self, interval: Duration) -> bool {
        let is_due = self.checked.is_none_or(|at| at.elapsed() >= interval);
        self.checked = if is_due { Some(Instant::now()) } else { self.checked };
        is_due
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping_since.is_some()
    }
}

/// One look at one object.
pub struct Pass<'a> {
    pub daemon: &'a Daemon,
    pub object: Arc<Object>,
    pub key: Key,
    pub timers: Timers,
    pub began: Instant,
    /// Stored with the status, since each transaction waits for the disk.
    derived: Vec<DeferredWrite>,
}

type DeferredWrite = Box<dyn FnOnce(&mut Transaction)>;

/// Gives each pass a thread of its own, so that a pass may wait.
pub fn dispatch(daemon: &Arc<Daemon>) {
    loop {
        let key = daemon.store.queue.take();
        let (worker, taken) = (Arc::clone(daemon), key.clone());
        let thread = std::thread::Builder::new().name("reconcile".into());
        if thread.spawn(move || reconcile(&worker, &taken)).is_err() {
            reconcile(daemon, &key);
        }
    }
}

fn reconcile(daemon: &Daemon, key: &Key) {
    if let Some(object) = daemon.store.get(key) {
        let id = object.meta().created_version;
        let timers = locked(&daemon.timers).remove(&id).unwrap_or_default();
        let began = Instant::now();
        let mut pass =
            Pass { daemon, object, key: key.clone(), timers, began, derived: Vec::new() };
        let next = pass.run().unwrap_or_else(|error| {
            let message = describe(&error);
            tracing::error!("{key} in {:?}: {message}", key.namespace);
            let _ = pass.warn("Error", &message);
            pass.report_error(message);
            daemon.reserve.make_room();
            Some(RETRY)
        });
        if let Some(delay) = next {
            locked(&daemon.timers).insert(id, pass.timers);
            daemon.store.queue.add(key.clone(), delay);
        }
    }
    daemon.store.queue.release(key);
}

impl Pass<'_> {
    fn run(&mut self) -> Next {
        let controller = kinds::controller(self.key.kind);
        if !self.object.is_being_deleted() {
            return controller.reconcile(self);
        }
        // Its dependents go first, and wake it as they do.
        if self.daemon.store.read(|state| state.dependents(&self.key).next().is_some()) {
            return Ok(None);
        }
        locked(&self.daemon.deleting).insert(self.key.clone());
        let next = self.delete();
        locked(&self.daemon.deleting).remove(&self.key);
        next
    }

    fn delete(&mut self) -> Next {
        // The deletion may have been cancelled since this pass began.
        if self.daemon.still_has(&self.object) {
            return Ok(Some(Duration::ZERO));
        }
        // The deletion may be in memory only. If the daemon died after removing the data, the next one
        // would have an object without it.
        self.daemon.store.save_recorded();
        let next = kinds::controller(self.key.kind).finalize(self)?;
        if next.is_none() {
            self.daemon.store.record(|transaction| {
                transaction.remove(&self.key);
                Ok::<_, StoreError>(())
            })?;
        }
        Ok(next)
    }

    /// A pass that could not finish has not seen the object work, so it must not stay Ready.
    fn report_error(&mut self, message: String) {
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
        // Encoded messages merge by being joined.
        self.store_status([common.encode_to_vec(), own.encode_to_vec()].concat())
    }

    fn store_status(&mut self, status: Vec<u8>) -> Result<bool, StoreError> {
        self.daemon.store.record(|transaction| {
            self.derived.drain(..).for_each(|change| change(transaction));
            let is_same =
                |now: &&Arc<Object>| now.meta().generation == self.object.meta().generation;
            let Some(now) = transaction.get(&self.key).filter(is_same) else { return Ok(false) };
            self.object = transaction.put(Object { status, ..Object::clone(now) });
            Ok(true)
        })
    }

    /// For the next [`Self::report`] to store.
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

/// An encoded status without the fields of [`CommonStatus`].
fn own_fields(mut status: &[u8]) -> Vec<u8> {
    const LAST_COMMON_FIELD: u32 = 3;
    let mut own = Vec::new();
    while let (field, Ok((number, wire_type))) = (status, decode_key(&mut status)) {
        if skip_field(wire_type, number, &mut status, DecodeContext::default()).is_ok()
            && number > LAST_COMMON_FIELD
        {
            own.extend(&field[..field.len() - status.len()]);
        }
    }
    own
}

/// Why a condition does not hold: a word, and a sentence.
pub type Unmet = (&'static str, String);

pub fn common(
    object: &Object,
    phase: impl Display,
    conditions: &[(ConditionType, Result<(), Unmet>)],
) -> CommonStatus {
    let before = object.status::<CommonStatus>().conditions;
    let condition = |(name, state): &(ConditionType, Result<(), Unmet>)| {
        let status = if state.is_ok() { "True" } else { "False" };
        let unchanged = before.iter().find(|before| before.is(*name) && before.status == status);
        let (reason, message) = state.clone().err().unwrap_or_default();
        let last_transition_time =
            unchanged.map_or_else(timestamp, |before| before.last_transition_time.clone());
        Condition {
            r#type: name.to_string(),
            status: status.into(),
            reason: reason.into(),
            message,
            last_transition_time,
        }
    };
    CommonStatus {
        phase: phase.to_string(),
        conditions: conditions.iter().map(condition).collect(),
        observed_generation: object.meta().generation,
    }
}

impl Daemon {
    pub fn record_event(
        &self,
        about: &Key,
        severity: Severity,
        reason: &str,
        message: &str,
        times: u64,
    ) -> Result<(), StoreError> {
        self.store.record(|transaction| {
            put_event(transaction, about, severity, reason, message, times);
            Ok(())
        })
    }
}

/// There is one event for each object and reason, so their number is bounded.
fn put_event(
    transaction: &mut Transaction,
    about: &Key,
    severity: Severity,
    reason: &str,
    message: &str,
    times: u64,
) {
    let namespace = if about.kind == Kind::Namespace { &about.name } else { &about.namespace };
    let key = Key::new(
        Kind::Event,
        namespace,
        &format!("{}.{}.{}", about.kind.lower(), about.name, reason.to_lowercase()),
    );
    if transaction.get(about).is_some() {
        let count =
            transaction.get(&key).map_or(0, |event| event.spec::<EventSpec>().count) + times;
        let spec = EventSpec {
            r#type: severity.to_string(),
            reason: reason.into(),
            message: message.into(),
            count,
            last_time: timestamp(),
        };
        let mut event = Object::new(&key, &spec);
        event.meta_mut().owner = about.to_string();
        transaction.put(event);
    }
}
