//! A volume is a file and a `bulkhead backend disk` that serves it.

mod admission;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_abi::disk::{SERIAL_BYTES, SERVICE};
use bulkhead_backends::config::{BackingFile, Format, Limits};
use bulkhead_backends::control::{DiskStatus, Request, Status};
use bulkhead_host::{describe, staging};
use bulkhead_proto::{Invalid, Key, Object, VolumeSpec, VolumeStatus, quantity};
use serde_json::json;

use super::backend::{Backend, HEARTBEAT, SOON, UNHEARD, control, unheard_tenders};
use super::engine::EngineSpec;
use super::{Admission, Controller, Usage, component, machine};
use crate::daemon::berth::unless_missing;
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::store::State;
use crate::daemon::{Daemon, disks, steps};

/// The size that the backend was last asked for, and why it refused if it did.
const GROWTH: &str = "growth.json";
const GROWING: &str = "Growing";
/// Each try holds requests for a moment.
const GROWTH_RETRY: Duration = Duration::from_secs(60);

pub const PORT: &str = "port";

pub struct Volumes;

impl Controller for Volumes {
    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        admission::check(admission)
    }

    /// A machine that is being deleted with it may still be attached.
    fn check_deletion(&self, daemon: &Daemon, key: &Key) -> Result<(), String> {
        let has_machine = daemon.store.read(|state| state.dependents(key).next().is_some());
        match control(daemon, key).ask(&Request::Ping) {
            Ok(backend) if backend.connected && !has_machine => {
                Err("a VMM is attached to it".into())
            }
            Err(_) if !has_machine && !unheard_tenders(&daemon.layout.berth(key)).is_empty() => {
                Err(UNHEARD.into())
            }
            _ => Ok(()),
        }
    }

    fn usage(&self, volume: &Object) -> Usage {
        Usage {
            volumes: 1,
            storage: quantity::bytes(&volume.spec::<VolumeSpec>().size),
            ..Usage::default()
        }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut volume = Volume::of(pass);
        if !volume.backend.is_running() {
            return volume.start();
        }
        let line = volume.backend.open_line(volume.pass);
        let Ok(backend) = volume.backend.control.ask(&Request::Ping) else {
            if let Some(wait) = volume.backend.grace(volume.pass) {
                return Ok(Some(wait));
            }
            if volume.pass.pacing.is_stopping() {
                return volume.backend.stop(volume.pass);
            }
            volume.report("Degraded", Err(("NoAnswer", UNHEARD.into())), None)?;
            return Ok(Some(HEARTBEAT));
        };
        volume.pass.pacing.seen_running();
        volume.stunted = backend.disk.as_ref().map_or(Ok(None), |disk| volume.follow_spec(disk))?;
        let is_growing = matches!(volume.stunted, Some((GROWING, _)));
        let is_busy = backend.connected || backend.disk.as_ref().is_some_and(|disk| disk.busy);
        if !volume.backend.was_started_with(&volume.fingerprint()) && !is_busy {
            return volume.backend.stop(volume.pass);
        }
        volume.give_port_to_machine()?;
        volume.backend.berth.trim_log()?;
        let vanished = || {
            (
                "FileMissing",
                "its file has been removed, and its data will go when the backend stops".into(),
            )
        };
        let ready = component::readiness(&backend)
            .and_then(|()| volume.file().exists().then_some(()).ok_or_else(vanished));
        volume.report(component::phase(&ready), ready, Some(&backend))?;
        if is_growing {
            return Ok(Some(HEARTBEAT / 10));
        }
        volume.backend.next_heartbeat(volume.pass, &backend, line)
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let mut volume = Volume::of(pass);
        // A VMM may have come since the deletion was accepted.
        let backend = volume.backend.control.ask(&Request::Ping).ok();
        let obstacle = match &backend {
            Some(backend) => backend.connected.then_some("it goes once its VMM has disconnected"),
            None => (!volume.pass.pacing.is_stopping()
                && !unheard_tenders(&volume.backend.berth).is_empty())
            .then_some(UNHEARD),
        };
        if let Some(obstacle) = obstacle {
            volume.report("Terminating", Err(("Attached", obstacle.into())), backend.as_ref())?;
            return Ok(Some(HEARTBEAT / 4));
        }
        if volume.backend.is_running() {
            return volume.backend.stop(volume.pass);
        }
        volume.spec.socket.iter().for_each(|socket| {
            bulkhead_backends::supervisor::remove_if_dead(Path::new(&socket.path))
        });
        volume.backend.berth.remove()?;
        if volume.spec.host_path.is_empty() {
            unless_missing(fs::remove_file(volume.file()))?;
            let _ = fs::remove_dir(volume.file().with_file_name(""));
        }
        Ok(None)
    }
}

/// Why this user cannot have the volume, if it cannot.
pub fn check_free(state: &State, volume: &Key, user: &Key) -> Result<(), String> {
    let is_set_aside =
        state.get(volume).is_some_and(|volume| volume.spec::<VolumeSpec>().socket.is_some());
    match state.dependents(volume).find(|other| *other != user) {
        Some(other) => Err(format!("{volume} is used by {other}")),
        None if is_set_aside => Err(format!("{volume} is set aside for a VMM of the operator's")),
        None => Ok(()),
    }
}

