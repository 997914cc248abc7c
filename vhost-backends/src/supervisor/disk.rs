//! What a supervisor does to its disk: having it surveyed, growing it, and copying it while it is in use.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_host::parcel::Fd;
use bulkhead_host::{clock, describe, locked, staging};

use super::Supervisor;
use crate::config::{BackendConfig, DiskConfig, Format, Limits};
use crate::disk::{COPY_CHUNKS, DiskError, DiskImage, SharedDisk};
use crate::tender::survey::{Errand, Survey, SurveyError};

const TENDER_PATIENCE: Duration = Duration::from_secs(10);
const SURVEY_RETRY: Duration = Duration::from_secs(1);
const LEAST_CHUNK_BITS: u32 = 18;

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
    #[error("the disk is being copied or grown already")]
    Busy,
    #[error("the requests in flight did not finish in time; see the status")]
    NotQuiet,
    #[error("a flush has failed, so its tables may not be on the disk")]
    FlushFailed,
    #[error("the backend is stopping")]
    Stopping,
    #[error("cannot write {}", .0.display())]
    Copy(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Survey(#[from] SurveyError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn survey(
    backend: &BackendConfig,
    image: &DiskImage,
    config: DiskConfig,
    errand: Errand,
) -> Result<(), SurveyError> {
    let BackendConfig { isolation, confinement, .. } = *backend;
    Survey { image: image.clone(), config, errand, isolation, confinement, output: None }
        .carry_out()
}

/// Before anything is served.
pub fn open_layers(
    backend: &BackendConfig,
    image: &DiskImage,
    config: &DiskConfig,
) -> Result<(), ChangeError> {
    if config.layers() > 0 {
        config.bytes.map(|bytes| image.check_size(bytes)).transpose()?;
        survey(backend, image, config.clone(), Errand::Open)?;
        image.check_size(image.state()?.bytes.get())?;
    }
    Ok(())
}

struct Disk<'a> {
    image: &'a DiskImage,
    config: &'a DiskConfig,
    state: &'a SharedDisk,
}

/// The status has a flag of its own, since trying the lock would turn a change away.
struct Turn<'a> {
    shown: &'a AtomicBool,
    _lock: MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.shown.store(false, SeqCst);
    }
}

