//! A share's host calls, as its workers make them.
//!
//! None resolves more than one name, and none follows a symbolic link. Where Linux wants a path for
//! an `O_PATH` descriptor it gets that descriptor's number, which the working directory resolves.

mod append;
mod attributes;
mod buffers;
mod data;
pub mod extents;
mod inside;
mod locks;
mod names;
mod room;
mod sync;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use bulkhead_abi::fs::{Answer, FileCall, FileOp, Listed, Owner, Status};
use bulkhead_host::fdstore::FdStore;
use bulkhead_host::ipc::Fd;
use bulkhead_host::sandbox::filesystem::FsSandbox;
use bulkhead_recovery::Failpoint;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::{Errno, Result};

pub use self::attributes::{MAX_XATTR_BYTES, identify};
pub use self::buffers::{BufferLease, Buffers};
pub use self::data::open as open_file;
use super::grant;
use super::handles::{DeferredClose, HandleFile};
use super::headroom::Headroom;
use super::journal::SharedJournal;
use super::meter::Meter;
use super::notes::{IntentRef, IntentState};
use super::recount::UsageCount;
use super::state::SharedFsState;
use super::workers::Worker;
use crate::shared::state::SharedState;

/// The device, the inode and the mount.
pub type Identity = [u64; 3];

pub struct CallJob {
    pub call: FileCall,
    pub on: HandleFile,
    pub other: Option<HandleFile>,
    pub intent: Option<IntentRef>,
    pub input: CallInput,
    pub session: u64,
    /// The file whose last name the call took, if it counts towards what the share holds.
    pub unlinked: Option<FoundNode>,
}

/// What a call needs beyond its handles.
pub enum CallInput {
    Nothing,
    Buffers(Buffers),
    Bytes(Vec<u8>),
    /// Of the locks that it concerns.
    Descriptions(Vec<Fd>),
    PlaceForErrorCheck(u32),
    ErrorCheck(Fd),
}

pub struct FoundNode {
    pub file: Fd,
    pub identity: Identity,
    pub status: Status,
}

/// An answer whose files have no handles yet.
pub enum Found {
    Answer(Answer),
    /// For the tenant.
    Bytes(Vec<u8>),
    Node(FoundNode),
    Opened(Fd),
    Created(FoundNode, Fd),
    Listing(Vec<(Listed, Option<FoundNode>)>),
    /// An owner's first try at a lock on a file.
    Description(Fd, Result<()>),
}

pub enum WorkerTask {
    Call(usize, Box<CallJob>),
    CloseFiles(DeferredClose),
    Count(Box<UsageCount>),
}

pub enum TaskResult {
    Call(usize, Box<CallJob>, Result<Found>),
    FilesClosed(Vec<u32>),
    Counted(Box<UsageCount>),
}

#[derive(Clone)]
pub struct Executor {
    pub sandbox: FsSandbox,
    pub allows_privilege: bool,
    pub fd_store: Arc<FdStore>,
    pub shared: Arc<SharedState>,
    pub journal: Arc<SharedJournal>,
    pub state: Arc<SharedFsState>,
    pub root: Fd,
    pub open_root: Option<Fd>,
    pub meter: Option<Arc<Meter>>,
    pub headroom: Option<Arc<Headroom>>,
    /// For whom this thread acts, and whether it keeps set-id bits.
    pub credentials: Option<(Owner, bool)>,
}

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
    fn act_as(&mut self, owner: Owner, keeps_set_ids: bool) -> Result<()> {
        if self.credentials.take() != Some((owner, keeps_set_ids)) {
            self.sandbox.impersonate(owner.uid, owner.gid, keeps_set_ids)?;
        }
        self.credentials = Some((owner, keeps_set_ids));
        Ok(())
    }

    /// Makes the call, unless the directory has moved or there is no room for it.
    fn admit(&mut self, job: &mut CallJob) -> Result<Found> {
        self.act_as(job.call.caller, self.allows_privilege && !job.call.drops_privilege)?;
        let (op, location) = (&job.call.op, &self.state.location);
        let has_moved = match op {
            // It may have taken effect, and has to be settled wherever the directory is.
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
        // A write through a description with `O_SYNC` hears of a failed writeback as a sync does.
        if matches!(found, Err(Errno::IO)) {
            self.journal.record_failure();
        }
        found
    }

    fn perform(&mut self, job: &CallJob) -> Result<Found> {
        let (on, done) = (&job.on.file, |()| Found::Answer(Answer::Done));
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
            FileOp::GetXattr(name, payload) => {
                attributes::get_xattr(on, name.as_deref(), payload.len)
            }
            FileOp::SetXattr { name, value, flags } => {
                self.set_xattr(job, name, value.is_some(), *flags).map(done)
            }

            FileOp::Open { flags } => data::open(on, *flags).map(Found::Opened),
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
                locks::lock_whole(on, lock.kind, *mode).map(done)
            }
            FileOp::Close { owner } => locks::close(job, owner.is_some()).map(done),
        }
    }

    fn intend(&self, job: &CallJob, before: u64) {
        job.intent.iter().for_each(|intent| intent.intend(before, &self.shared));
    }

    /// For a call that a successor can simply make again, as long as it does so first.
    fn redoable<'a>(&self, job: &'a CallJob) -> &'a CallJob {
        self.intend(job, 0);
        job
    }

    /// Does the act unless a dead tender has. `mark` stands for the thing that it makes or takes
    /// away, and is zero while that is not there. No other call can change it meanwhile.
    fn once(
        &self,
        job: &CallJob,
        mark: u64,
        makes: bool,
        act: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if job.earlier_attempt().is_some_and(|before| before != mark && (before == 0) == makes) {
            return Ok(());
        }
        self.intend(job, mark);
        act()
    }
}

impl CallJob {
    /// What a dead tender found, just before it made this call or did not.
    fn earlier_attempt(&self) -> Option<u64> {
        self.intent
            .as_ref()
            .filter(|intent| intent.state() == IntentState::Intended)
            .map(|intent| intent.before.get())
    }

    fn other(&self) -> Result<&Fd> {
        self.other.as_ref().map(|held| &held.file).ok_or(Errno::BADF)
    }

    fn buffers(&self) -> Result<&Buffers> {
        if let CallInput::Buffers(buffers) = &self.input { Ok(buffers) } else { Err(Errno::INVAL) }
    }

    fn bytes(&self) -> &[u8] {
        if let CallInput::Bytes(bytes) = &self.input { bytes } else { &[] }
    }
}

pub fn path_of(file: impl AsFd) -> CString {
    CString::new(file.as_fd().as_raw_fd().to_string()).expect("a number has no zero byte")
}

/// A new description of the file, which must be one that is harmless to open.
fn reopen(file: impl AsFd, flags: OFlags) -> Result<Fd> {
    openat2(CWD, path_of(file), flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::empty())
        .map(Fd::from)
}

fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
