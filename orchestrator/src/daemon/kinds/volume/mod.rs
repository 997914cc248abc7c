//! A volume is a file and a `bulkhead backend disk` that serves it.

mod admission;
mod error_check_fds;
mod file;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_abi::blk::{SERIAL_BYTES, SERVICE};
use bulkhead_backends::config::{BackingFile, Format, Limits};
use bulkhead_backends::control::{self, ControlError, DiskStatus, Request, Status};
use bulkhead_backends::{Mark, Marks};
use bulkhead_host::describe;
use bulkhead_proto::{Invalid, Key, Kind, Object, Phase, VolumeSpec, VolumeStatus, quantity};
use serde_json::json;

pub use self::error_check_fds::ErrorCheckFds;
use super::backend::{self, BackendHandle, HEARTBEAT, NO_ANSWER, SOON, find_tenders};
use super::engine::EngineSpec;
use super::{Admission, Controller, QuotaUsage, component, machine};
use crate::daemon::origin::{self, Ownership};
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::store::StoreState;
use crate::daemon::{Daemon, disks};

const GROWING: &str = "Growing";
const CANNOT_GROW: &str = "CannotGrow";
/// Each try holds requests for a moment.
const GROWTH_RETRY: Duration = Duration::from_secs(20);
/// After this long a pass reports, and leaves the backend to go on growing.
const GROWTH_WAIT: Duration = Duration::from_secs(10);
pub const PORT: &str = "port";

pub struct Volumes;

impl Controller for Volumes {
    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        admission::check(admission)
    }

    /// A machine that is being deleted with it may still be attached.
    fn check_deletion(&self, daemon: &Daemon, key: &Key) -> Result<(), String> {
        let has_machine = daemon.store.read(|state| state.dependents(key).next().is_some());
        match backend::control(daemon, key).ask(&Request::Ping) {
            Ok(backend) if backend.connected && !has_machine => {
                Err("a VMM is attached to it".into())
            }
            Err(_) if !has_machine && !find_tenders(&daemon.layout.run_dir(key)).is_empty() => {
                Err(NO_ANSWER.into())
            }
            _ => Ok(()),
        }
    }

    fn usage(&self, volume: &Object) -> QuotaUsage {
        let (spec, status) = (volume.spec::<VolumeSpec>(), volume.status::<VolumeStatus>());
        // A growth may have taken place just as it was cancelled.
        let [wanted, size, held] =
            [&spec.size, &status.size, &status.held].map(|size| quantity::bytes(size));
        // What it holds beyond its size stays as it grows.
        let excess = held.saturating_sub(if size == 0 { wanted } else { size });
        let storage =
            if spec.host_path.is_empty() { wanted.max(size).saturating_add(excess) } else { 0 };
        QuotaUsage { volumes: 1, storage, ..QuotaUsage::default() }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut volume = VolumePass::of(pass);
        let is_running = volume.backend.is_running();
        if volume.spec.host_path.is_empty()
    && let Err(unmet @ (reason, _)) = origin::claim(volume.pass.daemon, &volume.pass.object, &volume.file())?
    // A running backend still has the original.
    && !(is_running && reason == origin::REPLACED)
        {
            volume.report(Phase::Failed, Err(unmet), None)?;
            return Ok(Some(HEARTBEAT));
        }
        if !is_running {
            return volume.start();
        }
        let line = volume.backend.open_watch(volume.pass);
        let Ok(mut backend) = volume.backend.control.ask(&Request::Ping) else {
            if let Some(wait) = volume.backend.grace(volume.pass) {
                return Ok(Some(wait));
            }
            if volume.pass.timers.is_stopping() {
                return volume.backend.stop(volume.pass);
            }
            volume.report(Phase::Degraded, Err(("NoAnswer", NO_ANSWER.into())), None)?;
            return Ok(Some(HEARTBEAT));
        };
        volume.pass.timers.seen_running();
        volume.watch_file(&backend);
        volume.resize_pending = volume.follow_spec(&mut backend);
        let is_growing = matches!(volume.resize_pending, Some((GROWING, _)));
        let is_busy = backend.connected || backend.disk.as_ref().is_some_and(|disk| disk.busy);
        // The data of a file that has been removed goes with its backend.
        let files = volume.check_files();
        let has_last_copy = backend.state == control::State::FileMissing || files.is_err();
        if !volume.backend.was_started_with(&volume.fingerprint()) && !is_busy && !has_last_copy {
            return volume.backend.stop(volume.pass);
        }
        volume.give_port_to_machine()?;
        volume.backend.run_dir.trim_log()?;
        let ready = component::readiness(&backend).and(files);
        volume.report(component::phase(&ready), ready, Some(&backend))?;
        if is_growing {
            return Ok(Some(HEARTBEAT / 10));
        }
        volume.backend.next_heartbeat(volume.pass, &backend, line)
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let mut volume = VolumePass::of(pass);
        let (daemon, is_ours) = (volume.pass.daemon, volume.spec.host_path.is_empty());
        // The file, and any backend that serves it, belong to a volume that the store has lost.
        if is_ours
            && origin::ownership(daemon, &volume.pass.object, &volume.file())? == Ownership::Foreign
        {
            return Ok(None);
        }
        // A VMM may have come since the deletion was accepted.
        let backend = volume.backend.control.ask(&Request::Ping).ok();
        let obstacle = match &backend {
            Some(backend) => backend.connected.then_some("it goes once its VMM has disconnected"),
            None => (!volume.pass.timers.is_stopping()
                && !find_tenders(&volume.backend.run_dir).is_empty())
            .then_some(NO_ANSWER),
        };
        if let Some(obstacle) = obstacle {
            volume.report(
                Phase::Terminating,
                Err(("Attached", obstacle.into())),
                backend.as_ref(),
            )?;
            return Ok(Some(HEARTBEAT / 4));
        }
        if volume.backend.is_running() {
            return volume.backend.stop(volume.pass);
        }
        volume.spec.socket.iter().for_each(|socket| {
            bulkhead_backends::supervisor::remove_if_dead(Path::new(&socket.path))
        });
        volume.backend.run_dir.remove()?;
        if is_ours {
            daemon.error_check_fds.forget(&volume.pass.object);
            file::remove(daemon, &volume.pass.object)?;
        } else if daemon.error_check_fds.close(&volume.pass.object) || volume.has_lost_writes {
            volume.mark_loss()?;
        }
        Ok(None)
    }
}

