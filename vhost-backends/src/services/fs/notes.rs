//! What makes a call that is not idempotent take effect once.
//!
//! The call is noted before it is made, with what it is about to change, and its outcome afterwards.
//! A replay that orders the same call is given that outcome. A successor that finds no outcome makes
//! the call again *in doubt*, which first looks whether it has taken effect.

use std::sync::Arc;

use bulkhead_abi::fs::Handle;
use bulkhead_recovery::Failpoint;

use super::handles::Handles;
use super::journal::{NOTES, Note, RequestKey, SharedJournal, load, store};
use crate::shared::state::BackendState;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Stage {
    /// The note means nothing.
    Blank,
    Intended,
    Done,
}

/// One request's note.
#[derive(Clone)]
pub struct NoteRef {
    journal: Arc<SharedJournal>,
    index: usize,
}

impl std::ops::Deref for NoteRef {
    type Target = Note;

    fn deref(&self) -> &Note {
        &self.journal.notes[self.index]
    }
}

impl NoteRef {
    pub fn stage(&self) -> Stage {
        Stage::from_repr(self.journal.stages[self.index].get() as u8).unwrap_or(Stage::Blank)
    }

    fn set_stage(&self, stage: Stage) {
        self.journal.stages[self.index].set(stage as u8);
    }

    /// It is about to be used for this call.
    pub fn prepare(&self, request: RequestKey, session: u64, call: &[u8]) {
        self.set_stage(Stage::Blank);
        store(&self.request, request);
        self.session.set(session);
        self.is_parked.set(false);
        self.call.set(call);
        self.keep(&[]);
    }

    pub fn intend(&self, before: u64, shared: &BackendState) {
        self.before.set(before);
        self.set_stage(Stage::Intended);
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
        self.set_stage(Stage::Done);
    }
}

pub struct Notes {
    journal: Arc<SharedJournal>,
    blank: Vec<usize>,
    /// Those whose requests are in a ledger and not with this tender. Their handles are pinned.
    strays: Vec<NoteRef>,
}

impl Notes {
    pub fn new(journal: Arc<SharedJournal>) -> Self {
        Self { journal, blank: Vec::new(), strays: Vec::new() }
    }

    fn at(&self, index: usize) -> NoteRef {
        NoteRef { journal: Arc::clone(&self.journal), index }
    }

    pub fn inherit(&mut self, handles: &mut Handles) {
        for index in (0..NOTES).rev() {
            match self.journal.stages[index].is_set() {
                true => self.give_back(self.at(index), true, handles),
                false => self.blank.push(index),
            }
        }
    }

    pub fn has_strays(&self) -> bool {
        !self.strays.is_empty()
    }

    /// The caller takes over the pins of its handles.
    pub fn recall(&mut self, request: RequestKey) -> Option<NoteRef> {
        let place = self.strays.iter().position(|note| load(&note.request) == request)?;
        self.strays[place].is_parked.set(false);
        Some(self.strays.remove(place))
    }

    pub fn take_blank(&mut self, handles: &mut Handles) -> NoteRef {
        if self.blank.is_empty() {
            let oldest = self.strays[0].index;
            self.drop_strays(handles, |note| note.index == oldest);
        }
        let index = self.blank.pop().expect("there are more notes than requests");
        self.at(index)
    }

    /// The note of a request that may come again is kept.
    pub fn give_back(&mut self, note: NoteRef, may_come_again: bool, handles: &mut Handles) {
        if may_come_again && note.stage() != Stage::Blank {
            note.kept().for_each(|handle| handles.pin(handle));
            self.strays.push(note);
        } else {
            note.set_stage(Stage::Blank);
            self.blank.push(note.index);
        }
    }

    pub fn drop_strays(&mut self, handles: &mut Handles, chosen: impl Fn(&NoteRef) -> bool) {
        for note in self.strays.extract_if(.., |note| chosen(note)).collect::<Vec<_>>() {
            let kept = note.kept();
            self.give_back(note, false, handles);
            kept.for_each(|handle| handles.unpin(handle));
        }
    }
}
