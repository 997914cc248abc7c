//! Blocks and inodes that the daemon sets aside, and gives up when another program has filled the disk.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use bulkhead_host::space::Space;
use rustix::fs::{FallocateFlags, XattrFlags, fallocate, fsetxattr};

const BLOCKS: &str = "store.reserve";
const INODES: &str = "inodes.reserve";
const PROBE: &str = "probe.reserve";
/// How much of the reserve is released at a time. It is enough to start a backend or to store a change.
const STEP_BYTES: u64 = 1 << 20;
const STEP_INODES: u64 = 8;
/// The size of the extended attribute on each reserved inode. On btrfs it fills a leaf of the metadata tree, and so
/// reserves metadata space.
const METADATA_BYTES: usize = 15_000;
/// Room that was given up is left free for this long, for the backend that is starting.
const RETAKE_AFTER: Duration = Duration::from_secs(3);

/// The placeholder files in the state directory that hold the reserve.
pub struct Reserve {
    dir: PathBuf,
    /// When room was last needed. The lock also keeps `make_room` and `refill` from running at
    /// once.
    needed: Mutex<Option<Instant>>,
}

impl Reserve {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.into(), needed: Mutex::default() }
    }

    fn space(&self) -> io::Result<Space> {
        Space::of(File::open(&self.dir)?)
    }

    /// Releases as much of the reserve as it takes to write a few small files. Returns false, and releases nothing, if
    /// the disk has plenty of room.
    pub fn make_room(&self) -> bool {
        let Ok(space) = self.space() else { return false };
        let is_tight = space.free_bytes < 4 * STEP_BYTES || space.free_inodes < 4 * STEP_INODES;
        // btrfs reports no inode count, and can run out of metadata space while it has data space. So probe it.
        if !is_tight && (space.total_inodes > 0 || self.try_room().is_ok()) {
            return false;
        }
        let mut needed = locked(&self.needed);
        *needed = Some(Instant::now());
        while let Err(lack) = self.try_room() {
            let freed = match lack {
                // A new inode takes blocks too, on XFS and btrfs.
                Lack::Inodes => self.free_inodes() | self.free_blocks(),
                Lack::Blocks => self.free_blocks(),
            };
            if !freed {
                break;
            }
        }
        true
    }

    /// Tests for room by making files. Free counts mislead: root may have blocks of its own, and
    /// XFS and btrfs only estimate.
    fn try_room(&self) -> Result<(), Lack> {
        // Try a named file too, since on btrfs a name takes more room than an inode. A leftover
        // probe is replaced.
        let named = self.dir.join(PROBE);
        let _ = fs::remove_file(&named);
        File::create(&named).map_err(|_| Lack::Inodes)?;
        let _ = fs::remove_file(&named);
        let files: io::Result<Vec<_>> =
            (0..STEP_INODES).map(|_| tempfile::tempfile_in(&self.dir)).collect();
        let files = files.map_err(|_| Lack::Inodes)?;
        let taken = fallocate(&files[0], FallocateFlags::empty(), 0, STEP_BYTES / 2);
        // Truncate the file now, since XFS frees a closed file's blocks only some time later.
        let _ = files[0].set_len(0);
        taken.map_err(|_| Lack::Blocks)
    }

    fn free_blocks(&self) -> bool {
        let shrink = || {
            let file = File::options().write(true).open(self.dir.join(BLOCKS))?;
            let len = file.metadata()?.len();
            file.set_len(len.saturating_sub(STEP_BYTES))?;
            // btrfs frees blocks only when it commits.
            let _ = file.sync_all();
            io::Result::Ok(len > 0)
        };
        shrink().unwrap_or(false)
    }

    fn free_inodes(&self) -> bool {
        let files = fs::read_dir(self.dir.join(INODES)).into_iter().flatten().flatten();
        let removed = files.filter(|file| fs::remove_file(file.path()).is_ok());
        let count = removed.take(STEP_INODES as usize).count();
        // btrfs frees metadata only when it commits.
        let _ = File::open(self.dir.join(INODES)).and_then(|dir| dir.sync_all());
        count > 0
    }

    /// Takes back what was given up, as far as there is room. Returns whether the reserve is whole.
    pub fn refill(&self) -> bool {
        let needed = locked(&self.needed);
        needed.is_none_or(|at| at.elapsed() > RETAKE_AFTER)
            && self
                .space()
                .is_ok_and(|space| self.take_blocks(space).and(self.take_inodes(space)).is_ok())
    }

    /// Whether room was released long enough ago for `refill` to take it back. Returns true only once per release.
    pub fn take_need(&self) -> bool {
        let mut needed = locked(&self.needed);
        needed.take_if(|at| at.elapsed() > RETAKE_AFTER).is_some()
    }

    fn take_blocks(&self, space: Space) -> io::Result<()> {
        let wanted = (space.total_bytes / 64).clamp(4 * STEP_BYTES, 64 * STEP_BYTES);
        let file = File::options().create(true).append(true).open(self.dir.join(BLOCKS))?;
        for start in (file.metadata()?.len()..wanted).step_by(STEP_BYTES as usize) {
            fallocate(&file, FallocateFlags::empty(), start, STEP_BYTES)?;
        }
        Ok(())
    }

    fn take_inodes(&self, space: Space) -> io::Result<()> {
        let wanted = match space.total_inodes {
            0 => (space.total_bytes / STEP_BYTES).clamp(512, 2048),
            total => (total / 64).clamp(2 * STEP_INODES, 256),
        };
        fs::create_dir_all(self.dir.join(INODES))?;
        let paths = (0..wanted).map(|number| self.dir.join(INODES).join(number.to_string()));
        for path in paths.filter(|path| !path.exists()) {
            let file = File::create(path)?;
            if space.total_inodes == 0 {
                // A filesystem that refuses so large an attribute does not need it, so ignore the
                // error.
                let _ = fsetxattr(file, "user.reserve", &[0; METADATA_BYTES], XattrFlags::empty());
            }
        }
        Ok(())
    }
}

enum Lack {
    Blocks,
    Inodes,
}

/// Whether the filesystem of `dir` has any free space beyond its headroom. True if the filesystem cannot be queried.
pub fn has_room(dir: &Path) -> bool {
    File::open(dir).and_then(Space::of).map_or(true, |space| space.require(0).is_ok())
}
