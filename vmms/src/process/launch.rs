//! The launcher, and the first instructions of each component process.
//!
//! A component process has two eventfds. It writes to the *doorbell* to wake the tender. It sleeps by reading the
//! *alarm*, to which the tender writes to wake it.
#![allow(unsafe_code)]

use std::arch::asm;
use std::convert::Infallible;
use std::io;
use std::os::fd::AsRawFd;

use bulkhead_abi::entry::{Gate, Phase, Signal};
use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_host::memory::Sharing;
use bulkhead_host::process::Process;
use bulkhead_host::sandbox::confine::{ConfineError, Confinement, Syscalls};
use bulkhead_host::sandbox::secret;
use nix::sys::signal::{self, SigHandler};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use seccompiler::BpfProgram;

use super::LaunchRequest;
use crate::Exit;
use crate::layout::Access;

const ALARM_FD: i32 = 0;
const DOORBELL_FD: i32 = 1;
const BOOTED: i32 = 0;
const NOT_STARTED: i32 = 1;

/// Why the launcher has failed.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(transparent)]
    Line(#[from] IpcError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Os(#[from] nix::Error),
}

/// Serves the tender on standard input. The process must have no other thread.
pub fn run_launcher() -> Result<(), LaunchError> {
    let line = io::stdin();
    rustix::thread::set_name(c"bulkhead-launch").map_err(io::Error::from)?;
    ipc::receive::<Confinement>(&line)?.apply()?;
    die_with_parent()?;
    let filter = Syscalls::default()
        .allow(&[libc::SYS_exit_group])
        .allow_with(libc::SYS_read, 0, &[ALARM_FD as u64])?
        .allow_with(libc::SYS_write, 0, &[DOORBELL_FD as u64])?
        .or_die()?;
    let mut launcher_calls = Syscalls::default().allow(&[
        libc::SYS_brk,
        libc::SYS_clone,
        libc::SYS_close,
        libc::SYS_close_range,
        libc::SYS_dup2,
        libc::SYS_exit_group,
        libc::SYS_getppid,
        libc::SYS_madvise,
        libc::SYS_mlock,
        libc::SYS_mmap,
        libc::SYS_munmap,
        libc::SYS_pidfd_open,
        libc::SYS_prctl,
        libc::SYS_read,
        libc::SYS_recvfrom,
        libc::SYS_recvmsg,
        libc::SYS_rt_sigaction,
        libc::SYS_seccomp,
        libc::SYS_sendmsg,
        libc::SYS_wait4,
        libc::SYS_write,
    ]);
    launcher_calls = launcher_calls.allow_with(libc::SYS_fcntl, 1, &[libc::F_GETFD as u64])?;
    launcher_calls.enforce()?;
    loop {
        match launch(&line, &filter) {
            Err(LaunchError::Line(_)) => return Ok(()),
            other => other?,
        }
    }
}

fn launch(line: &io::Stdin, filter: &BpfProgram) -> Result<(), LaunchError> {
    let order: LaunchRequest = ipc::receive(line)?;
    // SAFETY: the launcher has one thread.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let _ = become_component(&order, filter);
        exit(NOT_STARTED);
    };
    ipc::send(line, &Process::open(child.as_raw())?)?;
    let exit = match waitpid(child, None) {
        Ok(WaitStatus::Exited(_, BOOTED)) => Exit::Booted,
        Ok(
            WaitStatus::Signaled(_, signal::SIGKILL | signal::SIGTERM, _)
            | WaitStatus::Exited(_, NOT_STARTED),
        ) => Exit::Killed,
        _ => Exit::Crashed,
    };
    ipc::send(line, &exit)?;
    let _ = rustix::io::write(&order.doorbell, &1u64.to_ne_bytes());
    Ok(())
}

fn die_with_parent() -> io::Result<()> {
    let parent = rustix::process::getppid();
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    if rustix::process::getppid() == parent {
        Ok(())
    } else {
        Err(io::ErrorKind::BrokenPipe.into())
    }
}

fn become_component(order: &LaunchRequest, filter: &BpfProgram) -> Result<Infallible, LaunchError> {
    die_with_parent()?;
    rustix::thread::set_name(c"bulkhead-comp").map_err(io::Error::from)?;
    let layout = &order.layout;
    for region in &layout.regions {
        let start = region.range.start;
        map(
            layout.base + start as u64,
            region.range.len(),
            region.access,
            order.sharing,
            &order.memory,
            start,
        )?;
    }
    map(
        layout.window_address(),
        order.window_bytes,
        Access::Write,
        Sharing::Shared,
        &order.window,
        0,
    )?;
    if order.holds_keys {
        let base = layout.base as usize;
        let stack = layout.stack();
        secret::lock_addresses(base + stack.start..base + stack.end)?;
    }
    // SAFETY: default dispositions run no code. The descriptors that are replaced or closed belong
    // to values that this process never uses or drops again.
    unsafe {
        signal::signal(signal::SIGSEGV, SigHandler::SigDfl)?;
        signal::signal(signal::SIGBUS, SigHandler::SigDfl)?;
        nix::Error::result(libc::dup2(order.alarm.as_raw_fd(), ALARM_FD))?;
        nix::Error::result(libc::dup2(order.doorbell.as_raw_fd(), DOORBELL_FD))?;
        nix::Error::result(libc::syscall(libc::SYS_close_range, 2, u32::MAX, 0))?;
    }
    seccompiler::apply_filter(filter).map_err(ConfineError::from)?;
    let phase = if order.boot { Phase::Boot } else { Phase::Serve };
    // SAFETY: control passes to the image for good, in a process that holds nothing but its own.
    unsafe {
        asm!("mov rsp, {stack}", "jmp {entry}", stack = in(reg) layout.stack_pointer(), entry = in(reg) layout.entry,
            in("rdi") phase as u64, in("rsi") layout.window_address(), in("rdx") gate as Gate, options(noreturn))
    }
}

fn map(
    address: u64,
    len: usize,
    access: Access,
    sharing: Sharing,
    file: &Fd,
    offset: usize,
) -> io::Result<()> {
    let protection = match access {
        Access::Read => libc::PROT_READ,
        Access::Write => libc::PROT_READ | libc::PROT_WRITE,
        Access::Execute => libc::PROT_READ | libc::PROT_EXEC,
    };
    let flags = sharing.mmap_flags() | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the call fails rather than replace a mapping.
    let mapped = unsafe {
        libc::mmap(address as *mut _, len, protection, flags, file.as_raw_fd(), offset as i64)
    };
    if mapped as u64 == address { Ok(()) } else { Err(io::Error::last_os_error()) }
}

extern "C" fn gate(signal: u16) {
    let mut count = 1u64;
    // SAFETY: the buffer is eight bytes long.
    unsafe {
        match Signal::from_repr(signal) {
            Some(Signal::Doorbell) => libc::write(DOORBELL_FD, (&raw const count).cast(), 8),
            Some(Signal::Sleep) => libc::read(ALARM_FD, (&raw mut count).cast(), 8),
            Some(Signal::Ready) => exit(BOOTED),
            None => std::process::abort(),
        };
    }
}

fn exit(code: i32) -> ! {
    // SAFETY: ends the process without running anything that it inherited.
    unsafe { libc::_exit(code) }
}
