//! A call's way back from its worker: handles for what it found, and its outcome on record.

use std::time::Duration;

use bulkhead_abi::fs::{self, Answer, FileOp, Handle, Listed, Manner, Node, encode};
use bulkhead_host::ipc::Fd;
use bulkhead_recovery::Failpoint;
use rustix::io::{Errno, Result};

use super::handles::Kind;
use super::perform::{Found, FoundNode, Given, Identity, Job, Landing};
use super::{Report, Share, grant};

impl Share {
    pub fn next_report(&mut self, now: Duration) -> Option<(usize, Report)> {
        self.turns.take_due(now).into_iter().for_each(|slot| self.attempt(slot, now));
        while self.reports.is_empty() {
            if let Some(slot) = self.turns.next_in_line() {
                self.launch(slot, now);
                continue;
            }
            match self.workers.next_done()? {
                Landing::Call(slot, job, found) => self.land(slot, *job, found, now),
                Landing::Tidied(places) => {
                    self.tidying -= 1;
                    self.handles.vacate(&places);
                }
                Landing::Counted(count) => self.end_count(*count, now),
            }
        }
        self.reports.pop_front()
    }

    fn land(&mut self, slot: usize, job: Job, found: Result<Found>, now: Duration) {
        self.at_work -= 1;
        self.handles.promised -= usize::from(std::mem::take(&mut self.call_of(slot).is_promised));
        if let Some(holdings) = &mut self.handles.holdings
            && grant::is_change(&job.call.op)
        {
            self.schedule.changes_at_work -= 1;
            holdings.end_change(slot, &job, found.as_ref().ok());
        }
        let answer = found.and_then(|found| self.answer(slot, &job, found));
        if matches!(job.call.op, FileOp::Close { .. }) {
            for lock in std::mem::take(&mut self.call_of(slot).locks) {
                self.handles.set_count(lock, 0);
                self.handles.drop_if_unused(lock);
            }
        }
        if grant::may_unlock(&job.call.op) && answer.is_ok() {
            self.turns.hasten(|_| true);
        }
        let Job { on, other, given, unlinked, note, .. } = job;
        let mut files: Vec<_> =
            [Some(on), other].into_iter().flatten().map(|held| held.file).collect();
        files.extend(unlinked.map(|victim| victim.file));
        match (given, self.call_of(slot).lease.take()) {
            (Given::Buffers(buffers), Some(lease)) => lease.end(buffers),
            (Given::Descriptions(descriptions), _) => files.extend(descriptions),
            (Given::Witness(witness), _) => files.push(witness),
            _ => {}
        }
        // A descriptor's last owner closes it, which may be slow.
        self.handles.litter.files.extend(files.into_iter().filter(Fd::is_last));
        self.conclude(slot, answer, now);
        if note.is_some() {
            self.state.drain.end_call();
        }
    }

    fn answer(&mut self, slot: usize, job: &Job, found: Found) -> Result<Answer> {
        let (session, op) = (self.call_of(slot).session, &job.call.op);
        Ok(match found {
            Found::Answer(answer) => answer,
            Found::Bytes(bytes) => {
                let start = grant::payload(op).map_or(0, |(_, payload)| payload.start);
                self.flight(slot).chain.write(start, &bytes);
                Answer::Count(bytes.len() as u64)
            }
            Found::Node(found) => Answer::Node(self.give_node(slot, found)?),
            Found::Opened(file) => {
                Answer::Opened(self.give_file(slot, op, job.on.identity, file)?)
            }
            Found::Created(found, file) => {
                let file = self.give_file(slot, op, found.identity, file)?;
                Answer::Created(self.give_node(slot, found)?, file)
            }
            Found::Listing(listing) => {
                let list = |(listed, found): (Listed, Option<_>)| Listed {
                    node: found.and_then(|found| self.give_node(slot, found).ok()),
                    ..listed
                };
                Answer::Listing(listing.into_iter().map(list).collect())
            }
            Found::Description(file, locked) => {
                let (FileOp::Lock { owner: Some(owner), .. }, Some(node)) = (op, job.call.other)
                else {
                    return Err(Errno::BADF);
                };
                let kept = self.handles.keep(
                    Kind::Lock,
                    session,
                    [node.0, *owner, job.call.on.0],
                    file,
                    job.on.identity,
                );
                // Its open file, or its session, may have ended meanwhile.
                let lock = kept.map_err(|_| Errno::NOLCK)?;
                self.handles
                    .set_count(lock, self.handles.count(session, job.call.on).is_some().into());
                self.handles.drop_if_unused(lock);
                locked.map(|()| Answer::Done)?
            }
        })
    }

    fn give_node(&mut self, slot: usize, found: FoundNode) -> Result<Node> {
        let (session, status) = (self.call_of(slot).session, found.status);
        let handle = self.handles.node(session, found)?;
        self.give(slot, handle);
        Ok(Node { handle, status })
    }

    fn give_file(
        &mut self,
        slot: usize,
        op: &FileOp,
        identity: Identity,
        file: Fd,
    ) -> Result<Handle> {
        let is_writable = matches!(*op, FileOp::Open { flags } | FileOp::Create { flags, .. } if grant::is_for_writing(flags));
        let (kind, session) =
            (if is_writable { Kind::WritableFile } else { Kind::File }, self.call_of(slot).session);
        self.handles
            .keep(kind, session, identity, file, identity)
            .inspect(|&handle| self.give(slot, handle))
    }

    /// Gives up the call's claims, once its outcome is on record.
    pub(super) fn conclude(&mut self, slot: usize, mut answer: Result<Answer>, now: Duration) {
        let call = self.call_of(slot);
        let (claims, waits) =
            (call.claims, matches!(call.order.op, FileOp::Lock { manner: Manner::Wait, .. }));
        self.handles.promised -= usize::from(std::mem::take(&mut self.call_of(slot).is_promised));
        self.turns.unclaim(claims);
        if waits && answer == Err(Errno::AGAIN) {
            let (port, is_interrupted) = (self.flight(slot).port, self.flight(slot).is_interrupted);
            if !is_interrupted && self.turns.wait(slot, port, now) {
                return self.reports.push_back((slot, Report::Waiting));
            }
            answer = Err(if is_interrupted { Errno::INTR } else { Errno::NOLCK });
        }
        self.turns.end_wait(slot);
        let call = self.flight(slot).call.take().expect("the request has a call");
        let outcome = encode(&answer.as_ref().map_err(|errno| fs::Errno(errno.raw_os_error())));
        if let Some(note) =
            self.flight(slot).note.as_ref().filter(|_| grant::has_effect(&call.order.op))
        {
            match answer {
                Ok(Answer::Node(node)) => note.keep(&[node.handle]),
                Ok(Answer::Created(node, file)) => note.keep(&[node.handle, file]),
                _ => {}
            }
            note.conclude(&outcome);
        }
        self.shared.pass(Failpoint::CallNoted);
        self.reports.push_back((slot, Report::Finished(outcome)));
        call.interrupters
            .into_iter()
            .for_each(|interrupter| self.report(interrupter, &Ok(Answer::Done)));
    }
}
