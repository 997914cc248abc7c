//! An order's way to a worker.

use std::time::Duration;

use bulkhead_abi::fs::{self, Answer, FileCall, FileOp, Handle, Manner, Outcome, Payload, encode};
use rustix::io::{Errno, Result};

use super::handles::{Held, Kind};
use super::notes::Stage;
use super::perform::{Buffers, Given, Job, Lease, Task};
use super::turns::{Claim, Claims};
use super::{Report, Share, grant};
use crate::vhost_user::Direction;

/// A call from its order to its outcome.
pub struct Call {
    pub order: FileCall,
    pub session: u64,
    pub claims: Claims,
    pub lease: Option<Lease>,
    pub is_promised: bool,
    /// The descriptions of the locks that it concerns.
    pub locks: Vec<Handle>,
    /// Requests that have interrupted it, and end after it does.
    pub interrupters: Vec<usize>,
}

impl Share {
    pub fn begin(&mut self, slot: usize, options: u64) {
        let port = self.flight(slot).port;
        self.begin_session(port, options);
        self.report(slot, &Ok(Answer::Done));
    }

    /// Keeps counts for the request's completion, and answers with more of its bytes.
    pub fn stage(&mut self, slot: usize, counts: &[(Handle, i64)], next: Payload) {
        let (flight, mut bytes) = (self.flight(slot), vec![0; next.len as usize]);
        flight.staged.extend(counts);
        flight.chain.read(next.start, &mut bytes);
        self.report(slot, &Ok(Answer::Bytes(bytes)));
    }

    /// A component begins the request anew.
    pub fn unstage(&mut self, slot: usize) {
        self.flight(slot).staged.clear();
    }

    /// The victim's outcome comes first, so that a fault cannot lose the interrupt.
    pub fn interrupt(&mut self, slot: usize, victim: Option<usize>) {
        let port = self.flight(slot).port;
        if let Some(victim) = victim.filter(|&victim| self.flight(victim).port == port) {
            self.flight(victim).is_interrupted = true;
            self.turns.hasten(|waiting| waiting == victim);
            if let Some(call) = &mut self.flight(victim).call
                && matches!(call.order.op, FileOp::Lock { manner: Manner::Wait, .. })
            {
                return call.interrupters.push(slot);
            }
        }
        self.report(slot, &Ok(Answer::Done));
    }

    pub(super) fn report(&mut self, slot: usize, outcome: &Outcome) {
        self.reports.push_back((slot, Report::Finished(encode(outcome))));
    }

    fn refuse(&mut self, slot: usize, errno: Errno) {
        self.report(slot, &Err(fs::Errno(errno.raw_os_error())));
    }

    pub fn call(&mut self, slot: usize, order: FileCall, now: Duration) {
        let port = self.flight(slot).port;
        let session = self.session(port);
        if let Err(errno) = grant::permit(&order.op, self.allows_privilege).and(if session == 0 {
            Err(Errno::NOTCONN)
        } else {
            Ok(())
        }) {
            return self.refuse(slot, errno);
        }
        if grant::has_effect(&order.op) {
            let (encoded, known) = (encode(&order), self.flight(slot).note.take());
            let note = known.unwrap_or_else(|| self.notes.take_blank(&mut self.handles));
            if note.stage() != Stage::Blank && note.session.get() != session {
                self.flight(slot).note = Some(note);
                return self.refuse(slot, Errno::NOTCONN);
            }
            if note.stage() == Stage::Blank || note.call.get() != encoded {
                note.prepare(self.flight(slot).key, session, &encoded);
            }
            let recorded = (note.stage() == Stage::Done).then(|| note.outcome.get());
            self.flight(slot).note = Some(note);
            if let Some(outcome) = recorded {
                return self.reports.push_back((slot, Report::Finished(outcome)));
            }
        }
        let (claims, locks, interrupters) = Default::default();
        self.flight(slot).call = Some(Call {
            order,
            session,
            claims,
            lease: None,
            is_promised: false,
            locks,
            interrupters,
        });
        self.attempt(slot, now);
    }

    pub(super) fn call_of(&mut self, slot: usize) -> &mut Call {
        self.flight(slot).call.as_mut().expect("the request has a call")
    }

    pub(super) fn attempt(&mut self, slot: usize, now: Duration) {
        let flight = self.flights[slot].as_ref().expect("the request has been received");
        let call = flight.call.as_ref().expect("the request has a call");
        let FileCall { on, other, op, .. } = &call.order;
        let is_in_doubt = flight.note.as_ref().is_some_and(|note| note.stage() == Stage::Intended);
        if grant::is_change(op) && !is_in_doubt && self.requires_count() {
            return self.schedule.deferred.push(slot);
        }
        let inode = |handle: &Handle| {
            self.handles.identity(*handle).map(|[device, inode, _]| Claim::Inode(device, inode))
        };
        let claims = match op {
            FileOp::Rename { .. } => [inode(on), other.as_ref().and_then(inode)],
            FileOp::Copy { .. } => [other.as_ref().and_then(inode), None],
            FileOp::Sync(_) => [None; 2],
            FileOp::Append(_) => [inode(on), Some(Claim::Position(on.0))],
            op if grant::has_effect(op) => [inode(on), None],
            FileOp::Close { owner: None }
                if other.is_some_and(|node| {
                    self.handles.locks(call.session, node, |_, through| through == *on).len() > 1
                }) =>
            {
                [other.map(|node| Claim::Locks(node.0)), Some(Claim::Descriptions)]
            }
            FileOp::Lock { .. } | FileOp::Close { .. } => {
                [other.map(|node| Claim::Locks(node.0)), None]
            }
            FileOp::List { .. } | FileOp::Seek { .. } => [Some(Claim::Position(on.0)), None],
            _ => [None; 2],
        };
        self.call_of(slot).claims = claims;
        if self.turns.claim(slot, claims) {
            self.launch(slot, now);
        }
    }