impl Supervisor {
    fn disk(&self) -> Result<Disk<'_>, ChangeError> {
        let (image, config) = self
            .kit()
            .disk
            .as_ref()
            .zip(self.kit().config.service.disk())
            .ok_or(ChangeError::NoImage)?;
        Ok(Disk { image, config, state: self.disk_state.as_ref().ok_or(ChangeError::NoImage)? })
    }

    fn take_turn(&self) -> Result<Turn<'_>, ChangeError> {
        let _lock = self.changing_disk.try_lock().map_err(|_| ChangeError::Busy)?;
        self.is_changing_disk.store(true, SeqCst);
        Ok(Turn { shown: &self.is_changing_disk, _lock })
    }

    fn tidy(
        &self,
        image: &DiskImage,
        config: &DiskConfig,
        bytes: Option<u64>,
    ) -> Result<(), SurveyError> {
        survey(&self.kit().config, image, DiskConfig { bytes, ..config.clone() }, Errand::Tidy)
    }

    fn await_tender(&self, has_followed: impl Fn() -> bool) -> bool {
        self.kit().ring_bell();
        self.board.await_that(TENDER_PATIENCE, has_followed)
    }

    pub(super) fn limit(&self, limits: Limits) -> Result<(), ChangeError> {
        self.disk()?.state.set_limits(limits);
        self.kit().ring_bell();
        Ok(())
    }

    pub(super) fn resize(&self, bytes: u64) -> Result<(), ChangeError> {
        let disk @ Disk { image, config, state } = &self.disk()?;
        match state.bytes.get() {
            had if had == bytes => return Ok(()),
            had if had > bytes => return Err(DiskError::Shrinks(had).into()),
            _ if config.read_only => return Err(DiskError::ReadOnly.into()),
            _ if self.kit().config.domain.is_some() => return Err(ChangeError::EngineGrows),
            _ if config.layers() > 0 && self.board.flush_failed.is_set() => {
                return Err(ChangeError::FlushFailed);
            }
            _ => image.check_size(bytes)?,
        }
        let _turn = self.take_turn()?;
        if config.layers() == 0 {
            image.grow(config, bytes.max(state.bytes.get()))?;
            state.epoch.add(1);
        } else {
            state.hold.set_time(clock::now());
            self.survey_while_held(disk, Some(bytes))?;
        }
        // If it is slow to, it or its successor still will.
        self.await_tender(|| state.followed.get() == state.epoch.get());
        Ok(())
    }

    fn survey_while_held(
        &self,
        Disk { image, config, state }: &Disk,
        bytes: Option<u64>,
    ) -> Result<(), ChangeError> {
        let mut outcome = Err(ChangeError::NotQuiet);
        if self.await_tender(|| state.held.get() == state.hold.get()) {
            outcome = self.tidy(image, config, bytes).map_err(ChangeError::from);
            // One that has failed may have moved tables, so nothing is served until one succeeds.
            while let Some(Err(error)) = outcome.is_err().then(|| self.tidy(image, config, None)) {
                self.board.image_errors.say(&format!("requests are held: {}", describe(&error)));
                if self.board.await_that(SURVEY_RETRY, || self.board.stop.is_set()) {
                    return outcome;
                }
            }
            state.epoch.add(1);
        }
        state.hold.set(0u64);
        self.kit().ring_bell();
        outcome
    }

    /// Ends what a dead supervisor was doing.
    pub(super) fn settle_disk(&self) {
        let (Ok(disk), _turn) = (self.disk(), locked(&self.changing_disk)) else { return };
        disk.state.copy.asked.set(0u64);
        if disk.config.layers() == 0 {
            // It may have died between growing the image and saying so.
            disk.state.epoch.add(1);
            self.kit().ring_bell();
        } else if disk.state.hold.is_set() {
            let _ = self.survey_while_held(&disk, None);
        }
    }

    /// After the last tender. Without it the image is still sound, and has leaked clusters.
    pub(super) fn close_disk(&self) {
        let Ok(Disk { image, config, .. }) = self.disk() else { return };
        std::mem::forget(locked(&self.changing_disk));
        if config.format() == Format::Qcow2
            && !config.read_only
            && let Err(error) = self.tidy(image, config, None)
        {
            tracing::warn!("the image's spare clusters were not freed: {}", describe(&error));
        }
    }

    /// The copy has the image's format, key and backing files.
    pub(super) fn copy_disk(&self, path: &Path) -> Result<(), ChangeError> {
        let disk @ Disk { image, config, state } = &self.disk()?;
        if self.kit().config.domain.as_ref().is_some_and(|domain| domain.vm.is_none()) {
            return Err(ChangeError::EngineWrites);
        }
        let _turn = self.take_turn()?;
        let unwritable = |error| ChangeError::Copy(path.into(), error);
        if path.symlink_metadata().is_ok() {
            return Err(unwritable(rustix::io::Errno::EXIST.into()));
        }
        let file = Fd::from(staging::stage(&path.with_file_name("")).map_err(unwritable)?);
        let copied = self.copy_before_writes(disk, &file);
        state.copy.asked.set(0u64);
        copied.map_err(|error| {
            if let ChangeError::Io(error) = error { unwritable(error) } else { error }
        })?;
        if config.format() == Format::Qcow2 && !config.read_only {
            self.tidy(&image.on_copy(file.clone())?, config, None)?;
        }
        staging::publish(&file, path).map_err(unwritable)
    }

    fn copy_before_writes(
        &self,
        Disk { image, state, .. }: &Disk,
        to: &File,
    ) -> Result<(), ChangeError> {
        let copy = &state.copy;
        let least = state.reach.get().max(image.lengths()?[0]) / COPY_CHUNKS;
        let bits = (u64::BITS - least.leading_zeros()).max(LEAST_CHUNK_BITS);
        copy.chunk_bits.set(bits);
        [&copy.wanted, &copy.copied].iter().for_each(|bitmap| bitmap.clear());
        copy.asked.set_time(clock::now());
        if !self.await_tender(|| copy.frozen.get() == copy.asked.get()) {
            return Err(ChangeError::NotQuiet);
        }
        let (from, len) = (image.reopen_cached(false)?.file, image.lengths()?[0]);
        to.set_len(len)?;
        let secure = |chunk: u64| {
            if !copy.copied.contains(chunk) {
                staging::copy_sparsely(&from, to, chunk << bits..len.min((chunk + 1) << bits))?;
                copy.copied.insert(chunk);
            }
            io::Result::Ok(())
        };
        let mut wishes = None;
        for chunk in 0..len.div_ceil(1 << bits).min(COPY_CHUNKS) {
            if self.board.stop.is_set() {
                return Err(ChangeError::Stopping);
            }
            if wishes.replace(copy.wishes.get()) != wishes {
                copy.wanted.drain().try_for_each(secure)?;
            }
            secure(chunk)?;
        }
        Ok(())
    }
}
