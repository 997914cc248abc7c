//! A share is a directory, and a `bulkhead backend fs` with a port for each machine that mounts it.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_abi::MAX_PORTS;
use bulkhead_abi::fs::SERVICE;
use bulkhead_backends::config::{Attachment, PortConfig, PortPolicy, SocketConfig};
use bulkhead_backends::control::Status;
use bulkhead_host::program;
use bulkhead_proto::{
    Invalid, Key, Kind, MachineSpec, Mounter, NamespaceSpec, Object, ShareSpec, ShareStatus,
    VolumeSpec, quoted,
};
use bulkhead_vmms::machine::{Mount, Vmm};

use super::backend::{Backend, HEARTBEAT, SOON, UNHEARD, check_scheduling};
use super::engine::EngineSpec;
use super::{Admission, Controller, Usage, check_file, component, machine, volume};
use crate::cli::{id_rules, values};
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::{Daemon, steps};

pub struct Shares;

impl Controller for Shares {
    fn admit(
        &self,
        Admission { daemon, state, key, new, old, by_tenant }: &Admission,
    ) -> Result<(), Invalid> {
        let spec: ShareSpec = new.spec();
        check_scheduling(spec.scheduling.as_ref())?;
        if old.is_some_and(|old| old.spec::<ShareSpec>().host_path != spec.host_path) {
            return Err(Invalid::new("spec.hostPath", "cannot change; make another share"));
        }
        if !spec.host_path.is_empty() {
            check_file("spec.hostPath", &spec.host_path, |kind| kind.is_dir(), "a directory")?;
            daemon.layout.check_outside(&spec.host_path)?;
        }
        let namespace = state.get(&Key::new(Kind::named("Namespace"), "", &key.namespace));
        let quota = namespace.and_then(|namespace| namespace.spec::<NamespaceSpec>().quota);
        if *by_tenant && old.is_none() && quota.is_some_and(|quota| !quota.storage.is_empty()) {
            return Err(Invalid::new(
                "kind",
                "a share has no size, so under a quota of storage only the operator can make one",
            ));
        }
        for (field, rules) in [
            ("spec.translateUids", &spec.translate_uids),
            ("spec.translateGids", &spec.translate_gids),
        ] {
            id_rules::parse(rules).map_err(|problem| Invalid::new(field, problem))?;
        }
        if old.is_some_and(|old| old.spec::<ShareSpec>().volume != spec.volume) {
            return Err(Invalid::new("spec.volume", "cannot change; make another share"));
        }
        let engine = EngineSpec::from(&spec);
        let problem = match volume_key(key, &spec) {
            None if engine.has_vm() => {
                Err("is required for an engine in a VM; a directory needs isolation: process"
                    .into())
            }
            None => Ok(()),
            Some(_) if !engine.has_vm() || !spec.host_path.is_empty() => {
                Err("needs engine: virtiofsd in a VM, and no hostPath".into())
            }
            Some(volume)
                if state
                    .get(&volume)
                    .is_some_and(|volume| volume.spec::<VolumeSpec>().read_only) =>
            {
                Err(format!("{volume} is read-only, and ext4 has to write its journal"))
            }
            Some(volume) => volume::check_free(state, &volume, key),
        };
        problem.map_err(|problem| Invalid::new("spec.volume", problem))?;
        if state.dependents(key).nth(max_machines(&spec)).is_some() {
            return Err(Invalid::new(
                "spec.engine",
                "serves one machine, and several mount this share",
            ));
        }
        engine.check(daemon)
    }

    fn usage(&self, _: &Object) -> Usage {
        Usage { shares: 1, ..Usage::default() }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut share = Share::of(pass);
        if share.backend.is_running() { share.watch() } else { share.start() }
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let share = Share::of(pass);
        if share.members.iter().any(|(member, _)| member.attached) && share.backend.is_attached() {
            return Ok(Some(HEARTBEAT / 4));
        }
        if share.backend.is_running() {
            return share.backend.stop(share.pass);
        }
        share.backend.berth.remove()?;
        if share.spec.host_path.is_empty() && share.spec.volume.is_empty() {
            let directory = share.directory();
            let path = directory.to_string_lossy();
            if !share.pass.daemon.host.is_root {
                let _ = program::run(
                    "find",
                    &[
                        &path, "-xdev", "-type", "d", "!", "-perm", "-700", "-exec", "chmod",
                        "u+rwx", "{}", ";",
                    ],
                    "",
                );
            }
            // A guest can nest directories deeper than the standard library's stack would go.
            program::run("rm", &["-rf", "--one-file-system", "--", &path], "")?;
            steps::done();
            let _ = fs::remove_dir(directory.with_file_name(""));
        }
        Ok(None)
    }
}

fn volume_key(share: &Key, spec: &ShareSpec) -> Option<Key> {
    (!spec.volume.is_empty())
        .then(|| Key::new(Kind::named("Volume"), &share.namespace, &spec.volume))
}

