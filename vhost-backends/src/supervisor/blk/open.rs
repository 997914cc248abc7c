//! Checking an image before anything is served.

use bulkhead_host::space::Space;
use bulkhead_host::writeback;

use super::disk::image_job_of;
use super::error::ChangeError;
use crate::services::blk::image_job::ImageJobKind;
use crate::services::blk::{Arrivals, DiskImage, Mark, Milestone, Ownership};
use crate::shared::config::{BackendConfig, DiskConfig};

/// Checks the image's format, and grows a layered image to the configured size. Returns whether the
/// host has lost writes to the image.
pub fn open_layers(
    backend: &BackendConfig,
    image: &DiskImage,
    config: &DiskConfig,
) -> Result<bool, ChangeError> {
    let has_lost_writes = match Ownership::of(&*image.state()?) {
        Ownership::Inactive if config.layers() == 0 => false,
        Ownership::Inactive => {
            image_job_of(backend, image, config.clone(), ImageJobKind::Attach).run()?;
            false
        }
        _ => open_as_owner(backend, image, config)?,
    };
    if config.is_handed_over() {
        image.admit_peers()?;
    }
    Ok(has_lost_writes)
}

fn open_as_owner(
    backend: &BackendConfig,
    image: &DiskImage,
    config: &DiskConfig,
) -> Result<bool, ChangeError> {
    let marks = image.marks(config)?;
    let mut has_lost_writes = marks.has(Mark::LostWrites);
    // A failure to set the mark is ignored here, since the running supervisor keeps trying.
    let mut note_loss = || {
        has_lost_writes = true;
        let _ = marks.set(Mark::LostWrites);
    };
    if writeback::has_failed(&image.error_check_fd) {
        note_loss();
    }
    if config.layers() > 0 {
        if let Some(bytes) = config.bytes {
            image.check_size(bytes)?;
        }
        let restore = config.restore.as_ref().filter(|_| is_unsettled(image));
        let mut image = image.clone();
        image.boot = restore.map_or(image.boot, |restore| restore.boot);
        let image = &image;
        let open = |kind| image_job_of(backend, image, config.clone(), kind).run();
        let is_larger = || {
            let Ok(state) = image.state() else { return false };
            let unsized_config = DiskConfig { bytes: None, ..config.clone() };
            state.most_bytes.set(0u64);
            image_job_of(backend, image, unsized_config, ImageJobKind::Open).run().is_ok()
                && Some(state.bytes.get()) > config.bytes
        };
        if let Err(error) = open(ImageJobKind::Open)
            && !(config.may_be_larger && is_larger())
        {
            // The job may have failed because its sync reported a tenant's lost write, or because the disk is full.
            // Reads must be served in both cases, so fall back to a job that only checks.
            let has_failed = !config.read_only && image.error_check_fd.sync_data().is_err();
            if has_failed {
                note_loss();
            } else if config.read_only || Space::of(&image.error_check_fd)?.spare_bytes() > 0 {
                return Err(error.into());
            }
            open(ImageJobKind::Check)?;
        }
        image.check_size(image.state()?.bytes.get())?;
        if let Some(restore) = restore {
            Arrivals::open(&restore.dir, true)?.reach(Milestone::Settled)?;
        }
        // Clear a stale mark: the file may have been raw before it was converted in place.
        let _ = marks.clear(Mark::Raw);
    } else if config.format.is_none() && !config.read_only && !marks.has(Mark::Raw) {
        marks.set(Mark::Raw).map_err(ChangeError::Unmarked)?;
    }
    if writeback::has_failed(&image.error_check_fd) {
        note_loss();
    }
    Ok(has_lost_writes)
}

/// Whether the image is being restored, and may still have the pending entries that its backup had.
fn is_unsettled(image: &DiskImage) -> bool {
    image.arrivals.as_ref().is_some_and(|map| !map.has_reached(Milestone::Settled))
}
