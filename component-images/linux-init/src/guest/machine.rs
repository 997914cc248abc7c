//! Setting up the domain's kernel.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::Fd;
use bulkhead_linux_abi::window::{Text, Window, Word};
use nix::kmod::{ModuleInitFlags, finit_module};
use rustix::mount::{MountFlags, mount};
use rustix::termios::{ControlModes, OptionalActions, tcgetattr, tcsetattr};
use rustix::time::{ClockId, clock_settime};

/// The directory of kernel modules. Their names sort in the order in which they must be loaded.
pub const MODULE_DIR: &str = "/modules";
/// The modules that a domain needs. `nd_pmem` is left out, since it would claim the window for a
/// block device.
pub const MODULES: [&str; 9] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_modern_dev",
    "virtio_pci_legacy_dev",
    "virtio_pci",
    "libnvdimm",
    "nd_virtio",
    "virtio_pmem",
    "nbd",
];
const MODULE_INIT_COMPRESSED_FILE: u32 = 4;
const REGION: &str = "/sys/bus/nd/devices/region0/resource";
const REGION_TIMEOUT: Duration = Duration::from_secs(30);

pub fn mount_system() -> io::Result<()> {
    for (kind, place) in
        [("devtmpfs", "/dev"), ("sysfs", "/sys"), ("proc", "/proc"), ("tmpfs", "/dev/shm")]
    {
        fs::create_dir_all(place)?;
        mount(kind, place, kind, MountFlags::empty(), None)?;
    }
    Ok(())
}

pub fn load_modules() -> io::Result<()> {
    let mut modules =
        fs::read_dir(MODULE_DIR)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        let flags =
            if module.extension() == Some("ko".as_ref()) { 0 } else { MODULE_INIT_COMPRESSED_FILE };
        let options =
            if module.to_string_lossy().contains("-nbd.") { c"nbds_max=1 max_part=0" } else { c"" };
        finit_module(File::open(&module)?, options, ModuleInitFlags::from_bits_retain(flags))?;
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Maps the window. It is a virtio-pmem device, the one kind of shared memory that all three VMMs
/// have.
pub fn find_window() -> io::Result<Window> {
    let deadline = clock::now() + REGION_TIMEOUT;
    let address = loop {
        match fs::read_to_string(REGION) {
            Err(_) if clock::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            found => break found?,
        }
    };
    let address = u64::from_str_radix(address.trim().trim_start_matches("0x"), 16)
        .map_err(io::Error::other)?;
    Window::map(&File::options().read(true).write(true).open("/dev/mem")?.into(), address)
}

pub fn open_serial() -> io::Result<Fd> {
    let line = File::options().read(true).write(true).open("/dev/ttyS0")?;
    let mut settings = tcgetattr(&line)?;
    settings.make_raw();
    settings.control_modes |= ControlModes::CLOCAL;
    // Use a high speed, since QEMU delays a lone byte by the time that four bytes take to send.
    settings.set_speed(115_200)?;
    tcsetattr(&line, OptionalActions::Now, &settings)?;
    let _ = fs::write("/sys/class/tty/ttyS0/rx_trig_bytes", "1");
    Ok(line.into())
}

/// Makes the next snapshot smaller: the kernel zeroes the pages that it frees, and a snapshot
/// leaves zeros out.
pub fn drop_caches() -> io::Result<()> {
    fs::write("/proc/sys/vm/drop_caches", "3")
}

pub fn set_clock(window: &Window) -> io::Result<()> {
    Ok(clock_settime(
        ClockId::Realtime,
        clock::timespec(Duration::from_nanos(window.get(Word::UnixNanos))),
    )?)
}

/// Reseeds the random generator and sets the clock. Every domain of one snapshot would otherwise
/// draw the same random numbers.
#[allow(unsafe_code)]
pub fn refresh_after_restore(window: &Window) -> io::Result<()> {
    nix::ioctl_none!(reseed, b'R', 0x07);
    fs::write("/dev/urandom", window.read(Text::Entropy))?;
    let random = File::open("/dev/urandom")?;
    // SAFETY: the call has no argument. It fails if the generator is not yet seeded, which does no
    // harm.
    let _ = unsafe { reseed(std::os::fd::AsRawFd::as_raw_fd(&random)) };
    set_clock(window)
}
