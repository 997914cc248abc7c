//! The first process of the test bed's guests. With a disk, it runs the disk load. With a network
//! device, it asks for an address and echoes what it is sent. It takes these lines on its console:
//!
//! - `talk ADDRESS [TIME BETWEEN PINGS]` starts the network load.
//! - `churn TAG` mounts a share on `/mnt`, unless one is there, and starts the file load.
//! - `lap` prints the latencies since the last `lap`, and the traffic so far.
//! - An empty line ends the loads, verifies every block once more, and reports.
//! - Any other line is a shell command.

mod disk;
mod files;
mod network;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use bulkhead_linux_init::guest::{MODULE_DIR, load_modules, mount_system};
use rustix::mount::{MountFlags, mount};
use rustix::system::{RebootCommand, reboot};
use serde::{Deserialize, Serialize};

use self::disk::{BLOCK_BYTES, DiskLoad, Tally};
use self::files::FileLoad;
use self::network::NetworkLoad;
pub use self::network::{ECHO_PORT, Traffic, serve_echo};
use crate::statistics::percentile;
use bulkhead_linux_images::{Initramfs, Kernel, LinuxError};

pub const KERNEL_ARGUMENTS: &str = "rdinit=/bin/bulkhead -- internal guest";
pub const READY: &str = "bulkhead-guest: ready";
pub const TALKING: &str = "bulkhead-guest: talking";
pub const CHURNING: &str = "bulkhead-guest: churning";
pub const LAP: &str = "bulkhead-guest: lap";
pub const EXITED: &str = "bulkhead-guest: exit status";
pub const REPORT: &str = "bulkhead-guest: report";
pub const POWERING_OFF: &str = "bulkhead-guest: powering off";

const MODULES: [&str; 16] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_modern_dev",
    "virtio_pci_legacy_dev",
    "virtio_pci",
    "virtio_mmio",
    "virtio_blk",
    "failover",
    "net_failover",
    "dimlib",
    "virtio_net",
    "virtio-rng",
    "fuse",
    "virtiofs",
    "evdev",
    "button",
];
const SHARE: &str = "/mnt";
const BUSYBOX: &str = "/bin/busybox";
const ON_LEASE: &str = r#"#!/bin/busybox sh
[ "$1" = bound ] || exit 0
ip link set "$interface" mtu "$mtu"
ip address add "$ip/$mask" dev "$interface"
[ -z "$router" ] || ip route add default via "$router"
echo "$ip/$mask gateway $router resolvers $dns" > /lease
"#;
const THREADS: usize = 16;
/// The most blocks that the disk load uses. The range is small so that reads often find what was just written.
const MAX_BLOCKS: usize = 4096;

/// What the guest saw, once its loads have ended.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub tally: Option<Tally>,
    pub traffic: Option<Traffic>,
    /// For the file load, `blocks_verified` counts whole files.
    pub files: Option<Tally>,
    #[serde(default)]
    pub file_differences: Vec<String>,
    pub serial: String,
    /// What the kernel said about the devices while they were under load.
    pub kernel_log: Vec<String>,
}

impl Report {
    pub fn is_clean(&self) -> bool {
        let is_clean =
            |tally: Tally| tally.errors + tally.mismatches == 0 && tally.blocks_verified > 0;
        (self.tally.or(self.files).is_some() || self.traffic.is_some())
            && self.files.is_none_or(is_clean)
            && self.tally.is_none_or(is_clean)
            && self.traffic.is_none_or(|traffic| traffic.is_clean())
            && self.kernel_log.is_empty()
    }
}

/// The guest's answer to `lap`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lap {
    /// The median and the 99th percentile, in microseconds.
    pub disk_latency: [Option<u32>; 2],
    pub ping_latency: [Option<u32>; 2],
    /// Totals since the network load began, and not since the last lap.
    pub traffic: Option<Traffic>,
}

#[derive(Clone, Default)]
struct Latencies(Arc<Mutex<Vec<u32>>>);

impl Latencies {
    /// Samples beyond this many are dropped, so that a guest that is never asked does not run out
    /// of memory.
    const KEPT: usize = 1 << 20;

    fn note(&self, latency: Duration) {
        let mut micros = locked(&self.0);
        if micros.len() < Self::KEPT {
            micros.push(latency.as_micros() as u32);
        }
    }

    fn take(&self) -> [Option<u32>; 2] {
        let mut micros = std::mem::take(&mut *locked(&self.0));
        [50, 99].map(|percent| percentile(&mut micros, percent))
    }
}

/// Writes the initramfs of a test bed's guest to `path`. `program` is the `bulkhead` binary that becomes its init.
pub fn write_initramfs(path: &Path, kernel: &Kernel, program: &Path) -> Result<(), LinuxError> {
    Ok(begin_initramfs(path, kernel, program)?.finish()?)
}

/// Like [`write_initramfs`], but the caller can add files before it finishes the archive.
pub fn begin_initramfs(
    path: &Path,
    kernel: &Kernel,
    program: &Path,
) -> Result<Initramfs, LinuxError> {
    let mut initramfs = Initramfs::create(path)?;
    initramfs.add_program("/bin/bulkhead", program)?;
    initramfs.add_program(
        BUSYBOX,
        &which::which("busybox").map_err(|_| LinuxError::Missing("busybox"))?,
    )?;
    initramfs.add_file("/on-lease", ON_LEASE.as_bytes())?;
    initramfs.add_modules(kernel, &MODULES)?;
    Ok(initramfs)
}