struct Volume<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: VolumeSpec,
    backend: Backend,
    /// Why it does not have its size.
    stunted: Option<Unmet>,
}

impl<'a, 'b> Volume<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let spec: VolumeSpec = pass.object.spec();
        Self {
            backend: Backend::of(
                pass,
                SERVICE,
                &spec.isolation,
                spec.recovery.clone(),
                spec.scheduling.clone(),
            )
            .starting_slowly(!spec.engine.is_empty() || disks::format_of(&spec) != Format::Raw),
            stunted: None,
            spec,
            pass,
        }
    }

    fn file(&self) -> PathBuf {
        if self.spec.host_path.is_empty() {
            self.pass.daemon.layout.volume_file(&self.pass.key)
        } else {
            self.spec.host_path.clone().into()
        }
    }

    fn socket(&self) -> PathBuf {
        self.spec
            .socket
            .as_ref()
            .map_or_else(|| self.backend.berth.path(PORT), |socket| socket.path.clone().into())
    }

    fn arguments(&self) -> Vec<String> {
        let spec = &self.spec;
        let mut flags = vec![
            format!("--socket={}", self.socket().display()),
            format!("--serial={:.SERIAL_BYTES$}", self.pass.key.name),
            format!("--cache={}", spec.cache),
            format!("--on-full={}", spec.on_full),
        ];
        flags.extend(
            [self.backend.flags(), EngineSpec::from(spec).flags(self.pass.daemon)].concat(),
        );
        flags.extend(spec.socket.iter().flat_map(|socket| {
            [format!("--socket-owner={}", socket.owner), format!("--socket-mode={}", socket.mode)]
        }));
        flags.extend(
            self.backing()
                .iter()
                .map(|file| format!("--backing={}:{}", file.format, file.path.display())),
        );
        flags.extend(spec.encryption.iter().map(|key| format!("--key-file={}", key.key_file)));
        // A file of ours has its format whatever its guest has written.
        let is_known =
            spec.host_path.is_empty() || !spec.format.is_empty() || spec.encryption.is_some();
        flags.extend(is_known.then(|| format!("--format={}", disks::format_of(spec))));
        flags.extend(spec.read_only.then(|| "--read-only".into()));
        [vec!["backend".into(), "disk".into(), self.file().display().to_string()], flags].concat()
    }

    fn backing(&self) -> Vec<BackingFile> {
        let (Pass { daemon, key, .. }, spec) = (&*self.pass, &self.spec);
        daemon.store.read(|state| {
            disks::backing(daemon, state, &key.namespace, spec.source.as_ref(), &spec.backing)
        })
    }

    fn limits(&self) -> Limits {
        let limits = self.spec.limits.clone().unwrap_or_default();
        Limits { requests: limits.iops.into(), bytes: quantity::bytes(&limits.bandwidth) }
    }

    /// An engine has its disk's size from its start.
    fn grows_live(&self) -> bool {
        self.spec.engine.is_empty() && !self.spec.read_only
    }

    /// What a change of the spec must not outlive.
    fn fingerprint(&self) -> Vec<u8> {
        let size = (!self.grows_live()).then(|| quantity::bytes(&self.spec.size));
        json!([self.arguments(), size]).to_string().into()
    }

    /// In what a running backend can change. Returns why it does not have its size yet.
    fn follow_spec(&self, disk: &DiskStatus) -> io::Result<Option<Unmet>> {
        let (Backend { control, berth, .. }, bytes) =
            (&self.backend, quantity::bytes(&self.spec.size));
        if disk.limits != self.limits() {
            let _ = control.ask(&Request::Limit(self.limits()));
        }
        if disk.bytes >= bytes || !self.grows_live() {
            return Ok(None);
        }
        let path = berth.path(GROWTH);
        let age = fs::metadata(&path)
            .and_then(|file| file.modified())
            .ok()
            .and_then(|at| at.elapsed().ok());
        let last = fs::read(&path).ok().filter(|_| age.is_some_and(|age| age < GROWTH_RETRY));
        match last.and_then(|last| serde_json::from_slice::<(u64, Option<String>)>(&last).ok()) {
            Some((asked, Some(refusal))) if asked == bytes => {
                return Ok(Some(("CannotGrow", refusal)));
            }
            Some((asked, None)) if asked == bytes => {}
            _ if disk.busy => {}
            _ => {
                let (control, note) = (control.clone(), move |refusal: Option<String>| {
                    json!([bytes, refusal]).to_string()
                });
                berth.write(GROWTH, note(None).as_bytes())?;
                // A large image takes long to check, and no worker may wait for that.
                std::thread::Builder::new().spawn(move || {
                    let refusal = control.ask(&Request::Resize(bytes)).err();
                    refusal.map(|refusal| fs::write(path, note(Some(describe(&refusal)))))
                })?;
            }
        }
        Ok(Some((GROWING, "it is growing".into())))
    }

    fn machine(&self) -> Option<std::sync::Arc<Object>> {
        self.pass.daemon.store.read(|state| {
            state
                .get(state.dependents(&self.pass.key).find(|user| user.kind.name == "Machine")?)
                .cloned()
        })
    }

    /// The port is open to the one VMM that may use it, and to no other.
    fn port_owner(&self) -> Option<u32> {
        let is_ours_to_give = self.spec.socket.is_none() && self.pass.daemon.host.is_root;
        is_ours_to_give.then(|| {
            self.machine().map_or(0, |machine| machine::account(self.pass.daemon, &machine).uid)
        })
    }

    fn give_port_to_machine(&self) -> io::Result<()> {
        let Some(uid) = self.port_owner() else { return Ok(()) };
        if self.socket().metadata()?.uid() == uid {
            Ok(())
        } else {
            std::os::unix::fs::chown(self.socket(), Some(uid), None)
        }
    }

    fn start(&mut self) -> Next {
        if let Some((wait, failure)) = self.backend.backoff(self.pass)? {
            self.report("Failed", Err(failure), None)?;
            return Ok(Some(wait));
        }
        let has_served = !self.pass.object.status::<VolumeStatus>().size.is_empty();
        let source = self
            .spec
            .source
            .as_ref()
            .map(|source| disks::source_key(&self.pass.key.namespace, source));
        let is_ready = |source: &Key| {
            self.pass.daemon.store.get(source).is_some_and(|base| base.has_condition("Ready"))
        };
        if let Some(source) = source.filter(|source| !has_served && !is_ready(source)) {
            self.report(
                "Pending",
                Err(("WaitingForSource", format!("{source} is not ready"))),
                None,
            )?;
            return Ok(Some(HEARTBEAT));
        }
        if let Some(Err(failure)) =
            self.spec.host_path.is_empty().then(|| self.provide_file(has_served)).transpose()?
        {
            self.report("Failed", Err(failure), None)?;
            return Ok(Some(HEARTBEAT));
        }
        // A VMM that is waiting to reconnect must never find the port closed to it.
        let owner = self.port_owner().map(|uid| format!("--socket-owner={uid}"));
        let Limits { requests, bytes } = self.limits();
        let mut changing =
            vec![format!("--iops-limit={requests}"), format!("--bandwidth-limit={bytes}")];
        // A volume that has served must start even if it cannot grow.
        let takes_size = !has_served
            && disks::format_of(&self.spec) != Format::Raw
            && self.spec.host_path.is_empty();
        changing.extend(
            owner.into_iter().chain(takes_size.then(|| format!("--size={}", self.spec.size))),
        );
        let (arguments, fingerprint) = ([self.arguments(), changing].concat(), self.fingerprint());
        if let Some(starting) = self.backend.start(self.pass, &arguments, &fingerprint)? {
            self.report("Pending", Err(starting), None)?;
        }
        Ok(Some(SOON))
    }

    /// Makes the file, or grows a raw one. An empty disk in place of one that has served would hide the loss.
    fn provide_file(&self, has_served: bool) -> io::Result<Result<(), Unmet>> {
        let (path, size) = (self.file(), quantity::bytes(&self.spec.size));
        match (path.try_exists()?, disks::format_of(&self.spec)) {
            (false, _) if has_served => {
                return Ok(Err((
                    "FileMissing",
                    format!("{} has vanished; restore it, or delete the volume", path.display()),
                )));
            }
            (_, Format::Raw) => {}
            (true, _) => return Ok(Ok(())),
            (false, _) => {
                let created = disks::create(&path, &self.spec, self.backing().first())
                    .map(|()| steps::done());
                return Ok(created.map_err(|error| ("CannotCreate", describe(&error))));
            }
        }
        let dir = path.with_file_name("");
        fs::create_dir_all(&dir)?;
        let file = File::options().create(true).append(true).open(&path)?;
        steps::done();
        if file.metadata()?.len() < size {
            file.set_len(size)?;
            file.sync_all()?;
            staging::sync_name(&path)?;
            steps::done();
        }
        Ok(Ok(()))
    }

    fn report(
        &mut self,
        phase: &str,
        ready: Result<(), Unmet>,
        backend: Option<&Status>,
    ) -> Result<(), ReconcileError> {
        let before: VolumeStatus = self.pass.object.status();
        let status = VolumeStatus {
            socket: self.socket().display().to_string(),
            size: backend
                .and_then(|backend| backend.disk.as_ref())
                .map_or(before.size, |disk| quantity::format(disk.bytes)),
            machine: self.machine().map(|machine| machine.meta().name.clone()).unwrap_or_default(),
            format: disks::format_of(&self.spec).to_string(),
            attached: backend.is_some_and(|backend| backend.connected),
            ..Default::default()
        };
        let [ready, (name, up_to_date)] =
            self.backend.report(self.pass, phase, ready, backend, &self.fingerprint());
        let conditions = [ready, (name, self.stunted.take().map_or(up_to_date, Err))];
        self.pass.report(&self.pass.common(phase, &conditions), &status)?;
        Ok(())
    }
}
