//! An image's kernel and firmware are the operator's files. Its disk is a copy that Bulkhead keeps.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use bulkhead_backends::config::DiskConfig;
use bulkhead_host::{describe, staging};
use bulkhead_proto::{ImageSpec, ImageStatus, Invalid, Object, quantity};

use super::{Admission, Controller, backend, check_file};
use crate::daemon::berth::unless_missing;
use crate::daemon::disks;
use crate::daemon::reconcile::{Next, Pass, Unmet};

/// What one pass copies, so that a large disk holds up no other object.
const STEP_BYTES: u64 = 64 << 20;
const PARTIAL: &str = "partial";
const MARK: &str = "unsynced";
const RETRY: Duration = Duration::from_secs(60);

pub struct Images;

impl Controller for Images {
    fn admit(&self, Admission { daemon, new, old, .. }: &Admission) -> Result<(), Invalid> {
        let (spec, old) = (new.spec::<ImageSpec>(), old.map(Object::spec::<ImageSpec>));
        // Its original may be gone by now.
        let old = old.filter(|old| !old.disk.is_empty());
        let new_disk = if old.is_some() { "" } else { &spec.disk };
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
                    return backend::check_isolation(daemon, &spec.isolation)
                        .and(super::machine::check_cmdline(&spec.cmdline));
                }
                _ => return super::machine::check_cmdline(&spec.cmdline),
            };
        Err(Invalid::new(field, problem))
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let (spec, file) =
            (pass.object.spec::<ImageSpec>(), pass.daemon.layout.image_file(&pass.key));
        let mut size = pass.object.status::<ImageStatus>().size;
        let ready: Result<(), Unmet> = match (file.try_exists()?, size.is_empty()) {
            _ if spec.disk.is_empty() => Ok(()),
            (true, false) => Ok(()),
            (false, false) => {
                Err(("FileMissing", format!("{} has vanished; restore it", file.display())))
            }
            (false, true) => match copy_some(spec.disk.as_ref(), &file) {
                Ok(()) => Err(("Copying", "its disk is being copied".into())),
                Err(error) => Err(("Unreadable", format!("cannot copy {}: {error}", spec.disk))),
            },
            (true, true) => {
                let config = DiskConfig::new(file, Some(disks::format_named(&spec.format)));
                let verified = disks::verify(pass.daemon, config, &spec.isolation);
                verified
                    .map(|bytes| size = quantity::format(bytes))
                    .map_err(|error| ("BadDisk", describe(&error)))
            }
        };
        let (phase, next) = match &ready {
            Ok(()) => ("Ready", None),
            Err(("Copying", _)) => ("Pending", Some(Duration::ZERO)),
            Err(("BadDisk", _)) => ("Failed", None),
            Err(_) => ("Failed", Some(RETRY)),
        };
        pass.report(
            &pass.common(phase, &[("Ready", ready)]),
            &ImageStatus { size, ..Default::default() },
        )?;
        Ok(next)
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let file = pass.daemon.layout.image_file(&pass.key);
        [file.with_extension(PARTIAL), file.with_extension(MARK), file]
            .iter()
            .try_for_each(|file| unless_missing(fs::remove_file(file)))?;
        Ok(None)
    }
}

/// The partial file is a prefix of the disk. One whose last step may not be durable has a mark beside it.
fn copy_some(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to.with_file_name(""))?;
    let (from, [partial, mark]) =
        (File::open(from)?, [PARTIAL, MARK].map(|extension| to.with_extension(extension)));
    let file = File::options().create(true).write(true).truncate(mark.exists()).open(&partial)?;
    File::create(&mark).and_then(|_| staging::sync_name(&mark))?;
    let (done, len) = (file.metadata()?.len(), from.metadata()?.len());
    let end = staging::next_data(&from, done)?.saturating_add(STEP_BYTES).min(len);
    staging::copy_sparsely(&from, &file, done..end)?;
    file.set_len(end)?;
    file.sync_all()?;
    fs::remove_file(mark)?;
    if end == len {
        fs::rename(partial, to)?;
        staging::sync_name(to)?;
    }
    Ok(())
}
