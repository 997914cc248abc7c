//! Running a Linux machine under QEMU, Cloud Hypervisor or Firecracker.
//!
//! Each machine has a runner, a small process in the machine's directory that outlives the daemon.
//! It starts the VMM in a jail, keeps its console, and notes how it ended.

pub(crate) mod cloud_hypervisor;
mod console;
pub(crate) mod firecracker;
mod host;
mod interface;
pub(crate) mod jail;
pub(crate) mod qemu;
mod runner;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use bulkhead_host::sandbox::confine::Account;
use serde::{Deserialize, Serialize};

pub use self::console::open_terminal;
pub use self::host::{Accelerator, Host};
pub use self::interface::{Interface, switch_tap};
pub use self::jail::jailed_processes;
pub use self::runner::{Ending, RUNNER_ARGS, Runner, run_runner};
use crate::domain::DomainDriver;

// The files in a machine's directory.
pub const LAUNCH_FILE: &str = "launch.json";
pub const CONSOLE_SOCKET: &str = "console.sock";
/// The older output is in the file of this name plus `.1`.
pub const CONSOLE_LOG: &str = "console.log";
/// It belongs to the VMM's user, and is made anew for each start.
pub const JAIL_DIR: &str = "jail";

// The files in the VMM's home, which is in the jail.
pub(crate) const KERNEL: &str = "kernel";
pub(crate) const INITRD: &str = "initrd";
pub(crate) const FIRMWARE: &str = "firmware";
/// cloud-init's disk. The original is in the machine's directory.
pub const SEED: &str = "seed";
pub(crate) const VMM_SOCKET: &str = "vmm.sock";

/// Linux keeps a request shorter than its queue, and a share takes 256 pages in one.
const FILE_QUEUE_SIZE: u32 = 1024;

#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("cannot read {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("{0} is not on the daemon's PATH")]
    NoProgram(&'static str),
    #[error("cannot start the VMM")]
    Spawn(#[source] io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Vmm {
    Qemu,
    CloudHypervisor,
    Firecracker,
}

impl Vmm {
    pub(crate) fn driver(self) -> &'static dyn Driver {
        match self {
            Self::Qemu => &qemu::Qemu,
            Self::CloudHypervisor => &cloud_hypervisor::CloudHypervisor,
            Self::Firecracker => &firecracker::Firecracker,
        }
    }

    pub fn max_vcpus(self) -> u32 {
        self.driver().max_vcpus()
    }

    /// It has no vhost-user network device.
    pub fn uses_taps(self) -> bool {
        self == Self::Firecracker
    }

    pub fn has_file_device(self) -> bool {
        self != Self::Firecracker
    }

    /// How this VMM would run Linux on the host, or else why it cannot and how to get what it lacks.
    pub fn accelerator(self, host: &Host) -> Result<Accelerator, String> {
        let driver = self.driver();
        match driver.programs().iter().find(|program| find(program).is_err()) {
            Some(program) => Err(format!("{program} is not on PATH; {}", driver.how_to_install())),
            None => driver.accelerator(host),
        }
    }
}

/// All that differs between VMMs.
pub(crate) trait Driver: DomainDriver + Sync {
    fn programs(&self) -> &'static [&'static str];

    fn how_to_install(&self) -> &'static str;

    fn max_vcpus(&self) -> u32;

    fn accelerator(&self, host: &Host) -> Result<Accelerator, String>;

    /// The VMM's working directory, from the machine's.
    fn home(&self) -> Result<PathBuf, MachineError> {
        Ok(JAIL_DIR.into())
    }

    /// Starts the VMM, unprivileged and confined, with its serial port on standard I/O.
    fn command(&self, launch: &Launch, home: &Path) -> Result<Command, MachineError>;

    /// What to send to the VMM's socket so that the guest shuts down.
    fn power_button(&self) -> String;
}

pub(crate) fn find(program: &'static str) -> Result<PathBuf, MachineError> {
    which::which(program)
        .ok()
        .and_then(|path| path.canonicalize().ok())
        .ok_or(MachineError::NoProgram(program))
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    /// It has nothing that would end a VMM's option.
    pub tag: String,
    /// From the directory that holds the machine's.
    pub socket: String,
}

/// One start of a machine. Only `cmdline`, the tags and the numbers come from a tenant.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    /// Changes whenever the spec calls for another start.
    pub fingerprint: String,
    pub vmm: Vmm,
    pub accelerator: Accelerator,
    /// Without one, firmware boots the first disk.
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    /// In place of the VMM's own.
    pub firmware: Option<PathBuf>,
    #[serde(default)]
    pub has_seed: bool,
    pub cmdline: String,
    pub vcpus: u32,
    pub mebibytes: u64,
    /// Each disk's socket, from the directory that holds the machine's.
    pub disks: Vec<String>,
    #[serde(default)]
    pub interfaces: Vec<Interface>,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// Who the VMM runs as, when root starts it.
    pub account: Option<Account>,
    pub kvm_group: Option<u32>,
    pub stop_timeout: Duration,
}

impl Launch {
    pub fn read(dir: &Path) -> Result<Self, MachineError> {
        Ok(serde_json::from_slice(&std::fs::read(dir.join(LAUNCH_FILE))?)?)
    }

    /// `extra` is the VMM's own. The machine's come last, since what follows `--` goes to init.
    fn kernel_arguments(&self, extra: &str) -> String {
        format!("console=ttyS0 {extra} {}", self.cmdline)
    }

    fn disk_paths(&self) -> impl Iterator<Item = String> {
        self.disks.iter().map(|disk| from_jail(disk))
    }
}

/// A relative path needs no access to the directories above, which stay private.
fn from_jail(socket: &str) -> String {
    format!("../../{socket}")
}

pub(crate) fn http(method: &str, path: &str, body: &str) -> String {
    format!(
        "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}
