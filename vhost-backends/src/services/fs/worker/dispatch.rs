//! Runs each task of a worker, and sends each kind of call to the code that makes it.

use bulkhead_abi::fs::{Answer, FileOp};
use bulkhead_recovery::Failpoint;
use rustix::io::{Errno, Result};

use super::executor::Executor;
use super::job::{CallJob, Found, TaskResult, WorkerTask};
use super::pool::Worker;
use super::{acl, attributes, data, locks, names};
use crate::services::fs::file::open_file;
use crate::services::fs::grant;
use crate::services::fs::handles::DeferredClose;

impl Worker for Executor {
    type Job = WorkerTask;
    type Done = TaskResult;

    fn work(&mut self, task: WorkerTask) -> TaskResult {
        match task {
            WorkerTask::Call(slot, mut job) => {
                match job.intent {
                    Some(_) => self.state.drain.begin_call(),
                    None => self.shared.pass(Failpoint::CallIntended),
                }
                let found = self.admit(&mut job);
                self.shared.pass(Failpoint::CallMade);
                TaskResult::Call(slot, job, found)
            }
            WorkerTask::CloseFiles(DeferredClose { mut places, files }) => {
                drop(files);
                let _ = self.fd_store.clear(&mut places);
                TaskResult::FilesClosed(places)
            }
            WorkerTask::Transfer(port, task) => {
                TaskResult::Transfer(port, Box::new(self.transfer(*task)))
            }
            WorkerTask::Count(mut count) => {
                if let Some(meter) = &self.meter {
                    count.perform(&self.root, meter, &self.fd_store);
                }
                TaskResult::Counted(count)
            }
        }
    }
}

impl Executor {
    /// Makes the call, unless the directory has moved or there is no room for it.
    fn admit(&mut self, job: &mut CallJob) -> Result<Found> {
        let keeps_set_ids = self.allows_privilege && !job.call.drops_privilege;
        let op = &job.call.op;
        if !self.act_as(job.call.caller, keeps_set_ids)? && grant::makes_inode(op) {
            return Err(Errno::PERM);
        }
        let location = &self.state.location;
        let has_moved = match op {
            // An unresolved call may have taken effect, so it must be resolved wherever the directory is.
            _ if job.earlier_attempt().is_some() => false,
            FileOp::Sync(_) => location.has_moved(),
            _ => grant::is_change(op) && location.seems_moved(&self.root),
        };
        if has_moved {
            self.shared.announce();
            return Err(Errno::STALE);
        }
        if !grant::is_change(op) {
            return self.perform(job);
        }
        let found = self.perform_within_limits(job);
        // A write through a description with `O_SYNC` reports a failed writeback as a sync does.
        if matches!(found, Err(Errno::IO)) {
            self.journal.record_failure();
        }
        found
    }

    pub(super) fn perform(&mut self, job: &CallJob) -> Result<Found> {
        let on = &job.on.file;
        let done = |()| Found::Answer(Answer::Done);
        let count = |count| Found::Answer(Answer::Count(count));
        match &job.call.op {
            FileOp::Lookup(name) => {
                self.check_inside(on).and_then(|()| names::look_up(&job.on, name)).map(Found::Node)
            }
            FileOp::Make(name, making) => self.make(job, name, *making).map(Found::Node),
            FileOp::Create { name, mode, flags } => {
                self.create(job, name.as_deref(), *mode, *flags)
            }
            FileOp::Remove { name, directory } => self.remove(job, name, *directory).map(done),
            FileOp::Rename { name, new_name, flags } => {
                self.rename(job, name, new_name, *flags).map(done)
            }
            FileOp::List { from, room, with_nodes } => {
                if *with_nodes {
                    self.check_inside(on)?;
                }
                names::list(&job.on, *from, *room, *with_nodes)
            }
            FileOp::ReadLink(payload) => names::read_link(on, payload.len),

            FileOp::Status => attributes::answer_status(on),
            FileOp::Change(changes) => {
                self.change(job, changes).and_then(|()| attributes::answer_status(on))
            }
            FileOp::Usage => attributes::usage(on)
                .and_then(|usage| self.limit_usage(&job.on, usage))
                .map(|usage| Found::Answer(Answer::Usage(usage))),
            FileOp::GetXattr(name, payload) => attributes::get_xattr(on, name, payload.len),
            FileOp::ListXattrs(rules, payload) => attributes::list_xattrs(on, rules, payload.len),
            FileOp::GetAcl(kind) => acl::get(on, *kind),
            FileOp::SetAcl(kind, list) => self.set_acl(job, *kind, list.as_deref()).map(done),
            FileOp::SetXattr { name, value, flags } => {
                self.set_xattr(job, name, value.is_some(), *flags).map(done)
            }

            FileOp::Open { flags } => open_file(on, *flags).map(Found::Opened),
            FileOp::Read(offset, _) => job.buffers()?.read(on, *offset).map(count),
            FileOp::Write(offset, _) => {
                self.redoable(job).buffers()?.write(on, Some(*offset), 0).map(count)
            }
            FileOp::Append(_) => self.append(job).map(count),
            FileOp::Sync(durability) => self.sync(job, *durability).map(done),
            FileOp::Allocate { mode, offset, len } => {
                self.allocate(self.redoable(job), *mode, *offset, *len).map(done)
            }
            FileOp::Seek { from, to_hole } => data::seek(on, *from, *to_hole).map(count),
            FileOp::Copy { from, to, len } => {
                data::copy(self.redoable(job), *from, *to, *len).map(count)
            }

            FileOp::Lock { owner: Some(_), lock, mode } => locks::lock_range(job, *lock, *mode),
            FileOp::Lock { owner: None, lock, mode } => {
                locks::lock_whole(job, lock.kind, *mode, &self.journal.flocks).map(done)
            }
            FileOp::Close { owner } => locks::close(job, owner.is_some()).map(done),
        }
    }
}
