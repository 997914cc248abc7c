//! A real Linux guest verifies its disk while the microVM that serves the disk keeps dying.

pub mod guest;
mod load;
mod summary;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bulkhead_backends::control::{Client, ControlError, Fault, Recovery};
use bulkhead_vmms::Isolation;
use clap::{Args, value_parser};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::guest::Report;
pub use self::summary::percentile;
use crate::cli::values::millis;
use crate::linux::{Accelerator, Console, Kernel, LinuxError, qemu_command, vhost_user_disk};
use crate::local_backend::LocalBackend;

const DISK_BYTES: u64 = 64 << 20;
const GUEST_MEBIBYTES: u32 = 256;
const BOOT_PATIENCE: Duration = Duration::from_secs(120);
const PROGRESS_PATIENCE: Duration = Duration::from_secs(60);
const REQUESTS_BETWEEN_FAULTS: u64 = 300;
const FAULTS: [Fault; 6] =
    [Fault::Crash, Fault::Hang, Fault::Crash, Fault::DropRequest, Fault::Crash, Fault::KillTender];

#[derive(Args)]
pub struct Options {
    /// How many faults to inject
    #[arg(long, value_name = "COUNT", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    faults: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum DemoError {
    #[error("the guest noticed")]
    Noticed,
    #[error("the guest's I/O has stopped")]
    Stalled,
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Linux(#[from] LinuxError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn run(options: &Options) -> Result<(), DemoError> {
    // Caught, so that the guest, the backend and their files are cleaned up.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    let result = perform(options, &interrupted);
    if interrupted.load(Relaxed) { Err(DemoError::Interrupted) } else { result }
}

fn perform(options: &Options, interrupted: &AtomicBool) -> Result<(), DemoError> {
    let mut out = io::stdout();
    let kernel =
        Kernel::get(|package| _ = writeln!(out, "Downloading {package}, once, into the cache."))?;
    let (dir, program) =
        (tempfile::Builder::new().prefix("bulkhead-demo").tempdir()?, std::env::current_exe()?);
    let [socket, initramfs] = ["disk.sock", "initramfs"].map(|name| dir.path().join(name));
    guest::write_initramfs(&initramfs, &kernel, &program)?;

    let isolation = match bulkhead_vmms::check_kvm() {
        Ok(()) => Isolation::Microvm,
        Err(error) => {
            writeln!(
                out,
                "No usable /dev/kvm ({error}), so the demo falls back to --isolation process."
            )?;
            Isolation::Process
        }
    };
    let backend = start_backend(&program, dir.path(), &socket, isolation)?;
    let accelerator = Accelerator::best();
    writeln!(
        out,
        "Serving a disk under {isolation} isolation. Booting Linux under QEMU ({accelerator})."
    )?;
    let mut qemu =
        qemu_command(accelerator, &kernel, &initramfs, GUEST_MEBIBYTES, guest::KERNEL_ARGUMENTS);
    qemu.arg("-no-reboot").args(vhost_user_disk(&socket, 1));
    let mut console = Console::spawn(qemu)?;
    console.expect(guest::READY, BOOT_PATIENCE)?;

    writeln!(out, "The guest is writing and verifying checksummed blocks.\n")?;
    writeln!(
        out,
        "FAULT  INJECTED      NOTICED AS        GENERATION     DETECT    RESTORE  REPLAYED"
    )?;
    let mut recoveries = Vec::new();
    for (number, &fault) in (1..=options.faults).zip(FAULTS.iter().cycle()) {
        await_progress(&backend.control, REQUESTS_BETWEEN_FAULTS)?;
        if interrupted.load(Relaxed) {
            return Err(DemoError::Interrupted);
        }
        for recovery in backend.control.inject(fault)?.recoveries {
            let Recovery { cause, generation, requests_replayed, .. } = &recovery;
            let (detect, restore) =
                (millis(recovery.detect_micros), millis(recovery.restore_micros));
            writeln!(
                out,
                "{number:>5}  {fault:<12}  {cause:<16}  {generation:>10}  {detect:>9}  {restore:>9}  {requests_replayed:>8}"
            )?;
            recoveries.push(recovery);
        }
    }
    await_progress(&backend.control, REQUESTS_BETWEEN_FAULTS)?;
    let report = Report::collect(&mut console)?;
    summary::print(&recoveries, &report)?;
    if report.is_clean() { Ok(()) } else { Err(DemoError::Noticed) }
}

fn start_backend(
    program: &Path,
    dir: &Path,
    socket: &Path,
    isolation: Isolation,
) -> io::Result<LocalBackend> {
    let [image, control, log] =
        ["disk.img", "disk.sock.ctl", "backend.log"].map(|name| dir.join(name));
    File::create(&image)?.set_len(DISK_BYTES)?;
    let mut command = Command::new(program);
    command.args(["backend", "disk"]).arg(image).arg("--socket").arg(socket);
    command.args(["--isolation", &isolation.to_string()]).stderr(File::create(&log)?);
    LocalBackend::start(&mut command, &control).map_err(|error| {
        io::Error::other(format!(
            "{error}: {}",
            std::fs::read_to_string(log).unwrap_or_default().trim()
        ))
    })
}

/// Waits until the tenant has had so many more requests completed.
pub fn await_progress(control: &Client, requests: u64) -> Result<(), DemoError> {
    let (goal, deadline) =
        (control.status()?.requests_completed + requests, Instant::now() + PROGRESS_PATIENCE);
    while control.status()?.requests_completed < goal {
        if Instant::now() > deadline {
            return Err(DemoError::Stalled);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
