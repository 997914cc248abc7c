//! Opening an image, keeping other writers off it, and the fence between its tenders.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use bulkhead_abi::disk::SECTOR_BYTES;
use bulkhead_host::lock::description as lock;
use bulkhead_host::parcel::Fd;
use bulkhead_recovery::takeover::Fence;
use rustix::fs::{AtFlags, FlockOperation, StatxFlags, flock, ioctl_blksszget, statx};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use crate::config::{Cache, DiskConfig};

// QEMU takes a shared lock on byte 100 + n for a permission that it uses, and on byte 200 + n for
// one that it denies to others, and then looks for the opposite locks.
const QEMU_USES: i64 = 100;
const QEMU_DENIES: i64 = 200;
const QEMU_READ: i64 = 0;
const QEMU_WRITE: i64 = 1;
const QEMU_RESIZE: i64 = 3;

/// Far beyond the data, where only a lock on the whole file reaches.
const WRITER_BYTE: i64 = 1 << 62;
const WRITER_FENCE_BYTE: i64 = WRITER_BYTE + 2;

const QCOW_MAGIC: [u8; 4] = *b"QFI\xfb";

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("it is neither a regular file nor a block device")]
    NotADisk,
    #[error("its size, {bytes} bytes, is not a positive multiple of the block size, {block_bytes}")]
    OddSize { bytes: u64, block_bytes: u32 },
    #[error("it is locked by another process")]
    Locked,
    #[error("it is mounted or held by another process")]
    Busy,
    #[error(
        "it looks like qcow2, and only raw images are served; convert it, or pass --format raw to serve its bytes"
    )]
    LooksLikeQcow,
    #[error("its filesystem has no direct I/O; use --cache cached")]
    NoDirectIo,
    #[error("direct I/O on it needs blocks of {0} bytes; use --block-size {0} or --cache cached")]
    BlockTooSmall(u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Holds the locks against other programs for as long as any process of the backend lives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskImage {
    pub locked: Fd,
    pub bytes: u64,
    pub block_bytes: u32,
    /// What direct I/O asks of each buffer's address and length; 1 for cached I/O.
    pub alignment: u32,
    pub identity: u64,
    fence_byte: i64,
}

impl DiskImage {
    /// `socket` tells the backends of one read-only image apart.
    pub fn open(config: &DiskConfig, socket: &Path) -> Result<Self, DiskError> {
        let kind = config.image.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(DiskError::NotADisk);
        }
        let exclusive = if kind.is_block_device() && !config.read_only { libc::O_EXCL } else { 0 };
        let file = match File::options()
            .read(true)
            .write(!config.read_only)
            .custom_flags(exclusive)
            .open(&config.image)
        {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                return Err(DiskError::Busy);
            }
            other => other?,
        };
        if !lock_out_writers(&file, config.read_only)? {
            return Err(DiskError::Locked);
        }
        let mut magic = [0; 4];
        if !config.declared_raw && file.read_exact_at(&mut magic, 0).is_ok() && magic == QCOW_MAGIC
        {
            return Err(DiskError::LooksLikeQcow);
        }

        let bytes = (&file).seek(SeekFrom::End(0))?;
        let native = if kind.is_file() {
            SECTOR_BYTES as u32
        } else {
            ioctl_blksszget(&file).map_err(io::Error::from)?
        };
        let block_bytes = config.block_bytes.unwrap_or(native);
        if bytes == 0 || !bytes.is_multiple_of(block_bytes.into()) {
            return Err(DiskError::OddSize { bytes, block_bytes });
        }
        let wanted = StatxFlags::INO | StatxFlags::BTIME | StatxFlags::DIOALIGN;
        let stat = statx(&file, "", AtFlags::EMPTY_PATH, wanted).map_err(io::Error::from)?;
        let alignment = match config.cache {
            Cache::Cached => 1,
            Cache::Direct => native.max(stat.stx_dio_offset_align).max(stat.stx_dio_mem_align),
        };
        if alignment > block_bytes {
            return Err(DiskError::BlockTooSmall(alignment));
        }

        // The time of birth tells a new file from a deleted one whose inode number it got.
        let place = [stat.stx_dev_major.into(), stat.stx_dev_minor.into(), stat.stx_ino];
        let birth = [stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec.into()];
        let identity = digest(&[
            &std::fs::read("/proc/sys/kernel/random/boot_id")?,
            place.as_bytes(),
            birth.as_bytes(),
        ]);
        let reader = if config.read_only {
            1 + (digest(&[socket.as_os_str().as_bytes()]) >> 4) as i64
        } else {
            0
        };
        let image = Self {
            locked: file.into(),
            bytes,
            block_bytes,
            alignment,
            identity,
            fence_byte: WRITER_FENCE_BYTE + reader,
        };
        match image.reopen(config) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(DiskError::NoDirectIo),
            other => Ok(other.map(|_| image)?),
        }
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let inode = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        path.metadata()
            .is_ok_and(|there| self.locked.metadata().map(inode).ok() == Some(inode(there)))
    }

    pub fn reopen(&self, config: &DiskConfig) -> io::Result<DiskHandle> {
        let flags = if config.cache == Cache::Direct { libc::O_DIRECT } else { 0 };
        let path = format!("/proc/self/fd/{}", self.locked.as_raw_fd());
        let file =
            File::options().read(true).write(!config.read_only).custom_flags(flags).open(path)?;
        Ok(DiskHandle { file, fence_byte: self.fence_byte })
    }
}

