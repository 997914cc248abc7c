//! A volume is a file, and a `blk` backend that serves it.

mod admission;
mod file;
mod flatten;
pub mod restore;
pub mod rollback;
pub mod work_dir;

use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_abi::blk::{SERIAL_BYTES, SERVICE};
use bulkhead_backends::config::{
    BackendConfig, BackingFile, Cache, DiskConfig, Format, Limits, OnFull, ServiceConfig,
    SocketConfig,
};
use bulkhead_backends::control::{self, ControlError, DiskStatus, Request, Status};
use bulkhead_backends::{Content, Mark, Marks};
use bulkhead_host::describe;
use bulkhead_proto::{
    ConditionType, Invalid, Key, Kind, Object, Phase, VolumeLayout, VolumeSpec, VolumeStatus,
    quantity,
};
use bulkhead_repository::FetchStatus;
use prost::Message;

pub use self::admission::{check_restore, check_source_is_one};
use self::work_dir::WorkDir;
use super::backend::engine::EngineSpec;
use super::backend::handle::{self, BackendHandle, NO_ANSWER, find_tenders};
use super::backend::legacy;
use super::backend::reconciler::{self, BackendOwner, Blocked, Conditions, NextPass};
use super::backend::settings::{CommonSettings, ConfigError};
use super::controller::{Admission, Controller};
use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;
use crate::daemon::disks;
use crate::daemon::fetcher::Fetcher;
use crate::daemon::origin::{self, Ownership};
use crate::daemon::pass::{Next, Pass, ReconcileError};
use crate::daemon::run_dir::unless_missing;
use crate::daemon::store::StoreState;
use crate::daemon::timers::{HEARTBEAT, IDLE_HEARTBEAT};

const GROWING: &str = "Growing";
const CANNOT_GROW: &str = "CannotGrow";
/// The pause between attempts to grow, each of which holds requests for a moment.
const GROWTH_RETRY: Duration = Duration::from_secs(20);
/// How long a pass waits for a resize. After that it reports, and the backend goes on growing the volume.
const GROWTH_WAIT: Duration = Duration::from_secs(10);
/// The file in the run directory that records which chunks have changed since each backup.
const CHANGE_MAP: &str = "changes";
/// What a backup sets aside is counted in such steps, so that the status does not change with every chunk.
const HELD_STEP_BYTES: u64 = 16 << 20;
pub const PORT: &str = "port";

/// The controller of volumes.
pub struct Volumes;

impl Controller for Volumes {
    fn complete(
        &self,
        daemon: &Daemon,
        state: &StoreState,
        new: &mut Object,
        old: Option<&Object>,
    ) -> Result<(), Invalid> {
        admission::complete(daemon, state, new, old)
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut volume = VolumePass::of(pass)?;
        volume.is_probed = volume.is_probed || volume.keep_raw().is_ok();
        volume.fetch()?;
        if let Some(delay) = volume.roll_back()? {
            return Ok(Some(delay));
        }
        let next = reconciler::reconcile(&mut volume)?;
        volume.after_backend(next)
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        // A rollback notices the deletion, ends, and queues another pass.
        if pass.daemon.busy.is_busy(&pass.key) {
            return Ok(Some(HEARTBEAT));
        }
        let mut volume = VolumePass::of(pass)?;
        // A VMM that is still attached needs its chunks.
        let _ = volume.fetch();
        volume.end_start_that_waits();
        reconciler::finalize(&mut volume)
    }

    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        admission::check(admission)
    }

    /// Refuses the deletion while a VMM is attached. The check is skipped if a machine or a share uses the volume,
    /// since that user has to be deleted along with it.
    fn check_deletion(&self, daemon: &Daemon, key: &Key) -> Result<(), String> {
        let has_machine = daemon.store.read(|state| state.dependents(key).next().is_some());
        match handle::control(daemon, key).ask(&Request::Ping) {
            Ok(backend) if backend.connected && !has_machine => {
                Err("a VMM is attached to it".into())
            }
            Err(_) if !has_machine && !find_tenders(&daemon.layout.run_dir(key)).is_empty() => {
                Err(NO_ANSWER.into())
            }
            _ => Ok(()),
        }
    }
}

