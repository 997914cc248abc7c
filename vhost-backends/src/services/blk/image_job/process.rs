//! The entry point of an image job's process, which confines itself and boots the component.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use bulkhead_abi::Page;
use bulkhead_abi::blk::{DiskPage, ImageJobKind};
use bulkhead_host::ipc;
use bulkhead_host::{describe, memory};
use bulkhead_recovery::takeover::Fence;
use bulkhead_vmms::{Image, Monitor};

use super::calls::{JobTender, wait_unless_cancelled};
use super::derivation::KeyDeriver;
use super::error::ImageJobError;
use super::job::{ImageJob, Passphrase};
use crate::services::blk::syscalls;
use crate::tender::sealed::Instance;
use crate::tender::start::EmbeddedImage;

const FENCE_RECHECK: Duration = Duration::from_millis(5);

/// Runs the image job that arrives on standard input, and sends its result back there. The process must have
/// no other thread.
pub fn run(embedded_image: EmbeddedImage) -> Result<(), ImageJobError> {
    rustix::thread::set_name(c"bulkhead-image").map_err(io::Error::from)?;
    let (image_job, passphrase): (ImageJob, Option<Passphrase>) = ipc::receive(io::stdin())?;
    let result = set_up_and_run(&image_job, passphrase, embedded_image);
    Ok(ipc::send(io::stdin(), &result.map_err(|error| describe(&error)))?)
}

fn set_up_and_run(
    image_job: &ImageJob,
    passphrase: Option<Passphrase>,
    embedded_image: EmbeddedImage,
) -> Result<(), ImageJobError> {
    let ImageJob { image, config, kind, .. } = image_job;
    let state = image.state()?;
    image.await_image_jobs()?;
    state.most_bytes.set(state.most_bytes.get().max(config.bytes.unwrap_or(0)));
    let is_fenced_off = || -> io::Result<bool> {
        Ok(image.reopen_cached(false)?.is_held_by_another()?
            || config.is_handed_over() && image.has_writer()?)
    };
    while matches!(kind, ImageJobKind::Open | ImageJobKind::Check) && is_fenced_off()? {
        wait_unless_cancelled(FENCE_RECHECK)?;
    }
    let files: Vec<_> = [image.reopen_cached(!config.read_only)?.file.into()]
        .into_iter()
        .chain(image.backing.clone())
        .collect();
    let durable = image.description(!config.read_only, libc::O_DSYNC)?;
    let monitor = Monitor::new(image_job.isolation, image_job.confinement, image.has_keys)?;
    let deriver = passphrase.map(KeyDeriver::new).transpose()?;
    image_job.confinement.apply()?;
    monitor.allow_syscalls(syscalls::for_image_job()?)?.enforce()?;

    let bytes = embedded_image(DiskPage::SERVICE).ok_or(ImageJobError::NoImage)?;
    let program =
        Image::open(&memory::immutable_file("bulkhead-image", bytes)?, DiskPage::SERVICE)?;
    let snapshot = monitor.boot::<DiskPage>(&program)?;
    let mut component = Instance::start(monitor.sandbox(&snapshot)?)?;
    let has_written = Cell::new(false);
    let calls = JobTender { monitor, image_job, files, durable, has_written, state: &state };
    if *kind == ImageJobKind::Grow {
        return calls.grow(&mut component, &state);
    }
    calls.examine(&mut component, &state, *kind, deriver)?;
    calls.publish(&component, &state)
}
