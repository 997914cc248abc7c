//! The headroom: the last blocks and inodes of a filesystem, which tenants leave to the daemon.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

const MEBIBYTE: u64 = 1 << 20;
/// Other writers use the same filesystem, so a measurement is trusted for this long at most.
const MEASUREMENT_LIFE: Duration = Duration::from_millis(10);
/// A writer uses at most this fraction of the spare bytes (1/64) before it measures again.
const SHARES: u64 = 64;

/// A filesystem's size and what is free on it, for a user who is not root.
#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Zero where inodes are made on demand, as on btrfs.
    pub total_inodes: u64,
    pub free_inodes: u64,
    /// Overwriting a file's data takes no room, since the filesystem never shares blocks.
    pub overwrites_in_place: bool,
}

impl Space {
    /// Measures the filesystem that the file is on. A process must call this once before it is confined, which
    /// opens btrfs's counters while that is still possible.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let found = rustix::fs::fstatfs(&file)?;
        let promised = match found.f_type {
            libc::BTRFS_SUPER_MAGIC => crate::btrfs::promised_bytes(file.as_fd()).unwrap_or(0),
            _ => 0,
        };
        let block_bytes = found.f_bsize as u64;
        Ok(Self {
            total_bytes: found.f_blocks.saturating_mul(block_bytes),
            free_bytes: found.f_bavail.saturating_mul(block_bytes).saturating_sub(promised),
            total_inodes: found.f_files,
            free_inodes: if found.f_files == 0 { u64::MAX } else { found.f_ffree },
            overwrites_in_place: [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC]
                .contains(&found.f_type),
        })
    }

    pub fn headroom_bytes(&self) -> u64 {
        (self.total_bytes / 32).clamp(8 * MEBIBYTE, 1024 * MEBIBYTE)
    }

    /// What tenants may still write. A filesystem that reports no size has no limit.
    pub fn spare_bytes(&self) -> u64 {
        match self.total_bytes {
            0 => u64::MAX,
            _ => self.free_bytes.saturating_sub(self.headroom_bytes()),
        }
    }

    /// How many more files tenants may make.
    pub fn spare_inodes(&self) -> u64 {
        self.free_inodes.saturating_sub((self.total_inodes / 32).clamp(64, 8192))
    }

    /// Fails as a full disk does, unless a file of this many bytes fits above the headroom.
    pub fn require(&self, bytes: u64) -> io::Result<()> {
        if self.spare_bytes() >= bytes.max(1) && self.spare_inodes() > 0 {
            Ok(())
        } else {
            Err(rustix::io::Errno::NOSPC.into())
        }
    }
}

/// Keeps one writer above the headroom without measuring before each write.
#[derive(Debug, Default)]
pub struct Allowance {
    bytes: u64,
    expires: Duration,
}

impl Allowance {
    /// Whether `bytes` more may be written. `unfinished` is what this writer has been allowed and
    /// has not written yet, which no measurement shows.
    pub fn take(&mut self, file: impl AsFd, bytes: u64, unfinished: u64, now: Duration) -> bool {
        if now >= self.expires || bytes > self.bytes {
            // If the filesystem cannot be measured, the write itself reports what is wrong.
            let spare = Space::of(file).map_or(u64::MAX, |space| space.spare_bytes());
            let spare = spare.saturating_sub(unfinished);
            if spare < bytes {
                self.bytes = 0;
                return false;
            }
            self.bytes = (spare / SHARES).max(bytes);
            self.expires = now + MEASUREMENT_LIFE;
        }
        self.bytes -= bytes;
        true
    }
}
