//! An image's kernel and firmware are the operator's files. Its disk is a copy that Bulkhead keeps.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_backends::Content;
use bulkhead_backends::config::{DiskConfig, Format};
use bulkhead_host::space::Allowance;
use bulkhead_host::staging::{self, StagedFile};
use bulkhead_host::{clock, describe};
use bulkhead_proto::{ConditionType, ImageSpec, ImageStatus, Invalid, Object, Phase, quantity};

use super::backend::admission::check_isolation;
use super::controller::{Admission, Controller, check_file};
use super::machine::Firmware;
use crate::convert::{self, Conversion, ConvertError, MAX_DISK_BYTES, Progress};
use crate::daemon::conditions::Unmet;
use crate::daemon::pass::{Next, Pass, ReconcileError};
use crate::daemon::timers::IDLE_HEARTBEAT;
use crate::daemon::{disks, origin, steps};

/// A disk is copied in steps of this many bytes. The copy can be cancelled after each step.
const STEP_BYTES: u64 = 4 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(60);

/// The controller of images.
pub struct Images;

impl Controller for Images {
    fn admit(&self, Admission { daemon, key, new, old, .. }: &Admission) -> Result<(), Invalid> {
        let spec = new.spec::<ImageSpec>();
        let old = old.map(Object::spec::<ImageSpec>);
        // Once the disk has been copied, its original need not exist any more.
        let old = old.filter(|old| !old.disk.is_empty());
        // Nor is the original needed if the store has lost the image, and its copy is still there.
        let is_copied = old.is_some() || daemon.layout.image_file(key).exists();
        let new_disk = if is_copied { "" } else { &spec.disk };
        let files = [
            ("spec.kernel", &*spec.kernel),
            ("spec.initrd", &spec.initrd),
            ("spec.firmware", &spec.firmware),
            ("spec.firmwareVariables", &spec.firmware_variables),
            ("spec.disk", new_disk),
        ];
        for (field, path) in files.into_iter().filter(|(_, path)| !path.is_empty()) {
            check_file(field, path, |kind| kind.is_file(), "a regular file")?;
        }
        let content = (File::open(new_disk).and_then(|file| Content::of(&file)).ok())
            .filter(|_| spec.format != "raw")
            .unwrap_or(Content::Raw);
        let readable = match content {
            Content::Luks => Err(ConvertError::NoKey),
            other => convert::check_readable(other),
        };
        readable.map_err(|error| Invalid::new("spec.disk", error.to_string()))?;
        let (field, problem) =
            match [&spec.kernel, &spec.firmware, &spec.disk].map(|path| !path.is_empty()) {
                [false, false, false] => {
                    ("spec.kernel", "is required, unless there is a firmware or a disk")
                }
                [true, true, _] => ("spec.firmware", "cannot go with a kernel"),
                [false, ..] if !spec.initrd.is_empty() || !spec.cmdline.is_empty() => {
                    ("spec.kernel", "is required with an initrd or a cmdline")
                }
                _ if old.is_some_and(|old| {
                    (old.disk, old.format) != (spec.disk.clone(), spec.format.clone())
                }) =>
                {
                    ("spec.disk", "cannot change, and nor can its format; make another image")
                }
                [_, false, _] if !spec.firmware_variables.is_empty() => {
                    ("spec.firmware", "is required with firmwareVariables")
                }
                _ => {
                    if spec.format == "qcow2" || content == Content::Qcow2 {
                        check_isolation(daemon, &spec.isolation)?;
                    }
                    Firmware::of(&spec)?;
                    return super::machine::check_cmdline(&spec.cmdline);
                }
            };
        Err(Invalid::new(field, problem))
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        if pass.object.spec::<ImageSpec>().disk.is_empty() {
            return report(pass, Ok(()), ImageStatus::default()).map(|()| None);
        }
        let before: ImageStatus = pass.object.status();
        let has_failed = pass.object.phase() == Some(Phase::Failed)
            && before.observed_generation == pass.object.meta().generation
            && before.size.is_empty();
        // Limit the retries after a failure. A clone that waits for the image wakes it often, and each try may read the
        // whole disk.
        if !pass.timers.is_check_due(RETRY) && has_failed {
            return Ok(Some(RETRY));
        }
        let provided = provide(pass, &before.size)?;
        if !pass.daemon.still_has(&pass.object) {
            return Ok(Some(Duration::ZERO));
        }
        let size = provided.clone().unwrap_or(before.size);
        let file = pass.daemon.layout.image_file(&pass.key);
        let format =
            provided.as_ref().map(|_| disks::image_format(&pass.object, &file).to_string());
        let status =
            ImageStatus { size, format: format.unwrap_or(before.format), ..Default::default() };
        report(pass, provided.map(drop), status).map(|()| Some(IDLE_HEARTBEAT))
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let file = pass.daemon.layout.image_file(&pass.key);
        let has_disk = !pass.object.spec::<ImageSpec>().disk.is_empty();
        if has_disk
            && origin::ownership(pass.daemon, &pass.object, &file)? == origin::Ownership::Own
        {
            disks::remove_lower(&file)?;
            origin::release(&pass.object, &file)?;
        }
        Ok(None)
    }
}

