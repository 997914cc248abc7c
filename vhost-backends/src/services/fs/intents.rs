//! What makes a call that is not idempotent take effect once.
//!
//! The call is noted before it is made, with what it is about to change, and its outcome afterwards.
//! A replay that orders the same call is given that outcome. A successor that finds no outcome makes
//! the call again *in doubt*, which first looks whether it has taken effect.

use std::sync::Arc;

use bulkhead_abi::fs::Handle;
use bulkhead_recovery::Failpoint;

use super::handles::HandleTable;
use super::journal::{INTENTS, Intent, RequestKey, SharedJournal, load, store};
use crate::shared::state::BackendState;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum IntentState {
    /// The note means nothing.
    Blank,
    Intended,
    Done,
}

/// One request's note.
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

    /// It is about to be used for this call.
    pub fn prepare(&self, request: RequestKey, session: u64, call: &[u8]) {
        self.set_state(IntentState::Blank);
        store(&self.request, request);
        self.session.set(session);
        self.is_parked.set(false);
        self.call.set(call);
        self.keep(&[]);
    }

    pub fn intend(&self, before: u64, shared: &BackendState) {
        self.before.set(before);
        self.set_state(IntentState::Intended);
        shared.pass(Failpoint::CallIntended);
    }

    pub fn keep(&self, handles: &[Handle]) {
        store(&self.handles, [0, 1].map(|index| handles.get(index).map_or(0, |handle| handle.0)));
    }

    pub fn kept(&self) -> impl Iterator<Item = Handle> + use<> {
        load(&self.handles).into_iter().filter(|&handle| handle != 0).map(Handle)
    }

    pub fn conclude(&self, outcome: &[u8]) {
        self.outcome.set(outcome);
        self.set_state(IntentState::Done);
    }
}

pub struct Intents {
    journal: Arc<SharedJournal>,
    blank: Vec<usize>,
    /// Those whose requests are in a ledger and not with this tender. Their handles are pinned.
    detached: Vec<IntentRef>,
}

impl Intents {
    pub fn new(journal: Arc<SharedJournal>) -> Self {
        Self { journal, blank: Vec::new(), detached: Vec::new() }
    }

    fn at(&self, index: usize) -> IntentRef {
        IntentRef { journal: Arc::clone(&self.journal), index }
    }

    pub fn inherit(&mut self, handles: &mut HandleTable) {
        for index in (0..INTENTS).rev() {
            match self.journal.intent_states[index].is_set() {
                true => self.give_back(self.at(index), true, handles),
                false => self.blank.push(index),
            }
        }
    }

    pub fn has_detached(&self) -> bool {
        !self.detached.is_empty()
    }

    /// The caller takes over the pins of its handles.
    pub fn reattach(&mut self, request: RequestKey) -> Option<IntentRef> {
        let place = self.detached.iter().position(|intent| load(&intent.request) == request)?;
        self.detached[place].is_parked.set(false);
        Some(self.detached.remove(place))
    }

    pub fn take_blank(&mut self, handles: &mut HandleTable) -> IntentRef {
        if self.blank.is_empty() {
            let oldest = self.detached[0].index;
            self.drop_detached(handles, |intent| intent.index == oldest);
        }
        let index = self.blank.pop().expect("there are more notes than requests");
        self.at(index)
    }

    /// The note of a request that may come again is kept.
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
