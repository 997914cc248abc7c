//! The ext4 filesystem on a share's volume. Only this kernel ever parses it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use bulkhead_linux_abi::window::Word;
use rustix::mount::MountFlags;
use zerocopy::IntoBytes;

use super::nbd::{DEVICE, Disk};
use crate::InitError;
use crate::link::Link;

const MOUNT_POINT: &str = "/volume";
/// The shared directory. It is not the filesystem's root, which has `lost+found`.
pub const SHARED: &str = "/volume/files";
const BLOCK_BYTES: u64 = 4096;
/// A volume is blank if this much of its start is zeros. Every filesystem and partition table
/// writes something there.
const BLANK_BYTES: usize = 1 << 20;
/// Marks a volume whose formatting has begun and not finished, so that the next domain formats it again. The marker is
/// in the volume's last block, which the filesystem does not use.
const UNFINISHED: &[u8] = b"Bulkhead is making a filesystem here, and may begin again.";

/// Mounts the volume, after making a filesystem if it is blank. Returns the open mount point.
pub fn mount(disk: &Disk, link: &Link) -> Result<File, InitError> {
    let bytes = link.window.get(Word::VolumeBytes);
    disk.attach();
    // Connect for writing even if the share is read-only, since ext4 has to replay its journal after a domain's death.
    disk.connect(link, bytes, BLOCK_BYTES as u32, false)?;
    let mount =
        || rustix::mount::mount(DEVICE, MOUNT_POINT, "ext4", MountFlags::NOATIME, c"errors=panic");
    let is_new = is_unfinished(bytes)?
        || match mount() {
            Ok(()) => false,
            Err(_) if is_blank()? => true,
            Err(errno) => return Err(InitError::NotExt4(errno.into())),
        };
    if is_new {
        format(bytes)?;
        mount()?;
    }
    if !fs::exists(SHARED)? {
        fs::create_dir(SHARED)?;
        fs::set_permissions(SHARED, PermissionsExt::from_mode(0o755))?;
    }
    Ok(File::open(MOUNT_POINT)?)
}

fn last_block(bytes: u64) -> u64 {
    (bytes / BLOCK_BYTES).saturating_sub(1)
}

fn is_unfinished(bytes: u64) -> io::Result<bool> {
    let device = File::open(DEVICE)?;
    let mut found = [0; UNFINISHED.len()];
    let mut superblock = [0u32; 15];
    device.read_exact_at(&mut found, last_block(bytes) * BLOCK_BYTES)?;
    device.read_exact_at(superblock.as_mut_bytes(), 1024)?;
    // Ignore the marker in a filesystem that someone else has made or grown. There the last block may hold a tenant's
    // data, so the tenant could forge the marker.
    let blocks = superblock[1];
    let block_shift = superblock[6];
    let magic = superblock[14] as u16;
    let is_foreign = magic == 0xef53 && (blocks, block_shift) != (last_block(bytes) as u32, 2);
    Ok(found == UNFINISHED && !is_foreign)
}

fn is_blank() -> io::Result<bool> {
    let mut start = vec![0; BLANK_BYTES];
    File::open(DEVICE)?.read_exact_at(&mut start, 0).map(|()| start.iter().all(|&byte| byte == 0))
}

fn format(bytes: u64) -> Result<(), InitError> {
    let device = File::options().write(true).open(DEVICE)?;
    let blocks = last_block(bytes);
    let mark = |mark: &[u8]| {
        device.write_all_at(mark, blocks * BLOCK_BYTES).and_then(|()| device.sync_all())
    };
    mark(UNFINISHED)?;
    let mut mke2fs = Command::new("/bin/mke2fs");
    mke2fs
        .args("-qF -t ext4 -b 4096 -I 256 -m 0 -E nodiscard,lazy_journal_init=0".split(' '))
        .arg(DEVICE)
        .arg(blocks.to_string());
    let output = mke2fs.output().map_err(|error| InitError::Spawn("mke2fs".into(), error))?;
    if !output.status.success() {
        return Err(InitError::Daemon(format!(
            "mke2fs failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(mark(&[0; UNFINISHED.len()])?)
}
