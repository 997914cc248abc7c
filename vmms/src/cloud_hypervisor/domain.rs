//! A domain under Cloud Hypervisor.
//!
//! A template's memory is a shared mapping of a file, which Cloud Hypervisor leaves out of a snapshot. A restore maps
//! that file privately, so it copies no memory.

use std::path::Path;

use serde_json::Value;

use super::{CloudHypervisor, api};
use crate::driver::dir::VmmDir;
use crate::driver::error::DomainError;
use crate::driver::files::{INITRD, KERNEL, MEMORY, VMM_SOCKET, WINDOW};
use crate::driver::{DomainDriver, DomainSpec, SavedState};

const CONFIG: &str = "config.json";
const STATE: &str = "state.json";

impl DomainDriver for CloudHypervisor {
    fn arguments(&self, spec: &DomainSpec, _: &Path) -> Result<Vec<String>, DomainError> {
        let mut arguments =
            vec!["--seccomp=true".into(), format!("--api-socket=path={VMM_SOCKET}")];
        if !spec.is_restored {
            let file = if spec.has_memory_file() {
                format!(",file={MEMORY},shared=on")
            } else {
                String::new()
            };
            let boot = format!(
                "--serial tty --console off --cpus boot=1 --kernel {KERNEL} --initramfs {INITRD} --pmem file={WINDOW} \
                --memory size=0 --memory-zone id=ram,size={}M{file}",
                spec.mebibytes
            );
            arguments.extend(
                boot.split(' ')
                    .map(String::from)
                    .chain([format!("--cmdline={}", spec.kernel_arguments())]),
            );
        }
        Ok(arguments)
    }

    fn restore(
        &self,
        state: &SavedState,
        spec: &DomainSpec,
        dir: &VmmDir,
    ) -> Result<(), DomainError> {
        let [config, state] =
            [CONFIG, STATE].map(|name| state.get(name).ok_or(DomainError::Damaged));
        let mut config: Value = serde_json::from_slice(config?)?;
        *config.pointer_mut("/memory/zones/0/shared").ok_or(DomainError::Damaged)? =
            spec.is_template.into();
        dir.write(CONFIG, config.to_string().as_bytes())?;
        dir.write(STATE, state?)?;
        api::restore().send(dir)?;
        // A later snapshot would fail if these files were still there.
        for name in [CONFIG, STATE] {
            std::fs::remove_file(dir.path(name))?;
        }
        api::resume().send(dir)
    }

    fn save(&self, dir: &VmmDir) -> Result<SavedState, DomainError> {
        api::pause().send(dir)?;
        api::snapshot().send(dir)?;
        [CONFIG, STATE].into_iter().map(|name| Ok((name.into(), dir.read(name)?))).collect()
    }
}