/// Fails if a machine or a share other than `user`, or the operator's own VMM, has the volume.
pub fn check_free(state: &StoreState, volume: &Key, user: &Key) -> Result<(), String> {
    let is_set_aside =
        state.get(volume).is_some_and(|volume| volume.spec::<VolumeSpec>().socket.is_some());
    match state.dependents(volume).find(|other| *other != user) {
        Some(other) => Err(format!("{volume} is used by {other}")),
        None if is_set_aside => Err(format!("{volume} is set aside for a VMM of the operator's")),
        None => Ok(()),
    }
}

/// One pass over a volume.
struct VolumePass<'a, 'b> {
    pass: &'a mut Pass<'b>,
    /// The spec, with the format and the source of the layout.
    spec: VolumeSpec,
    layout: Option<VolumeLayout>,
    settings: CommonSettings,
    backend: BackendHandle,
    work: WorkDir,
    fetcher: Fetcher,
    /// Only while chunks have yet to arrive from a backup.
    fetched: Option<FetchStatus>,
    /// Why those chunks never will.
    lost_restore: Option<Unmet>,
    /// Why a volume that is to be flattened is not flat yet.
    flattening: Option<Unmet>,
    /// Why the volume does not have the size of its spec yet.
    resize_pending: Option<Unmet>,
    /// Whether the host has lost writes to the volume. The file has a mark for that, but the status records it too, in
    /// case the state directory is copied or the backend could not set the mark.
    has_lost_writes: bool,
    /// The value of `status.probed`.
    is_probed: bool,
}

