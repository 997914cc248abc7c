//! What a supervisor does to its disk: opening it, growing it and closing it.

use std::io;
use std::path::PathBuf;
use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_host::space::Space;
use bulkhead_host::{clock, describe, locked, writeback};

use super::Supervisor;
use crate::handles::BackendHandles;

use crate::services::blk::image_job::{ImageJob, ImageJobError, ImageJobKind};
use crate::services::blk::{DiskError, DiskImage, Mark, SharedDisk};
use crate::shared::config::{BackendConfig, DiskConfig, Format, Limits};

const TENDER_TIMEOUT: Duration = Duration::from_secs(10);
/// A growth that has held a tenant's requests for this long is undone.
const HOLD_LIMIT: Duration = Duration::from_millis(700);
/// A growth that found the disk too busy is tried so often, with this pause between tries.
const GROWTH_TRIES: u32 = 5;
const GROWTH_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error("this backend has no image of its own")]
    NoImage,
    #[error("a disk that an engine serves grows only when its backend starts")]
    EngineGrows,
    #[error(
        "an engine on the host writes past the tender, so its disk cannot be copied at one instant"
    )]
    EngineWrites,
    #[error("{}", crate::shared::control::BUSY)]
    Busy,
    #[error("the requests in flight did not finish in time; see the status")]
    NotQuiet,
    #[error("the host has lost writes to it; see `bulkhead volume acknowledge --help`")]
    WritesLost,
    #[error("the host's disk still fails")]
    StillFailing(#[source] io::Error),
    #[error("cannot restart the tender: {0}")]
    Restart(String),
    #[error("it was given up, since it would have held the tenant's requests for a second")]
    TooSlow,
    #[error(
        "cannot record that it is raw; pass --format raw, or a --state-dir that can be written"
    )]
    Unmarked(#[source] io::Error),
    #[error("it was cancelled")]
    Cancelled,
    #[error("the backend is stopping")]
    Stopping,
    #[error("cannot write {}", .0.display())]
    Copy(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    ImageJob(#[from] ImageJobError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn image_job_of(
    backend: &BackendConfig,
    image: &DiskImage,
    config: DiskConfig,
    kind: ImageJobKind,
) -> ImageJob {
    let BackendConfig { isolation, confinement, .. } = *backend;
    ImageJob {
        image: image.clone(),
        config,
        kind,
        isolation,
        confinement,
        output: None,
        bell: None,
        user: None,
    }
}

pub(super) fn image_job(
    handles: &BackendHandles,
    image: &DiskImage,
    config: DiskConfig,
    kind: ImageJobKind,
) -> ImageJob {
    ImageJob {
        bell: Some(handles.bell.clone()),
        ..image_job_of(&handles.config, image, config, kind)
    }
}

/// Before anything is served. Returns whether the host has lost writes to the image.
pub fn open_layers(
    backend: &BackendConfig,
    image: &DiskImage,
    config: &DiskConfig,
) -> Result<bool, ChangeError> {
    let marks = image.marks(config)?;
    let mut has_lost_writes = marks.has(Mark::LostWrites);
    // If the mark cannot be made yet, the running supervisor keeps trying.
    let mut note_loss = || {
        has_lost_writes = true;
        let _ = marks.set(Mark::LostWrites);
    };
    if writeback::has_failed(&image.error_check_fd) {
        note_loss();
    }
    if config.layers() > 0 {
        config.bytes.map(|bytes| image.check_size(bytes)).transpose()?;
        let open = |kind| image_job_of(backend, image, config.clone(), kind).run();
        let is_larger = || {
            let (Ok(state), unsized_config) =
                (image.state(), DiskConfig { bytes: None, ..config.clone() })
            else {
                return false;
            };
            state.most_bytes.set(0u64);
            image_job_of(backend, image, unsized_config, ImageJobKind::Open).run().is_ok()
                && Some(state.bytes.get()) > config.bytes
        };
        if let Err(error) = open(ImageJobKind::Open)
            && !(config.may_be_larger && is_larger())
        {
            // The image job's sync may have met a tenant's lost write. Reads must be served all the same,
            // and on a full disk too.
            let has_failed = !config.read_only && image.error_check_fd.sync_data().is_err();
            if has_failed {
                note_loss();
            } else if config.read_only || Space::of(&image.error_check_fd)?.spare_bytes() > 0 {
                return Err(error.into());
            }
            open(ImageJobKind::Check)?;
        }
        image.check_size(image.state()?.bytes.get())?;
        // The file may have been raw before it was converted in place.
        let _ = marks.clear(Mark::Raw);
    } else if config.format.is_none() && !config.read_only && !marks.has(Mark::Raw) {
        marks.set(Mark::Raw).map_err(ChangeError::Unmarked)?;
    }
    if writeback::has_failed(&image.error_check_fd) {
        note_loss();
    }
    Ok(has_lost_writes)
}

pub(super) struct Disk<'a> {
    pub image: &'a DiskImage,
    pub config: &'a DiskConfig,
    pub state: &'a SharedDisk,
}

/// The status has a flag of its own, since trying the lock would turn a change away.
pub(super) struct Turn<'a> {
    shown: &'a AtomicBool,
    _lock: MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.shown.store(false, SeqCst);
    }
}

