//! A share is a directory, and a `bulkhead backend fs` with a port for each machine that mounts it.

mod admission;
pub mod quota;
mod removal;

use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bulkhead_abi::fs::SERVICE;
use bulkhead_backends::config::{Attachment, PortConfig, PortPolicy, SocketConfig};
use bulkhead_backends::control::Status;
use bulkhead_proto::{
    ConditionType, Invalid, Key, Kind, Mounter, Object, Phase, ShareSpec, ShareStatus, VolumeSpec,
    quantity,
};
use bulkhead_vmms::machine::Mount;

pub use self::admission::{check_mounts, check_not_deletable};
use super::backend::{BackendHandle, HEARTBEAT, NO_ANSWER, SOON};
use super::engine::EngineSpec;
use super::{Admission, Controller, QuotaUsage, component, machine, volume};
use crate::daemon::origin::{self, Ownership};
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::run_dir::unless_missing;
use crate::daemon::store::StoreState;
use crate::daemon::{Daemon, steps};

/// What a share holds is stored at most this often, since a guest changes it with every write.
const HELD_INTERVAL: Duration = Duration::from_secs(2);
/// The file in a share's run directory that says which directory its backend was found serving.
const SERVED: &str = "directory";

pub struct Shares;

impl Controller for Shares {
    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        admission::admit(admission)
    }

    fn usage(&self, share: &Object) -> QuotaUsage {
        QuotaUsage { shares: 1, storage: quota::counted_bytes(share), ..QuotaUsage::default() }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut share = SharePass::of(pass);
        let is_running = share.backend.is_running();
        if has_own_directory(&share.spec)
    && let Err(unmet @ (reason, _)) = origin::claim(share.pass.daemon, &share.pass.object, &share.directory())?
    // A running backend still has the original.
    && !(is_running && reason == origin::REPLACED)
        {
            share.report(Phase::Failed, Err(unmet), None)?;
            return Ok(Some(HEARTBEAT));
        }
        if is_running { share.watch() } else { share.start() }
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let share = SharePass::of(pass);
        let (daemon, directory) = (share.pass.daemon, share.directory());
        let ownership = match has_own_directory(&share.spec) {
            true => Some(origin::ownership(daemon, &share.pass.object, &directory)?),
            false => None,
        };
        let forget_quota = |key: &Key| quota::write_limits(daemon, &key.namespace, Some(key));
        if ownership == Some(Ownership::Foreign) {
            return Ok(forget_quota(&share.pass.key).map(|()| None)?);
        }
        if share.members.iter().any(|(member, _)| member.attached) && share.backend.is_attached() {
            return Ok(Some(HEARTBEAT / 4));
        }
        if share.backend.is_running() {
            return share.backend.stop(share.pass);
        }
        share.backend.run_dir.remove()?;
        match ownership {
            Some(Ownership::Own) => removal::remove_directory(share.pass),
            Some(_) => {
                origin::release(&share.pass.object, &directory)?;
                Ok(forget_quota(&share.pass.key).map(|()| None)?)
            }
            None => Ok(None),
        }
    }
}

/// Whether Bulkhead makes its directory, counts what is in it and deletes it.
fn has_own_directory(spec: &ShareSpec) -> bool {
    spec.host_path.is_empty() && spec.volume.is_empty()
}

/// The operator's own files and directories that volumes and shares name.
fn host_paths(state: &StoreState) -> Vec<(Key, PathBuf)> {
    let all = |kind| state.range(kind, None, None);
    let volumes =
        all(Kind::Volume).map(|(key, volume)| (key, volume.spec::<VolumeSpec>().host_path));
    let shares = all(Kind::Share).map(|(key, share)| (key, share.spec::<ShareSpec>().host_path));
    let named = volumes.chain(shares).filter(|(_, path)| !path.is_empty());
    named.map(|(key, path)| (key.clone(), path.into())).collect()
}

fn volume_key(share: &Key, spec: &ShareSpec) -> Option<Key> {
    (!spec.volume.is_empty()).then(|| Key::new(Kind::Volume, &share.namespace, &spec.volume))
}

fn tag_of(mount: &bulkhead_proto::Mount) -> &str {
    if mount.tag.is_empty() { &mount.share } else { &mount.tag }
}

