//! Locks on single bytes of a file.

use std::io;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

fn byte(kind: i32, offset: i64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    }
}

/// Locks that belong to an open file description. They last until its last reference is gone,
/// and an I/O request in the kernel is such a reference.
pub mod description {
    use super::*;

    /// Tries to take a shared lock on the byte. Returns false if another description holds it exclusively.
    pub fn share(file: impl AsFd, offset: i64) -> io::Result<bool> {
        try_lock(file, byte(libc::F_RDLCK, offset))
    }

    /// Tries to take an exclusive lock on the byte. Returns false if another description holds it.
    pub fn own(file: impl AsFd, offset: i64) -> io::Result<bool> {
        try_lock(file, byte(libc::F_WRLCK, offset))
    }

    pub fn release(file: impl AsFd, offset: i64) -> io::Result<()> {
        try_lock(file, byte(libc::F_UNLCK, offset)).map(drop)
    }

    pub fn is_held_by_another(file: impl AsFd, offset: i64) -> io::Result<bool> {
        let mut lock = byte(libc::F_WRLCK, offset);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
        Ok(i32::from(lock.l_type) != libc::F_UNLCK)
    }

    fn try_lock(file: impl AsFd, lock: libc::flock) -> io::Result<bool> {
        match fcntl(file, FcntlArg::F_OFD_SETLK(&lock)) {
            Ok(_) => Ok(true),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Locks that belong to a process. They end when its last thread exits, or when it closes any descriptor of the
/// file. The kernel reports the pid of their holder.
pub mod process {
    use super::*;

    pub fn acquire(file: impl AsFd, offset: i64) -> io::Result<()> {
        loop {
            match fcntl(&file, FcntlArg::F_SETLKW(&byte(libc::F_WRLCK, offset))) {
                Err(Errno::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }

    pub fn release(file: impl AsFd, offset: i64) -> io::Result<()> {
        Ok(fcntl(file, FcntlArg::F_SETLK(&byte(libc::F_UNLCK, offset))).map(drop)?)
    }

    /// The pid of the holder, unless that is the caller.
    pub fn holder(file: impl AsFd, offset: i64) -> io::Result<Option<i32>> {
        let mut lock = byte(libc::F_WRLCK, offset);
        fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
        Ok((i32::from(lock.l_type) != libc::F_UNLCK && lock.l_pid > 0).then_some(lock.l_pid))
    }
}
