//! Firecracker writes a guest's memory out when it is asked to, and maps it privately on a restore.

use std::path::Path;

use serde_json::json;

use super::api::{Api, write_for_vmm};
use super::{DomainDriver, DomainError, MEMORY, Run, State, WINDOW};
use crate::machine::firecracker::Firecracker;
use crate::machine::{INITRD, KERNEL, VMM_SOCKET};

const CONFIG: &str = "config.json";
const STATE: &str = "state";

impl DomainDriver for Firecracker {
    fn arguments(&self, run: &Run, dir: &Path) -> Result<Vec<String>, DomainError> {
        let config = json!({
            "boot-source": { "kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": run.kernel_arguments() },
            "machine-config": { "vcpu_count": 1, "mem_size_mib": run.hardware.mebibytes },
            "drives": [],
            "pmem": [{ "id": WINDOW, "path_on_host": WINDOW }],
        });
        write_for_vmm(&dir.join(CONFIG), config.to_string().as_bytes())?;
        let boot = run.snapshot.is_none().then_some(["--config-file", CONFIG]);
        let words = ["--level", "Error", "--enable-pci", "--api-sock", VMM_SOCKET]
            .into_iter()
            .chain(boot.into_iter().flatten());
        Ok(words.map(String::from).collect())
    }

    fn restore(&self, state: &State, _: &Run, api: &Api) -> Result<(), DomainError> {
        api.write(STATE, state.get(STATE).ok_or(DomainError::Damaged)?)?;
        let memory = json!({ "backend_type": "File", "backend_path": MEMORY });
        api.call(
            "PUT",
            "/snapshot/load",
            &json!({ "snapshot_path": STATE, "mem_backend": memory, "resume_vm": true }),
        )
    }

    fn save(&self, api: &Api) -> Result<State, DomainError> {
        const SAVED: &str = "saved";
        api.call("PATCH", "/vm", &json!({ "state": "Paused" }))?;
        api.call(
            "PUT",
            "/snapshot/create",
            &json!({ "snapshot_path": SAVED, "mem_file_path": MEMORY }),
        )?;
        Ok(State::from([(STATE.into(), api.read(SAVED)?)]))
    }
}
