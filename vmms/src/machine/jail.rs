//! The step between a runner and a VMM that brings no jailer of its own.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use bulkhead_host::confine::{Confinement, Reach};
use bulkhead_host::process::{self, Process};

use super::{JAIL_DIR, Launch, MachineError};

/// The arguments on which the program must call [`run_jail`] with those that follow `--`.
pub const JAIL_ARGS: [&str; 2] = ["internal", "jail"];

const SYSTEM: [&str; 8] =
    ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/proc", "/sys", "/dev/urandom", "/dev/random"];

pub(super) fn command(program: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("bulkhead").args(JAIL_ARGS).arg("--").arg(program);
    command
}

/// The VMM of the machine in this directory, and anything that it has started.
pub fn jailed_processes(dir: &Path) -> Vec<Process> {
    let Ok(launch) = Launch::read(dir) else { return Vec::new() };
    let jail = dir.canonicalize().unwrap_or(dir.into()).join(JAIL_DIR);
    process::find(|proc| match launch.account {
        Some(account) => fs::read_to_string(proc.join("status"))
            .is_ok_and(|status| status.contains(&format!("\nUid:\t{}\t", account.uid))),
        None => {
            fs::read_link(proc.join("cwd")).is_ok_and(|cwd| cwd.starts_with(&jail))
                && fs::read_to_string(proc.join("status"))
                    .is_ok_and(|status| status.contains("\nNoNewPrivs:\t1"))
        }
    })
}

/// Becomes the VMM, as the machine's user, able to write only to its own directory.
pub fn run_jail(program: &Path, arguments: &[OsString]) -> Result<Infallible, MachineError> {
    let launch = Launch::read(Path::new("."))?;
    // Opened first, since the machine's user may be unable to reach it by name.
    let binary = File::open(program)?;
    std::env::set_current_dir(JAIL_DIR)?;
    // A VMM that was built by hand keeps its firmware and libraries beside it.
    let beside = ["share", "lib"].map(|name| program.with_file_name("..").join(name));
    let readable: Vec<_> = SYSTEM
        .iter()
        .map(Path::new)
        .chain(beside.iter().map(AsRef::as_ref))
        .chain([program])
        .collect();
    let reach = Reach {
        readable: &readable,
        writable: &[".", "/dev/kvm", "/dev/null"].map(Path::new),
        group: launch.kvm_group,
    };
    Confinement { account: launch.account, landlock: true }.apply_leaving(&reach)?;
    Err(MachineError::Spawn(
        Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()))
            .arg0(program)
            .args(arguments)
            .exec(),
    ))
}
