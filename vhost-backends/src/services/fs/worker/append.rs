//! Appends, which take effect once even if other programs append to the same file.
//!
//! The description's position is set to zero first, and Linux moves it to the end of what it writes.
//! The description outlives the tender, so its position tells a successor what became of the call.

use bulkhead_host::ipc::Fd;
use rustix::fs::{OFlags, SeekFrom, fcntl_getfl, fsync, seek, tell};
use rustix::io::{Result, pread};

use super::buffers::Buffers;
use super::executor::Executor;
use super::job::CallJob;
use crate::services::fs::file::{examine, open_file};

impl Executor {
    pub(super) fn append(&self, job: &CallJob) -> Result<u64> {
        let file = &job.on.file;
        let buffers = job.buffers()?;
        let size = examine(file)?.1.size;
        let is_synchronous =
            job.earlier_attempt().is_some() && fcntl_getfl(file)?.intersects(OFlags::SYNC);
        let (written, end) = match job.earlier_attempt() {
            None => (0, 0),
            Some(size_before) => match tell(file)? {
                // A synchronous write whose sync failed leaves its bytes in the file but does not move the
                // position. So look for the bytes even though the position is zero.
                0 if is_synchronous => {
                    let end = size.min(size_before + buffers.len());
                    let written = count_written(file, buffers, size_before, end);
                    (if size_before + written == end { written } else { 0 }, end)
                }
                0 => (0, 0),
                end => (count_written(file, buffers, size_before, end), end),
            },
        };
        if written == 0 {
            seek(file, SeekFrom::Start(0))?;
            self.intend(job, size);
        }
        if written == 0 || !is_synchronous {
            return buffers.write(file, None, written);
        }
        // The bytes that were found may be only in the cache. If they are all there, the dead tender may
        // also have been told that they were lost, and only writing them again makes them durable.
        if written == buffers.len() {
            buffers.write(file, end.checked_sub(written), 0)
        } else {
            buffers.write(file, None, written).and_then(|count| fsync(file).and(Ok(count)))
        }
    }
}

/// How many of the buffers' bytes a dead tender had appended, if the last of them came before `end`.
fn count_written(file: &Fd, buffers: &Buffers, size_before: u64, end: u64) -> u64 {
    // If the file was truncated meanwhile, the bytes were appended at its new end, which may be below
    // `size_before`.
    let most = end.checked_sub(size_before).unwrap_or(end).min(buffers.len());
    let mut tail = vec![0; most as usize];
    let read = open_file(file, libc::O_RDONLY as u32)
        .and_then(|file| pread(file, &mut tail[..], end - most));
    match read {
        Ok(len) if len == tail.len() => overlap(&tail, &buffers.to_vec()) as u64,
        // The file is not readable, or has been truncated since. Assume that all the new bytes are this call's.
        _ => most,
    }
}

/// The length of the longest beginning of `bytes` that `tail` ends with.
fn overlap(tail: &[u8], bytes: &[u8]) -> usize {
    (1..=tail.len().min(bytes.len())).rfind(|&len| tail.ends_with(&bytes[..len])).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_append_that_was_cut_short_is_found_behind_another_programs() {
        for (tail, written) in [("whole", 5), ("who", 3), ("..who", 3), ("whwho", 3), ("other", 0)]
        {
            assert_eq!(super::overlap(tail.as_bytes(), b"whole"), written, "{tail}");
        }
    }
}
