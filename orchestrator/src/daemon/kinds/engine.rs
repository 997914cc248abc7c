//! The part of a volume's or a share's spec that makes its component a Linux one.

use bulkhead_linux_abi::engine::Engine;
use bulkhead_proto::{Domain, Invalid, ShareSpec, VolumeSpec, quantity};
use bulkhead_vmms::machine::Vmm;

use super::backend;
use crate::daemon::Daemon;
use bulkhead_linux_images::usual_image;

pub struct EngineSpec<'a> {
    name: &'a str,
    vmm: &'a str,
    domain: Option<&'a Domain>,
    isolation: &'a str,
}

impl<'a> From<&'a VolumeSpec> for EngineSpec<'a> {
    fn from(spec: &'a VolumeSpec) -> Self {
        Self {
            name: &spec.engine,
            vmm: &spec.vmm,
            domain: spec.domain.as_ref(),
            isolation: &spec.isolation,
        }
    }
}

impl<'a> From<&'a ShareSpec> for EngineSpec<'a> {
    fn from(spec: &'a ShareSpec) -> Self {
        Self {
            name: &spec.engine,
            vmm: &spec.vmm,
            domain: spec.domain.as_ref(),
            isolation: &spec.isolation,
        }
    }
}

impl EngineSpec<'_> {
    fn engine(&self) -> Option<Engine> {
        self.name.parse().ok()
    }

    pub fn has_vm(&self) -> bool {
        self.engine().is_some() && self.isolation != "process"
    }

    pub fn check(&self, daemon: &Daemon) -> Result<(), Invalid> {
        let domain = self.domain.cloned().unwrap_or_default();
        let of_vm = [
            ("spec.vmm", self.vmm),
            ("spec.domain.image", &domain.image),
            ("spec.domain.memory", &domain.memory),
        ];
        if let Some((field, _)) =
            of_vm.iter().find(|(_, value)| !value.is_empty() && !self.has_vm())
        {
            return Err(Invalid::new(*field, "needs an engine that runs in a VM"));
        }
        if !quantity::bytes(&domain.memory).is_multiple_of(2 << 20) {
            return Err(Invalid::new("spec.domain.memory", "must be an even number of mebibytes"));
        }
        match self.engine() {
            None if self.domain.is_some() => Err(Invalid::new("spec.domain", "needs an engine")),
            None => backend::check_isolation(daemon, self.isolation),
            Some(_) if !self.has_vm() => Ok(()),
            Some(_) => {
                let vmm = self.vmm.parse().unwrap_or(Vmm::Qemu);
                bulkhead_vmms::domain::check(vmm, &daemon.host)
                    .map_err(|error| Invalid::new("spec.vmm", error.to_string()))
            }
        }
    }

    pub fn flags(&self, daemon: &Daemon) -> Vec<String> {
        let Some(engine) = self.engine() else { return Vec::new() };
        let Domain { mut image, memory, keep, deadline } = self.domain.cloned().unwrap_or_default();
        let mut snapshots = String::new();
        if self.has_vm() {
            snapshots = daemon.layout.root.join("snapshots").display().to_string();
            if image.is_empty() {
                image = usual_image(engine).unwrap_or_default().display().to_string();
            }
        }
        let values = [
            ("engine", self.name),
            ("vmm", self.vmm),
            ("domain-image", &image),
            ("domain-memory", &memory),
            ("snapshots", &snapshots),
            ("keep", &keep),
            ("deadline", &deadline),
        ];
        values
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(flag, value)| format!("--{flag}={value}"))
            .collect()
    }
}
