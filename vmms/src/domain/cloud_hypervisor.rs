//! Cloud Hypervisor leaves memory that is shared with a file out of a snapshot. Restored with that
//! memory private, it copies none of it.

use std::path::Path;

use serde_json::{Value, json};

use super::api::Api;
use super::{DomainDriver, DomainError, MEMORY, Run, State, WINDOW};
use crate::machine::cloud_hypervisor::CloudHypervisor;
use crate::machine::{INITRD, KERNEL, VMM_SOCKET};

const CONFIG: &str = "config.json";
const STATE: &str = "state.json";
/// The VMM's own directory, by a name that it can reach.
const HERE: &str = "file:///proc/self/cwd";

impl DomainDriver for CloudHypervisor {
    fn arguments(&self, run: &Run, _: &Path) -> Result<Vec<String>, DomainError> {
        let mut arguments =
            vec!["--seccomp=true".into(), format!("--api-socket=path={VMM_SOCKET}")];
        if run.snapshot.is_none() {
            let file = if run.has_memory_file() {
                format!(",file={MEMORY},shared=on")
            } else {
                String::new()
            };
            let boot = format!(
                "--serial tty --console off --cpus boot=1 --kernel {KERNEL} --initramfs {INITRD} --pmem file={WINDOW} \
                --memory size=0 --memory-zone id=ram,size={}M{file}",
                run.hardware.mebibytes
            );
            arguments.extend(
                boot.split(' ')
                    .map(String::from)
                    .chain([format!("--cmdline={}", run.kernel_arguments())]),
            );
        }
        Ok(arguments)
    }

    fn restore(&self, state: &State, run: &Run, api: &Api) -> Result<(), DomainError> {
        let [config, state] =
            [CONFIG, STATE].map(|name| state.get(name).ok_or(DomainError::Damaged));
        let mut config: Value = serde_json::from_slice(config?)?;
        *config.pointer_mut("/memory/zones/0/shared").ok_or(DomainError::Damaged)? =
            run.is_template.into();
        api.write(CONFIG, config.to_string().as_bytes())?;
        api.write(STATE, state?)?;
        api.call("PUT", "/api/v1/vm.restore", &json!({ "source_url": HERE }))?;
        // It would not save over them.
        [CONFIG, STATE].iter().try_for_each(|name| std::fs::remove_file(api.path(name)))?;
        api.call("PUT", "/api/v1/vm.resume", &Value::Null)
    }

    fn save(&self, api: &Api) -> Result<State, DomainError> {
        api.call("PUT", "/api/v1/vm.pause", &Value::Null)?;
        api.call("PUT", "/api/v1/vm.snapshot", &json!({ "destination_url": HERE }))?;
        [CONFIG, STATE].into_iter().map(|name| Ok((name.into(), api.read(name)?))).collect()
    }
}
