//! Finishing a host call: making handles for the files that it found, and logging its outcome.

use std::time::Duration;

use bulkhead_abi::fs::{self, Answer, FileOp, Handle, Listed, LockMode, NewFile, Node, encode};
use bulkhead_host::ipc::Fd;
use bulkhead_recovery::Failpoint;
use rustix::io::{Errno, Result};

use super::Share;
use super::request::CallReport;
use crate::services::fs::file::{FoundNode, HandleKind, Identity};
use crate::services::fs::grant;
use crate::services::fs::space::count::UsageCount;
use crate::services::fs::worker::job::{CallInput, CallJob, Found, TaskResult};

impl Share {
    /// Collects the workers' results and starts the calls that can now run, until there is something to
    /// report.
    pub fn next_report(&mut self, now: Duration) -> Option<(usize, CallReport)> {
        self.call_queue.take_due(now).into_iter().for_each(|slot| self.attempt(slot, now));
        self.end_lease_waits(now);
        while self.reports.is_empty() {
            if let Some(slot) = self.call_queue.next_runnable() {
                self.launch(slot, now);
                continue;
            }
            match self.workers.next_done()? {
                TaskResult::Call(slot, job, found) => self.on_call_returned(slot, *job, found, now),
                TaskResult::FilesClosed(places) => {
                    self.closes_at_work -= 1;
                    self.handles.mark_free(&places);
                }
                TaskResult::Transfer(port, progress) => self.on_transfer_progress(port, *progress),
                TaskResult::Counted(count) => self.end_count(*count, now),
            }
        }
        self.reports.pop_front()
    }

    /// Takes the result of counting the share's files, and starts the calls that waited for that count.
    fn end_count(&mut self, count: UsageCount, now: Duration) {
        let Some(open_inodes) = &mut self.handles.open_inodes else { return };
        self.count_schedule.finish(count, open_inodes, now);
        for slot in std::mem::take(&mut self.count_schedule.deferred) {
            self.attempt(slot, now);
        }
    }

    pub(super) fn on_call_returned(
        &mut self,
        slot: usize,
        job: CallJob,
        found: Result<Found>,
        now: Duration,
    ) {
        self.calls_at_work -= 1;
        self.handles.reserved -=
            usize::from(std::mem::take(&mut self.call_of(slot).has_reserved_handles));
        if let Some(open_inodes) = &mut self.handles.open_inodes
            && grant::is_change(&job.call.op)
        {
            self.count_schedule.changes_at_work -= 1;
            let linked = match (&job.call.op, &found) {
                (FileOp::Make(_, NewFile::Link), Ok(Found::Node(node))) => Some(node),
                _ => None,
            };
            open_inodes.end_change(slot, job.files(), linked, job.unlinked.as_ref());
        }
        let answer = found.and_then(|found| self.answer(slot, &job, found));
        if matches!(job.call.op, FileOp::Close { .. }) {
            for lock in std::mem::take(&mut self.call_of(slot).locks) {
                self.handles.set_count(lock, 0);
                self.handles.drop_if_unused(lock);
            }
        }
        if grant::may_unlock(&job.call.op) && answer.is_ok() {
            self.call_queue.retry_now(|_| true);
        }
        let CallJob { on, other, input, unlinked, intent, .. } = job;
        let mut files: Vec<_> =
            [Some(on), other].into_iter().flatten().map(|held| held.file).collect();
        files.extend(unlinked.map(|victim| victim.file));
        match (input, self.call_of(slot).lease.take()) {
            (CallInput::Buffers(buffers), Some(lease)) => lease.end(buffers),
            (CallInput::Descriptions(descriptions), _) => files.extend(descriptions),
            (CallInput::ErrorCheck(error_check_fd), _) => files.push(error_check_fd),
            _ => {}
        }
        // Dropping the last reference closes a descriptor, which may be slow, so a worker does it.
        self.handles.deferred_close.files.extend(files.into_iter().filter(Fd::is_last));
        self.conclude(slot, answer, now);
        if intent.is_some() {
            self.state.drain.end_call();
        }
    }

