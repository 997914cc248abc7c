//! A volume is a file and a `bulkhead backend disk` that serves it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_abi::disk::{SECTOR_BYTES, SERIAL_BYTES, SERVICE};
use bulkhead_backends::control::{Client, Request, Status};
use bulkhead_backends::tender;
use bulkhead_host::process::{self, Process};
use bulkhead_proto::{
    ComponentSpec, Invalid, Key, Kind, Object, RecoveryPolicy, VolumeSpec, VolumeStatus, quantity,
    rules,
};

use super::{Admission, Controller, Usage, check_file, component, machine};
use crate::cli::values;
use crate::daemon::berth::{Berth, unless_missing};
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::{Daemon, steps};

pub const PORT: &str = "port";
const CONTROL: &str = "control";
/// The arguments that the running backend was started with.
const ARGUMENTS: &str = "arguments.json";

const HEARTBEAT: Duration = Duration::from_secs(1);
const SOON: Duration = Duration::from_millis(5);
const START_PATIENCE: Duration = Duration::from_secs(5);
const STOP_PATIENCE: Duration = Duration::from_secs(60);

const UNHEARD: &str =
    "its backend does not answer, and may still be serving a VMM; SIGTERM to its tender drains it";

pub struct Volumes;

/// For a backend that does not answer: its tenders, which can outlive their supervisors. One that
/// has no control socket has not begun to serve, or has finished.
fn unheard_tenders(berth: &Berth) -> Vec<Process> {
    let tender =
        format!("bulkhead\0{}\0{}\0", tender::ARGS.join("\0"), berth.path(CONTROL).display());
    // A keeper has its tender's command line.
    let is_tender = |proc: &Path| {
        [("comm", "bulkhead-tender\n"), ("cmdline", &tender)].iter().all(|(file, expected)| {
            fs::read_to_string(proc.join(file)).is_ok_and(|found| found == *expected)
        })
    };
    if berth.path(CONTROL).exists() { process::find(is_tender) } else { Vec::new() }
}

pub fn control(daemon: &Daemon, key: &Key) -> Client {
    Client::new(&daemon.layout.berth(key).path(CONTROL))
}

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
        if spec.isolation != "process" && !daemon.has_kvm {
            return Err(Invalid::new(
                "spec.isolation",
                "this host has no usable KVM; the operator can set it to process",
            ));
        }
        Ok(())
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
        if !volume.berth.is_occupied() && unheard_tenders(&volume.berth).is_empty() {
            return volume.start();
        }
        let Ok(backend) = volume.control.ask(&Request::Ping) else {
            let is_young = volume.pass.pacing.since_start().is_some_and(|age| age < START_PATIENCE);
            if is_young || volume.pass.pacing.is_stopping() {
                return if is_young { Ok(Some(SOON)) } else { volume.stop() };
            }
            volume.report("Degraded", Err(("NoAnswer", UNHEARD.into())), None)?;
            return Ok(Some(HEARTBEAT));
        };
        volume.pass.pacing.seen_running();
        if !volume.is_up_to_date() && !backend.connected {
            return volume.stop();
        }
        volume.give_port_to_machine()?;
        volume.berth.trim_log()?;
        let vanished = || {
            (
                "FileMissing",
                "its file has been removed, and its data will go when the backend stops".into(),
            )
        };
        let ready = component::readiness(&backend)
            .and_then(|()| volume.file().exists().then_some(()).ok_or_else(vanished));
        volume.report(if ready.is_ok() { "Ready" } else { "Degraded" }, ready, Some(&backend))?;
        Ok(Some(HEARTBEAT))
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let mut volume = Volume::of(pass);
        // A VMM may have come since the deletion was accepted.
        let backend = volume.control.ask(&Request::Ping).ok();
        let obstacle = match &backend {
            Some(backend) => backend.connected.then_some("it goes once its VMM has disconnected"),
            None => (!volume.pass.pacing.is_stopping()
                && !unheard_tenders(&volume.berth).is_empty())
            .then_some(UNHEARD),
        };
        if let Some(obstacle) = obstacle {
            volume.report("Terminating", Err(("Attached", obstacle.into())), backend.as_ref())?;
            return Ok(Some(HEARTBEAT / 4));
        }
        if volume.berth.is_occupied() || !unheard_tenders(&volume.berth).is_empty() {
            return volume.stop();
        }
        volume.spec.socket.iter().for_each(|socket| {
            bulkhead_backends::supervisor::remove_if_dead(Path::new(&socket.path))
        });
        volume.berth.remove()?;
        if volume.spec.host_path.is_empty() {
            unless_missing(fs::remove_file(volume.file()))?;
            let _ = fs::remove_dir(volume.file().with_file_name(""));
        }
        Ok(None)
    }
}

fn check_host_path(daemon: &Daemon, path: &str) -> Result<(), Invalid> {
    check_file(
        "spec.hostPath",
        path,
        |kind| kind.is_file() || kind.is_block_device(),
        "a regular file or a block device",
    )?;
    let volumes = daemon.layout.root.canonicalize().unwrap_or_default().join("volumes");
    if Path::new(path).canonicalize().is_ok_and(|path| path.starts_with(volumes)) {
        return Err(Invalid::new(
            "spec.hostPath",
            "is among the files that Bulkhead deletes with their volumes",
        ));
    }
    Ok(())
}

/// The policy in force, with its defaults.
fn policy(key: &Key, spec: &VolumeSpec) -> RecoveryPolicy {
    let recovery = Some(spec.recovery.clone().unwrap_or_default());
    let mut probe = Object::new(
        &Key::new(Kind::named("Component"), &key.namespace, &key.name),
        &ComponentSpec { recovery, ..Default::default() },
    );
    let _ = rules::admit(&mut probe);
    probe.spec::<ComponentSpec>().recovery.unwrap_or_default()
}

