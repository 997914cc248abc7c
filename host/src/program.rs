//! Running the host's own programs, in a process that also reaps every child it has.

use std::io;
use std::process::Command;
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{WaitOptions, wait};

use crate::ipc::Fd;
use crate::memory;
use crate::process::Process;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Added to `PATH`, since a user's often lacks these directories.
const SYSTEM_PATH: &str = "/usr/sbin:/sbin";

/// Held for reading while a child's exit status is awaited, and for writing while reaping, which would take
/// that status away.
static AWAITING: RwLock<()> = RwLock::new(());

/// Reaps every child that has exited. Returns whether any child is left.
pub fn reap_children() -> bool {
    let _alone = AWAITING.write().unwrap_or_else(PoisonError::into_inner);
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            other => return other.is_ok(),
        }
    }
}

/// Runs the program with this standard input, and returns its output. If the program fails, the error has the first
/// line of the output.
pub fn run(program: &str, arguments: &[&str], input: &str) -> io::Result<String> {
    let _awaiting = AWAITING.read().unwrap_or_else(PoisonError::into_inner);
    let output = Fd::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let path = format!("{}:{SYSTEM_PATH}", std::env::var("PATH").unwrap_or(SYSTEM_PATH.into()));
    let mut child = (Command::new(program).args(arguments).env("PATH", path))
        .stdin(memory::immutable_file("input", input.as_bytes())?.try_clone()?)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .spawn()
        .map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))?;
    if !Process::open(child.id() as i32).is_ok_and(|process| process.ends_within(TIMEOUT)) {
        child.kill()?;
    }
    let status = child.wait()?;
    let printed = String::from_utf8_lossy(&memory::read_whole(&output)?).into_owned();
    if status.success() {
        return Ok(printed);
    }
    let error_message = printed.lines().next().map_or(status.to_string(), String::from);
    Err(io::Error::other(format!("{program}: {error_message}")))
}
