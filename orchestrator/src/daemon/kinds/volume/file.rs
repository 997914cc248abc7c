//! Making and removing the file of a volume that has no `hostPath`.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use bulkhead_backends::Marks;
use bulkhead_backends::config::{BackingFile, Format};
use bulkhead_host::{describe, staging};
use bulkhead_proto::{Object, VolumeSpec, quantity};

use super::work_dir::WorkDir;
use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;
use crate::daemon::origin::{self, Ownership};
use crate::daemon::run_dir::unless_missing;
use crate::daemon::{disks, steps};

/// Creates the volume's file, or grows a raw file. If the volume has been served before, a missing file is an error: a
/// new, empty disk would hide the loss of the data.
pub fn provide(
    daemon: &Daemon,
    volume: &Object,
    spec: &VolumeSpec,
    has_served: bool,
    base: Option<&BackingFile>,
) -> io::Result<Result<(), Unmet>> {
    let path = daemon.layout.volume_file(&volume.key());
    disks::take_incoming(daemon, volume, &path)?;
    if !path.try_exists()? {
        if has_served {
            let message =
                format!("{} has vanished; restore it, or delete the volume", path.display());
            return Ok(Err(("FileMissing", message)));
        }
        if let Err(error) = disks::create(&path, spec, base) {
            return Ok(Err(("CannotCreate", describe(&error))));
        }
        steps::done();
    }
    if disks::format_of(spec) == Format::Raw
        && let Err(error) = extend(&path, quantity::bytes(&spec.size))
        // A volume that has served must start even if it cannot grow.
        && !has_served
    {
        return Ok(Err(("CannotCreate", describe(&error))));
    }
    Ok(Ok(()))
}

fn extend(path: &Path, bytes: u64) -> io::Result<()> {
    if path.metadata()?.len() < bytes {
        let file = File::options().append(true).open(path)?;
        file.set_len(bytes)?;
        file.sync_all()?;
        staging::sync_name(path)?;
        steps::done();
    }
    Ok(())
}

pub fn remove(daemon: &Daemon, volume: &Object) -> io::Result<()> {
    let path = daemon.layout.volume_file(&volume.key());
    let _ = fs::remove_file(daemon.layout.incoming_file(volume));
    if origin::ownership(daemon, volume, &path)? == Ownership::Own {
        if path.is_file() {
            Marks::of(&File::open(&path)?, Some(&daemon.layout.root))?.remove_files();
        }
        unless_missing(fs::remove_file(&path))?;
    }
    WorkDir::of(daemon, &volume.key()).remove()?;
    origin::release(volume, &path)
}