    /// The call has its claims.
    pub(super) fn launch(&mut self, slot: usize, now: Duration) {
        match self.job(slot) {
            Ok(Some(job)) => {
                self.at_work += 1;
                if let Some(holdings) = &mut self.handles.holdings
                    && grant::is_change(&job.call.op)
                {
                    self.schedule.changes_at_work += 1;
                    holdings.begin_change(slot, &job);
                }
                self.workers.submit(Task::Call(slot, job));
            }
            other => self.conclude(slot, other.map(|_| Answer::Done), now),
        }
    }

    /// None if the host need not be asked.
    fn job(&mut self, slot: usize) -> Result<Option<Box<Job>>> {
        let Call { ref order, session, .. } = *self.call_of(slot);
        let call = order.clone();
        let on = self.handles.resolve(session, call.on)?;
        let other = call.other.map(|other| self.handles.resolve(session, other)).transpose()?;
        let note = self.flight(slot).note.clone().filter(|_| grant::has_effect(&call.op));
        let is_in_doubt = note.as_ref().is_some_and(|note| note.stage() == Stage::Intended);
        if self.flight(slot).chain.was_truncated() {
            return Err(Errno::FAULT);
        }
        let given = match &call.op {
            FileOp::Lock { owner: Some(_), .. } | FileOp::Close { .. } => {
                let Some(descriptions) = self.descriptions(slot, &call, &on)? else {
                    return Ok(None);
                };
                descriptions
            }
            FileOp::Sync(_) if is_in_doubt => {
                let witness = note
                    .iter()
                    .flat_map(|note| note.kept())
                    .find_map(|witness| self.handles.file(witness).ok());
                witness.map_or(Given::Nothing, Given::Witness)
            }
            FileOp::Sync(_) => {
                self.handles.witness(session).map_or(Given::Nothing, |(witness, place)| {
                    self.give(slot, witness);
                    note.iter().for_each(|note| note.keep(&[witness]));
                    Given::PlaceForWitness(place)
                })
            }
            op => {
                if matches!(op, FileOp::Make(..) | FileOp::Create { .. } | FileOp::Open { .. }) {
                    self.promise(slot, !matches!(op, FileOp::Make(..)), is_in_doubt)?;
                }
                self.payload(slot, op)
            }
        };
        Ok(Some(Box::new(Job { call, on, other, note, given, session, unlinked: None })))
    }

    fn promise(&mut self, slot: usize, opens: bool, was_promised: bool) -> Result<()> {
        if !was_promised && !self.handles.has_room(opens) {
            return Err(Errno::NFILE);
        }
        self.handles.promised += 1;
        self.call_of(slot).is_promised = true;
        Ok(())
    }

    fn payload(&mut self, slot: usize, op: &FileOp) -> Given {
        let chain = &self.flight(slot).chain;
        match (op, grant::payload(op)) {
            (
                FileOp::Read(..) | FileOp::Write(..) | FileOp::Append(_),
                Some((direction, payload)),
            ) => {
                let (buffers, lease) = Buffers::lend(chain, direction, payload);
                self.call_of(slot).lease = Some(lease);
                Given::Buffers(buffers)
            }
            (_, Some((Direction::Readable, payload))) => {
                let mut bytes = vec![0; payload.len as usize];
                chain.read(payload.start, &mut bytes);
                Given::Bytes(bytes)
            }
            _ => Given::Nothing,
        }
    }

    /// None for a close that has nothing to do.
    fn descriptions(&mut self, slot: usize, call: &FileCall, file: &Held) -> Result<Option<Given>> {
        let (session, node) = (self.call_of(slot).session, call.other.ok_or(Errno::BADF)?);
        let (FileOp::Lock { owner, .. } | FileOp::Close { owner }) = call.op else {
            return Ok(None);
        };
        let locks = self.handles.locks(session, node, |holder, through| {
            owner.map_or(through == call.on, |owner| owner == holder)
        });
        match call.op {
            FileOp::Close { .. }
                if locks.is_empty() && (owner.is_none() || file.kind != Kind::WritableFile) =>
            {
                return Ok(None);
            }
            FileOp::Lock { lock, manner: Manner::Try | Manner::Wait, .. }
                if locks.is_empty() && lock.kind != fs::LockKind::Unlocked =>
            {
                if self.handles.has_too_many_locks(session, node) {
                    return Err(Errno::NOLCK);
                }
                self.promise(slot, true, false).map_err(|_| Errno::NOLCK)?
            }
            _ => {}
        }
        let descriptions =
            locks.iter().map(|&lock| self.handles.file(lock)).collect::<Result<_>>()?;
        self.call_of(slot).locks = locks;
        Ok(Some(Given::Descriptions(descriptions)))
    }

    /// Takes back the chosen calls that no worker has, and returns their slots.
    pub fn withdraw(&mut self, chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut slots = self.turns.withdraw(&chosen);
        slots.extend(self.schedule.deferred.extract_if(.., |slot| chosen(*slot)));
        for slot in slots.clone() {
            for interrupter in
                self.flight(slot).call.take().into_iter().flat_map(|call| call.interrupters)
            {
                if chosen(interrupter) {
                    slots.push(interrupter)
                } else {
                    self.report(interrupter, &Ok(Answer::Done))
                }
            }
        }
        slots
    }

    pub fn waits_for_lock(&self, slot: usize) -> bool {
        self.turns.is_waiting(slot)
    }

    /// Even while it is being tried again.
    pub fn has_waited_for_lock(&self, slot: usize) -> bool {
        self.turns.has_waited(slot)
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.turns.next_due()
    }
}
