//! The system calls that a domain's runner may make.

use bulkhead_host::sandbox::confine::{ConfineError, Syscalls};
use libc::*;

use crate::tender::syscalls::with;

/// The calls of a confined helper, and those with which a runner reads `/proc` and ends its own children.
pub fn for_runner() -> Result<Syscalls, ConfineError> {
    let looking = [SYS_openat, SYS_getdents64, SYS_statx, SYS_newfstatat, SYS_clock_nanosleep];
    with(&[&looking[..], &[SYS_wait4, SYS_pidfd_open, SYS_pidfd_send_signal, SYS_sendto]].concat())
}
