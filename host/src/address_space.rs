//! The address-space holder: an idle process that shares the caller's address space and outlives it by a
//! moment.
//!
//! A dying process tears down its mappings before it closes its files, which takes 50 ms for each GiB of
//! tenant memory that it touched. With a holder, its locks are released at once and the holder does the
//! tearing down afterwards.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_void;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;

use seccompiler::BpfProgram;

use crate::sandbox::confine::{ConfineError, Syscalls};

const STACK_BYTES: usize = 16 << 10;

/// How long the holder waits before it exits, so that the teardown does not compete with the takeover for
/// processors.
static LINGER: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 50_000_000 };

struct HolderInit {
    tender_pipe: usize,
    filter: BpfProgram,
}

/// Starts a holder for the calling process.
pub fn start() -> Result<(), ConfineError> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let calls = [
        libc::SYS_read,
        libc::SYS_write,
        libc::SYS_nanosleep,
        libc::SYS_restart_syscall,
        libc::SYS_exit,
    ];
    let filter = Syscalls::default().allow(&calls).or_die()?;
    let init =
        Box::into_raw(Box::new(HolderInit { tender_pipe: theirs.as_raw_fd() as usize, filter }));
    let stack = Box::leak(Box::<[u128]>::new_uninit_slice(STACK_BYTES / 16)).as_mut_ptr_range().end;
    // SAFETY: the stack and `init` are never freed, and `hold_address_space` touches nothing else.
    if unsafe {
        libc::clone(hold_address_space, stack.cast(), libc::CLONE_VM | libc::SIGCHLD, init.cast())
    } < 0
    {
        return Err(io::Error::last_os_error().into());
    }
    drop(theirs);
    // Wait for the holder's answer. Until then it has copies of descriptors whose locks must die with the caller.
    ours.read_exact(&mut [0])?;
    let _open_until_exit = ours.into_raw_fd();
    Ok(())
}

/// The holder's main function. It shares thread-local storage with its parent, so it must not call the C
/// library.
extern "C" fn hold_address_space(init: *mut c_void) -> i32 {
    // SAFETY: `init` is immutable and never freed, and each pointer below is valid for its call.
    unsafe {
        let HolderInit { tender_pipe, filter } = &*init.cast::<HolderInit>();
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_ptr().cast_mut().cast(),
        };
        let mut byte = 0u8;
        syscall(
            libc::SYS_prctl,
            libc::PR_SET_NAME as usize,
            c"bulkhead-holder".as_ptr() as usize,
            0,
        );
        if syscall(libc::SYS_dup2, *tender_pipe, 0, 0) == 0
            && syscall(libc::SYS_close_range, 1, u32::MAX as usize, 0) == 0
            && syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER as usize,
                0,
                &raw const program as usize,
            ) == 0
        {
            syscall(libc::SYS_write, 0, &raw const byte as usize, 1);
            syscall(libc::SYS_read, 0, &raw mut byte as usize, 1);
            syscall(libc::SYS_nanosleep, &raw const LINGER as usize, 0, 0);
        }
    }
    0
}

/// # Safety
/// The arguments must be valid for the call.
unsafe fn syscall(number: i64, first: usize, second: usize, third: usize) -> i64 {
    let result;
    // SAFETY: the caller vouches for the arguments, and the clobbers are the kernel's.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") first, in("rsi") second, in("rdx") third,
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}
