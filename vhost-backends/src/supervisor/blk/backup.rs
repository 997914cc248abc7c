//! Sending an image's chunks to a backup, as they were at one instant, while the image is in use.
//!
//! The reader may be slow, and no write waits for it. A chunk that a write wants to change before it has been sent is
//! set aside in an unnamed file, and is sent from there.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_host::process::await_readable;
use bulkhead_host::space::Allowance;
use bulkhead_host::{clock, describe, locked, staging, thread_builder, writeback};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::disk::SupervisedDisk;
use super::error::ChangeError;
use super::instant::{CopyBeforeWrite, begin_copy};
use super::integrity::refuse_if_writes_lost;
use crate::services::blk::{CHUNK_BYTES, ChangeMark};
use crate::shared::control::backup::{Base, Frame, Frozen};

/// How long the reader may take to begin. It may first have to wait for its repository.
const START_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// How long writes are held for the other disks of the same backup.
const HOLD_TIMEOUT: Duration = Duration::from_millis(700);
/// How often a wait looks whether the copy has ended.
const RECHECK: Duration = Duration::from_millis(100);

/// Serves one backup on a control connection. Chunks are set aside in `dir`.
pub fn serve_backup(disk: &SupervisedDisk, dir: &Path, socket: &UnixStream) -> io::Result<()> {
    socket.set_read_timeout(Some(START_TIMEOUT))?;
    let base = Base::read(socket)?;
    socket.set_read_timeout(Some(HOLD_TIMEOUT))?;
    socket.set_write_timeout(Some(RECHECK))?;
    let sent = send(disk, dir, base, socket);
    disk.set_aside_bytes.store(0, SeqCst);
    socket.set_write_timeout(None)?;
    sent.map_or_else(|error| Frame::Failed(describe(&error)), |()| Frame::End).write(socket)
}

fn send(
    disk: &SupervisedDisk,
    dir: &Path,
    base: Base,
    mut socket: &UnixStream,
) -> Result<(), ChangeError> {
    let SupervisedDisk { image, state, .. } = disk;
    let _change = begin_copy(disk)?;
    let aside = staging::stage(dir).map_err(|error| ChangeError::Copy(dir.into(), error))?;
    let instant = CopyBeforeWrite::begin(disk, CHUNK_BYTES.ilog2())?;
    let file_bytes = image.lengths()?[0];
    let chunks = file_bytes.div_ceil(CHUNK_BYTES);
    let ChangeMark { map_id, epoch } =
        image.changes.as_ref().map(|map| map.end_epoch(state)).unwrap_or_default();
    let changed = match &image.changes {
        Some(map) if map_id != 0 && map_id == base.map_id && base.epoch <= epoch => {
            map.changed_since(base.epoch).ok()
        }
        _ => None,
    };
    // A chunk that either file ends in has another length, and so is read even if nothing was written to it.
    let kept_chunks = changed.as_ref().map_or(0, |_| file_bytes.min(base.file_bytes) / CHUNK_BYTES);
    let mut changed = changed.unwrap_or_default();
    changed.retain(|&chunk| chunk < kept_chunks);
    let now = Base { map_id, epoch, file_bytes };
    Frame::Frozen(Frozen { now, disk_bytes: state.bytes.get(), boot: image.boot, kept_chunks })
        .write(socket)?;
    socket.read_exact(&mut [0]).map_err(|_| ChangeError::TooSlow)?;

    let mut unchanged = 0;
    for &chunk in changed.iter().chain([&kept_chunks]) {
        state.copy.copied.insert_all(unchanged..chunk);
        unchanged = chunk + 1;
    }
    state.copy.copied.insert_all(chunks..state.copy.chunks.get());
    let reader = ChunkReader {
        disk,
        instant,
        image: image.reopen_cached(false)?.file,
        aside: &aside,
        file_bytes,
        set_aside: Mutex::default(),
        is_over: AtomicBool::new(false),
    };
    let planned = reader.planned_bytes(changed.len(), kept_chunks)?;
    std::thread::scope(|scope| {
        let saver = thread_builder().spawn_scoped(scope, || reader.save_wanted())?;
        let sent = reader.send_all(socket, planned, changed, kept_chunks..chunks);
        reader.is_over.store(true, SeqCst);
        let _ = rustix::io::write(&image.copy_bell, &1u64.to_ne_bytes());
        let saved = saver.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        saved.map_err(|error| ChangeError::Copy(dir.into(), error)).and(sent)
    })?;
    if writeback::has_failed(&aside) {
        return Err(ChangeError::Copy(dir.into(), Errno::IO.into()));
    }
    // If a page was lost and evicted before it was read, the kernel has reported that by now.
    refuse_if_writes_lost(disk)
}