fn report(
    pass: &mut Pass,
    ready: Result<(), Unmet>,
    status: ImageStatus,
) -> Result<(), ReconcileError> {
    let phase = match &ready {
        Ok(()) => Phase::Ready,
        Err(("Copying", _)) => Phase::Pending,
        Err(_) => Phase::Failed,
    };
    pass.report(&pass.common(phase, &[(ConditionType::Ready, ready)]), &status)?;
    Ok(())
}

/// Copies and checks the disk, unless `size` shows that this has been done. Returns the disk's
/// size.
fn provide(pass: &mut Pass, size: &str) -> Result<Result<String, Unmet>, ReconcileError> {
    let daemon = pass.daemon;
    let image = Arc::clone(&pass.object);
    let spec = image.spec::<ImageSpec>();
    let file = daemon.layout.image_file(&pass.key);
    if let Err(foreign) = origin::claim(daemon, &image, &file)? {
        return Ok(Err(foreign));
    }
    // Update the origin, since the disk may have been added to the spec after the origin was written.
    origin::update(daemon, &image, &file)?;
    let exists = file.try_exists()?;
    if !size.is_empty() {
        let missing = || ("FileMissing", format!("{} has vanished; restore it", file.display()));
        return Ok(exists.then(|| size.to_owned()).ok_or_else(missing));
    }
    if !exists {
        if let Err(unmet) = take_disk(pass, &spec, &file) {
            return Ok(Err(unmet));
        }
        steps::done();
    }
    let config = DiskConfig::new(file.clone(), Some(disks::image_format(&image, &file)));
    let verified = disks::verify(daemon, config, &spec.isolation, || daemon.still_has(&image));
    Ok(verified.map(quantity::format).map_err(|error| ("BadDisk", describe(&error))))
}

/// Copies, unpacks and converts the operator's disk, and shows the progress in the image's status. The result gets the
/// name `to` only when it is complete.
fn take_disk(pass: &mut Pass, spec: &ImageSpec, to: &Path) -> Result<(), Unmet> {
    let daemon = pass.daemon;
    let image = Arc::clone(&pass.object);
    let mut due = Duration::ZERO;
    let watch = &mut |Progress { step, done_bytes, total_bytes, .. }: Progress| {
        if !daemon.still_has(&image) {
            return Err(ConvertError::Cancelled);
        }
        if clock::now() >= due {
            due = clock::now() + PROGRESS_INTERVAL;
            let percent = done_bytes.min(total_bytes) as f64 * 100.0 / total_bytes.max(1) as f64;
            let progress = format!("{step} {percent:.0}%");
            let copying = Err(("Copying", format!("its disk is being copied: {progress}")));
            report(pass, copying, ImageStatus { progress, ..Default::default() })
                .map_err(io::Error::other)?;
        }
        Ok(())
    };
    let unreadable = |error| ("Unreadable", format!("cannot copy {}: {error}", spec.disk));
    let dir = &to.with_file_name("");
    let mut file = copy(spec.disk.as_ref(), dir, watch).map_err(unreadable)?;
    if spec.format != "raw" {
        let bad = |error: ConvertError| ("BadDisk", describe(&error));
        let most_bytes = convert::most_file_bytes(MAX_DISK_BYTES);
        let format;
        (file, format) = Conversion { dir, most_bytes, watch }.run(file).map_err(bad)?;
        match format {
            Format::Luks => return Err(bad(ConvertError::NoKey)),
            Format::Raw if Content::of(&file).is_ok_and(|content| content == Content::Qcow2) => {
                let message = "its guest has written a qcow2 header; convert it with `qemu-img`, \
                    and give it the format raw";
                return Err(("BadDisk", message.into()));
            }
            Format::Raw | Format::Qcow2 => {}
        }
    }
    staging::publish(&file, to).map_err(|error| unreadable(error.into()))
}

/// Copies a disk sparsely to a staged file in `dir`. The original is opened only once.
fn copy(
    from: &Path,
    dir: &Path,
    watch: &mut impl FnMut(Progress) -> Result<(), ConvertError>,
) -> Result<StagedFile, ConvertError> {
    let mut report = |done_bytes, total_bytes| {
        watch(Progress { step: "copying", done_bytes, total_bytes, file_bytes: total_bytes })
    };
    report(0, 0)?;
    // Use `O_NONBLOCK`: if a named pipe has taken the original's place, a plain open would wait for a writer.
    let from = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(from)?;
    let version = || from.metadata().map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
    let before @ (len, ..) = version()?;
    fs::create_dir_all(dir)?;
    let file = staging::stage(dir)?;
    let mut allowance = Allowance::default();
    let mut start = staging::next_data(&from, 0)?;
    while start < len {
        let end = len.min(start + STEP_BYTES);
        report(start, len)?;
        if !allowance.take(&file, end - start, 0, clock::now()) {
            return Err(io::Error::from(rustix::io::Errno::NOSPC).into());
        }
        staging::copy_sparsely(&from, &file, start..end)?;
        start = staging::next_data(&from, end)?;
    }
    if version()? != before {
        return Err(io::Error::other("it was written to while it was being copied").into());
    }
    file.set_len(len)?;
    Ok(file)
}