pub fn run() -> io::Result<()> {
    // Refuse to run outside the test bed's guest, where the disk load would overwrite a real disk.
    if std::process::id() != 1 || !Path::new(MODULE_DIR).is_dir() {
        return Err(io::Error::other(
            "this runs only as the first process of the test bed's guest",
        ));
    }
    prepare_machine()?;
    watch_power_button();
    if Path::new("/sys/class/net/eth0").exists() {
        shell(
            "ip link set lo up; ip link set eth0 up; udhcpc -f -T 1 -A 1 -O mtu -s /on-lease 2>/dev/null &",
        )?;
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, ECHO_PORT))?;
        thread::spawn(|| serve_echo(listener));
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, ECHO_PORT))?;
        thread::spawn(move || network::echo_datagrams(&socket));
    }
    let open =
        || File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open("/dev/vda");
    let disk = Path::new("/dev/vda").exists().then(open).transpose()?;
    let bytes = disk.as_ref().map_or(Ok(0), |mut disk| disk.seek(SeekFrom::End(0)))?;
    let share = MAX_BLOCKS.min(bytes as usize / BLOCK_BYTES) / THREADS;
    let mut log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    log.seek(SeekFrom::End(0))?;

    let (stop, latencies) = (AtomicBool::new(false), Latencies::default());
    let (tally, loads) = thread::scope(|scope| {
        let work = |disk, index: usize| {
            let mut load = DiskLoad::new(disk, index * share..(index + 1) * share);
            while !stop.load(Relaxed) {
                let began = Instant::now();
                load.step();
                latencies.note(began.elapsed());
            }
            load.verify_all();
            load.tally
        };
        let jobs = disk.iter().flat_map(|disk| (0..THREADS).map(move |index| (disk, index)));
        let workers: Vec<_> =
            jobs.map(|(disk, index)| scope.spawn(move || work(disk, index))).collect();
        println!("{READY}");
        let loads = serve_console(&latencies);
        stop.store(true, Relaxed);
        let tallies = workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or(Tally { errors: 1, ..Tally::default() }));
        (disk.as_ref().map(|_| tallies.sum()), loads)
    });
    let (network_load, file_load) = loads?;
    let (files, file_differences) = file_load.map(FileLoad::finish).unzip();
    let report = Report {
        tally,
        files,
        file_differences: file_differences.unwrap_or_default(),
        traffic: network_load.map(NetworkLoad::finish),
        serial: fs::read_to_string("/sys/block/vda/serial").unwrap_or_default(),
        kernel_log: device_messages(log),
    };
    println!("{REPORT} {}", serde_json::to_string(&report)?);
    // Never return, since the kernel panics when its first process ends.
    loop {
        thread::park();
    }
}

/// Runs the commands that arrive on the console, until an empty line. Returns the loads that they started.
fn serve_console(
    disk_latencies: &Latencies,
) -> io::Result<(Option<NetworkLoad>, Option<FileLoad>)> {
    let (mut network_load, mut file_load, ping_latencies) = (None, None, Latencies::default());
    for line in io::stdin().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        if let Some(words) = line.strip_prefix("talk ") {
            let (peer, interval) = words.split_once(' ').unwrap_or((words, "10ms"));
            let peer = peer.parse().map_err(io::Error::other)?;
            let interval = humantime::parse_duration(interval).map_err(io::Error::other)?;
            network_load = Some(NetworkLoad::start(peer, interval, ping_latencies.clone())?);
            println!("{TALKING}");
        } else if let Some(tag) = line.strip_prefix("churn ") {
            if fs::create_dir(SHARE).is_ok() {
                mount(tag, SHARE, "virtiofs", MountFlags::empty(), None)?;
            }
            file_load = Some(FileLoad::start(Path::new(SHARE))?);
            println!("{CHURNING}");
        } else if line == "lap" {
            let (disk_latency, ping_latency) = (disk_latencies.take(), ping_latencies.take());
            let traffic = network_load.as_ref().map(NetworkLoad::so_far);
            println!(
                "{LAP} {}",
                serde_json::to_string(&Lap { disk_latency, ping_latency, traffic })?
            );
        } else {
            println!("{EXITED} {}", shell(&line)?);
        }
    }
    Ok((network_load, file_load))
}

fn shell(script: &str) -> io::Result<i32> {
    let mut shell = Command::new(BUSYBOX);
    shell.args(["sh", "-c", script]).env("PATH", "/bin").stdin(Stdio::null());
    Ok(shell.status()?.code().unwrap_or(-1))
}

fn prepare_machine() -> io::Result<()> {
    mount_system()?;
    load_modules()?;
    Command::new(BUSYBOX).args(["--install", "-s", "/bin"]).status().map(drop)
}

/// Powers off when the power button is pressed. This guest has no keyboard, so any input event is the button.
fn watch_power_button() {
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

fn device_messages(mut log: File) -> Vec<String> {
    let mut record = [0; 8192];
    let messages = std::iter::from_fn(|| {
        log.read(&mut record).ok().map(|len| String::from_utf8_lossy(&record[..len]).into_owned())
    });
    messages
        .filter(|message| {
            ["vda", "virtio", "blk", "fuse", "I/O", "blocked for", "NETDEV WATCHDOG"]
                .iter()
                .any(|word| message.contains(word))
        })
        .collect()
}