/// Reads each chunk once, either to send it or to set it aside.
struct ChunkReader<'a> {
    disk: &'a SupervisedDisk,
    instant: CopyBeforeWrite<'a>,
    image: File,
    aside: &'a File,
    file_bytes: u64,
    /// The chunks that are in `aside`. The lock is held while a chunk of the image is read.
    set_aside: Mutex<VecDeque<u64>>,
    is_over: AtomicBool,
}

impl ChunkReader<'_> {
    fn bytes_of(&self, chunk: u64) -> Range<u64> {
        chunk * CHUNK_BYTES..self.file_bytes.min((chunk + 1) * CHUNK_BYTES)
    }

    fn planned_bytes(&self, changed: usize, kept_chunks: u64) -> io::Result<u64> {
        let found = self.image.metadata()?;
        let held = if found.is_file() { found.blocks() * 512 } else { u64::MAX };
        let rest = self.file_bytes - kept_chunks * CHUNK_BYTES;
        Ok(changed as u64 * CHUNK_BYTES + if kept_chunks == 0 { rest.min(held) } else { 0 })
    }

    /// Sets aside the chunks that writes wait for, until the backup is over.
    fn save_wanted(&self) -> io::Result<()> {
        let SupervisedDisk { image, state, set_aside_bytes, .. } = self.disk;
        let mut allowance = Allowance::default();
        while !self.is_over.load(SeqCst) {
            let _ = rustix::io::read(&image.copy_bell, &mut [0; 8]);
            for chunk in state.copy.wanted.drain(state.copy.chunks.get()) {
                let mut set_aside = locked(&self.set_aside);
                if state.copy.copied.contains(chunk) {
                    continue;
                }
                let saved = if allowance.take(self.aside, CHUNK_BYTES, 0, clock::now()) {
                    staging::copy_sparsely(&self.image, self.aside, self.bytes_of(chunk))
                } else {
                    Err(Errno::NOSPC.into())
                };
                // The backup fails, and the tenant goes on.
                saved.inspect_err(|_| state.copy.asked.set(0u64))?;
                set_aside.push_back(chunk);
                set_aside_bytes.fetch_add(CHUNK_BYTES, SeqCst);
                state.copy.copied.insert(chunk);
                self.disk.backend.handles.ring_bell();
            }
            await_readable(&[image.copy_bell.as_fd()], Some(RECHECK));
        }
        Ok(())
    }

    fn read(&self, file: &File, chunk: u64) -> io::Result<Frame> {
        let Range { start, end } = self.bytes_of(chunk);
        let len = if staging::next_data(file, start)? < end { end - start } else { 0 };
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, start).map(|()| Frame::Chunk(chunk, bytes))
    }

    /// Sends the `changed` chunks, and those of `rest` that are no holes.
    fn send_all(
        &self,
        socket: &UnixStream,
        planned: u64,
        changed: Vec<u64>,
        mut rest: Range<u64>,
    ) -> Result<(), ChangeError> {
        let copied = &self.disk.state.copy.copied;
        let mut socket = PatientWriter { socket, disk: self.disk };
        Frame::Planned(planned).write(&mut socket)?;
        self.aside.set_len(self.file_bytes)?;
        let mut changed = changed.into_iter();
        loop {
            self.instant.check()?;
            let mut set_aside = locked(&self.set_aside);
            let frame = if let Some(chunk) = set_aside.pop_front() {
                let frame = self.read(self.aside, chunk)?;
                drop(set_aside);
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fallocate(self.aside, flags, chunk * CHUNK_BYTES, CHUNK_BYTES);
                self.disk.set_aside_bytes.fetch_sub(CHUNK_BYTES, SeqCst);
                frame
            } else {
                // No write has reached a chunk that is not copied yet, so such a chunk's holes are as they were.
                let first_with_data = staging::next_data(&self.image, rest.start * CHUNK_BYTES)?;
                let holes = rest.start..(first_with_data / CHUNK_BYTES).min(rest.end);
                rest.start = holes.end.max(rest.start);
                copied.insert_all(holes);
                let Some(chunk) = changed.next().or_else(|| rest.next()) else { break };
                if copied.contains(chunk) {
                    continue;
                }
                let frame = self.read(&self.image, chunk)?;
                copied.insert(chunk);
                drop(set_aside);
                frame
            };
            frame.write(&mut socket)?;
        }
        self.instant.check()
    }
}

/// Waits for a slow reader for as long as it takes, unless the backend is stopping.
struct PatientWriter<'a> {
    socket: &'a UnixStream,
    disk: &'a SupervisedDisk,
}

impl Write for PatientWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.socket.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return written,
            }
            if self.disk.backend.shared.stop.is_set() {
                // Part of a frame may have been sent, so nothing more can be.
                self.socket.shutdown(std::net::Shutdown::Both)?;
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
