//! Fixing the instant at which an image is read, for a snapshot or a backup.

use std::time::Duration;

use bulkhead_host::clock;

use super::disk::{ChangeGuard, SupervisedDisk};
use super::error::ChangeError;
use super::integrity::refuse_if_writes_lost;
use crate::services::blk::COPY_CHUNKS;
use crate::supervisor::stop::Stopping;

/// Takes the right to copy the disk, if it can be copied.
pub fn begin_copy(disk: &SupervisedDisk) -> Result<ChangeGuard<'_>, ChangeError> {
    if disk.bypasses_tender() {
        return Err(ChangeError::EngineWrites);
    }
    let change = disk.begin_change()?;
    disk.refuse_while_restoring()?;
    refuse_if_writes_lost(disk).map(|()| change)
}

/// While this exists, the tender lets no write reach a chunk that is not marked as copied.
pub struct CopyBeforeWrite<'a> {
    disk: &'a SupervisedDisk,
    asked: Duration,
}

impl<'a> CopyBeforeWrite<'a> {
    /// Holds all writes, and waits for those under way. A chunk has `1 << chunk_bits` bytes.
    pub fn begin(disk: &'a SupervisedDisk, chunk_bits: u32) -> Result<Self, ChangeError> {
        let copy = &disk.state.copy;
        let chunks = (disk.most_file_bytes()? >> chunk_bits) + 1;
        if chunks > COPY_CHUNKS {
            return Err(ChangeError::TooLarge);
        }
        copy.chunk_bits.set(chunk_bits);
        copy.chunks.set(chunks);
        copy.wanted.clear(chunks);
        copy.copied.clear(chunks);
        let this = Self { disk, asked: clock::now() };
        copy.asked.set_time(this.asked);
        let is_frozen =
            disk.await_tender(|| copy.frozen.time() == this.asked || this.is_abandoned());
        if is_frozen && !this.is_abandoned() { Ok(this) } else { Err(ChangeError::NotQuiet) }
    }

    /// Whether the tender has given the copy up, since a write has waited too long.
    fn is_abandoned(&self) -> bool {
        self.disk.state.copy.asked.time() != self.asked
    }

    /// Fails unless all that has been read so far was of the instant, and the backend goes on.
    pub fn check(&self) -> Result<(), ChangeError> {
        if self.disk.backend.shared.stop.is_set() {
            Err(Stopping.into())
        } else if self.is_abandoned() {
            Err(ChangeError::TooSlow)
        } else {
            Ok(())
        }
    }
}

impl Drop for CopyBeforeWrite<'_> {
    fn drop(&mut self) {
        self.disk.state.copy.asked.set(0u64);
    }
}
