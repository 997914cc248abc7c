//! What this host offers a VMM.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::error::MachineError;
use crate::sealed::check_kvm;

/// How a VMM executes its guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    /// QEMU's emulator.
    Tcg,
}

/// What this host offers a VMM.
#[derive(Debug, Clone)]
pub struct Host {
    pub is_root: bool,
    /// Whether KVM can run Linux in a VMM, with the group that such a VMM needs, if any.
    pub linux_kvm: Result<Option<u32>, String>,
}

impl Host {
    pub fn examine() -> Self {
        let is_root = rustix::process::geteuid().is_root();
        Self { is_root, linux_kvm: linux_kvm(is_root) }
    }

    pub(crate) fn require_kvm(&self) -> Result<Accelerator, String> {
        self.linux_kvm
            .clone()
            .map(|_| Accelerator::Kvm)
            .map_err(|reason| format!("it needs KVM, and {reason}"))
    }
}

fn linux_kvm(is_root: bool) -> Result<Option<u32>, String> {
    check_kvm().map_err(|error| format!("the KVM device is not usable ({error})"))?;
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if !cpu.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm")) {
        return Err("this host's KVM is the software kind, which cannot boot a stock kernel".into());
    }
    let device = std::fs::metadata("/dev/kvm").map_err(|error| error.to_string())?;
    match device.mode() {
        mode if !is_root || mode & 0o006 == 0o006 => Ok(None),
        mode if mode & 0o060 == 0o060 && device.gid() != 0 => Ok(Some(device.gid())),
        _ => Err("the KVM device is open to root alone; give it the group kvm and mode 660".into()),
    }
}

/// Looks a program up on `PATH`, and resolves its links.
pub fn find(program: &'static str) -> Result<PathBuf, MachineError> {
    which::which(program)
        .ok()
        .and_then(|path| path.canonicalize().ok())
        .ok_or(MachineError::NoProgram(program))
}
