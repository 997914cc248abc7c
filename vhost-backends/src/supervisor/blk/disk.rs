//! An open disk, and the lock that lets one change at a time work on it.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulkhead_host::{clock, describe};

use super::error::ChangeError;
use super::handover::{self, Loan};
use crate::services::blk::image_job::{ImageJob, ImageJobError, ImageJobKind};
use crate::services::blk::{DiskImage, Milestone, Ownership, SharedDisk};
use crate::shared::config::{BackendConfig, DiskConfig, Format, Limits};
use crate::supervisor::backend::SupervisedBackend;
use crate::supervisor::stop::StoppableLock;

const TENDER_TIMEOUT: Duration = Duration::from_secs(10);

/// Describes an image job that has no tender to wake.
pub fn image_job_of(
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

/// The image that a backend serves.
pub struct SupervisedDisk {
    pub(super) backend: Arc<SupervisedBackend>,
    pub(super) image: DiskImage,
    pub(super) config: DiskConfig,
    pub(super) state: SharedDisk,
    /// Whether the image carries the mark of its lost writes.
    pub(super) loss_is_marked: Mutex<bool>,
    /// Held while the disk is grown or copied, or a loss is acknowledged.
    changing: StoppableLock,
    /// Whether a change is under way. The status reads this flag, since trying the lock could make a real change
    /// fail as busy.
    is_changing: AtomicBool,
    /// What a backup under way has set aside.
    pub(super) set_aside_bytes: AtomicU64,
    /// Why the image cannot be acquired or released at present.
    pub(super) handover_trouble: Mutex<Option<String>>,
}

/// The exclusive right to change a [`SupervisedDisk`].
pub struct ChangeGuard<'a> {
    is_changing: &'a AtomicBool,
    _lock: MutexGuard<'a, ()>,
    _loan: Option<Loan<'a>>,
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        self.is_changing.store(false, SeqCst);
    }
}

impl SupervisedDisk {
    /// Returns `None` if the backend has no image of its own.
    pub fn of(backend: &Arc<SupervisedBackend>) -> io::Result<Option<Self>> {
        let handles = &backend.handles;
        let Some((image, config)) = handles.disk.as_ref().zip(handles.config.service.disk()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            backend: Arc::clone(backend),
            image: image.clone(),
            config: config.clone(),
            state: image.state()?,
            loss_is_marked: Mutex::default(),
            changing: StoppableLock::default(),
            is_changing: AtomicBool::new(false),
            set_aside_bytes: AtomicU64::new(0),
            handover_trouble: Mutex::default(),
        }))
    }

    /// Takes the right to change the disk. Fails at once if another change is under way.
    pub(super) fn begin_change(&self) -> Result<ChangeGuard<'_>, ChangeError> {
        let loan = handover::borrow(self)?;
        let lock = self.changing.try_lock()?.ok_or(ChangeError::Busy)?;
        // The tenant may have left meanwhile.
        if Ownership::of(&self.state) != Ownership::Active {
            return Err(ChangeError::Inactive);
        }
        self.is_changing.store(true, SeqCst);
        Ok(ChangeGuard { is_changing: &self.is_changing, _lock: lock, _loan: loan })
    }

    /// Takes the lock on changes, after waiting for any change under way. Unlike [`Self::begin_change`], it does
    /// not make the status show the disk as busy.
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, ()>, ChangeError> {
        Ok(self.changing.lock()?)
    }

    pub(super) fn is_changing(&self) -> bool {
        self.is_changing.load(SeqCst)
    }

    /// Whether chunks are still to come from a backup. Once none is, this tells the tender.
    pub(super) fn is_arriving(&self) -> bool {
        let arrivals = self.image.arrivals.as_ref().filter(|_| self.state.is_arriving.is_set());
        if arrivals.is_some_and(|map| map.has_reached(Milestone::Whole)) {
            self.state.is_arriving.set(false);
        }
        self.state.is_arriving.is_set()
    }

    pub(super) fn refuse_while_restoring(&self) -> Result<(), ChangeError> {
        if self.is_arriving() { Err(ChangeError::Restoring) } else { Ok(()) }
    }

    /// The most that the image's file can come to have without a growth.
    pub(super) fn most_file_bytes(&self) -> io::Result<u64> {
        Ok(self.state.reach.get().max(self.image.lengths()?[0]))
    }

    /// Wakes the tender, and returns whether it has made the condition true in time.
    pub(super) fn await_tender(&self, has_followed: impl Fn() -> bool) -> bool {
        self.backend.handles.ring_bell();
        self.backend.shared.await_that(TENDER_TIMEOUT, has_followed)
    }

    /// A job on `image`, which is this disk's or a copy of it. `bytes` is the size to grow to.
    pub(super) fn image_job(
        &self,
        image: &DiskImage,
        bytes: Option<u64>,
        kind: ImageJobKind,
    ) -> ImageJob {
        let handles = &self.backend.handles;
        let config = DiskConfig { bytes, ..self.config.clone() };
        ImageJob {
            bell: Some(handles.bell.clone()),
            ..image_job_of(&handles.config, image, config, kind)
        }
    }

    /// Whether serving the image can leave clusters that are allocated and unused.
    pub(super) fn has_spare_clusters(&self) -> bool {
        self.config.format() == Format::Qcow2 && !self.config.read_only
    }

    pub fn is_handed_over(&self) -> bool {
        self.config.is_handed_over()
    }

    /// Whether an engine on the host does the I/O, so that the tender sees none of it.
    pub fn bypasses_tender(&self) -> bool {
        self.backend.handles.config.domain.as_ref().is_some_and(|domain| domain.vm.is_none())
    }

    /// Whether the configured path still leads to the file that is served.
    pub fn is_at_its_path(&self) -> bool {
        self.image.is_at(&self.config.image)
    }

    pub fn set_limits(&self, limits: Limits) {
        self.state.set_limits(limits);
        self.backend.handles.ring_bell();
    }

    /// Makes the tender delay its calls on the image for a while.
    pub fn slow_down(&self, delay: Duration, duration: Duration) {
        self.state.slow_disk_delay.set_time(delay);
        self.state.slow_disk_until.set_time(clock::now() + duration);
    }

    /// Refuses further changes. Call it after the last tender has gone.
    ///
    /// After a clean stop, it waits for a change that is under way, commits the pending entries and frees the spare
    /// clusters. Otherwise the image is still sound, but has leaked those clusters. It fails if entries may still be
    /// pending.
    pub fn stop(&self, is_clean: bool) -> Result<(), ImageJobError> {
        if !is_clean {
            self.changing.stop_without_waiting();
            return Ok(());
        }
        self.changing.stop();
        // An image that has been released is whole, and is left to the last backend that has it open.
        if !handover::has_image_at_stop(self) {
            return Ok(());
        }
        let tidy = |read_only| {
            let mut job = self.image_job(&self.image, None, ImageJobKind::Tidy);
            job.config.read_only = read_only;
            job.run().map(drop)
        };
        // The second try is for a job that was killed.
        if self.has_spare_clusters()
            && let Err(error) = tidy(false).or_else(|_| tidy(false))
        {
            // A read-only job refuses an image that has pending entries.
            if tidy(true).is_err() {
                return Err(error);
            }
            tracing::warn!("the image's spare clusters were not freed: {}", describe(&error));
        }
        if let Some(map) = &self.image.changes {
            // If this fails the map stays open, and so counts only until the host boots again.
            let _ =
                self.image.error_check_fd.sync_all().and_then(|()| map.close(&self.image.locked));
        }
        Ok(())
    }
}