impl<'a, 'b> VolumePass<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> io::Result<Self> {
        let Pass { daemon, key, object, .. } = &*pass;
        rollback::move_into_place(daemon, key)?;
        let layout = origin::own_layout(object, &daemon.layout.volume_file(key))?;
        let spec = disks::with_layout(object.spec(), layout.clone());
        let before: VolumeStatus = object.status();
        let has_same_file =
            before.layout.unwrap_or_default().id == layout.clone().unwrap_or_default().id;
        let backend = BackendHandle::of(daemon, key);
        Ok(Self {
            settings: CommonSettings::new(
                key,
                SERVICE,
                &spec.isolation,
                &spec.recovery,
                &spec.scheduling,
            ),
            work: WorkDir::of(daemon, key),
            fetcher: Fetcher::of(&backend.run_dir),
            backend,
            fetched: None,
            lost_restore: None,
            flattening: None,
            resize_pending: None,
            has_lost_writes: before.writes_lost && has_same_file,
            is_probed: before.probed,
            spec,
            layout,
            pass,
        })
    }

    fn take_layout(&mut self, layout: VolumeLayout) {
        self.layout = Some(layout);
        self.spec = disks::with_layout(self.pass.object.spec(), self.layout.clone());
    }

    /// Records another layout for the same file.
    fn set_layout(&mut self, layout: VolumeLayout) -> io::Result<()> {
        let file = self.file();
        self.check_files().map_err(|(_, message)| io::Error::other(message))?;
        origin::set_layout(self.pass.daemon, &self.pass.object, &file, &layout, &file)?;
        self.take_layout(layout);
        Ok(())
    }

    /// Ends a pass of a volume that has a work directory, and returns when the next is due.
    fn after_backend(&mut self, next: Option<Duration>) -> Next {
        if !self.work.exists() || self.pass.object.unready_reason() == origin::FOREIGN {
            return Ok(next);
        }
        // A backend does not answer until the headers of its files have arrived.
        if self.pass.object.phase() == Some(Phase::Pending)
            && let Err(why) = self.check_fetching()
        {
            reconciler::report(self, Phase::Pending, Err(why), None)?;
        }
        let reported = self.pass.object.status::<VolumeStatus>().layout;
        if reported == self.layout {
            self.work.sweep(self.pass.daemon, &self.pass.object, reported.as_ref());
        }
        Ok(next.map(|next| next.min(HEARTBEAT / 5)))
    }

    fn file(&self) -> PathBuf {
        disks::file_of(self.pass.daemon, &self.pass.object)
    }

    /// Checks that the volume's files are still at their paths. A running backend has them open,
    /// but the next one would not find them.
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

    /// Marks the file, so that the next backend knows of the lost write.
    fn mark_loss(&self) -> io::Result<()> {
        let file = match std::fs::File::open(self.file()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let marks = Marks::of(&file, Some(&self.pass.daemon.layout.root))?;
        if marks.has(Mark::LostWrites) { Ok(()) } else { marks.set(Mark::LostWrites) }
    }

    /// Marks as raw a `hostPath` that an earlier release has served as raw. That release refused only qcow2, so the
    /// guest may have written any other format's header, such as that of its own LUKS.
    fn keep_raw(&self) -> io::Result<()> {
        if self.names_format() || !self.has_served() {
            return Ok(());
        }
        let file =
            std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.file())?;
        let marks = Marks::of(&file, Some(&self.pass.daemon.layout.root))?;
        if marks.has(Mark::Raw) || Content::of(&file)? == Content::Qcow2 {
            return Ok(());
        }
        marks.set(Mark::Raw)
    }

    fn watch_file(&self, backend: &Status) {
        let (Pass { daemon, object, .. }, Some(disk)) = (&*self.pass, &backend.disk) else {
            return;
        };
        // The backend no longer reports the loss, so it was acknowledged at the control socket. Drop the old fd.
        if !disk.flush_failed && self.has_lost_writes {
            daemon.error_check_fds.forget(object);
        }
        // If a backend of an earlier release serves the file as raw, it has not marked the file as raw. Set the mark on
        // its behalf.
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

    /// Whether the backend is told the format explicitly. That is always so for a file that Bulkhead made, so that
    /// nothing that the guest writes can change its format.
    fn names_format(&self) -> bool {
        self.spec.host_path.is_empty()
            || !self.spec.format.is_empty()
            || self.spec.encryption.is_some()
    }

    /// Whether writes must leave the daemon's headroom, because the file is on the state
    /// directory's filesystem.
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

    fn backing(&self) -> Vec<BackingFile> {
        if let Some(layout) = self.layout.as_ref().filter(|layout| layout.restore.is_some()) {
            return self.work.lower_files(layout);
        }
        let (Pass { daemon, key, .. }, spec) = (&*self.pass, &self.spec);
        daemon.store.read(|state| {
            disks::backing(daemon, state, &key.namespace, spec.source.as_ref(), &spec.backing)
        })
    }

    fn limits(&self) -> Limits {
        let limits = self.spec.limits.clone().unwrap_or_default();
        Limits { requests: limits.iops.into(), bytes: quantity::bytes(&limits.bandwidth) }
    }

    /// Whether the volume can grow while it is served. An engine reads its disk's size only as it
    /// starts.
    fn grows_live(&self) -> bool {
        self.spec.engine.is_empty() && !self.spec.read_only
    }

    /// Applies the limits and the size to a running backend. Returns why the volume does not have
    /// its size yet.
    fn apply_limits_and_size(&mut self, backend: &mut Status) -> Option<Unmet> {
        let &DiskStatus { limits, bytes, busy, .. } = backend.disk.as_ref()?;
        let control = &self.backend.control;
        let wanted = quantity::bytes(&self.spec.size);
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

    /// The user who should own the port: that of the machine's VMM, or root if there is no machine. None leaves the
    /// owner as it is.
    fn port_owner(&self) -> Option<u32> {
        let daemon = self.pass.daemon;
        let is_ours_to_give = self.spec.socket.is_none() && daemon.host.is_root;
        is_ours_to_give
            .then(|| self.machine().and_then(|machine| daemon.port_owner(&machine)).unwrap_or(0))
    }

    /// The configuration of the volume's socket. It names the owner from the start, so that a VMM that is waiting to
    /// reconnect is never refused.
    fn port(&self) -> Result<SocketConfig, Invalid> {
        let Some(socket) = &self.spec.socket else {
            return Ok(SocketConfig {
                uid: self.port_owner(),
                ..SocketConfig::private(self.socket())
            });
        };
        admission::socket_config(socket)
    }

    fn disk(&self) -> DiskConfig {
        let spec = &self.spec;
        let format = disks::format_of(spec);
        // Only the first start sets the size: a volume that has served must start even if it cannot grow.
        // A restored one cannot grow while it is being filled in, so it does that first.
        let is_new = !self.has_served() || self.fetched.is_some();
        let takes_size = is_new && format != Format::Raw && spec.host_path.is_empty();
        DiskConfig {
            backing: self.backing(),
            key_file: spec.encryption.as_ref().map(|key| key.key_file.clone().into()),
            bytes: takes_size.then(|| quantity::bytes(&spec.size)),
            // Accept a larger file: a volume that the store has lost may have grown beyond the size in its manifest.
            may_be_larger: takes_size,
            limits: self.limits(),
            read_only: spec.read_only,
            cache: if spec.cache == "direct" { Cache::Direct } else { Cache::Cached },
            on_full: if spec.on_full == "error" { OnFull::Error } else { OnFull::Hold },
            serial: format!("{:.SERIAL_BYTES$}", self.pass.key.name),
            keeps_headroom: self.keeps_headroom(),
            state_dir: Some(self.pass.daemon.layout.root.clone()),
            change_map: Some(self.backend.run_dir.path(CHANGE_MAP)),
            restore: self.restore_config(),
            is_flat: self.is_flat(),
            ..DiskConfig::new(self.file(), self.names_format().then_some(format))
        }
    }

    fn has_served(&self) -> bool {
        !self.pass.object.status::<VolumeStatus>().size.is_empty()
    }

    /// The size, if a change of it needs a restart.
    fn fixed_size(&self) -> Option<u64> {
        (!self.grows_live()).then(|| quantity::bytes(&self.spec.size))
    }

    fn give_port_to_machine(&self) -> io::Result<()> {
        let Some(uid) = self.port_owner() else { return Ok(()) };
        if self.socket().metadata()?.uid() == uid {
            Ok(())
        } else {
            std::os::unix::fs::chown(self.socket(), Some(uid), None)
        }
    }

    /// The value of `status.held`. It stays `before` while the file is not the volume's own, or is
    /// not at its path.
    fn held(
        &self,
        ready: &Result<(), Unmet>,
        size: &str,
        set_aside_bytes: u64,
        before: String,
    ) -> String {
        let is_away = matches!(ready, Err((origin::FOREIGN | origin::REPLACED | "FileMissing", _)))
            || !self.file().exists();
        if is_away || !self.spec.host_path.is_empty() {
            before
        } else {
            let size = if size.is_empty() { &self.spec.size } else { size };
            let size = quantity::bytes(size);
            let held = disks::held_by_volume(&self.file(), size);
            let layers = self
                .layout
                .iter()
                .flat_map(|layout| work_dir::restored_layers(layout).iter().skip(1));
            match set_aside_bytes.next_multiple_of(HELD_STEP_BYTES) + work_dir::stored_bytes(layers)
            {
                0 => held,
                more => quantity::format(quantity::bytes(&held).max(size) + more),
            }
        }
    }
}

impl<'d> BackendOwner<'d> for VolumePass<'_, 'd> {
    type Status = VolumeStatus;

    fn pass(&mut self) -> &mut Pass<'d> {
        self.pass
    }

    fn settings(&self) -> &CommonSettings {
        &self.settings
    }

    fn own_data(&self) -> Option<PathBuf> {
        self.spec.host_path.is_empty().then(|| self.file())
    }

    fn fixed_settings(&self) -> Vec<u8> {
        // A file that Bulkhead has made changes its layout only together with its backend.
        let is_named = self.names_format() && !self.spec.host_path.is_empty();
        let format = is_named.then(|| disks::format_of(&self.spec).to_string());
        VolumeSpec {
            size: self.fixed_size().map(quantity::format).unwrap_or_default(),
            format: format.unwrap_or_default(),
            source: None,
            limits: None,
            isolation: String::new(),
            recovery: None,
            scheduling: None,
            ..self.spec.clone()
        }
        .encode_to_vec()
    }

    fn legacy_fingerprint(&self) -> serde_json::Value {
        legacy::volume(self.pass, &self.settings, &self.disk(), &self.socket(), self.fixed_size())
    }

    fn check_start(&mut self) -> Result<Option<Blocked>, ReconcileError> {
        let daemon = self.pass.daemon;
        daemon.reserve.make_room();
        self.has_lost_writes |= daemon.error_check_fds.close(&self.pass.object);
        if self.has_lost_writes
            && let Err(error) = self.mark_loss()
        {
            let message =
                format!("the host has lost writes to it, and that cannot be recorded: {error}");
            return Ok(Some(Blocked::failed(("WritesLost", message))));
        }
        if let Some(why) = self.begin_restore()?.err().or(self.lost_restore.clone()) {
            return Ok(Some(Blocked::failed(why)));
        }
        if !self.has_served()
            && self.layout.is_none()
            && let Err(why) = disks::check_source(daemon, &self.pass.key, self.spec.source.as_ref())
        {
            return Ok(Some(Blocked { phase: Phase::Pending, why, retry: HEARTBEAT / 4 }));
        }
        let backing = self.backing();
        if self.spec.host_path.is_empty()
            && let Err(why) = file::provide(
                daemon,
                &self.pass.object,
                &self.spec,
                self.has_served() || self.layout.is_some(),
                backing.first(),
            )?
        {
            return Ok(Some(Blocked::failed(why)));
        }
        if backing.iter().any(|layer| origin::is_replaced(&layer.path)) {
            let message = "a file beneath it has been replaced".into();
            return Ok(Some(Blocked::failed((origin::REPLACED, message))));
        }
        Ok(None)
    }

    fn prepare_start(&mut self) -> Result<Option<Blocked>, ReconcileError> {
        // If a clone's first start failed, the clone may have been made with a wrong passphrase. Give it new keys, or
        // the corrected passphrase would not open it.
        if !self.has_served()
            && self.spec.host_path.is_empty()
            && self.layout.is_none()
            && self.spec.encryption.is_some()
            && self.pass.object.phase() == Some(Phase::Failed)
            && let Some(base) = self.backing().first()
            && let Err(error) = disks::rekey_if_blank(&self.file(), &self.spec, base)
        {
            return Ok(Some(Blocked::failed(("CannotCreate", describe(&error)))));
        }
        // Anyone may have written to the operator's file while no backend had it.
        if !self.spec.host_path.is_empty() {
            unless_missing(std::fs::remove_file(self.backend.run_dir.path(CHANGE_MAP)))?;
        }
        self.pass.daemon.error_check_fds.watch(&self.pass.object, &self.file());
        Ok(None)
    }

    fn config(&self) -> Result<BackendConfig, ConfigError> {
        let service = ServiceConfig::Disk(self.disk());
        let domain = EngineSpec::from(&self.spec).config(self.pass.daemon)?;
        Ok(BackendConfig {
            domain,
            ..self.settings.config(self.pass, service, Some(self.port()?))?
        })
    }

    fn starts_slowly(&self) -> bool {
        !self.spec.engine.is_empty() || disks::format_of(&self.spec) != Format::Raw
    }

    fn follow_spec(&mut self, status: &mut Status) {
        self.watch_file(status);
        self.resize_pending = self.apply_limits_and_size(status);
        if let Err(error) = self.flatten(status) {
            self.flattening = Some((flatten::FLATTEN_FAILED, describe(&error)));
        }
    }

    fn can_restart(&self, status: &Status) -> bool {
        let is_busy = status.connected || status.disk.as_ref().is_some_and(|disk| disk.busy);
        // If the file has been removed, the backend holds the last reference to the data, and must not stop.
        let has_last_copy =
            status.state == control::State::FileMissing || self.check_files().is_err();
        !is_busy && !has_last_copy
    }

    fn maintain(&mut self, _: &Status, _: Option<&str>) -> io::Result<Result<(), Unmet>> {
        self.give_port_to_machine()?;
        Ok(self.lost_restore.clone().map_or(self.check_files().and(self.check_fetching()), Err))
    }

    /// A volume whose backup is damaged stays ready, so that its machine can start and save what is left.
    fn phase(&self, ready: &Result<(), Unmet>) -> Phase {
        match ready {
            Ok(()) if self.damage().is_none() => Phase::Ready,
            Err(("Starting", _)) => Phase::Pending,
            _ => Phase::Degraded,
        }
    }

    fn status(&mut self, backend: Option<&Status>, conditions: &mut Conditions) -> VolumeStatus {
        if let Some(why) = &self.resize_pending {
            conditions.up_to_date = Err(why.clone());
        }
        let before: VolumeStatus = self.pass.object.status();
        let disk = backend.and_then(|backend| backend.disk.as_ref());
        let size = disk.map_or(before.size, |disk| quantity::format(disk.bytes));
        let writes_lost = disk.map_or(self.has_lost_writes, |disk| disk.flush_failed);
        self.pass.saves_status_first |= writes_lost && !before.writes_lost;
        let mut progress = String::new();
        for (condition, report) in [
            (ConditionType::Restored, self.restore_report(backend)),
            (ConditionType::Flattened, self.flatten_report(backend)),
        ] {
            if let Some((state, done)) = report {
                conditions.others.push((condition, state));
                progress += &done;
            }
        }
        VolumeStatus {
            layout: self.reported_layout(backend),
            progress,
            socket: self.socket().display().to_string(),
            machine: self.machine().map(|machine| machine.meta().name.clone()).unwrap_or_default(),
            format: disks::format_of(&self.spec).to_string(),
            attached: backend.is_some_and(|backend| backend.connected),
            writes_lost,
            probed: self.is_probed,
            held: self.held(
                &conditions.ready,
                &size,
                disk.map_or(0, |disk| disk.set_aside_bytes),
                before.held,
            ),
            size,
            ..Default::default()
        }
    }

    fn next_pass(&self, _: &Status) -> NextPass {
        match self.resize_pending {
            Some((GROWING, _)) => NextPass::After(HEARTBEAT / 10),
            _ => NextPass::OnNewsWithin(IDLE_HEARTBEAT),
        }
    }

    /// Delays the deletion while a VMM is attached. A VMM may have connected after the deletion was accepted.
    fn delay_deletion(&mut self) -> Next {
        let status = self.backend.control.ask(&Request::Ping).ok();
        let may_be_serving =
            || !self.pass.timers.is_stopping() && !find_tenders(&self.backend.run_dir).is_empty();
        let obstacle = match &status {
            Some(status) if status.connected => "it goes once its VMM has disconnected",
            None if may_be_serving() => NO_ANSWER,
            _ => return Ok(None),
        };
        reconciler::report(
            self,
            Phase::Terminating,
            Err(("Attached", obstacle.into())),
            status.as_ref(),
        )?;
        Ok(Some(HEARTBEAT / 4))
    }

    fn clean_up_host(&mut self) -> io::Result<()> {
        if !self.fetcher.kill() {
            return Err(io::Error::other("its fetcher does not die"));
        }
        if let Some(socket) = &self.spec.socket {
            bulkhead_backends::supervisor::remove_if_dead(Path::new(&socket.path));
        }
        Ok(())
    }

    fn remove_data(&mut self, ownership: Option<Ownership>) -> Next {
        let Pass { daemon, object, .. } = &*self.pass;
        match ownership {
            Some(Ownership::Foreign) => {}
            Some(Ownership::Own | Ownership::Replaced) => {
                daemon.error_check_fds.forget(object);
                file::remove(daemon, object)?;
            }
            // The operator's file stays, so whoever serves it next must learn of a lost write.
            None if daemon.error_check_fds.close(object) || self.has_lost_writes => {
                self.mark_loss()?
            }
            None => {}
        }
        Ok(None)
    }
}