/// Speaks QEMU's protocol and `flock`, and conflicts with Cloud Hypervisor's range locks.
fn lock_out_writers(file: &File, read_only: bool) -> io::Result<bool> {
    let uses: &[i64] = if read_only { &[QEMU_READ] } else { &[QEMU_READ, QEMU_WRITE] };
    let used = uses.iter().map(|permission| (QEMU_USES + permission, QEMU_DENIES + permission));
    let denied = [QEMU_WRITE, QEMU_RESIZE]
        .map(|permission| (QEMU_DENIES + permission, QEMU_USES + permission));
    for (ours, opposite) in used.chain(denied) {
        if !lock::share(file, ours)? || lock::is_held_by_another(file, opposite)? {
            return Ok(false);
        }
    }
    let whole = if read_only {
        FlockOperation::NonBlockingLockShared
    } else {
        FlockOperation::NonBlockingLockExclusive
    };
    match flock(file, whole) {
        Err(rustix::io::Errno::WOULDBLOCK) => return Ok(false),
        other => other?,
    }
    // Someone's lock on the whole file would hide the fence. A writer can keep such locks away.
    if read_only {
        Ok(!lock::is_held_by_another(file, WRITER_BYTE)?)
    } else {
        lock::own(file, WRITER_BYTE)
    }
}

fn digest(parts: &[&[u8]]) -> u64 {
    let [first, ..]: [u64; 4] =
        zerocopy::transmute!(<[u8; 32]>::from(Sha256::digest(parts.concat())));
    first
}

/// One tender's own open file description of the image, through which all its I/O goes.
///
/// Each request in the kernel refers to the description, and the description's lock lasts as long
/// as any reference. So the lock outlives the tender by exactly as long as its I/O does.
pub struct DiskHandle {
    pub file: File,
    fence_byte: i64,
}

impl DiskHandle {
    /// For a fence that has no image to stand on.
    pub fn of_anonymous(file: &Fd) -> io::Result<Self> {
        Ok(Self { file: File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?, fence_byte: 0 })
    }
}

impl Fence for DiskHandle {
    type Error = io::Error;

    fn is_held_by_another(&self) -> io::Result<bool> {
        lock::is_held_by_another(&self.file, self.fence_byte)
    }

    fn hold(&mut self) -> io::Result<()> {
        lock::share(&self.file, self.fence_byte)?
            .then_some(())
            .ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }
}
