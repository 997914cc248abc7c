//! The system calls that an entropy source's tender may make.

use bulkhead_host::sandbox::confine::{ConfineError, Syscalls};

use crate::tender::syscalls;

/// Every tender may call `getrandom`, which is all that this one needs.
pub fn for_tender() -> Result<Syscalls, ConfineError> {
    syscalls::for_tender(&[], &[])
}
