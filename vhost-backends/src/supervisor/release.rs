//! A tender binary and a component image, pinned so that later changes to their paths change nothing.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::{locked, memory};
use bulkhead_vmms::MAX_IMAGE_BYTES;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::error::BackendError;
use crate::shared::handles::Readiness;

/// An open executable file.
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
        // Stream the file, since the allocator would never give back a buffer of its whole size.
        let mut file = File::open(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        let mut digest = Sha256::new();
        io::copy(&mut file, &mut digest).map(|_| digest.finalize().into())
    }
}

fn open_regular(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// Copies a component image into sealed memory. It does not parse the image: only the confined tender does.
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

/// A binary and a component image that have passed a tender's probe together.
#[derive(Clone, Serialize, Deserialize)]
pub struct Release {
    pub revision: u64,
    pub binary: Binary,
    pub readiness: Readiness,
}

/// The release that new tenders run, and the release that an undo returns to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Releases {
    pub current: Release,
    pub previous: Option<Release>,
    /// The digest of the previous binary, which an undo checks. The kernel protects a binary from writes only while
    /// it runs, so that file may have been overwritten in place.
    pub previous_digest: [u8; 32],
}

impl Releases {
    pub fn new(current: Release) -> Self {
        Self { current, previous: None, previous_digest: [0; 32] }
    }
}

/// The committed [`Releases`], with a copy in a descriptor slot for the deputy.
pub struct ReleaseStore {
    slot: FdSlot,
    releases: Mutex<Releases>,
}

impl ReleaseStore {
    /// `slot` must hold `releases` already.
    pub fn new(slot: FdSlot, releases: Releases) -> Self {
        Self { slot, releases: Mutex::new(releases) }
    }

    pub fn get(&self) -> Releases {
        locked(&self.releases).clone()
    }

    /// Makes `releases` the committed ones. It stores the deputy's copy first, so that no tender starts from a
    /// release that a deputy would not know.
    pub fn commit(&self, releases: Releases) -> Result<(), BackendError> {
        self.slot.store(&releases)?;
        *locked(&self.releases) = releases;
        Ok(())
    }
}
