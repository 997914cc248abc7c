//! A volume is a file and a `bulkhead backend disk` that serves it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use bulkhead_abi::disk::{SECTOR_BYTES, SERIAL_BYTES, SERVICE};
use bulkhead_backends::control::{Request, Status};
use bulkhead_proto::{Invalid, Key, Object, VolumeSpec, VolumeStatus, quantity};

use super::backend::{Backend, HEARTBEAT, SOON, UNHEARD, control, unheard_tenders};
use super::engine::EngineSpec;
use super::{Admission, Controller, Usage, check_file, component, machine};
use crate::cli::values;
use crate::daemon::berth::unless_missing;
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::store::State;
use crate::daemon::{Daemon, steps};

pub const PORT: &str = "port";

pub struct Volumes;

impl Controller for Volumes {
    fn admit(
        &self,
        Admission { daemon, state, key, new, old, .. }: &Admission,
    ) -> Result<(), Invalid> {
        let (spec, old) = (new.spec::<VolumeSpec>(), old.map(Object::spec::<VolumeSpec>));
        match (spec.size.is_empty(), spec.host_path.is_empty()) {
            (true, true) => {
                return Err(Invalid::new("spec.size", "is required, unless there is a hostPath"));
            }
            (false, false) => {
                return Err(Invalid::new(
                    "spec.size",
                    "cannot go with a hostPath, which has a size of its own",
                ));
            }
            (false, true) if !quantity::bytes(&spec.size).is_multiple_of(SECTOR_BYTES) => {
                return Err(Invalid::new(
                    "spec.size",
                    "must be a multiple of 512 bytes; use a unit such as Mi or Gi",
                ));
            }
            (false, true) => {}
            (true, false) => check_host_path(daemon, &spec.host_path)?,
        }
        if let Some(old) = old {
            if old.host_path != spec.host_path {
                return Err(Invalid::new("spec.hostPath", "cannot change; make another volume"));
            }
            if quantity::bytes(&spec.size) < quantity::bytes(&old.size) {
                return Err(Invalid::new("spec.size", format!("cannot shrink from {}", old.size)));
            }
        }
        if let Some(socket) = &spec.socket {
            values::owner(&socket.owner)
                .map_err(|problem| Invalid::new("spec.socket.owner", problem))?;
            values::mode(&socket.mode)
                .map_err(|problem| Invalid::new("spec.socket.mode", problem))?;
            if socket.path.len() > 107
                || !Path::new(&socket.path).parent().is_some_and(Path::is_dir)
            {
                return Err(Invalid::new(
                    "spec.socket.path",
                    "must have at most 107 bytes, and be in a directory that exists",
                ));
            }
            let has_it = |other: &Object| {
                other
                    .spec::<VolumeSpec>()
                    .socket
                    .is_some_and(|other| Path::new(&other.path) == Path::new(&socket.path))
            };
            if let Some((other, _)) = state
                .range(key.kind, None, None)
                .find(|(other, object)| other != key && has_it(object))
            {
                return Err(Invalid::new(
                    "spec.socket.path",
                    format!("is that of {other} in the namespace {}", other.namespace),
                ));
            }
            if let Some(user) = state.dependents(key).next() {
                return Err(Invalid::new(
                    "spec.socket",
                    format!("cannot be set while {user} uses the volume"),
                ));
            }
        }
        EngineSpec::from(&spec).check(daemon)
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
        if !volume.backend.was_started_with(&volume.fingerprint()) && !backend.connected {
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
        Ok(Some(HEARTBEAT))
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

fn check_host_path(daemon: &Daemon, path: &str) -> Result<(), Invalid> {
    check_file(
        "spec.hostPath",
        path,
        |kind| kind.is_file() || kind.is_block_device(),
        "a regular file or a block device",
    )?;
    daemon.layout.check_outside(path)
}

struct Volume<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: VolumeSpec,
    backend: Backend,
}

impl<'a, 'b> Volume<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let spec: VolumeSpec = pass.object.spec();
        Self {
            backend: Backend::of(pass, SERVICE, &spec.isolation, spec.recovery.clone())
                .with_engine(&spec.engine),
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
        // A file of ours is raw whatever its guest has written.
        let is_raw = spec.host_path.is_empty() || !spec.format.is_empty();
        let switches = [("--format=raw", is_raw), ("--read-only", spec.read_only)];
        flags.extend(switches.into_iter().filter(|&(_, on)| on).map(|(flag, _)| flag.into()));
        [vec!["backend".into(), "disk".into(), self.file().display().to_string()], flags].concat()
    }

    /// What a change of the spec must not outlive.
    fn fingerprint(&self) -> Vec<u8> {
        serde_json::json!([self.arguments(), quantity::bytes(&self.spec.size)]).to_string().into()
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
        if self.spec.host_path.is_empty() && !self.provide_file()? {
            self.report(
                "Failed",
                Err((
                    "FileMissing",
                    format!(
                        "{} has vanished; restore it, or delete the volume",
                        self.file().display()
                    ),
                )),
                None,
            )?;
            return Ok(Some(HEARTBEAT));
        }
        // A VMM that is waiting to reconnect must never find the port closed to it.
        let owner = self.port_owner().map(|uid| format!("--socket-owner={uid}"));
        let (arguments, fingerprint) =
            ([self.arguments(), Vec::from_iter(owner)].concat(), self.fingerprint());
        if let Some(starting) = self.backend.start(self.pass, &arguments, &fingerprint)? {
            self.report("Pending", Err(starting), None)?;
        }
        Ok(Some(SOON))
    }

    /// Makes or grows the file. Returns false if one that has served is gone: an empty disk in its
    /// place would hide the loss.
    fn provide_file(&self) -> io::Result<bool> {
        let (path, size) = (self.file(), quantity::bytes(&self.spec.size));
        if !path.try_exists()? && !self.pass.object.status::<VolumeStatus>().size.is_empty() {
            return Ok(false);
        }
        let dir = path.with_file_name("");
        fs::create_dir_all(&dir)?;
        let file = File::options().create(true).append(true).open(&path)?;
        steps::done();
        if file.metadata()?.len() < size {
            file.set_len(size)?;
            file.sync_all()?;
            dir.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all())?;
            steps::done();
        }
        Ok(true)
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
            attached: backend.is_some_and(|backend| backend.connected),
            ..Default::default()
        };
        let conditions =
            self.backend.report(self.pass, phase, ready, backend, &self.fingerprint())?;
        self.pass.report(&self.pass.common(phase, &conditions), &status)?;
        Ok(())
    }
}