/// A machine's device, once the share has opened a port to it.
pub fn device(
    daemon: &Daemon,
    machine: &Object,
    mount: &bulkhead_proto::Mount,
) -> Result<Mount, Unmet> {
    let (metadata, key) =
        (machine.meta(), Key::new(Kind::Share, &machine.meta().namespace, &mount.share));
    let is_for_it = |member: &Mounter| {
        member.ready
            && !member.attached
            && (&member.machine, member.created_version)
                == (&metadata.name, metadata.created_version)
    };
    // While another machine holds up a change of the spec, this one gets the share as it is served.
    let is_ready = |share: Arc<Object>| {
        let members = share.status::<ShareStatus>().members;
        let is_settled = share.has_condition(ConditionType::UpToDate)
            || members.iter().any(|member| member.attached);
        share.has_condition(ConditionType::Ready) && is_settled && members.iter().any(is_for_it)
    };
    if !daemon.store.get(&key).is_some_and(is_ready) {
        return Err(("WaitingForShare", format!("{key} is not ready for it")));
    }
    Ok(Mount {
        tag: tag_of(mount).into(),
        socket: format!("{}/{}", daemon.layout.run_dir(&key).id, socket_name(daemon, machine)),
    })
}

/// It stays the same if the store is lost and the machine is declared again.
fn socket_name(daemon: &Daemon, machine: &Object) -> String {
    format!("{:.12}", daemon.layout.run_dir(&machine.key()).id)
}

struct SharePass<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: ShareSpec,
    /// Each with its machine.
    members: Vec<(Mounter, Arc<Object>)>,
    backend: BackendHandle,
}

