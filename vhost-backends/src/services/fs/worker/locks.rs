//! File locks. They are real locks on the host, so host programs and other backends see them too.
//!
//! Each lock owner has an open file description of its own, which outlives the tender in the fd store. No
//! call blocks here, since that would hold up a recovery for as long as the lock is held.

use bulkhead_abi::fs::{Answer, Lock, LockKind, LockMode};
use bulkhead_host::ipc::Fd;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{FlockOperation, OFlags, fcntl_getfl, flock};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};

use super::job::{CallInput, CallJob, Found};
use crate::services::fs::file::{HandleKind, reopen};
use crate::services::fs::journal::HandleSet;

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

/// Tests, takes or releases a POSIX record lock.
pub fn lock_range(job: &CallJob, lock: Lock, mode: LockMode) -> Result<Found> {
    let own = descriptions(job).first();
    let mut range = range(lock);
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

/// Opens a description for a lock owner. It is opened for reading and writing if possible, since the owner
/// may later lock through a file with the other access mode.
fn describe(job: &CallJob) -> Result<Fd> {
    let file = &job.on.file;
    let alike = |_| reopen(file, fcntl_getfl(file)? & OFlags::ACCMODE);
    // Report any failure as `ENOLCK`: an `EACCES` or `EAGAIN` from the open would look like a conflicting lock.
    reopen(file, OFlags::RDWR).or_else(alike).map_err(|_| Errno::NOLCK)
}

/// Whether any other description has a record lock on the file.
pub fn is_locked_by_another(file: &Fd) -> Result<bool> {
    let mut range = range(Lock { kind: LockKind::Exclusive, ..EVERYTHING });
    control(file, FcntlArg::F_OFD_GETLK(&mut range))?;
    Ok(i32::from(range.l_type) != libc::F_UNLCK)
}

/// Takes or releases a `flock` lock, and records in `held` whether the handle has one.
pub fn lock_whole(job: &CallJob, kind: LockKind, mode: LockMode, held: &HandleSet) -> Result<()> {
    let operation = match (kind, mode) {
        (_, LockMode::Test) => return Err(Errno::INVAL),
        (LockKind::Shared, _) => FlockOperation::NonBlockingLockShared,
        (LockKind::Exclusive, _) => FlockOperation::NonBlockingLockExclusive,
        (LockKind::Unlocked, _) => FlockOperation::NonBlockingUnlock,
    };
    let done = flock(&job.on.file, operation);
    // Linux drops the lock that a description has before it tries for another kind.
    if matches!(done, Ok(()) | Err(Errno::AGAIN)) {
        held.set(job.call.on, done.is_ok() && kind != LockKind::Unlocked);
    }
    done
}

/// Releases the job's locks. With `flushes` it also closes a copy of the descriptor, since a network
/// filesystem sends a file's writes, and reports their errors, at each close.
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
