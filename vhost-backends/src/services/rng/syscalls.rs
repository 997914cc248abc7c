//! The system calls that an entropy source's tender may make.

use bulkhead_host::sandbox::confine::{ConfineError, Syscalls};

use crate::tender::syscalls;

/// Adds nothing to the calls that every tender may make. Those include `getrandom`, which is all that it needs.
pub fn for_tender() -> Result<Syscalls, ConfineError> {
    syscalls::for_tender(&[], &[])
}
