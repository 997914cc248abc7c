//! DPDK's `testpmd`, with no huge pages and no hardware.

use std::process::Command;

use crate::backend::Site;
use crate::qemu::Console;

pub const TESTPMD: &str = "dpdk-testpmd";

/// Starts `testpmd`. It forwards on one polling thread, which may use any processor.
pub fn testpmd(site: &Site, devices: &[String], options: &[&str]) -> Console {
    let last = std::thread::available_parallelism().unwrap().get() - 1;
    // Run it under `stdbuf`, since `testpmd` would buffer output that does not go to a terminal.
    let mut command = Command::new("stdbuf");
    command.args([
        "-oL",
        TESTPMD,
        "--no-huge",
        "-m",
        "256",
        "--no-pci",
        "--no-shconf",
        "--no-telemetry",
    ]);
    command.arg(format!("--lcores=(0,1)@(0-{last})")).env("RUNTIME_DIRECTORY", site.dir.path());
    command.args(devices.iter().map(|device| format!("--vdev={device}")));
    command.args(["--", "--total-num-mbufs=8192", "--no-mlockall"]).args(options);
    Console::spawn(command)
}
