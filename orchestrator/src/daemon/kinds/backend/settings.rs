//! The settings that volumes, networks and shares have in common, and the `BackendConfig` that follows from them.

use std::io;
use std::path::Path;

use bulkhead_backend_main::defaults;
use bulkhead_backends::config::{
    Attachment, BackendConfig, Policy, PortConfig, ServiceConfig, SocketConfig,
};
use bulkhead_client::state_dir::CONTROL;
use bulkhead_host::sched::placement::{Placement, parse_processors};
use bulkhead_linux_images::LinuxError;
use bulkhead_proto::{
    ComponentSpec, Invalid, Key, Kind, Object, RecoveryPolicy, Scheduling, duration, rules,
};
use bulkhead_vmms::Isolation;
use prost::Message;
use sha2::{Digest, Sha256};

use super::handle;
use crate::daemon::pass::Pass;

/// The part of a spec that is the same for every service, with defaults filled in.
pub struct CommonSettings {
    pub component: ComponentSpec,
    pub scheduling: Scheduling,
}

impl CommonSettings {
    pub fn new(
        owner: &Key,
        service: &str,
        isolation: &str,
        recovery: &Option<RecoveryPolicy>,
        scheduling: &Option<Scheduling>,
    ) -> Self {
        let component = ComponentSpec {
            service: service.into(),
            isolation: if isolation.is_empty() { "microvm" } else { isolation }.into(),
            recovery: Some(recovery.clone().unwrap_or_default()),
        };
        // Admission fills in the schema's defaults for the recovery policy.
        let key = Key::new(Kind::Component, &owner.namespace, &owner.name);
        let mut completed = Object::new(&key, &component);
        let _ = rules::admit(&mut completed);
        Self { component: completed.spec(), scheduling: scheduling.clone().unwrap_or_default() }
    }

    /// A hash of all settings that only a restart of the backend can change. `own` is the encoding of those that are
    /// specific to the service.
    ///
    /// The hash is made from the spec and not from the `BackendConfig`, because a protobuf message encodes the same
    /// after a release has added a field to it.
    pub fn fingerprint(&self, run_dir: &Path, own: &[u8]) -> Vec<u8> {
        let digest = Sha256::new()
            .chain_update(run_dir.display().to_string().encode_length_delimited_to_vec())
            .chain_update(self.component.encode_length_delimited_to_vec())
            .chain_update(self.scheduling.encode_length_delimited_to_vec())
            .chain_update(own)
            .finalize();
        serde_json::json!({"settings": format!("{digest:x}")}).to_string().into()
    }

    /// The configuration of a backend with a sealed component. `port` is the socket that the backend starts with, if
    /// any.
    pub fn config(
        &self,
        pass: &Pass,
        service: ServiceConfig,
        port: Option<SocketConfig>,
    ) -> Result<BackendConfig, ConfigError> {
        let control = pass.daemon.layout.run_dir(&pass.key).path(CONTROL);
        let confinement = defaults::confinement(port.as_ref().map_or(&control, |port| &port.path))?;
        let port = port.map(|port| PortConfig::open(Attachment::Socket(port))).transpose()?;
        let is_process = self.component.isolation == "process";
        Ok(BackendConfig {
            name: Some(handle::name(&pass.key)),
            logging: defaults::logging(pass.daemon.log_format.is_json),
            service,
            ports: Vec::from_iter(port),
            control,
            component_image: None,
            domain: None,
            isolation: if is_process { Isolation::Process } else { Isolation::Microvm },
            confinement,
            placement: self.placement()?,
            policy: self.policy(),
        })
    }

    fn placement(&self) -> Result<Placement, Invalid> {
        let Scheduling { cgroup, cpus, .. } = &self.scheduling;
        let processors = if cpus.is_empty() { Ok(Vec::new()) } else { parse_processors(cpus) };
        Ok(Placement {
            cgroup: (!cgroup.is_empty()).then(|| cgroup.into()),
            processors: processors
                .map_err(|problem| Invalid::new("spec.scheduling.cpus", problem))?,
        })
    }

    fn policy(&self) -> Policy {
        let recovery = self.component.recovery.clone().unwrap_or_default();
        Policy {
            hang_budget: duration::parse(&recovery.hang_budget).unwrap_or(defaults::HANG_BUDGET),
            stuck_after: duration::parse(&recovery.stuck_after).unwrap_or(defaults::STUCK_AFTER),
            poll_limit: duration::parse(&self.scheduling.poll_limit)
                .unwrap_or(defaults::POLL_LIMIT),
            rejuvenation: defaults::rejuvenation(
                duration::parse(&recovery.rejuvenate_after).unwrap_or(defaults::REJUVENATE_AFTER),
                recovery.rejuvenate_requests,
                recovery.rejuvenate_heap_percent(),
            ),
            allow_chaos: recovery.allow_chaos,
            ..defaults::policy()
        }
    }
}

/// Why no configuration can be made from a spec that was once admitted. For example, a user that it names has been
/// removed since.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Spec(#[from] Invalid),
    #[error(transparent)]
    Image(#[from] LinuxError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty() -> CommonSettings {
        CommonSettings::new(&Key::new(Kind::Volume, "default", "data"), "blk", "", &None, &None)
    }

    #[test]
    fn the_schema_and_the_command_line_have_the_same_defaults() {
        assert_eq!(empty().policy(), defaults::policy());
    }

    /// If this fails, the next release would restart every idle backend of this one.
    #[test]
    fn the_fingerprint_of_an_unchanged_spec_stays_the_same() {
        let fingerprint = empty().fingerprint("/run".as_ref(), b"own");
        assert_eq!(
            String::from_utf8(fingerprint).unwrap(),
            r#"{"settings":"867157bd149cd4289786da4d958ced0d5e41188da5f2314bef3a1155e4d64a12"}"#
        );
    }
}
