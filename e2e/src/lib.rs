//! Helpers with which the end-to-end tests and the benchmarks drive a real `bulkhead` binary.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

pub mod backend;
pub mod client;
pub mod cluster;
pub mod compression;
pub mod daemon;
pub mod debian13;
pub mod dpdk;
pub mod engine;
pub mod filesystem;
pub mod frames;
pub mod fuse;
pub mod fuse_disk;
pub mod image;
pub mod load;
pub mod migration;
pub mod mount;
pub mod namespace;
pub mod nic;
pub mod peer;
pub mod qemu;
pub mod s3;
pub mod tenant;
pub mod throwaway_host;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The deadline for waits in tests. Only something that is broken comes near it.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `look` until it returns a value. Panics after [`TIMEOUT`], with `what` in the message.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {out}{error}");
    out
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .chain(["/usr/sbin".into()])
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

/// The random seed of the whole run. `BULKHEAD_SEED` repeats a run's choices, though not its
/// timing.
pub fn seed() -> u64 {
    static SEED: LazyLock<u64> = LazyLock::new(|| {
        std::env::var("BULKHEAD_SEED")
            .map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap())
    });
    *SEED
}