impl<'a, 'b> SharePass<'a, 'b> {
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
            .map(|member| Key::new(Kind::Machine, &pass.key.namespace, &member.machine));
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
            backend: BackendHandle::of(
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
                    self.pass.daemon.layout.run_dir(&key).path(volume::PORT).display()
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

    /// These are in no fingerprint, so that a backend which was started without them is left alone.
    fn limit_flags(&self) -> Vec<String> {
        let (daemon, key) = (self.pass.daemon, &self.pass.key);
        let mut flags = Vec::new();
        if self.spec.engine.is_empty() {
            flags.push(format!("--headroom={}", daemon.layout.root.display()));
        }
        if self.spec.engine.is_empty() && has_own_directory(&self.spec) {
            flags.push(format!("--quota-file={}", quota::file(daemon, &key.namespace).display()));
            flags.push(format!("--quota-id={}", quota::id(daemon, key)));
        }
        flags
    }

    /// A backend that counts nothing is out of date once there is a limit that it would not enforce.
    fn fingerprint(&self, running: Option<&Status>) -> Vec<u8> {
        let share = running.and_then(|status| status.share.as_ref());
        let is_unmetered = share.is_some_and(|share| share.held_bytes.is_none() && !share.counting);
        let is_limited = || {
            let has_quota =
                |state: &StoreState| quota::of_namespace(state, &self.pass.key.namespace).is_some();
            has_own_directory(&self.spec)
                && (!self.spec.size.is_empty() || self.pass.daemon.store.read(has_quota))
        };
        let lacking = if is_unmetered && is_limited() { self.limit_flags() } else { Vec::new() };
        serde_json::json!([self.arguments(), lacking].concat()).to_string().into()
    }

    /// Why the directory is not being served as it should, though the backend runs.
    fn check_directory(&self, status: &Status) -> Result<(), Unmet> {
        let share = status.share.as_ref();
        let has_moved = match share.and_then(|share| share.moved) {
            Some(has_moved) => has_moved,
            None => self.spec.volume.is_empty() && self.differs_from_first_served(),
        };
        if has_moved {
            return Err((
                "DirectoryMoved",
                "its directory has been removed, renamed or replaced".into(),
            ));
        }
        match share.is_some_and(|share| share.counting) {
            true => Err(("Starting", "its files are being counted".into())),
            false => Ok(()),
        }
    }

    /// For an engine or an earlier release, which do not look for their directory themselves.
    fn differs_from_first_served(&self) -> bool {
        let found = match self.directory().metadata() {
            Ok(found) => format!("{}:{}", found.dev(), found.ino()),
            Err(error) => return error.kind() == io::ErrorKind::NotFound,
        };
        match fs::read_to_string(self.backend.run_dir.path(SERVED)) {
            Ok(first) => first != found,
            Err(_) => {
                // On a full disk, a later pass records it.
                let _ = self.backend.run_dir.write(SERVED, found.as_bytes());
                false
            }
        }
    }

    fn start(&mut self) -> Next {
        if let Some((wait, failure)) = self.backend.backoff(self.pass)? {
            self.report(Phase::Failed, Err(failure), None)?;
            return Ok(Some(wait));
        }
        self.pass.daemon.reserve.make_room();
        // An empty one in the place of one that has served would hide the loss.
        if has_own_directory(&self.spec)
            && self.pass.object.status::<ShareStatus>().directory.is_empty()
        {
            provide(&self.directory())?;
        }
        if has_own_directory(&self.spec) {
            quota::write_limits(self.pass.daemon, &self.pass.key.namespace, None)?;
        }
        unless_missing(fs::remove_file(self.backend.run_dir.path(SERVED)))?;
        let arguments = [self.arguments(), self.limit_flags()].concat();
        let fingerprint = self.fingerprint(None);
        if let Some(starting) = self.backend.start(self.pass, &arguments, &fingerprint)? {
            self.report(Phase::Pending, Err(starting), None)?;
        }
        Ok(Some(SOON))
    }

    fn watch(&mut self) -> Next {
        if self.pass.timers.is_stopping() {
            return self.backend.stop(self.pass);
        }
        let line = self.backend.open_watch(self.pass);
        let Some((status, refusal)) = self
            .backend
            .set_ports(self.members.iter().map(|(_, machine)| self.port(machine)).collect())
        else {
            if let Some(wait) = self.backend.grace(self.pass) {
                return Ok(Some(wait));
            }
            self.report(Phase::Degraded, Err(("NoAnswer", NO_ANSWER.into())), None)?;
            return Ok(Some(HEARTBEAT));
        };
        self.pass.timers.seen_running();
        // A directory that has moved is found again only by the backend that has it open.
        let has_moved = matches!(self.check_directory(&status), Err(("DirectoryMoved", _)));
        if !status.connected
            && !has_moved
            && !self.backend.was_started_with(&self.fingerprint(Some(&status)))
        {
            return self.backend.stop(self.pass);
        }
        self.backend.run_dir.trim_log()?;
        let ready = component::readiness(&status)
            .and(self.check_directory(&status))
            .and(refusal.map_or(Ok(()), |reason| Err(("PortFailed", reason))));
        self.report(component::phase(&ready), ready, Some(&status))?;
        if status.share.as_ref().is_some_and(|share| share.counting) {
            let age = self.pass.timers.since_start();
            return Ok(Some(age.map_or(HEARTBEAT, |age| (age / 4).clamp(SOON, HEARTBEAT))));
        }
        let next = self.backend.next_heartbeat(self.pass, &status, line)?;
        let stored = self.pass.object.status::<ShareStatus>().held;
        let is_behind = held_by(&status).is_some_and(|held| held != stored);
        Ok(next.map(|next| if is_behind { next.min(HELD_INTERVAL) } else { next }))
    }

    fn port(&self, machine: &Object) -> PortConfig {
        let daemon = self.pass.daemon;
        let uid = daemon.host.is_root.then(|| machine::account(daemon, machine).uid);
        let socket =
            SocketConfig::private(self.backend.run_dir.path(&socket_name(daemon, machine)));
        PortConfig {
            name: machine.meta().name.clone(),
            attachment: Attachment::Socket(SocketConfig { uid, ..socket }),
            policy: PortPolicy::default(),
        }
    }

    fn report(
        &mut self,
        phase: Phase,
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
        let stored = self.pass.object.status::<ShareStatus>().held;
        let news = backend.and_then(held_by).filter(|held| *held != stored);
        let status = ShareStatus {
            held: news.filter(|_| self.pass.timers.is_check_due(HELD_INTERVAL)).unwrap_or(stored),
            members: self.members.iter().map(member).collect(),
            machines: self.members.iter().map(|(member, _)| member.machine.clone()).collect(),
            directory: match backend.filter(|_| self.spec.volume.is_empty()) {
                Some(_) => self.directory().display().to_string(),
                None => self.pass.object.status::<ShareStatus>().directory,
            },
            ..Default::default()
        };
        let conditions =
            self.backend.report(self.pass, phase, ready, backend, &self.fingerprint(backend));
        self.pass.report(&self.pass.common(phase, &conditions), &status)?;
        Ok(())
    }
}

fn held_by(backend: &Status) -> Option<String> {
    backend.share.as_ref()?.held_bytes.map(quantity::format)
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
