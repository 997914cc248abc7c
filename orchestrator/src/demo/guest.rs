//! The only process of the demo's guest: it loads the disk until the host presses Enter, and then
//! verifies every block once more.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use nix::kmod::{ModuleInitFlags, finit_module};
use rustix::mount::{MountFlags, mount};
use rustix::system::{RebootCommand, reboot};
use serde::{Deserialize, Serialize};

use super::load::{BLOCK_BYTES, Load, Tally};
use crate::linux::{Initramfs, Kernel, LinuxError, MODULE_DIR};

pub const KERNEL_ARGUMENTS: &str = "rdinit=/bin/bulkhead -- internal guest";
pub const READY: &str = "bulkhead-guest: ready";
pub const REPORT: &str = "bulkhead-guest: report";
pub const POWERING_OFF: &str = "bulkhead-guest: powering off";

const MODULES: [&str; 9] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_modern_dev",
    "virtio_pci_legacy_dev",
    "virtio_pci",
    "virtio_mmio",
    "virtio_blk",
    "evdev",
    "button",
];
const MODULE_INIT_COMPRESSED_FILE: u32 = 4;
const THREADS: usize = 16;
/// Only so much of the disk is used, so that reads often find what was just written.
const MAX_BLOCKS: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub tally: Tally,
    pub serial: String,
    /// What the kernel said about the disk while it was under load.
    pub kernel_log: Vec<String>,
}

impl Report {
    pub fn is_clean(&self) -> bool {
        self.tally.errors == 0
            && self.tally.mismatches == 0
            && self.tally.blocks_verified > 0
            && self.kernel_log.is_empty()
    }
}

/// `program` is a `bulkhead` binary.
pub fn write_initramfs(path: &Path, kernel: &Kernel, program: &Path) -> Result<(), LinuxError> {
    let mut initramfs = Initramfs::create(path)?;
    initramfs.add_program("/bin/bulkhead", program)?;
    initramfs.add_modules(kernel, &MODULES)?;
    Ok(initramfs.finish()?)
}

pub fn run() -> io::Result<()> {
    // Anywhere else, this would overwrite a real disk.
    if std::process::id() != 1 || !Path::new(MODULE_DIR).is_dir() {
        return Err(io::Error::other("this runs only as the first process of the demo's guest"));
    }
    prepare_machine()?;
    obey_power_button();
    let disk =
        File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open("/dev/vda")?;
    let share = MAX_BLOCKS.min((&disk).seek(SeekFrom::End(0))? as usize / BLOCK_BYTES) / THREADS;
    let mut log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    log.seek(SeekFrom::End(0))?;

    let stop = AtomicBool::new(false);
    let tally = thread::scope(|scope| {
        let work = |index: usize| {
            let mut load = Load::new(&disk, index * share..(index + 1) * share);
            while !stop.load(Relaxed) {
                load.step();
            }
            load.verify_all();
            load.tally
        };
        let workers: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || work(index))).collect();
        println!("{READY}");
        let _ = io::stdin().read_line(&mut String::new());
        stop.store(true, Relaxed);
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or(Tally { errors: 1, ..Tally::default() }))
            .sum()
    });
    let report = Report {
        tally,
        serial: fs::read_to_string("/sys/block/vda/serial")?,
        kernel_log: disk_messages(log),
    };
    println!("{REPORT} {}", serde_json::to_string(&report)?);
    // The kernel panics when its first process ends.
    loop {
        thread::park();
    }
}

fn prepare_machine() -> io::Result<()> {
    for (kind, place) in [("devtmpfs", "/dev"), ("sysfs", "/sys")] {
        fs::create_dir_all(place)?;
        mount(kind, place, kind, MountFlags::empty(), None)?;
    }
    let mut modules =
        fs::read_dir(MODULE_DIR)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        let flags =
            if module.extension() == Some("ko".as_ref()) { 0 } else { MODULE_INIT_COMPRESSED_FILE };
        finit_module(File::open(module)?, c"", ModuleInitFlags::from_bits_retain(flags))?;
    }
    Ok(())
}

/// This guest has no keyboard, so any input is the button.
fn obey_power_button() {
    for device in fs::read_dir("/dev/input").into_iter().flatten().flatten() {
        thread::spawn(move || {
            if File::open(device.path()).and_then(|mut device| device.read(&mut [0; 1024])).is_ok()
            {
                println!("{POWERING_OFF}");
                let _ = rustix::termios::tcdrain(io::stdout());
                let _ = reboot(RebootCommand::PowerOff);
            }
        });
    }
}

fn disk_messages(mut log: File) -> Vec<String> {
    let mut record = [0; 8192];
    let messages = std::iter::from_fn(|| {
        log.read(&mut record).ok().map(|len| String::from_utf8_lossy(&record[..len]).into_owned())
    });
    messages
        .filter(|message| {
            ["vda", "virtio", "blk", "I/O", "blocked for"].iter().any(|word| message.contains(word))
        })
        .collect()
}