impl Supervisor {
    pub(super) fn disk(&self) -> Result<Disk<'_>, ChangeError> {
        let (image, config) = self
            .handles()
            .disk
            .as_ref()
            .zip(self.handles().config.service.disk())
            .ok_or(ChangeError::NoImage)?;
        Ok(Disk { image, config, state: self.disk_state.as_ref().ok_or(ChangeError::NoImage)? })
    }

    pub(super) fn take_turn(&self) -> Result<Turn<'_>, ChangeError> {
        let _lock = self.changing_disk.try_lock().map_err(|_| ChangeError::Busy)?;
        self.is_changing_disk.store(true, SeqCst);
        Ok(Turn { shown: &self.is_changing_disk, _lock })
    }

    pub(super) fn refuse_if_writes_lost(&self) -> Result<(), ChangeError> {
        if self.has_lost_writes() { Err(ChangeError::WritesLost) } else { Ok(()) }
    }

    pub(super) fn await_tender(&self, has_followed: impl Fn() -> bool) -> bool {
        self.handles().ring_bell();
        self.shared.await_that(TENDER_TIMEOUT, has_followed)
    }

    pub(super) fn limit(&self, limits: Limits) -> Result<(), ChangeError> {
        self.disk()?.state.set_limits(limits);
        self.handles().ring_bell();
        Ok(())
    }

    pub(super) fn resize(&self, bytes: u64) -> Result<(), ChangeError> {
        let disk @ Disk { image, config, state } = &self.disk()?;
        match state.bytes.get() {
            had if had == bytes => return Ok(()),
            had if had > bytes => return Err(DiskError::Shrinks(had).into()),
            _ if config.read_only => return Err(DiskError::ReadOnly.into()),
            _ if self.handles().config.domain.is_some() => return Err(ChangeError::EngineGrows),
            _ if config.layers() > 0 && self.has_lost_writes() => {
                return Err(ChangeError::WritesLost);
            }
            _ => image.check_size(bytes)?,
        }
        let _turn = self.take_turn()?;
        if config.layers() == 0 {
            image.grow(config, bytes.max(state.bytes.get()))?;
            state.epoch.add(1);
        } else {
            let mut grown = self.grow_layers(disk, bytes);
            for _ in 1..GROWTH_TRIES {
                if matches!(grown, Err(ChangeError::TooSlow))
                    && !self.shared.await_that(GROWTH_PAUSE, || self.shared.stop.is_set())
                {
                    grown = self.grow_layers(disk, bytes);
                }
            }
            grown?;
        }
        // If it is slow to, it or its successor still will.
        self.await_tender(|| state.followed.get() == state.epoch.get());
        Ok(())
    }

    /// The image job itself holds the requests and lets them go, so this process may die meanwhile.
    fn grow_layers(&self, disk: &Disk, bytes: u64) -> Result<(), ChangeError> {
        let Disk { image, config, state } = disk;
        let config = DiskConfig { bytes: Some(bytes), ..DiskConfig::clone(config) };
        let is_in_time = || {
            let since = state.hold.time();
            since.is_zero()
                || clock::now() < since + HOLD_LIMIT
                || !self.shared.ports[0].connected.is_set()
        };
        let grown = image_job(self.handles(), image, config, ImageJobKind::Grow)
            .start()?
            .finish_while(is_in_time);
        self.end_hold(disk);
        match grown {
            _ if state.bytes.get() == bytes => Ok(()),
            Ok(()) | Err(ImageJobError::Cancelled) => Err(ChangeError::TooSlow),
            Err(error) => Err(error.into()),
        }
    }

    /// A growth that was cut short may have moved the tables. Another image job finds out, and lets
    /// the requests go.
    fn end_hold(&self, Disk { image, config, state }: &Disk) {
        let config = DiskConfig { bytes: None, ..DiskConfig::clone(config) };
        if state.hold.is_set()
            && let Err(error) = image_job(self.handles(), image, config, ImageJobKind::Grow).run()
        {
            state.image_errors.say(&format!("requests are held: {}", describe(&error)));
        }
    }

    /// For a hold that an earlier supervisor's growth, or a failed try at ending it, has left.
    pub(super) fn end_orphaned_growth(&self) {
        if let Ok(disk) = self.disk()
            && disk.state.hold.is_set()
            && let Ok(_turn) = self.take_turn()
        {
            self.end_hold(&disk);
        }
    }

    /// Ends what a dead supervisor was doing.
    pub(super) fn settle_disk(&self) {
        let (Ok(disk), _turn) = (self.disk(), locked(&self.changing_disk)) else { return };
        disk.state.copy.asked.set(0u64);
        if disk.config.layers() == 0 {
            // It may have died between growing the image and saying so.
            disk.state.epoch.add(1);
            self.handles().ring_bell();
        }
        self.end_hold(&disk);
    }

    /// After the last tender. Without it the image is still sound, and has leaked clusters.
    pub(super) fn close_disk(&self) {
        let Ok(Disk { image, config, .. }) = self.disk() else { return };
        std::mem::forget(locked(&self.changing_disk));
        let tidy = image_job(
            self.handles(),
            image,
            DiskConfig { bytes: None, ..config.clone() },
            ImageJobKind::Tidy,
        );
        if config.format() == Format::Qcow2
            && !config.read_only
            && let Err(error) = tidy.run()
        {
            tracing::warn!("the image's spare clusters were not freed: {}", describe(&error));
        }
    }
}
