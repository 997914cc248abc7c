//! What `bulkhead image build` makes: a directory with a kernel, an initrd and this manifest.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bulkhead_linux_abi::engine::Engine;
use bulkhead_linux_abi::window::VERSION;
use bulkhead_linux_init::InitError;
use serde::{Deserialize, Serialize};

use super::error::RunnerError;

/// Says which engine an image has, and which version of the window its init speaks.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub engine: Engine,
    pub window_version: u64,
}

impl Manifest {
    pub const FILE: &str = "image.json";
    pub const KERNEL: &str = "kernel";
    pub const INITRD: &str = "initrd";
}

/// Returns the kernel and the initrd, and a stamp that changes whenever either does.
pub fn open(dir: &Path, engine: Engine) -> Result<([File; 2], String), RunnerError> {
    let read = || {
        let manifest: Manifest = serde_json::from_slice(&fs::read(dir.join(Manifest::FILE))?)?;
        Ok::<_, io::Error>((
            manifest,
            [File::open(dir.join(Manifest::KERNEL))?, File::open(dir.join(Manifest::INITRD))?],
        ))
    };
    let (manifest, files) =
        read().map_err(|error| RunnerError::NoImage(engine, dir.into(), error))?;
    if manifest.engine != engine {
        return Err(RunnerError::NoImage(
            engine,
            dir.into(),
            io::Error::other(format!("it has {}", manifest.engine)),
        ));
    }
    if manifest.window_version != VERSION {
        return Err(InitError::Version(manifest.window_version).into());
    }
    let stamp = |file: &File| {
        file.metadata().map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
    };
    let stamps = format!("{:?}", [stamp(&files[0])?, stamp(&files[1])?]);
    Ok((files, stamps))
}
