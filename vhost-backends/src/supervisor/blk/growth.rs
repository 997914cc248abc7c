//! Growing a disk while it is in use.

use std::time::Duration;

use bulkhead_host::{clock, describe};

use super::disk::SupervisedDisk;
use super::error::ChangeError;
use super::integrity::has_lost_writes;
use crate::services::blk::DiskError;
use crate::services::blk::image_job::{ImageJobError, ImageJobKind};

/// A growth that has held a tenant's requests for this long is undone.
const HOLD_LIMIT: Duration = Duration::from_millis(700);
/// A growth that found the disk too busy is tried this many times, with this pause between tries.
const GROWTH_TRIES: u32 = 5;
const GROWTH_PAUSE: Duration = Duration::from_millis(500);

/// Grows the disk to `bytes`, and waits for the tender to offer the new size.
pub fn resize(disk: &SupervisedDisk, bytes: u64) -> Result<(), ChangeError> {
    let SupervisedDisk { backend, image, config, state, .. } = disk;
    // Another backend may have grown the image, so its size is known only once it is this one's.
    let change = disk.is_handed_over().then(|| disk.begin_change()).transpose()?;
    match state.bytes.get() {
        had if had == bytes => return Ok(()),
        had if had > bytes => return Err(DiskError::Shrinks(had).into()),
        _ if config.read_only => return Err(DiskError::ReadOnly.into()),
        _ if backend.handles.config.domain.is_some() => return Err(ChangeError::EngineGrows),
        _ if config.layers() > 0 && has_lost_writes(disk) => {
            return Err(ChangeError::WritesLost);
        }
        _ => image.check_size(bytes)?,
    }
    let _change = change.map_or_else(|| disk.begin_change(), Ok)?;
    if config.layers() == 0 {
        image.grow(config, bytes.max(state.bytes.get()))?;
        state.epoch.add(1);
    } else {
        disk.refuse_while_restoring()?;
        let mut grown = grow_layers(disk, bytes);
        for _ in 1..GROWTH_TRIES {
            if matches!(grown, Err(ChangeError::TooSlow))
                && !backend.shared.await_that(GROWTH_PAUSE, || backend.shared.stop.is_set())
            {
                grown = grow_layers(disk, bytes);
            }
        }
        grown?;
    }
    // A timeout is no failure: this tender or its successor will still see the new size.
    disk.await_tender(|| state.followed.get() == state.epoch.get());
    Ok(())
}

/// Grows an image that has a format, with an image job. The job holds and releases the tenant's requests itself, so
/// the supervisor may die meanwhile.
fn grow_layers(disk: &SupervisedDisk, bytes: u64) -> Result<(), ChangeError> {
    let SupervisedDisk { backend, image, state, .. } = disk;
    let is_in_time = || {
        let since = state.hold.time();
        since.is_zero()
            || clock::now() < since + HOLD_LIMIT
            || !backend.shared.ports[0].connected.is_set()
    };
    let grown =
        disk.image_job(image, Some(bytes), ImageJobKind::Grow).start()?.finish_while(is_in_time);
    end_hold(disk);
    match grown {
        _ if state.bytes.get() == bytes => Ok(()),
        Ok(()) | Err(ImageJobError::Cancelled) => Err(ChangeError::TooSlow),
        Err(error) => Err(error.into()),
    }
}

/// Releases requests that an interrupted growth still holds. That growth may have moved the image's
/// tables, so another image job must first find out which tables are in force.
fn end_hold(disk: &SupervisedDisk) {
    if disk.state.hold.is_set()
        && let Err(error) = disk.image_job(&disk.image, None, ImageJobKind::Grow).run()
    {
        disk.state.image_errors.say(&format!("requests are held: {}", describe(&error)));
    }
}

/// Ends a hold that was left by an earlier supervisor's growth, or by a failed attempt to end it.
pub fn end_orphaned_growth(disk: &SupervisedDisk) {
    if disk.state.hold.is_set()
        && let Ok(_change) = disk.begin_change()
    {
        end_hold(disk);
    }
}

/// Cancels the copy and settles the growth that a dead supervisor may have had under way.
pub fn settle(disk: &SupervisedDisk) {
    let Ok(_lock) = disk.lock() else { return };
    disk.state.copy.asked.set(0u64);
    disk.state.is_borrowed.set(false);
    if disk.config.layers() == 0 {
        // Have the tender read the size again: the supervisor may have died between growing the image and saying
        // so.
        disk.state.epoch.add(1);
        disk.backend.handles.ring_bell();
    }
    end_hold(disk);
}
