//! A tender binary and a component image, pinned so that later changes to their paths change nothing.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory;
use bulkhead_vmms::MAX_IMAGE_BYTES;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::BackendError;
use crate::shared::handles::Readiness;

#[derive(Clone, Serialize, Deserialize)]
pub struct Binary(Fd);

impl Binary {
    pub fn open(path: &Path) -> Result<Self, BackendError> {
        open_regular(path)
            .map(|file| Self(file.into()))
            .map_err(|error| BackendError::Unreadable(path.into(), error))
    }

    pub fn running() -> Result<Self, BackendError> {
        Self::open(Path::new("/proc/self/exe"))
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        command.arg0("bulkhead");
        command
    }

    pub fn digest(&self) -> io::Result<[u8; 32]> {
        // In pieces, since the allocator would keep a buffer of the whole size for good.
        let (mut file, mut digest) =
            (File::open(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?, Sha256::new());
        io::copy(&mut file, &mut digest).map(|_| digest.finalize().into())
    }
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
    /// The kernel protects a binary only while it runs, so the previous one may be overwritten in place.
    pub previous_digest: [u8; 32],
}

impl Releases {
    pub fn new(current: Release) -> Self {
        Self { current, previous: None, previous_digest: [0; 32] }
    }
}
