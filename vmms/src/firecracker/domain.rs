//! A domain under Firecracker.
//!
//! Firecracker writes a guest's memory out when it is asked to, and maps it privately on a restore.

use std::path::Path;

use serde_json::json;

use super::{CONFIG, Firecracker, api};
use crate::driver::dir::{VmmDir, write_for_vmm};
use crate::driver::error::DomainError;
use crate::driver::files::{INITRD, KERNEL, VMM_SOCKET, WINDOW};
use crate::driver::{DomainDriver, DomainSpec, SavedState};

const STATE: &str = "state";

impl DomainDriver for Firecracker {
    fn arguments(&self, spec: &DomainSpec, dir: &Path) -> Result<Vec<String>, DomainError> {
        let config = json!({
            "boot-source": { "kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": spec.kernel_arguments() },
            "machine-config": { "vcpu_count": 1, "mem_size_mib": spec.mebibytes },
            "drives": [],
            "pmem": [{ "id": WINDOW, "path_on_host": WINDOW }],
        });
        write_for_vmm(&dir.join(CONFIG), config.to_string().as_bytes())?;
        let mut words = vec!["--level", "Error", "--enable-pci", "--api-sock", VMM_SOCKET];
        if !spec.is_restored {
            words.extend(["--config-file", CONFIG]);
        }
        Ok(words.into_iter().map(String::from).collect())
    }

    fn restore(&self, state: &SavedState, _: &DomainSpec, dir: &VmmDir) -> Result<(), DomainError> {
        dir.write(STATE, state.get(STATE).ok_or(DomainError::Damaged)?)?;
        api::restore(STATE).send(dir)
    }

    fn save(&self, dir: &VmmDir) -> Result<SavedState, DomainError> {
        const SAVED: &str = "saved";
        api::pause().send(dir)?;
        api::snapshot(SAVED).send(dir)?;
        Ok(SavedState::from([(STATE.into(), dir.read(SAVED)?)]))
    }
}
