//! Asking Linux whether it has failed to write a file's pages back.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

/// Whether a writeback has failed since this description was opened or last asked. Linux tells each
/// description once. The call starts no writeback, and waits for none.
pub fn has_failed(file: &File) -> bool {
    // Ask about a range that no file has pages in, so that there is nothing to wait for. The error is
    // reported for the whole file anyway.
    const BEYOND_ANY_FILE: i64 = i64::MAX - (1 << 20);
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
    // SAFETY: the call takes only integers, and the descriptor is open.
    let result = unsafe { libc::sync_file_range(file.as_raw_fd(), BEYOND_ANY_FILE, 1, flags) };
    // These three errors mean that the call itself is not available, and not that a writeback failed.
    result != 0 && ![Errno::ENOSYS, Errno::EPERM, Errno::ESPIPE].contains(&Errno::last())
}
