//! Locks. They are the host's own, so its programs and other backends see them too.
//!
//! Each owner's are held by a description of its own, which outlives the tender on the fd stores. No
//! call waits here: a wait would hold up a recovery for as long as the lock is held.

use bulkhead_abi::fs::{Answer, Lock, LockKind, LockMode};
use bulkhead_host::ipc::Fd;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{FlockOperation, OFlags, fcntl_getfl, flock};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};

use super::job::{CallInput, CallJob, Found};
use crate::services::fs::file::{HandleKind, reopen};

const EVERYTHING: Lock = Lock { kind: LockKind::Unlocked, start: 0, len: 0 };

fn range(Lock { kind, start, len }: Lock) -> libc::flock {
    let kind = match kind {
        LockKind::Shared => libc::F_RDLCK,
        LockKind::Exclusive => libc::F_WRLCK,
        LockKind::Unlocked => libc::F_UNLCK,
    };
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    }
}

fn control(file: &Fd, argument: FcntlArg) -> Result<()> {
    fcntl(file, argument).map(drop).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

fn descriptions(job: &CallJob) -> &[Fd] {
    if let CallInput::Descriptions(descriptions) = &job.input { descriptions } else { &[] }
}

pub fn lock_range(job: &CallJob, lock: Lock, mode: LockMode) -> Result<Found> {
    let (own, mut range) = (descriptions(job).first(), range(lock));
    if job.on.kind == HandleKind::Node {
        return Err(Errno::BADF);
    }
    if mode == LockMode::Test {
        control(own.unwrap_or(&job.on.file), FcntlArg::F_OFD_GETLK(&mut range))?;
        let kind = match range.l_type.into() {
            libc::F_RDLCK => LockKind::Shared,
            libc::F_WRLCK => LockKind::Exclusive,
            _ => LockKind::Unlocked,
        };
        return Ok(Found::Answer(Answer::Lock(Lock {
            kind,
            start: range.l_start,
            len: range.l_len,
        })));
    }
    match own {
        Some(own) => control(own, FcntlArg::F_OFD_SETLK(&range))?,
        None if lock.kind == LockKind::Unlocked => {}
        None => {
            let own = describe(job)?;
            let locked = control(&own, FcntlArg::F_OFD_SETLK(&range));
            return Ok(Found::Description(own, locked));
        }
    }
    Ok(Found::Answer(Answer::Done))
}

/// The owner may go on to lock through an open file of the other kind, so it is for both if it can be.
fn describe(job: &CallJob) -> Result<Fd> {
    let file = &job.on.file;
    let alike = |_| reopen(file, fcntl_getfl(file)? & OFlags::ACCMODE);
    // Its own error would pass for another's lock.
    reopen(file, OFlags::RDWR).or_else(alike).map_err(|_| Errno::NOLCK)
}

pub fn lock_whole(file: &Fd, kind: LockKind, mode: LockMode) -> Result<()> {
    match (kind, mode) {
        (_, LockMode::Test) => Err(Errno::INVAL),
        (LockKind::Shared, _) => flock(file, FlockOperation::NonBlockingLockShared),
        (LockKind::Exclusive, _) => flock(file, FlockOperation::NonBlockingLockExclusive),
        (LockKind::Unlocked, _) => flock(file, FlockOperation::NonBlockingUnlock),
    }
}

/// A network filesystem sends a file's writes, and reports their errors, whenever it is closed.
pub fn close(job: &CallJob, flushes: bool) -> Result<()> {
    for description in descriptions(job) {
        let _ = control(description, FcntlArg::F_OFD_SETLK(&range(EVERYTHING)));
    }
    if flushes && job.on.kind == HandleKind::WritableFile {
        nix::unistd::close(fcntl_dupfd_cloexec(&job.on.file, 0)?)
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
    }
    Ok(())
}
