//! A tender binary and a component image, pinned so that later changes to their paths change nothing.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use bulkhead_host::memory;
use bulkhead_host::parcel::Fd;
use bulkhead_vmms::MAX_IMAGE_BYTES;
use serde::{Deserialize, Serialize};

use super::BackendError;
use crate::kit::Readiness;

#[derive(Clone, Serialize, Deserialize)]
pub struct Binary {
    file: Fd,
    /// A file that nothing runs can be overwritten in place.
    stamp: [i64; 3],
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self, BackendError> {
        let open = |file: File| Ok(Self { stamp: stamp(&file)?, file: file.into() });
        open_regular(path)
            .and_then(open)
            .map_err(|error| BackendError::Unreadable(path.into(), error))
    }

    pub fn running() -> Result<Self, BackendError> {
        Self::open(Path::new("/proc/self/exe"))
    }

    pub fn command(&self) -> io::Result<Command> {
        if stamp(&self.file)? != self.stamp {
            return Err(io::Error::other("its file has been overwritten"));
        }
        let mut command = Command::new(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        command.arg0("bulkhead");
        Ok(command)
    }
}

fn stamp(file: &File) -> io::Result<[i64; 3]> {
    file.metadata()
        .map(|metadata| [metadata.size() as i64, metadata.mtime(), metadata.mtime_nsec()])
}

fn open_regular(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// Copies the bytes. Only the confined tender parses them.
pub fn read_image(path: &Path) -> Result<Fd, BackendError> {
    let read = |file: File| {
        let mut bytes = Vec::new();
        if file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_IMAGE_BYTES {
            return Err(io::Error::other("a component image can have at most 16 MiB"));
        }
        memory::immutable_file("bulkhead-image", &bytes)
    };
    open_regular(path).and_then(read).map_err(|error| BackendError::Unreadable(path.into(), error))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Release {
    pub revision: u64,
    pub binary: Binary,
    pub readiness: Readiness,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Releases {
    pub current: Release,
    pub previous: Option<Release>,
}

impl Releases {
    pub fn new(current: Release) -> Self {
        Self { current, previous: None }
    }
}
