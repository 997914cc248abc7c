//! Write-ahead logging, which makes a call that is not idempotent take effect once.
//!
//! Before the call, its *intent* is logged with the state that it is about to change. After the call, its
//! outcome is logged. A replay that orders the same call is given that outcome. A successor that finds an
//! intent with no outcome runs the call as *unresolved*: the worker first checks whether it has already
//! taken effect.

use std::sync::Arc;

use bulkhead_abi::fs::Handle;
use bulkhead_recovery::Failpoint;

use super::handles::HandleTable;
use super::journal::{INTENTS, Intent, RequestKey, SharedJournal, load, store};
use crate::shared::state::BackendState;

/// How far the call of an [`Intent`] has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum IntentState {
    /// The record is unused, or its call has not begun.
    Blank,
    /// The call may or may not have taken effect.
    Intended,
    /// The outcome is in the record.
    Done,
}

/// A reference to one request's [`Intent`] in the journal, which a worker can hold.
#[derive(Clone)]
pub struct IntentRef {
    journal: Arc<SharedJournal>,
    index: usize,
}

impl std::ops::Deref for IntentRef {
    type Target = Intent;

    fn deref(&self) -> &Intent {
        &self.journal.intents[self.index]
    }
}

impl IntentRef {
    pub fn state(&self) -> IntentState {
        IntentState::from_repr(self.journal.intent_states[self.index].get() as u8)
            .unwrap_or(IntentState::Blank)
    }

    fn set_state(&self, state: IntentState) {
        self.journal.intent_states[self.index].set(state as u8);
    }

    /// Fills the record in for a call that is about to be given to a worker.
    pub fn prepare(&self, request: RequestKey, session: u64, call: &[u8]) {
        self.set_state(IntentState::Blank);
        store(&self.request, request);
        self.session.set(session);
        self.is_parked.set(false);
        self.call.set(call);
        self.keep(&[]);
    }

    /// Logs that the call begins now. `before` is the state that it is about to change.
    pub fn intend(&self, before: u64, shared: &BackendState) {
        self.before.set(before);
        self.set_state(IntentState::Intended);
        shared.pass(Failpoint::CallIntended);
    }

    /// Records the handles that must stay alive for a replay.
    pub fn keep(&self, handles: &[Handle]) {
        store(&self.handles, [0, 1].map(|index| handles.get(index).map_or(0, |handle| handle.0)));
    }

    pub fn kept(&self) -> impl Iterator<Item = Handle> + use<> {
        load(&self.handles).into_iter().filter(|&handle| handle != 0).map(Handle)
    }

    /// Logs the call's outcome.
    pub fn conclude(&self, outcome: &[u8]) {
        self.outcome.set(outcome);
        self.set_state(IntentState::Done);
    }
}

/// Allocates the journal's intent records to requests.
pub struct Intents {
    journal: Arc<SharedJournal>,
    blank: Vec<usize>,
    /// The intents whose requests are still in a ledger, and may be replayed, but which this tender is not
    /// working on. The handles that these intents keep are pinned.
    detached: Vec<IntentRef>,
}

impl Intents {
    pub fn new(journal: Arc<SharedJournal>) -> Self {
        Self { journal, blank: Vec::new(), detached: Vec::new() }
    }

    fn at(&self, index: usize) -> IntentRef {
        IntentRef { journal: Arc::clone(&self.journal), index }
    }

    /// Reads which records an earlier tender left in use.
    pub fn inherit(&mut self, handles: &mut HandleTable) {
        for index in (0..INTENTS).rev() {
            if self.journal.intent_states[index].is_set() {
                self.give_back(self.at(index), true, handles);
            } else {
                self.blank.push(index);
            }
        }
    }

    pub fn has_detached(&self) -> bool {
        !self.detached.is_empty()
    }

    /// Whether a request of the session's has begun a change, and waits in a stopped ring.
    pub fn has_parked(&self, session: u64) -> bool {
        self.detached
            .iter()
            .any(|intent| intent.is_parked.is_set() && intent.session.get() == session)
    }

    /// Returns the detached intent of a request that has come back. The caller takes over the pins of its
    /// handles.
    pub fn reattach(&mut self, request: RequestKey) -> Option<IntentRef> {
        let place = self.detached.iter().position(|intent| load(&intent.request) == request)?;
        self.detached[place].is_parked.set(false);
        Some(self.detached.remove(place))
    }

    /// Returns an unused record. If there is none, it drops the oldest detached intent.
    pub fn take_blank(&mut self, handles: &mut HandleTable) -> IntentRef {
        if self.blank.is_empty() {
            let oldest = self.detached[0].index;
            self.drop_detached(handles, |intent| intent.index == oldest);
        }
        let index = self.blank.pop().expect("there are more intents than requests");
        self.at(index)
    }

    /// Frees the record, or keeps it as detached if its request may be replayed.
    pub fn give_back(
        &mut self,
        intent: IntentRef,
        may_come_again: bool,
        handles: &mut HandleTable,
    ) {
        if may_come_again && intent.state() != IntentState::Blank {
            intent.kept().for_each(|handle| handles.pin(handle));
            self.detached.push(intent);
        } else {
            intent.set_state(IntentState::Blank);
            self.blank.push(intent.index);
        }
    }

    pub fn drop_detached(
        &mut self,
        handles: &mut HandleTable,
        chosen: impl Fn(&IntentRef) -> bool,
    ) {
        for intent in self.detached.extract_if(.., |intent| chosen(intent)).collect::<Vec<_>>() {
            let kept = intent.kept();
            self.give_back(intent, false, handles);
            kept.for_each(|handle| handles.unpin(handle));
        }
    }
}
