//! The space that btrfs has promised to pending writes. `statfs` shows that space as free until the next commit, up
//! to half a minute later.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use crate::locked;

/// The sysfs counters to add up: data that waits in the page cache, data that has its place on the disk, and space
/// that is not free yet.
const COUNTERS: [&str; 3] = ["bytes_may_use", "bytes_reserved", "bytes_pinned"];

/// `struct btrfs_ioctl_fs_info_args`.
#[repr(C)]
pub struct Info {
    device_counts: [u64; 2],
    uuid: [u8; 16],
    rest: [u8; 992],
}

nix::ioctl_read!(read_info, 0x94, 31, Info);

/// The open counter files of each filesystem, by its `statfs` id. A confined process cannot open them, so it must
/// call [`promised_bytes`] once before it is confined.
static OPEN: Mutex<Vec<(u64, Vec<File>)>> = Mutex::new(Vec::new());

/// The bytes that the file's filesystem has promised and `statfs` still shows as free. None if sysfs does
/// not tell.
pub fn promised_bytes(file: BorrowedFd) -> Option<u64> {
    let id = rustix::fs::fstatvfs(file).ok()?.f_fsid;
    let mut open = locked(&OPEN);
    if let Some(bytes) = open.iter().find(|(of, _)| *of == id).and_then(|(_, files)| sum(files)) {
        return Some(bytes);
    }
    // Drop any counter files of an earlier mount of this filesystem, which can no longer be read.
    open.retain(|(of, _)| *of != id);
    let counters = open_counters(file)?;
    let bytes = sum(&counters);
    open.push((id, counters));
    bytes
}

fn sum(counters: &[File]) -> Option<u64> {
    let read = |counter: &File| {
        let mut text = [0; 32];
        let len = counter.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.trim().parse::<u64>().ok()
    };
    counters.iter().map(read).sum()
}

fn open_counters(file: BorrowedFd) -> Option<Vec<File>> {
    // The descriptor may have been opened with `O_PATH`, which takes no ioctl.
    let file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    let mut info = Info { device_counts: [0; 2], uuid: [0; 16], rest: [0; 992] };
    // SAFETY: the structure has the size that the request names, and any bytes are valid in it.
    unsafe { read_info(file.as_raw_fd(), &mut info) }.ok()?;
    let hex = format!("{:032x}", u128::from_be_bytes(info.uuid));
    let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    let open = |counter| {
        // A small filesystem can keep data and metadata together.
        let mut kinds = ["data", "mixed"].into_iter();
        kinds.find_map(|kind| {
            File::open(format!("/sys/fs/btrfs/{uuid}/allocation/{kind}/{counter}")).ok()
        })
    };
    COUNTERS.into_iter().map(open).collect()
}