fn max_machines(spec: &ShareSpec) -> usize {
    if spec.engine.is_empty() { MAX_PORTS } else { 1 }
}

fn tag_of(mount: &bulkhead_proto::Mount) -> &str {
    if mount.tag.is_empty() { &mount.share } else { &mount.tag }
}

pub fn check_mounts(Admission { state, key, new, .. }: &Admission) -> Result<(), Invalid> {
    let spec: MachineSpec = new.spec();
    if !spec.mounts.is_empty() && !spec.vmm.parse().is_ok_and(Vmm::has_file_device) {
        return Err(Invalid::new("spec.mounts", format!("{} has no virtio-fs device", spec.vmm)));
    }
    for (index, mount) in spec.mounts.iter().enumerate() {
        let (share, earlier) =
            (Key::new(Kind::named("Share"), &key.namespace, &mount.share), &spec.mounts[..index]);
        let most = state.get(&share).map_or(MAX_PORTS, |share| max_machines(&share.spec()));
        let (field, problem) = match values::tag(tag_of(mount)) {
            _ if earlier.iter().any(|other| other.share == mount.share) => {
                ("share", format!("{share} is listed twice"))
            }
            _ if state.dependents(&share).nth(most).is_some() => (
                "share",
                format!(
                    "{share} can have at most {most} machine{}",
                    if most == 1 { "" } else { "s" }
                ),
            ),
            Err(problem) => ("tag", format!("{} {problem}", quoted(tag_of(mount)))),
            Ok(tag) if earlier.iter().any(|other| tag_of(other) == tag) => {
                ("tag", format!("{tag} is used twice"))
            }
            Ok(_) => continue,
        };
        return Err(Invalid::new(format!("spec.mounts[{index}].{field}"), problem));
    }
    Ok(())
}

/// A machine's device, once the share has opened a port to it.
pub fn device(
    daemon: &Daemon,
    machine: &Object,
    mount: &bulkhead_proto::Mount,
) -> Result<Mount, Unmet> {
    let (metadata, key) =
        (machine.meta(), Key::new(Kind::named("Share"), &machine.meta().namespace, &mount.share));
    let is_for_it = |member: &Mounter| {
        member.ready
            && !member.attached
            && (&member.machine, member.created_version)
                == (&metadata.name, metadata.created_version)
    };
    // While another machine holds up a change of the spec, this one gets the share as it is served.
    let is_ready = |share: Arc<Object>| {
        let members = share.status::<ShareStatus>().members;
        let is_settled =
            share.has_condition("UpToDate") || members.iter().any(|member| member.attached);
        share.has_condition("Ready") && is_settled && members.iter().any(is_for_it)
    };
    if !daemon.store.get(&key).is_some_and(is_ready) {
        return Err(("WaitingForShare", format!("{key} is not ready for it")));
    }
    Ok(Mount {
        tag: tag_of(mount).into(),
        socket: format!("{}/{}", daemon.layout.berth(&key).id, socket_name(daemon, machine)),
    })
}

/// It stays the same if the store is lost and the machine is declared again.
fn socket_name(daemon: &Daemon, machine: &Object) -> String {
    format!("{:.12}", daemon.layout.berth(&machine.key()).id)
}

struct Share<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: ShareSpec,
    /// Each with its machine.
    members: Vec<(Mounter, Arc<Object>)>,
    backend: Backend,
}

