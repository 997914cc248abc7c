//! The supervisor's part in passing an image between backends: see [`Ownership`].
//!
//! Each step can be repeated, so a deputy carries on from the word alone.

use std::time::Duration;

use bulkhead_host::{clock, describe, locked};

use super::disk::SupervisedDisk;
use super::error::ChangeError;
use super::integrity::refuse_if_writes_lost;
use crate::services::blk::image_job::ImageJobKind;
use crate::services::blk::{Mark, Ownership};

const IDLE_RECHECK: Duration = Duration::from_secs(1);
/// The least and the most time between two tries for the lock. Its holder tells nobody when it lets go.
const LOCK_RECHECK: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(50)];
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A wait for the image that lasts longer than this is shown in the status.
const USUAL_WAIT: Duration = Duration::from_secs(1);

/// Acquires and releases the image as its tenant comes and goes, until the backend stops. Runs on its own thread.
pub fn follow_tenant(disk: &SupervisedDisk) {
    let SupervisedDisk { backend, state, .. } = disk;
    let look = || (Ownership::of(state), state.wants_image.is_set() || state.is_borrowed.is_set());
    let mut waits_since = None;
    loop {
        let seen = look();
        let outcome = step(disk, seen);
        let is_waiting = look().0 != Ownership::Active && look().1;
        let now = clock::now();
        waits_since = is_waiting.then(|| waits_since.unwrap_or(now));
        let waited = now - waits_since.unwrap_or(now);
        let trouble = match &outcome {
            Err(ChangeError::Stopping(_)) => return,
            Err(error) => Some(describe(error)),
            Ok(()) => Some("another backend has the image".into()).filter(|_| waited > USUAL_WAIT),
        };
        if std::mem::replace(&mut *locked(&disk.handover_trouble), trouble.clone()) != trouble {
            backend.shared.announce();
        }
        if outcome.is_err() {
            std::thread::sleep(RETRY_PAUSE);
        } else if is_waiting || seen.0 == Ownership::Acquiring {
            let pause = (waited / 16).clamp(LOCK_RECHECK[0], LOCK_RECHECK[1]);
            backend.shared.await_that(pause, || look() != seen);
        } else {
            backend.shared.await_that(IDLE_RECHECK, || look() != seen);
        }
    }
}

fn step(
    disk: &SupervisedDisk,
    (ownership, is_wanted): (Ownership, bool),
) -> Result<(), ChangeError> {
    let SupervisedDisk { backend, image, state, .. } = disk;
    match ownership {
        Ownership::Active => {}
        Ownership::Inactive if !is_wanted => disk.lock().and_then(|_lock| Ok(image.disown()?))?,
        Ownership::Inactive => {
            if image.try_own()? {
                Ownership::Acquiring.store(state);
            }
        }
        // The last owner may have been killed with writes in the kernel.
        Ownership::Acquiring if image.has_writer()? => {}
        Ownership::Acquiring => {
            disk.lock().and_then(|_lock| acquire(disk))?;
            state.epoch.add(1);
            Ownership::Active.store(state);
            backend.handles.ring_bell();
            backend.shared.announce();
        }
        Ownership::Releasing => {
            // A snapshot under way would keep the tenant waiting at its destination.
            state.copy.asked.set(0u64);
            let _lock = disk.lock()?;
            // A release that fails may have got halfway, so the image is read again before it is served again.
            release(disk).inspect_err(|_| Ownership::Acquiring.store(state))?;
            Ownership::Inactive.store(state);
            image.disown()?;
        }
    }
    Ok(())
}

/// While this exists, a backend that has no tenant keeps its image.
pub struct Loan<'a>(&'a SupervisedDisk);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.state.is_borrowed.set(false);
        self.0.backend.handles.ring_bell();
    }
}

/// Makes sure that the image is this backend's. If no tenant is connected, it is acquired for as long as the loan lasts.
pub(super) fn borrow(disk: &SupervisedDisk) -> Result<Option<Loan<'_>>, ChangeError> {
    let SupervisedDisk { backend, state, .. } = disk;
    let is_active = || Ownership::of(state) == Ownership::Active;
    if !disk.is_handed_over() || backend.shared.ports[0].connected.is_set() {
        return if is_active() { Ok(None) } else { Err(ChangeError::Inactive) };
    }
    if !state.is_borrowed.replace_if(0, 1) {
        return Err(ChangeError::Busy);
    }
    let loan = Loan(disk);
    backend.shared.announce();
    if backend.shared.await_that(USUAL_WAIT, is_active) {
        Ok(Some(loan))
    } else {
        Err(ChangeError::Inactive)
    }
}

/// For a backend that is stopping: whether it has the image, or has taken it back since no other backend has it open.
pub(super) fn has_image_at_stop(disk: &SupervisedDisk) -> bool {
    let SupervisedDisk { image, state, .. } = disk;
    let take_back = || -> Result<bool, ChangeError> {
        if image.has_peer()? || !image.try_own()? || image.has_writer()? {
            return Ok(false);
        }
        acquire(disk).map(|()| !state.flush_failed.is_set())
    };
    matches!(Ownership::of(state), Ownership::Active | Ownership::Releasing)
        || take_back().unwrap_or(false)
}

/// Reads again what the last owner may have changed.
fn acquire(disk: &SupervisedDisk) -> Result<(), ChangeError> {
    let SupervisedDisk { image, config, state, .. } = disk;
    if image.marks(config)?.has(Mark::LostWrites) {
        state.flush_failed.set(true);
    }
    if config.layers() > 0 {
        // The last owner may have grown the disk.
        state.most_bytes.set(0u64);
        return Ok(disk.image_job(image, None, ImageJobKind::Acquire).run()?);
    }
    let bytes = image.lengths()?[0];
    if bytes > state.bytes.get() && image.check_size(bytes).is_ok() {
        image.grow(config, bytes)?;
    }
    Ok(())
}

/// Leaves the image whole on its disk, where another host finds it.
fn release(disk: &SupervisedDisk) -> Result<(), ChangeError> {
    let SupervisedDisk { image, state, .. } = disk;
    if image.error_check_fd.sync_data().is_err() {
        state.flush_failed.set(true);
    }
    refuse_if_writes_lost(disk)?;
    if disk.has_spare_clusters() {
        let released = disk.image_job(image, None, ImageJobKind::Release).run();
        refuse_if_writes_lost(disk)?;
        released?;
    }
    Ok(())
}
