//! An image's kernel and firmware are the operator's files. Its disk is a copy that Bulkhead keeps.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use bulkhead_backends::config::DiskConfig;
use bulkhead_host::space::Allowance;
use bulkhead_host::{clock, describe, staging};
use bulkhead_proto::{ConditionType, ImageSpec, ImageStatus, Invalid, Object, Phase, quantity};

use super::backend::admission::check_isolation;
use super::controller::{Admission, Controller, check_file};
use crate::daemon::conditions::Unmet;
use crate::daemon::pass::{Next, Pass, ReconcileError};
use crate::daemon::run_dir::unless_missing;
use crate::daemon::timers::IDLE_HEARTBEAT;
use crate::daemon::{disks, origin, steps};

/// A disk is copied in steps of this many bytes. The copy can be cancelled after each step.
const STEP_BYTES: u64 = 4 << 20;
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
            ("spec.disk", new_disk),
        ];
        for (field, path) in files.into_iter().filter(|(_, path)| !path.is_empty()) {
            check_file(field, path, |kind| kind.is_file(), "a regular file")?;
        }
        let looks_like_qcow =
            || File::open(new_disk).is_ok_and(|file| bulkhead_backends::looks_like_qcow(&file));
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
                _ if spec.format.is_empty() && looks_like_qcow() => (
                    "spec.format",
                    "the disk looks like qcow2; set it to qcow2, or to raw for its bytes",
                ),
                _ if spec.format == "qcow2" => {
                    return check_isolation(daemon, &spec.isolation)
                        .and(super::machine::check_cmdline(&spec.cmdline));
                }
                _ => return super::machine::check_cmdline(&spec.cmdline),
            };
        Err(Invalid::new(field, problem))
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        if pass.object.spec::<ImageSpec>().disk.is_empty() {
            return report(pass, Ok(()), String::new()).map(|()| None);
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
        report(pass, provided.map(drop), size).map(|()| Some(IDLE_HEARTBEAT))
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let file = pass.daemon.layout.image_file(&pass.key);
        let has_disk = !pass.object.spec::<ImageSpec>().disk.is_empty();
        if has_disk
            && origin::ownership(pass.daemon, &pass.object, &file)? == origin::Ownership::Own
        {
            unless_missing(fs::remove_file(&file))?;
            origin::release(&pass.object, &file)?;
        }
        Ok(None)
    }
}

fn report(pass: &mut Pass, ready: Result<(), Unmet>, size: String) -> Result<(), ReconcileError> {
    let phase = match &ready {
        Ok(()) => Phase::Ready,
        Err(("Copying", _)) => Phase::Pending,
        Err(_) => Phase::Failed,
    };
    let status = ImageStatus { size, ..Default::default() };
    pass.report(&pass.common(phase, &[(ConditionType::Ready, ready)]), &status)?;
    Ok(())
}

/// Copies and checks the disk, unless `size` shows that this has been done. Returns the disk's
/// size.
fn provide(pass: &mut Pass, size: &str) -> Result<Result<String, Unmet>, ReconcileError> {
    let daemon = pass.daemon;
    let image = std::sync::Arc::clone(&pass.object);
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
    let is_wanted = || daemon.still_has(&image);
    if !exists {
        report(pass, Err(("Copying", "its disk is being copied".into())), String::new())?;
        if let Err(error) = copy(spec.disk.as_ref(), &file, is_wanted) {
            return Ok(Err(("Unreadable", format!("cannot copy {}: {error}", spec.disk))));
        }
        steps::done();
    }
    // Check the format again, since the original may have been replaced after the image was admitted.
    if spec.format.is_empty() && bulkhead_backends::looks_like_qcow(&File::open(&file)?) {
        return Ok(Err(("BadDisk", "the disk looks like qcow2, and has no spec.format".into())));
    }
    let config = DiskConfig::new(file, Some(disks::format_named(&spec.format)));
    let verified = disks::verify(daemon, config, &spec.isolation, is_wanted);
    Ok(verified.map(quantity::format).map_err(|error| ("BadDisk", describe(&error))))
}

/// Copies a disk sparsely. The original is opened only once, and the copy gets its name only when it is complete.
fn copy(from: &Path, to: &Path, is_wanted: impl Fn() -> bool) -> io::Result<()> {
    // Use `O_NONBLOCK`: if a named pipe has taken the original's place, a plain open would wait for a writer.
    let from = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(from)?;
    let version = || from.metadata().map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
    let (before @ (len, ..), dir) = (version()?, to.with_file_name(""));
    fs::create_dir_all(&dir)?;
    let file = staging::stage(&dir)?;
    let mut allowance = Allowance::default();
    let mut start = staging::next_data(&from, 0)?;
    while start < len {
        let end = len.min(start + STEP_BYTES);
        if !is_wanted() {
            return Err(io::Error::other("it was cancelled"));
        }
        if !allowance.take(&file, end - start, 0, clock::now()) {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        staging::copy_sparsely(&from, &file, start..end)?;
        start = staging::next_data(&from, end)?;
    }
    if version()? != before {
        return Err(io::Error::other("it was written to while it was being copied"));
    }
    file.set_len(len)?;
    staging::publish(&file, to)
}
