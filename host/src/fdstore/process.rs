//! The store processes. They hold the files of an fd store, and are confined so that they can do nothing
//! with them.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use libc::*;
use nix::sys::signal::{SigHandler, Signal, signal};
use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};

use super::protocol::{FRONT, RESERVED, StoreReply, StoreRequest};
use crate::ipc::{self, Fd, IpcError};
use crate::process::{self, Process, await_readable};
use crate::sandbox::confine::{ConfineError, Confinement, Syscalls};

/// The first descriptor number after the two sockets, which are at `FRONT` and `BACK`, and standard error.
const FIRST_SPARE: u32 = 3;
/// The descriptor table is grown to this size at the start. Once two processes share it, growing it stops
/// both for an RCU grace period.
const PRESIZED: RawFd = 1 << 15;
const BACKOFF: Duration = Duration::from_millis(100);

const SYSCALLS: [i64; 20] = [
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_sendmsg,
    SYS_ppoll,
    SYS_dup3,
    SYS_close,
    SYS_close_range,
    SYS_getpid,
    SYS_pidfd_open,
    SYS_brk,
    SYS_munmap,
    SYS_mremap,
    SYS_madvise,
    SYS_clock_gettime,
    SYS_clock_nanosleep,
    SYS_restart_syscall,
    SYS_sigaltstack,
    SYS_rt_sigprocmask,
    SYS_exit,
    SYS_exit_group,
];

/// Why the store processes could not start.
#[derive(Debug, thiserror::Error)]
pub enum FdStoreError {
    #[error(transparent)]
    Ipc(#[from] IpcError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The start-up message of the store processes.
#[derive(Serialize, Deserialize)]
pub struct FdStoreInit {
    pub far_ends: Vec<[Fd; 2]>,
    pub confinement: Confinement,
}

/// Takes an [`FdStoreInit`] on standard input, answers `()`, and forks into the store processes of every
/// shard. The process must have no other thread.
pub fn run_fd_store() -> Result<(), FdStoreError> {
    let FdStoreInit { mut far_ends, confinement } = ipc::receive(io::stdin())?;
    rustix::thread::set_name(c"bulkhead-fds").map_err(io::Error::from)?;
    // SAFETY: no handler is installed. The kernel then reaps the children.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }.map_err(io::Error::from)?;
    confinement.apply()?;
    let own = loop {
        let own = far_ends.pop().ok_or(IpcError::Closed)?;
        // The original process forks a child for each other shard and takes the last shard itself. So when it
        // answers, every shard has a process.
        if far_ends.is_empty() {
            ipc::send(io::stdin(), &())?;
            break own;
        }
        if clone(0)?.is_none() {
            break own;
        }
    };
    own.iter().zip(0..).try_for_each(|(socket, side)| place(socket, side))?;
    drop((own, far_ends));
    let limit =
        rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stdin(), limit.min(PRESIZED as u64) as RawFd - 1);
    (Syscalls::default().allow(&SYSCALLS))
        .allow_masked(SYS_mmap, 2, PROT_EXEC as u64, 0)?
        .allow_with(SYS_clone, 0, &[(CLONE_FILES | SIGCHLD) as u64])?
        .allow_with(SYS_fcntl, 1, &[F_GETFD as u64, F_DUPFD_CLOEXEC as u64])?
        .enforce()?;
    let mut side = FRONT;
    loop {
        let (partner, is_new) = take_partner();
        side ^= usize::from(is_new);
        if !serve(side, partner, is_new) {
            return Ok(());
        }
    }
}

/// Forks with these `clone` flags. Returns the child's pid in the parent, and `None` in the child.
fn clone(flags: i32) -> io::Result<Option<i32>> {
    // SAFETY: the process has one thread and the child gets a copy of its memory, as from `fork`.
    let pid = nix::Error::result(unsafe { syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0) })?;
    Ok(Some(pid as i32).filter(|&pid| pid != 0))
}

fn place(file: &Fd, number: RawFd) -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor of that number.
    Ok(nix::Error::result(unsafe { dup3(file.as_raw_fd(), number, O_CLOEXEC) }).map(drop)?)
}

fn close_all(first: u32, last: u32) {
    // SAFETY: nothing in this process owns a descriptor in these ranges.
    unsafe { syscall(SYS_close_range, first, last, 0) };
}

/// Forks a partner that shares the descriptor table. Returns in both processes, with a pidfd of the other process
/// and whether the caller is the child. Both pidfds are in the shared table, so neither is closed until one of the
/// two processes has died.
fn take_partner() -> (Option<BorrowedFd<'static>>, bool) {
    let handle =
        |pid| Process::open(pid).map(|process| Process::as_fd(Box::leak(Box::new(process))));
    loop {
        close_all(FIRST_SPARE, RESERVED - 1);
        match handle(std::process::id() as i32).and_then(|own| Ok((own, clone(CLONE_FILES)?))) {
            Ok((parent, None)) => return (Some(parent), true),
            Ok((_, Some(child))) => return (handle(child).ok(), false),
            Err(_) => std::thread::sleep(BACKOFF),
        }
    }
}

/// Answers the requests on this side's socket. Returns true once the partner has died, and false once the socket
/// has been closed.
fn serve(side: usize, partner: Option<BorrowedFd>, is_new: bool) -> bool {
    // SAFETY: the sockets stay open for as long as either store process lives.
    let socket = unsafe { BorrowedFd::borrow_raw(side as RawFd) };
    if is_new {
        let _ = ipc::send(socket, &StoreReply::AskAgain);
    }
    let Some(partner) = partner else { return true };
    loop {
        await_readable(&[socket, partner], None);
        // A request stays queued until it is done, so that a death loses no file.
        let reply = match ipc::receive_with(socket, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok(request) => run(request),
            Err(IpcError::Closed) => return false,
            Err(IpcError::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                return true;
            }
            Err(_) => None,
        };
        let _ = recv(socket, &mut [0u8; 1], RecvFlags::empty());
        if reply.is_some_and(|reply| ipc::send(socket, &reply).is_err()) {
            std::thread::sleep(BACKOFF / 100);
            let _ = ipc::send(socket, &StoreReply::AskAgain);
        }
        if await_readable(&[partner], Some(Duration::ZERO)) {
            return true;
        }
    }
}

fn run(request: StoreRequest) -> Option<StoreReply> {
    let number = |place: u32| place.saturating_add(RESERVED).min(RawFd::MAX as u32);
    match request {
        StoreRequest::Put(at, file) => {
            let _ = place(&file, number(at) as RawFd);
            None
        }
        StoreRequest::Fetch(serial, at) => Some(StoreReply::Done(
            serial,
            at.and_then(|at| process::inherited(number(at) as RawFd).ok()).map(Fd::from),
        )),
        StoreRequest::Clear(serial, places) => {
            places.into_iter().for_each(|at| close_all(number(at), number(at)));
            Some(StoreReply::Done(serial, None))
        }
    }
}
