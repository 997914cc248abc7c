//! The system calls that a switch's tender may make.

use bulkhead_host::sandbox::confine::{ConfineError, Syscalls};

use crate::tender::syscalls;

pub fn for_tender() -> Result<Syscalls, ConfineError> {
    // `dup3` is for reading a tap's position, and `fallocate` frees the pages of an empty backlog.
    syscalls::for_tender(&[libc::SYS_dup3, libc::SYS_fallocate], &[])
}