    /// Turns what a worker found into the component's answer.
    fn answer(&mut self, slot: usize, job: &CallJob, found: Found) -> Result<Answer> {
        let session = self.call_of(slot).session;
        let op = &job.call.op;
        Ok(match found {
            Found::Answer(answer) => answer,
            Found::Bytes(bytes) => {
                let start = grant::payload(op).map_or(0, |(_, payload)| payload.start);
                self.request(slot).chain.write(start, &bytes);
                Answer::Count(bytes.len() as u64)
            }
            Found::Node(found) => Answer::Node(self.node_handle(slot, found)?),
            Found::Opened(file) => {
                Answer::Opened(self.file_handle(slot, op, job.on.identity, file)?)
            }
            Found::Created(found, file) => {
                let file = self.file_handle(slot, op, found.identity, file)?;
                Answer::Created(self.node_handle(slot, found)?, file)
            }
            Found::Listing(listing) => {
                let list = |(listed, found): (Listed, Option<_>)| Listed {
                    node: found.and_then(|found| self.node_handle(slot, found).ok()),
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
                    HandleKind::Lock,
                    session,
                    [node.0, *owner, job.call.on.0],
                    file,
                    job.on.identity,
                );
                // The open file that the lock was taken through may have been closed meanwhile, or its session
                // may have ended. The lock is then dropped at once.
                let lock = kept.map_err(|_| Errno::NOLCK)?;
                self.handles
                    .set_count(lock, self.handles.count(session, job.call.on).is_some().into());
                self.handles.drop_if_unused(lock);
                locked.map(|()| Answer::Done)?
            }
        })
    }

    fn node_handle(&mut self, slot: usize, found: FoundNode) -> Result<Node> {
        let session = self.call_of(slot).session;
        let status = found.status;
        let handle = self.handles.node(session, found)?;
        self.pin_for_request(slot, handle);
        Ok(Node { handle, status })
    }

    fn file_handle(
        &mut self,
        slot: usize,
        op: &FileOp,
        identity: Identity,
        file: Fd,
    ) -> Result<Handle> {
        let kind = match *op {
            FileOp::Open { flags } | FileOp::Create { flags, .. }
                if grant::is_for_writing(flags) =>
            {
                HandleKind::WritableFile
            }
            _ => HandleKind::File,
        };
        let session = self.call_of(slot).session;
        self.handles
            .keep(kind, session, identity.to_key(), file, identity)
            .inspect(|&handle| self.pin_for_request(slot, handle))
    }

    /// Releases the call's claims, and logs and reports its outcome. A call that waits for a lock is
    /// scheduled for a retry instead.
    pub(super) fn conclude(&mut self, slot: usize, mut answer: Result<Answer>, now: Duration) {
        let call = self.call_of(slot);
        let claims = call.claims;
        let waits = matches!(call.order.op, FileOp::Lock { mode: LockMode::Wait, .. });
        self.handles.reserved -=
            usize::from(std::mem::take(&mut self.call_of(slot).has_reserved_handles));
        self.call_queue.unclaim(claims);
        if waits && answer == Err(Errno::AGAIN) {
            let port = self.request(slot).port;
            let is_interrupted = self.request(slot).is_interrupted;
            if !is_interrupted && self.call_queue.wait(slot, port, now) {
                return self.reports.push_back((slot, CallReport::Waiting));
            }
            answer = Err(if is_interrupted { Errno::INTR } else { Errno::NOLCK });
        }
        self.call_queue.end_wait(slot);
        let call = self.request(slot).call.take().expect("the request has a call");
        let outcome = encode(&answer.as_ref().map_err(|errno| fs::Errno(errno.raw_os_error())));
        if let Some(intent) =
            self.request(slot).intent.as_ref().filter(|_| grant::has_effect(&call.order.op))
        {
            match answer {
                Ok(Answer::Node(node)) => intent.keep(&[node.handle]),
                Ok(Answer::Created(node, file)) => intent.keep(&[node.handle, file]),
                _ => {}
            }
            intent.conclude(&outcome);
        }
        self.shared.pass(Failpoint::CallNoted);
        self.reports.push_back((slot, CallReport::Finished(outcome)));
        for interrupter in call.interrupters {
            self.report(interrupter, &Ok(Answer::Done));
        }
    }
}