impl<'a, 'b> Share<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let spec: ShareSpec = pass.object.spec();
        // A machine that no longer lists it keeps its port until its guest has shut down.
        let attached: Vec<_> = pass
            .object
            .status::<ShareStatus>()
            .members
            .into_iter()
            .filter(|member| member.attached)
            .collect();
        let lingering = attached
            .iter()
            .map(|member| Key::new(Kind::named("Machine"), &pass.key.namespace, &member.machine));
        let member = |machine: &Arc<Object>| {
            let (name, created_version) =
                (machine.meta().name.clone(), machine.meta().created_version);
            let attached = attached.iter().any(|member| member.machine == name);
            (
                Mounter { machine: name, created_version, attached, ready: false },
                Arc::clone(machine),
            )
        };
        let members = pass.daemon.store.read(|state| {
            let keys: std::collections::BTreeSet<_> =
                state.dependents(&pass.key).cloned().chain(lingering).collect();
            keys.iter().filter_map(|key| state.get(key)).map(member).collect()
        });
        Self {
            members,
            backend: Backend::of(
                pass,
                SERVICE,
                &spec.isolation,
                spec.recovery.clone(),
                spec.scheduling.clone(),
            )
            .starting_slowly(!spec.engine.is_empty()),
            spec,
            pass,
        }
    }

    fn directory(&self) -> PathBuf {
        match self.spec.host_path.as_str() {
            "" => self.pass.daemon.layout.share_directory(&self.pass.key),
            named => named.into(),
        }
    }

    fn arguments(&self) -> Vec<String> {
        let spec = &self.spec;
        let mut arguments = vec![
            "backend".into(),
            "fs".into(),
            match volume_key(&self.pass.key, spec) {
                Some(key) => format!(
                    "--volume={}",
                    self.pass.daemon.layout.berth(&key).path(volume::PORT).display()
                ),
                None => format!("--shared-dir={}", self.directory().display()),
            },
            format!("--cache={}", spec.cache),
        ];
        arguments.extend(spec.translate_uids.iter().map(|rule| format!("--translate-uid={rule}")));
        arguments.extend(spec.translate_gids.iter().map(|rule| format!("--translate-gid={rule}")));
        let switches =
            [("--readonly", spec.read_only), ("--allow-privileged", spec.allow_privileged)];
        arguments.extend(switches.into_iter().filter(|&(_, on)| on).map(|(flag, _)| flag.into()));
        [arguments, self.backend.flags(), EngineSpec::from(spec).flags(self.pass.daemon)].concat()
    }

    fn fingerprint(&self) -> Vec<u8> {
        serde_json::json!(self.arguments()).to_string().into()
    }

    fn start(&mut self) -> Next {
        if let Some((wait, failure)) = self.backend.backoff(self.pass)? {
            self.report("Failed", Err(failure), None)?;
            return Ok(Some(wait));
        }
        // An empty one in the place of one that has served would hide the loss.
        if self.spec.host_path.is_empty()
            && self.spec.volume.is_empty()
            && self.pass.object.status::<ShareStatus>().directory.is_empty()
        {
            provide(&self.directory())?;
        }
        let (arguments, fingerprint) = (self.arguments(), self.fingerprint());
        if let Some(starting) = self.backend.start(self.pass, &arguments, &fingerprint)? {
            self.report("Pending", Err(starting), None)?;
        }
        Ok(Some(SOON))
    }

    fn watch(&mut self) -> Next {
        if self.pass.pacing.is_stopping() {
            return self.backend.stop(self.pass);
        }
        let line = self.backend.open_line(self.pass);
        let Some((status, refusal)) = self
            .backend
            .set_ports(self.members.iter().map(|(_, machine)| self.port(machine)).collect())
        else {
            if let Some(wait) = self.backend.grace(self.pass) {
                return Ok(Some(wait));
            }
            self.report("Degraded", Err(("NoAnswer", UNHEARD.into())), None)?;
            return Ok(Some(HEARTBEAT));
        };
        self.pass.pacing.seen_running();
        if !status.connected && !self.backend.was_started_with(&self.fingerprint()) {
            return self.backend.stop(self.pass);
        }
        self.backend.berth.trim_log()?;
        let ready = component::readiness(&status)
            .and(refusal.map_or(Ok(()), |reason| Err(("PortFailed", reason))));
        self.report(component::phase(&ready), ready, Some(&status))?;
        self.backend.next_heartbeat(self.pass, &status, line)
    }

    fn port(&self, machine: &Object) -> PortConfig {
        let daemon = self.pass.daemon;
        let uid = daemon.host.is_root.then(|| machine::account(daemon, machine).uid);
        let socket = SocketConfig::private(self.backend.berth.path(&socket_name(daemon, machine)));
        PortConfig {
            name: machine.meta().name.clone(),
            attachment: Attachment::Socket(SocketConfig { uid, ..socket }),
            policy: PortPolicy::default(),
        }
    }

    fn report(
        &mut self,
        phase: &str,
        ready: Result<(), Unmet>,
        backend: Option<&Status>,
    ) -> Result<(), ReconcileError> {
        let member = |(member, _): &(Mounter, _)| {
            let port = backend
                .map(|backend| backend.ports.iter().find(|port| port.name == member.machine));
            // A backend that does not answer may still be serving.
            let attached =
                port.map_or(member.attached, |port| port.is_some_and(|port| port.connected));
            Mounter { ready: port.flatten().is_some(), attached, ..member.clone() }
        };
        let status = ShareStatus {
            members: self.members.iter().map(member).collect(),
            machines: self.members.iter().map(|(member, _)| member.machine.clone()).collect(),
            directory: match backend.filter(|_| self.spec.volume.is_empty()) {
                Some(_) => self.directory().display().to_string(),
                None => self.pass.object.status::<ShareStatus>().directory,
            },
            ..Default::default()
        };
        let conditions = self.backend.report(self.pass, phase, ready, backend, &self.fingerprint());
        self.pass.report(&self.pass.common(phase, &conditions), &status)?;
        Ok(())
    }
}

/// Guests choose the owners and modes of what is in it, so the directories above keep the host's users out.
fn provide(directory: &Path) -> io::Result<()> {
    if !directory.try_exists()? {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        fs::set_permissions(directory, PermissionsExt::from_mode(0o755))?;
        directory.ancestors().take(4).try_for_each(|dir| fs::File::open(dir)?.sync_all())?;
        steps::done();
    }
    Ok(())
}