struct Volume<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: VolumeSpec,
    component: ComponentSpec,
    berth: Berth,
    control: Client,
}

impl<'a, 'b> Volume<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let spec: VolumeSpec = pass.object.spec();
        let isolation = if spec.isolation.is_empty() { "microvm" } else { &spec.isolation }.into();
        let component = ComponentSpec {
            service: SERVICE.into(),
            isolation,
            recovery: Some(policy(&pass.key, &spec)),
        };
        Self {
            spec,
            component,
            berth: pass.daemon.layout.berth(&pass.key),
            control: control(pass.daemon, &pass.key),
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
            .map_or_else(|| self.berth.path(PORT), |socket| socket.path.clone().into())
    }

    /// Each value is joined to its flag, so none can pass for another.
    fn arguments(&self) -> Vec<String> {
        let (spec, policy) = (&self.spec, self.component.recovery.clone().unwrap_or_default());
        let mut flags = vec![
            format!("--socket={}", self.socket().display()),
            format!("--control-socket={}", self.berth.path(CONTROL).display()),
            format!("--serial={:.SERIAL_BYTES$}", self.pass.key.name),
            format!("--cache={}", spec.cache),
            format!("--on-full={}", spec.on_full),
            format!("--isolation={}", self.component.isolation),
            format!("--hang-budget={}", policy.hang_budget),
            format!("--stuck-after={}", policy.stuck_after),
            format!("--rejuvenate-after={}", policy.rejuvenate_after),
            format!("--rejuvenate-requests={}", policy.rejuvenate_requests),
            format!("--rejuvenate-heap={}", policy.rejuvenate_heap_percent()),
        ];
        flags.extend(spec.socket.iter().flat_map(|socket| {
            [format!("--socket-owner={}", socket.owner), format!("--socket-mode={}", socket.mode)]
        }));
        // A file of ours is raw whatever its guest has written.
        let is_raw = spec.host_path.is_empty() || !spec.format.is_empty();
        let switches = [
            ("--format=raw", is_raw),
            ("--read-only", spec.read_only),
            ("--allow-chaos", policy.allow_chaos),
        ];
        flags.extend(switches.into_iter().filter(|&(_, on)| on).map(|(flag, _)| flag.into()));
        [vec!["backend".into(), "disk".into(), self.file().display().to_string()], flags].concat()
    }

    /// What a change of the spec must not outlive.
    fn fingerprint(&self) -> Vec<u8> {
        serde_json::json!([self.arguments(), quantity::bytes(&self.spec.size)]).to_string().into()
    }

    fn is_up_to_date(&self) -> bool {
        fs::read(self.berth.path(ARGUMENTS)).is_ok_and(|running| running == self.fingerprint())
    }

    fn machine(&self) -> Option<std::sync::Arc<Object>> {
        self.pass
            .daemon
            .store
            .read(|state| state.get(state.dependents(&self.pass.key).next()?).cloned())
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
        let generation = self.pass.object.meta().generation;
        let (wait, has_failed) =
            (self.pass.pacing.backoff(generation), self.pass.pacing.since_start().is_some());
        let was_ready = self.pass.object.has_condition("Ready") && !self.pass.pacing.is_stopping();
        // A backend that served until now is owed no backoff: its tenant is waiting.
        if has_failed && !was_ready && !wait.is_zero() {
            let reason = self.berth.last_log_line().unwrap_or("the backend exited".into());
            if self.pass.object.status::<VolumeStatus>().phase != "Failed" {
                self.pass.warn("Failed", &reason)?;
            }
            self.report("Failed", Err(("BackendFailed", reason)), None)?;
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
        self.berth.write(ARGUMENTS, &self.fingerprint())?;
        // A VMM that is waiting to reconnect must never find the port closed to it.
        let owner = self.port_owner().map(|uid| format!("--socket-owner={uid}"));
        self.pass.pacing.start(generation);
        self.berth.spawn(&[self.arguments(), Vec::from_iter(owner)].concat())?;
        if was_ready {
            self.pass.warn("BackendLost", "the backend was not running, and is started again")?;
        }
        if self.pass.object.status::<VolumeStatus>().phase != "Failed" {
            self.report("Pending", Err(("Starting", "the backend is starting".into())), None)?;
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

    fn stop(&mut self) -> Next {
        let waited = self.pass.pacing.stopping_for();
        if waited > STOP_PATIENCE {
            self.berth.kill_occupants();
            unheard_tenders(&self.berth).iter().for_each(Process::kill);
        } else if self.control.ask(&Request::Stop { force: false }).is_ok() {
            steps::done();
        }
        Ok(Some((waited / 2).clamp(SOON * 4, HEARTBEAT)))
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
            size: backend.map_or(before.size, |backend| quantity::format(backend.disk.bytes)),
            machine: self.machine().map(|machine| machine.meta().name.clone()).unwrap_or_default(),
            attached: backend.is_some_and(|backend| backend.connected),
            ..Default::default()
        };
        let is_current = backend.is_none() || self.is_up_to_date();
        let up_to_date = is_current
            .then_some(())
            .ok_or(("Attached", "the change takes effect once no VMM is attached".into()));
        match (&ready, before.phase == phase) {
            (Ok(()), false) => self.pass.note("Serving", "the backend is serving")?,
            (Err((reason, message)), false) if phase == "Degraded" => {
                self.pass.warn(reason, message)?
            }
            _ => {}
        }
        component::report(self.pass, &self.component, backend, || self.control.status().ok())?;
        self.pass.report(
            &self.pass.common(phase, &[("Ready", ready), ("UpToDate", up_to_date)]),
            &status,
        )?;
        Ok(())
    }
}
