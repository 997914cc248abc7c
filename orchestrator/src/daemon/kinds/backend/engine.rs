//! The part of a volume's or a share's spec that selects a Linux component.

use bulkhead_backend_main::defaults;
use bulkhead_backends::config::{DomainConfig, Keep, VmConfig};
use bulkhead_linux_abi::engine::Engine;
use bulkhead_linux_images::usual_image;
use bulkhead_proto::{Domain, Invalid, ShareSpec, VolumeSpec, duration, quantity};
use bulkhead_vmms::machine::Vmm;
use strum::VariantArray;

use super::admission::check_isolation;
use super::settings::ConfigError;
use crate::daemon::context::Daemon;

/// The engine's settings, borrowed from the spec of a volume or a share.
pub struct EngineSpec<'a> {
    pub name: &'a str,
    pub vmm: &'a str,
    pub domain: Option<&'a Domain>,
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
    pub fn engine(&self) -> Option<Engine> {
        self.name.parse().ok()
    }

    pub fn has_vm(&self) -> bool {
        self.engine().is_some() && self.isolation != "process"
    }

    /// The configuration of the backend's domain. None if the spec names no engine, and so has a sealed component.
    pub fn config(&self, daemon: &Daemon) -> Result<Option<DomainConfig>, ConfigError> {
        let Some(engine) = self.engine() else { return Ok(None) };
        let domain = self.domain.cloned().unwrap_or_default();
        let vm = if self.has_vm() {
            let image =
                if domain.image.is_empty() { usual_image(engine)? } else { domain.image.into() };
            let mebibytes = quantity::parse(&domain.memory).map(|bytes| bytes >> 20);
            Some(VmConfig {
                vmm: self.vmm.parse().unwrap_or(Vmm::Qemu),
                mebibytes: mebibytes.unwrap_or(engine.usual_mebibytes()),
                image: std::path::absolute(image)?,
                snapshots: daemon.layout.root.join("snapshots"),
            })
        } else {
            None
        };
        let keep = Keep::VARIANTS.iter().copied().find(|keep| keep.to_string() == domain.keep);
        Ok(Some(DomainConfig {
            engine: Some(engine),
            vm,
            keep: keep.unwrap_or(Keep::Spare),
            deadline: duration::parse(&domain.deadline).unwrap_or(defaults::DOMAIN_DEADLINE),
        }))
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
            None => check_isolation(daemon, self.isolation),
            Some(_) if !self.has_vm() => Ok(()),
            Some(_) => {
                let vmm = self.vmm.parse().unwrap_or(Vmm::Qemu);
                bulkhead_vmms::domain::check(vmm, &daemon.host)
                    .map_err(|error| Invalid::new("spec.vmm", error.to_string()))
            }
        }
    }
}
