//! Opening an image, keeping other writers off it, and the fence between its tenders.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::mem::offset_of;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_abi::blk::{BootId, Layers, MAX_LAYERS, MAX_SECTOR_ORDER, SECTOR_BYTES};
use bulkhead_host::ipc::Fd;
use bulkhead_host::lock::description as lock;
use bulkhead_host::memory::PAGE_BYTES;
use bulkhead_host::sandbox::secret;
use bulkhead_host::staging::path_of;
use bulkhead_recovery::takeover::Fence;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{
    Advice, AtFlags, FlockOperation, Statx, StatxFlags, fadvise, flock, fstatfs, ioctl_blksszget,
    statx,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::arrivals::{Arrivals, Milestone};
use super::changes::ChangeMap;
use super::kernel_call::BOUNCE_BYTES;
use super::marks::{Mark, Marks};
use super::ownership::Ownership;
use super::probe::Content;
use super::state::{DiskState, SharedDisk};
use crate::shared::config::{BackingFile, Cache, DiskConfig, Format};

// QEMU takes a shared lock on byte 100 + n for a permission that it uses, and on byte 200 + n for
// one that it denies to others, and then looks for the opposite locks.
const QEMU_USES: i64 = 100;
const QEMU_DENIES: i64 = 200;
const QEMU_READ: i64 = 0;
const QEMU_WRITE: i64 = 1;
const QEMU_RESIZE: i64 = 3;

/// The byte that a writable backend locks. It lies far beyond the data, so another program's lock covers it
/// only if that lock is on the whole file.
const WRITER_BYTE: i64 = 1 << 62;
/// The byte that each backend locks which hands the image over, once the image has been checked.
const HANDOVER_BYTE: i64 = WRITER_BYTE + 1;
const WRITER_FENCE_BYTE: i64 = WRITER_BYTE + 2;

/// NFS, CIFS and SMB2, which turn `flock` into a lock on every byte. Ours would cover the fence's byte, so
/// none is taken there. The server has the byte locks conflict with another program's `flock` instead.
const FLOCK_LOCKS_EVERY_BYTE: [i64; 3] = [libc::NFS_SUPER_MAGIC, 0xff53_4d42, 0xfe53_4d42];

/// Why an image cannot be served or grown. In the messages, "it" is the image.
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
    #[error("it looks like {0}; {advice}, or pass --format raw to serve its bytes", advice = .0.advice())]
    NotRaw(Content),
    #[error("cannot use the backing file {}", .0.display())]
    Backing(PathBuf, #[source] Box<Self>),
    #[error("it is in the chain twice, which makes a loop")]
    Loop,
    #[error("it can have at most {} backing files", MAX_LAYERS - 1)]
    TooDeep,
    #[error("qcow2 is written only in a regular file")]
    QcowOnDevice,
    #[error("a block device's locks do not reach other hosts, so only a file can be --migratable")]
    MigratableDevice,
    #[error("it cannot grow while another backend is serving it")]
    OwnedByAnother,
    #[error("it cannot shrink from {0} bytes")]
    Shrinks(u64),
    #[error("the device has only {0} bytes; extend it first")]
    SmallDevice(u64),
    #[error("it is read-only, and cannot grow or be flattened")]
    ReadOnly,
    #[error("its filesystem has no direct I/O; use --cache cached")]
    NoDirectIo,
    #[error("cannot tell how much of it has been restored")]
    Arrivals(#[source] io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An open image and its backing files. It holds the locks against other programs for as long as any process
/// of the backend lives.
#[derive(Clone, Serialize, Deserialize)]
pub struct DiskImage {
    pub locked: Fd,
    /// The supervisor's own description. It reports a failed writeback even if another description already
    /// has.
    pub error_check_fd: Fd,
    /// False for an image that was named by a descriptor, which only the first process has.
    pub has_path: bool,
    pub backing: Vec<Fd>,
    /// A [`SharedDisk`].
    state: Fd,
    /// Whether the image is encrypted. Each mapping of the state then locks the keys in memory.
    pub has_keys: bool,
    /// Keeps the keys locked in memory from the end of the first image job until other processes have mapped
    /// them.
    #[serde(skip)]
    first_mapping: Option<Arc<SharedDisk>>,
    /// The length of the file when it was opened, with its padding.
    pub bytes: u64,
    /// The part of a raw disk's last block that its file lacked when it was opened. It reads as zeros until it is
    /// written.
    pub padding: Range<u64>,
    pub block_bytes: u32,
    /// The block size of a block device. None for a file.
    pub device_block: Option<u32>,
    /// What direct I/O asks of each offset and length; 1 for cached I/O.
    pub alignment: u32,
    /// Identifies the file and the host's boot, for the ledger.
    pub identity: u64,
    pub boot: BootId,
    pub changes: Option<ChangeMap>,
    /// Only for an image that is being restored.
    pub arrivals: Option<Arrivals>,
    /// An eventfd that wakes the supervisor when a write waits for its chunk to be copied.
    pub copy_bell: Fd,
    fence_byte: i64,
}

impl DiskImage {
    /// Opens and locks the image and its backing files. `socket` picks the fence's byte for an image that is
    /// read-only or handed over, so that several backends can have it open at once.
    pub fn open(config: &DiskConfig, socket: &Path) -> Result<Self, DiskError> {
        let access = match config {
            DiskConfig { read_only: true, .. } => Access::Read,
            DiskConfig { is_migratable: true, .. } => Access::HandOver,
            _ => Access::Write,
        };
        let file = open_locked(&config.image, access)?;
        let kind = file.metadata()?.file_type();
        let ownership = match access {
            Access::HandOver if lock::own(&file, WRITER_BYTE)? => Ownership::Acquiring,
            Access::HandOver if lock::is_held_by_another(&file, HANDOVER_BYTE)? => {
                Ownership::Inactive
            }
            Access::HandOver => return Err(DiskError::Locked),
            Access::Read | Access::Write => Ownership::Active,
        };
        // Open this before any sync. Once a sync has reported a failed writeback, Linux does not report that
        // failure to a description that is opened later.
        let error_check_fd = File::open(path_of(&file))?;
        let is_known_as_raw = || {
            Marks::of(&file, config.state_dir.as_deref()).is_ok_and(|marks| marks.has(Mark::Raw))
        };
        if config.format.is_none() && !is_known_as_raw() {
            match Content::of(&file)? {
                Content::Raw => {}
                other => return Err(DiskError::NotRaw(other)),
            }
        }
        if config.format() == Format::Qcow2 && !kind.is_file() && !config.read_only {
            return Err(DiskError::QcowOnDevice);
        }
        let backing = open_backing(&file, &config.backing)?;
        let mut bytes = length(&file)?;
        let device_block = kind.is_block_device().then(|| ioctl_blksszget(&file));
        let device_block = device_block.transpose().map_err(io::Error::from)?;
        let native = device_block.unwrap_or(SECTOR_BYTES as u32);
        let block_bytes = config.block_bytes.unwrap_or(native);
        let state = SharedDisk::create("bulkhead-disk")?;
        state.set_limits(config.limits);
        ownership.store(&state);
        let mut padding = 0..0;
        // The size of an image in any other format is found by an image job.
        if config.format() == Format::Raw {
            if kind.is_file() {
                padding = bytes..bytes.next_multiple_of(block_bytes.into());
                bytes = padding.end;
            }
            let wanted = config.bytes.unwrap_or(bytes);
            check_size(wanted, block_bytes)?;
            if kind.is_file() && wanted < bytes {
                return Err(DiskError::Shrinks(bytes));
            }
            if wanted > bytes && ownership == Ownership::Inactive {
                return Err(DiskError::OwnedByAnother);
            } else if wanted > bytes {
                extend(&file, wanted, config.read_only)?;
            }
            bytes = wanted;
            state.bytes.set(bytes);
            state.reach.set(bytes);
        }
        let wanted = StatxFlags::INO | StatxFlags::BTIME | StatxFlags::DIOALIGN;
        let stat = statx(&file, "", AtFlags::EMPTY_PATH, wanted).map_err(io::Error::from)?;
        let alignment = match config.cache {
            Cache::Cached => 1,
            Cache::Direct => native.max(direct_alignment(&stat)),
        };

        // The birth time tells a new file from a deleted one that had the same inode number.
        let place = [stat.stx_dev_major.into(), stat.stx_dev_minor.into(), stat.stx_ino];
        let birth = [stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec.into()];
        let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id")?;
        let identity = digest(&[&boot_id, place.as_bytes(), birth.as_bytes()]);
        let own_fence = if access == Access::Write {
            0
        } else {
            1 + (digest(&[&boot_id, socket.as_os_str().as_bytes()]) >> 4) as i64
        };
        let changes = config.change_map.as_ref();
        let changes = changes.and_then(|path| ChangeMap::open(path, &file, identity, &state));
        let arrivals = config.restore.as_ref().map(|restore| Arrivals::open(&restore.dir, false));
        let arrivals = arrivals.transpose().map_err(DiskError::Arrivals)?;
        state
            .is_arriving
            .set(arrivals.as_ref().is_some_and(|map| !map.has_reached(Milestone::Whole)));
        state.is_flat.set(config.is_flat);
        let copy_bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let mut image = Self {
            changes,
            arrivals,
            copy_bell: copy_bell.map_err(io::Error::from)?.into(),
            locked: file.into(),
            error_check_fd: error_check_fd.into(),
            has_path: !["/proc", "/dev/fd"].iter().any(|dir| config.image.starts_with(dir)),
            backing,
            state: state.file().clone(),
            has_keys: config.key_file.is_some(),
            first_mapping: None,
            bytes,
            padding,
            block_bytes,
            device_block,
            alignment,
            identity,
            boot: digest(&[&boot_id]).to_be_bytes(),
            fence_byte: WRITER_FENCE_BYTE + own_fence,
        };
        if image.has_keys {
            secret::raise_limit();
            image.first_mapping = Some(Arc::new(image.state()?));
        }
        if kind.is_file() && image.has_path {
            state.name.set(image.name_digest().unwrap_or(0));
        }
        match image.reopen(config) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(DiskError::NoDirectIo),
            other => Ok(other.map(|_| image)?),
        }
    }

    /// Lets other backends that hand the image over open it without a check. It must have been checked.
    pub fn admit_peers(&self) -> io::Result<()> {
        lock::share(&self.locked, HANDOVER_BYTE).map(drop)
    }

    pub fn has_peer(&self) -> io::Result<bool> {
        lock::is_held_by_another(&self.locked, HANDOVER_BYTE)
    }

    /// Tries to become the one backend that may write.
    pub fn try_own(&self) -> io::Result<bool> {
        lock::own(&self.locked, WRITER_BYTE)
    }

    pub fn disown(&self) -> io::Result<()> {
        lock::release(&self.locked, WRITER_BYTE)
    }

    /// Whether a write of any backend's tender can still land.
    pub fn has_writer(&self) -> io::Result<bool> {
        lock::is_held_by_another(&self.locked, WRITER_FENCE_BYTE)
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |found: std::fs::Metadata| {
            if found.file_type().is_block_device() {
                (found.rdev(), 0)
            } else {
                (found.dev(), found.ino())
            }
        };
        path.metadata()
            .is_ok_and(|there| self.locked.metadata().map(identity).ok() == Some(identity(there)))
    }

    /// A digest of the name that `/proc` has for the file. It changes when the file or a directory above it
    /// is renamed, removed or replaced. A confined tender can read it, though it cannot follow the path.
    pub fn name_digest(&self) -> Option<u64> {
        let name = rustix::fs::readlinkat(rustix::fs::CWD, path_of(&self.locked), []).ok()?;
        Some(digest(&[name.as_bytes()]))
    }

    pub fn marks(&self, config: &DiskConfig) -> io::Result<Marks<'_>> {
        Marks::of(&self.error_check_fd, config.state_dir.as_deref())
    }

    pub fn state(&self) -> io::Result<SharedDisk> {
        let state = SharedDisk::open(self.state.clone())?;
        if self.has_keys {
            let start = offset_of!(DiskState, layers);
            secret::lock(state.mapping(), start..start + size_of::<Layers>())?;
        }
        Ok(state)
    }

    /// Describes `file`, a copy of the image, as an image with the same layers but without their keys.
    pub fn on_copy(&self, file: Fd) -> io::Result<Self> {
        let ours = self.state()?;
        let theirs = SharedDisk::create("bulkhead-disk")?;
        (0..=self.backing.len()).for_each(|index| theirs.layers.set(index, ours.layers.get(index)));
        theirs.is_flat.set(ours.is_flat.get());
        Ok(Self {
            locked: file,
            changes: None,
            state: theirs.file().clone(),
            has_keys: false,
            alignment: 1,
            ..self.clone()
        })
    }

    /// Grows a raw image. Any other needs an image job.
    pub fn grow(&self, config: &DiskConfig, bytes: u64) -> Result<(), DiskError> {
        extend(&self.locked, bytes, config.read_only)?;
        let state = self.state()?;
        state.reach.set(bytes);
        state.bytes.set(bytes);
        Ok(())
    }

    pub fn check_size(&self, bytes: u64) -> Result<(), DiskError> {
        check_size(bytes, self.block_bytes)
    }

    /// Raises the default block size to the cipher's sector size, once an image job has found that. A guest then sees the
    /// blocks that dm-crypt shows, on which a partition table or a filesystem inside may depend.
    pub fn adopt_cipher_sectors(&mut self, config: &DiskConfig) -> io::Result<()> {
        let state = self.state()?;
        let orders = (0..config.layers().into()).map(|index| state.layers.get(index).sector_order);
        let sector_bytes = SECTOR_BYTES << orders.max().unwrap_or(0).min(MAX_SECTOR_ORDER);
        if config.block_bytes.is_none() && state.bytes.get().is_multiple_of(sector_bytes) {
            self.block_bytes = self.block_bytes.max(sector_bytes as u32);
        }
        Ok(())
    }

    /// Takes the lock that each image job holds until it exits, so that a job whose supervisor has died
    /// cannot overlap the next.
    pub fn await_image_jobs(&self) -> io::Result<()> {
        bulkhead_host::lock::process::acquire(&self.state, 0)
    }

    /// The lengths of the image and of each backing file.
    pub fn lengths(&self) -> io::Result<Vec<u64>> {
        [&self.locked].into_iter().chain(&self.backing).map(|file| length(file)).collect()
    }

    /// Opens the descriptions through which one tender does its I/O.
    pub fn reopen(&self, config: &DiskConfig) -> io::Result<DiskHandle> {
        let flags = if config.cache == Cache::Direct { libc::O_DIRECT } else { 0 };
        let durable = (config.format() == Format::Qcow2 && !config.read_only)
            .then(|| self.description(true, flags | libc::O_DSYNC))
            .transpose()?;
        let tail = (config.cache == Cache::Direct && !config.read_only)
            .then(|| self.description(true, libc::O_DSYNC))
            .transpose()?;
        let file = self.description(!config.read_only, flags)?;
        Ok(DiskHandle { file, durable, tail, fence_byte: self.fence_byte })
    }

    /// Opens a description that uses the page cache whatever the cache mode, for work beside the tender's.
    pub fn reopen_cached(&self, is_writable: bool) -> io::Result<DiskHandle> {
        let file = self.description(is_writable, 0)?;
        if self.alignment > 1 {
            // Drop the cached pages: a read that raced with a direct write may have left a stale one.
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        Ok(DiskHandle { file, durable: None, tail: None, fence_byte: self.fence_byte })
    }

    pub fn description(&self, is_writable: bool, flags: i32) -> io::Result<File> {
        File::options()
            .read(true)
            .write(is_writable)
            .custom_flags(flags)
            .open(path_of(&self.locked))
    }
}

/// The alignment that a filesystem reports for direct I/O, or zero. It can grow, as on XFS once the file shares
/// blocks with a snapshot. One that is too large for a bounce buffer is only a preference, as on ZFS.
fn direct_alignment(stat: &Statx) -> u32 {
    match stat.stx_dio_offset_align.max(stat.stx_dio_mem_align) {
        0 => 0,
        bytes if bytes.is_power_of_two() && bytes < BOUNCE_BYTES => bytes,
        _ => PAGE_BYTES as u32,
    }
}

fn length(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

fn check_size(bytes: u64, block_bytes: u32) -> Result<(), DiskError> {
    let is_whole = bytes > 0 && bytes.is_multiple_of(block_bytes.into());
    is_whole.then_some(()).ok_or(DiskError::OddSize { bytes, block_bytes })
}

fn extend(file: &File, bytes: u64, read_only: bool) -> Result<(), DiskError> {
    match length(file)? {
        had if had >= bytes => Ok(()),
        _ if read_only => Err(DiskError::ReadOnly),
        had if !file.metadata()?.is_file() => Err(DiskError::SmallDevice(had)),
        // Sync through a new description, so that `file` can still report a failed writeback later.
        _ => Ok(file.set_len(bytes).and_then(|()| File::open(path_of(file))?.sync_data())?),
    }
}

/// What a backend does with a file, and so whom it must keep out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
    /// It writes in turns with others of its kind.
    HandOver,
}

fn open_locked(path: &Path, access: Access) -> Result<File, DiskError> {
    let kind = path.metadata()?.file_type();
    let read_only = access == Access::Read;
    if kind.is_block_device() && access == Access::HandOver {
        return Err(DiskError::MigratableDevice);
    }
    if !kind.is_file() && !kind.is_block_device() {
        return Err(DiskError::NotADisk);
    }
    let exclusive = if kind.is_block_device() && !read_only { libc::O_EXCL } else { 0 };
    let file = match File::options().read(true).write(!read_only).custom_flags(exclusive).open(path)
    {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Err(DiskError::Busy),
        other => other?,
    };
    lock_out_writers(&file, access)?.then_some(file).ok_or(DiskError::Locked)
}

/// Opens and locks the backing files. They are read through the page cache, so that the images which are
/// based on them share those pages.
fn open_backing(image: &File, granted: &[BackingFile]) -> Result<Vec<Fd>, DiskError> {
    if granted.len() >= MAX_LAYERS {
        return Err(DiskError::TooDeep);
    }
    let inode = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
    let mut seen = BTreeSet::from([inode(image.metadata()?)]);
    let mut open = |path: &Path| {
        if seen.insert(inode(path.metadata()?)) {
            open_locked(path, Access::Read).map(Fd::from)
        } else {
            Err(DiskError::Loop)
        }
    };
    let paths = granted.iter().map(|file| &file.path);
    paths
        .map(|path| open(path).map_err(|error| DiskError::Backing(path.clone(), error.into())))
        .collect()
}

/// Takes QEMU's byte locks and a `flock`, which also conflict with Cloud Hypervisor's range locks. Returns
/// false if another program has the image.
fn lock_out_writers(file: &File, access: Access) -> io::Result<bool> {
    let uses: &[i64] = if access == Access::Read { &[QEMU_READ] } else { &[QEMU_READ, QEMU_WRITE] };
    let used = uses.iter().map(|permission| (QEMU_USES + permission, QEMU_DENIES + permission));
    let denied = [QEMU_WRITE, QEMU_RESIZE]
        .map(|permission| (QEMU_DENIES + permission, QEMU_USES + permission));
    let mut is_contested = false;
    for (ours, opposite) in used.chain(denied) {
        if !lock::share(file, ours)? {
            return Ok(false);
        }
        is_contested |= lock::is_held_by_another(file, opposite)?;
    }
    // A peer has the same locks, and with them has kept all others out until now.
    let has_peer = access == Access::HandOver && lock::is_held_by_another(file, HANDOVER_BYTE)?;
    if is_contested && !has_peer {
        return Ok(false);
    }
    let whole = if access == Access::Write {
        FlockOperation::NonBlockingLockExclusive
    } else {
        FlockOperation::NonBlockingLockShared
    };
    if !FLOCK_LOCKS_EVERY_BYTE.contains(&fstatfs(file)?.f_type) {
        match flock(file, whole) {
            Err(rustix::io::Errno::WOULDBLOCK) => return Ok(false),
            other => other?,
        }
    }
    // Another program's `fcntl` lock on the whole file would cover the fence's byte, and look like an earlier
    // tender with I/O in flight. A writable backend prevents such a lock by locking `WRITER_BYTE`. A read-only
    // one cannot take an exclusive lock, so it only checks that there is none now.
    match access {
        Access::Read => Ok(!lock::is_held_by_another(file, WRITER_BYTE)?),
        Access::Write => lock::own(file, WRITER_BYTE),
        Access::HandOver => Ok(true),
    }
}

pub(super) fn digest(parts: &[&[u8]]) -> u64 {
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
    /// The description with `O_DSYNC`, for writes that must be durable. Such a write through `file` could
    /// consume the report of a failed writeback that a flush needs.
    pub durable: Option<File>,
    /// Under direct I/O, a cached description for a last block that the file only partly has. It has `O_DSYNC`,
    /// so that no dirty page is left beside the direct writes.
    pub tail: Option<File>,
    fence_byte: i64,
}

impl DiskHandle {
    /// A handle that serves only as a fence, on an anonymous file, for a backend that has no image.
    pub fn of_anonymous(file: &Fd) -> io::Result<Self> {
        Ok(Self { file: File::open(path_of(file))?, durable: None, tail: None, fence_byte: 0 })
    }

    /// Takes or drops the fence that all writers of an image have in common. A tender whose own fence is another has
    /// this one too while it serves, so that the image's next owner waits for its calls.
    pub fn set_common_fence(&self, is_held: bool) -> io::Result<()> {
        if is_held {
            return self.share(WRITER_FENCE_BYTE);
        }
        self.descriptions().try_for_each(|file| lock::release(file, WRITER_FENCE_BYTE))
    }

    fn descriptions(&self) -> impl Iterator<Item = &File> {
        self.durable.iter().chain(&self.tail).chain([&self.file])
    }

    fn share(&self, byte: i64) -> io::Result<()> {
        for file in self.descriptions() {
            lock::share(file, byte)?.then_some(()).ok_or(io::ErrorKind::WouldBlock)?;
        }
        Ok(())
    }
}

impl Fence for DiskHandle {
    type Error = io::Error;

    fn is_held_by_another(&self) -> io::Result<bool> {
        lock::is_held_by_another(&self.file, self.fence_byte)
    }

    fn hold(&mut self) -> io::Result<()> {
        self.share(self.fence_byte)
    }
}