/// Why this user cannot have the volume, if it cannot.
pub fn check_free(state: &StoreState, volume: &Key, user: &Key) -> Result<(), String> {
    let is_set_aside =
        state.get(volume).is_some_and(|volume| volume.spec::<VolumeSpec>().socket.is_some());
    match state.dependents(volume).find(|other| *other != user) {
        Some(other) => Err(format!("{volume} is used by {other}")),
        None if is_set_aside => Err(format!("{volume} is set aside for a VMM of the operator's")),
        None => Ok(()),
    }
}

struct VolumePass<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: VolumeSpec,
    backend: BackendHandle,
    /// Why it does not have its size.
    resize_pending: Option<Unmet>,
    /// The status keeps it too, so it stays with a state directory that is copied, and with a backend
    /// that could mark nothing.
    has_lost_writes: bool,
}

impl<'a, 'b> VolumePass<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let spec: VolumeSpec = pass.object.spec();
        Self {
            backend: BackendHandle::of(
                pass,
                SERVICE,
                &spec.isolation,
                spec.recovery.clone(),
                spec.scheduling.clone(),
            )
            .starting_slowly(!spec.engine.is_empty() || disks::format_of(&spec) != Format::Raw),
            resize_pending: None,
            has_lost_writes: pass.object.status::<VolumeStatus>().writes_lost,
            spec,
            pass,
        }
    }

    fn file(&self) -> PathBuf {
        disks::file_of(self.pass.daemon, &self.pass.object)
    }

    /// What the next start would need, and a running backend has open already.
    fn check_files(&self) -> Result<(), Unmet> {
        let backing = self.backing().into_iter().map(|layer| ("a file beneath it", layer.path));
        let mut files = [("its file", self.file())].into_iter().chain(backing);
        match files.find(|(_, path)| !path.exists() || origin::is_replaced(path)) {
            Some((what, _)) => Err((
                "FileMissing",
                format!(
                    "{what} has been removed or replaced, and its data will go when the backend stops"
                ),
            )),
            None => Ok(()),
        }
    }

    /// Tells the next backend of a lost write.
    fn mark_loss(&self) -> io::Result<()> {
        let file = match std::fs::File::open(self.file()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let marks = Marks::of(&file, Some(&self.pass.daemon.layout.root))?;
        if marks.has(Mark::LostWrites) { Ok(()) } else { marks.set(Mark::LostWrites) }
    }

    fn watch_file(&self, backend: &Status) {
        let (Pass { daemon, object, .. }, Some(disk)) = (&*self.pass, &backend.disk) else {
            return;
        };
        // The loss was acknowledged at the control socket.
        if !disk.flush_failed && self.has_lost_writes {
            daemon.error_check_fds.forget(object);
        }
        // A backend of a release that made no marks has settled the format all the same.
        if let Some(file) = daemon.error_check_fds.watch(object, &self.file())
            && !self.names_format()
            && backend.state != control::State::FileMissing
            && disk.format == Some(Format::Raw)
            && !disk.read_only
            && let Ok(marks) = Marks::of(&file, Some(&daemon.layout.root))
            && !marks.has(Mark::Raw)
        {
            let _ = marks.set(Mark::Raw);
        }
    }

    /// A file of ours has its format whatever its guest has written.
    fn names_format(&self) -> bool {
        self.spec.host_path.is_empty()
            || !self.spec.format.is_empty()
            || self.spec.encryption.is_some()
    }

    /// Whether the file is on the filesystem that the daemon needs.
    fn keeps_headroom(&self) -> bool {
        let device = |path: &Path| path.metadata().ok().map(|file| file.dev());
        self.spec.host_path.is_empty()
            || self.file().is_file()
                && device(&self.file()) == device(&self.pass.daemon.layout.root)
    }

    fn socket(&self) -> PathBuf {
        self.spec
            .socket
            .as_ref()
            .map_or_else(|| self.backend.run_dir.path(PORT), |socket| socket.path.clone().into())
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
        flags.extend(self.names_format().then(|| format!("--format={}", disks::format_of(spec))));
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
    fn follow_spec(&mut self, backend: &mut Status) -> Option<Unmet> {
        let &DiskStatus { limits, bytes, busy, .. } = backend.disk.as_ref()?;
        let (control, wanted) = (&self.backend.control, quantity::bytes(&self.spec.size));
        if limits != self.limits() {
            let _ = control.ask(&Request::Limit(self.limits()));
        }
        if bytes >= wanted || !self.grows_live() {
            return None;
        }
        let growing = Some((GROWING, "it is growing".into()));
        let before: VolumeStatus = self.pass.object.status();
        let is_current = before.observed_generation == self.pass.object.meta().generation;
        let refusal =
            before.conditions.into_iter().find(|unmet| is_current && unmet.reason == CANNOT_GROW);
        match (self.pass.timers.is_check_due(GROWTH_RETRY), refusal) {
            (false, Some(refusal)) => return Some((CANNOT_GROW, refusal.message)),
            _ if busy => return growing,
            _ => {}
        }
        let deadline = Instant::now() + GROWTH_WAIT;
        match control.ask_while(&Request::Resize(wanted), &|| Instant::now() < deadline) {
            Ok(grown) => {
                *backend = grown;
                None
            }
            Err(ControlError::Refused(reason)) if reason != control::BUSY => {
                Some((CANNOT_GROW, reason))
            }
            Err(_) => growing,
        }
    }

    fn machine(&self) -> Option<std::sync::Arc<Object>> {
        self.pass.daemon.store.read(|state| {
            state
                .get(state.dependents(&self.pass.key).find(|user| user.kind == Kind::Machine)?)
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
        let daemon = self.pass.daemon;
        daemon.reserve.make_room();
        self.has_lost_writes |= daemon.error_check_fds.close(&self.pass.object);
        if let Some(Err(error)) = self.has_lost_writes.then(|| self.mark_loss()) {
            let message =
                format!("the host has lost writes to it, and that cannot be recorded: {error}");
            self.report(Phase::Failed, Err(("WritesLost", message)), None)?;
            return Ok(Some(HEARTBEAT));
        }

        let has_served = !self.pass.object.status::<VolumeStatus>().size.is_empty();
        if !has_served
            && let Err(waiting) =
                disks::check_source(daemon, &self.pass.key, self.spec.source.as_ref())
        {
            self.report(Phase::Pending, Err(waiting), None)?;
            return Ok(Some(HEARTBEAT / 4));
        }
        if self.spec.host_path.is_empty()
            && let Err(failure) =
                file::provide(daemon, &self.pass.object, has_served, self.backing().first())?
        {
            self.report(Phase::Failed, Err(failure), None)?;
            return Ok(Some(HEARTBEAT));
        }
        if self.backing().iter().any(|layer| origin::is_replaced(&layer.path)) {
            self.report(
                Phase::Failed,
                Err((origin::REPLACED, "a file beneath it has been replaced".into())),
                None,
            )?;
            return Ok(Some(HEARTBEAT));
        }
        if let Some((wait, failure)) = self.backend.backoff(self.pass)? {
            self.report(Phase::Failed, Err(failure), None)?;
            return Ok(Some(wait));
        }
        // A wrong passphrase may have gone into the file, which the right one would not open.
        if !has_served
            && self.spec.host_path.is_empty()
            && self.spec.encryption.is_some()
            && self.pass.object.phase() == Some(Phase::Failed)
            && let Some(base) = self.backing().first()
            && let Err(error) = disks::rekey_if_blank(&self.file(), &self.spec, base)
        {
            self.report(Phase::Failed, Err(("CannotCreate", describe(&error))), None)?;
            return Ok(Some(HEARTBEAT));
        }
        daemon.error_check_fds.watch(&self.pass.object, &self.file());
        // A VMM that is waiting to reconnect must never find the port closed to it.
        let owner = self.port_owner().map(|uid| format!("--socket-owner={uid}"));
        let Limits { requests, bytes } = self.limits();
        let mut changing =
            vec![format!("--iops-limit={requests}"), format!("--bandwidth-limit={bytes}")];
        changing.push(format!("--state-dir={}", daemon.layout.root.display()));
        changing.extend(self.keeps_headroom().then(|| "--keep-headroom".into()));
        // A volume that has served must start even if it cannot grow.
        let takes_size = !has_served
            && disks::format_of(&self.spec) != Format::Raw
            && self.spec.host_path.is_empty();
        changing.extend(
            owner.into_iter().chain(takes_size.then(|| format!("--size={}", self.spec.size))),
        );
        // A volume that the store has lost may have grown beyond its manifest.
        changing.extend(takes_size.then(|| "--or-larger".into()));
        let (arguments, fingerprint) = ([self.arguments(), changing].concat(), self.fingerprint());
        if let Some(starting) = self.backend.start(self.pass, &arguments, &fingerprint)? {
            self.report(Phase::Pending, Err(starting), None)?;
        }
        Ok(Some(SOON))
    }

    /// `before` stands while the file is not the volume's own, or cannot be found by its path.
    fn held(&self, ready: &Result<(), Unmet>, size: &str, before: String) -> String {
        let is_away = matches!(ready, Err((origin::FOREIGN | origin::REPLACED | "FileMissing", _)))
            || !self.file().exists();
        if is_away || !self.spec.host_path.is_empty() {
            before
        } else {
            let size = if size.is_empty() { &self.spec.size } else { size };
            disks::held_by_volume(&self.file(), quantity::bytes(size))
        }
    }

    fn report(
        &mut self,
        phase: Phase,
        ready: Result<(), Unmet>,
        backend: Option<&Status>,
    ) -> Result<(), ReconcileError> {
        let before: VolumeStatus = self.pass.object.status();
        let size = backend
            .and_then(|backend| backend.disk.as_ref())
            .map_or(before.size, |disk| quantity::format(disk.bytes));
        let status = VolumeStatus {
            socket: self.socket().display().to_string(),
            machine: self.machine().map(|machine| machine.meta().name.clone()).unwrap_or_default(),
            format: disks::format_of(&self.spec).to_string(),
            attached: backend.is_some_and(|backend| backend.connected),
            writes_lost: backend
                .and_then(|backend| backend.disk.as_ref())
                .map_or(self.has_lost_writes, |disk| disk.flush_failed),
            held: self.held(&ready, &size, before.held),
            size,
            ..Default::default()
        };
        let [ready, (name, up_to_date)] =
            self.backend.report(self.pass, phase, ready, backend, &self.fingerprint());
        let conditions = [ready, (name, self.resize_pending.take().map_or(up_to_date, Err))];
        self.pass.report(&self.pass.common(phase, &conditions), &status)?;
        Ok(())
    }
}
