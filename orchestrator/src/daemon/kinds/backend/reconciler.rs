//! The one reconciler of volumes, networks and shares.
//!
//! Each pass claims the object's data, and then either starts a backend or checks on the one that
//! runs. Adoption is no separate step, since a pass cannot tell which daemon started the backend.
//! A backend whose settings differ from the spec is stopped once that disturbs no tenant, and the
//! next pass starts its successor. [`BackendOwner`] has all that differs between the kinds.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bulkhead_backends::config::{BackendConfig, PortConfig};
use bulkhead_backends::control::{ControlError, Request, State, Status};
use bulkhead_client::state_dir::CONTROL;
use bulkhead_host::describe;
use bulkhead_proto::{ConditionType, Phase, Severity};
use prost::Message;

use super::handle::{BackendHandle, NO_ANSWER};
use super::settings::{CommonSettings, ConfigError};
use super::{component, legacy};
use crate::daemon::conditions::Unmet;
use crate::daemon::origin::{self, Ownership};
use crate::daemon::pass::{Next, Pass, ReconcileError};
use crate::daemon::timers::{HEARTBEAT, IDLE_HEARTBEAT, SOON};

/// The least time between two passes that a backend's news causes.
const NEWS_INTERVAL: Duration = Duration::from_millis(200);

/// How long a backend may be silent before that is reported. A backend that is being killed stops answering a moment
/// before its last process has gone.
const DEATH_GRACE: Duration = Duration::from_millis(500);

const START_TIMEOUT: Duration = Duration::from_secs(5);

/// The `reason` in the Ready condition of an object whose backend cannot start.
const FAILED: &str = "BackendFailed";

/// One pass over an object that a backend serves. The methods are in the order of a backend's life.
pub trait BackendOwner<'d> {
    /// The fields of the status that are the kind's own.
    type Status: Message;

    /// Whether the backend is asked to report news at once. If not, it is only polled.
    const IS_WATCHED: bool = true;

    fn pass(&mut self) -> &mut Pass<'d>;

    fn settings(&self) -> &CommonSettings;

    /// The file or directory that Bulkhead makes for the object, and deletes with it.
    fn own_data(&self) -> Option<PathBuf> {
        None
    }

    /// Encodes the kind's own settings that only a restart of the backend can change.
    fn fixed_settings(&self) -> Vec<u8>;

    /// The fingerprint that an earlier release would have recorded for the present spec. See [`legacy`].
    fn legacy_fingerprint(&self) -> serde_json::Value;

    /// Runs in each pass that finds no backend, even during the backoff after a failed start.
    fn check_start(&mut self) -> Result<Option<Blocked>, ReconcileError> {
        Ok(None)
    }

    /// Runs just before a backend is started.
    fn prepare_start(&mut self) -> Result<Option<Blocked>, ReconcileError> {
        Ok(None)
    }

    fn config(&self) -> Result<BackendConfig, ConfigError>;

    /// Whether the backend boots a domain or checks an image before it listens.
    fn starts_slowly(&self) -> bool {
        false
    }

    /// The ports that the backend should have now. None if its ports never change.
    fn ports(&mut self) -> Option<Vec<PortConfig>> {
        None
    }

    /// Applies what a running backend can change, and updates `status` to match.
    fn follow_spec(&mut self, _status: &mut Status) {}

    /// Whether the backend needs a restart though its fingerprint matches.
    fn is_outdated(&self, _status: &Status) -> bool {
        false
    }

    /// Whether a restart would disturb no tenant and lose no data.
    fn can_restart(&self, status: &Status) -> bool;

    /// Maintains what the backend needs on the host. The inner error is a problem there that keeps the object from
    /// being ready. `refusal` is why the backend could not open a port.
    fn maintain(&mut self, status: &Status, refusal: Option<&str>)
    -> io::Result<Result<(), Unmet>>;

    /// The phase of an object whose backend answers.
    fn phase(&self, ready: &Result<(), Unmet>) -> Phase {
        match ready {
            Ok(()) => Phase::Ready,
            Err(("Starting", _)) => Phase::Pending,
            Err(_) => Phase::Degraded,
        }
    }

    /// Builds the status, and may amend the conditions. `backend` is none if it did not answer.
    fn status(&mut self, backend: Option<&Status>, conditions: &mut Conditions) -> Self::Status;

    /// When the next pass is due, after one in which the backend answered.
    fn next_pass(&self, status: &Status) -> NextPass;

    /// For a deletion that has to wait for a tenant: when to try again.
    fn delay_deletion(&mut self) -> Next {
        Ok(None)
    }

    /// Removes what the stopped backend has left outside its run directory. Runs before the run directory is removed.
    fn clean_up_host(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// The last step of a deletion. `ownership` is that of [`Self::own_data`], if there is any.
    fn remove_data(&mut self, _ownership: Option<Ownership>) -> Next {
        Ok(None)
    }
}

/// Why no backend can be started now, and when to try again.
pub struct Blocked {
    pub phase: Phase,
    pub why: Unmet,
    pub retry: Duration,
}

impl Blocked {
    pub fn failed(why: Unmet) -> Self {
        Self { phase: Phase::Failed, why, retry: HEARTBEAT }
    }
}

/// The conditions of an object that a backend serves.
pub struct Conditions {
    pub ready: Result<(), Unmet>,
    pub up_to_date: Result<(), Unmet>,
    /// Those that only some objects of a kind have.
    pub others: Vec<(ConditionType, Result<(), Unmet>)>,
}

/// When a kind wants to look at its running backend again.
pub enum NextPass {
    After(Duration),
    /// When the backend has news or its heartbeat is due, and at the latest after this long.
    OnNewsWithin(Duration),
}

pub fn reconcile<'d>(owner: &mut impl BackendOwner<'d>) -> Next {
    let backend = handle_of(owner.pass());
    let is_running = backend.is_running();
    if let Some(data) = owner.own_data() {
        let Pass { daemon, object, .. } = owner.pass();
        match origin::claim(daemon, object, &data)? {
            Ok(()) => {}
            // The data at the path has been replaced, but a running backend still has the original open. Carry on.
            Err((origin::REPLACED, _)) if is_running => {}
            Err(unmet) => return report_blocked(owner, Blocked::failed(unmet)),
        }
    }
    if is_running { supervise(owner, &backend) } else { start(owner, &backend) }
}

/// Stops the backend of a deleted object, and removes its files.
pub fn finalize<'d>(owner: &mut impl BackendOwner<'d>) -> Next {
    let data = owner.own_data();
    let Pass { daemon, object, .. } = owner.pass();
    let ownership = data.map(|data| origin::ownership(daemon, object, &data)).transpose()?;
    // If the data is foreign, leave any backend running: both belong to another object, which the store has lost.
    if ownership != Some(Ownership::Foreign) {
        if let Some(delay) = owner.delay_deletion()? {
            return Ok(Some(delay));
        }
        let backend = handle_of(owner.pass());
        if backend.is_running() {
            return backend.stop(owner.pass());
        }
        owner.clean_up_host()?;
        backend.run_dir.remove()?;
    }
    owner.remove_data(ownership)
}

fn start<'d>(owner: &mut impl BackendOwner<'d>, backend: &BackendHandle) -> Next {
    if let Some(blocked) = owner.check_start()? {
        return report_blocked(owner, blocked);
    }
    if let Some(blocked) = backoff(owner.pass(), backend)? {
        return report_blocked(owner, blocked);
    }
    if let Some(blocked) = owner.prepare_start()? {
        return report_blocked(owner, blocked);
    }
    owner.pass().daemon.reserve.make_room();
    // On a full disk, an earlier release's record of the same settings will do.
    if let Err(error) = backend.set_fingerprint(&fingerprint(owner, backend))
        && !has_recorded_settings(owner, backend)
    {
        return Err(error.into());
    }
    let config = match owner.config() {
        Ok(config) => config,
        Err(error) => return report_blocked(owner, Blocked::failed((FAILED, describe(&error)))),
    };

    let pass = owner.pass();
    let was_lost = was_serving(pass);
    pass.timers.start(pass.object.meta().generation);
    backend.spawn(config)?;
    if was_lost {
        pass.warn("BackendLost", "the backend was not running, and is started again")?;
    }
    // After a failed start, keep reporting that failure, which says more than "starting" would.
    if !has_failed(pass) {
        let starting = ("Starting", "the backend is starting".into());
        report(owner, Phase::Pending, Err(starting), None)?;
    }
    Ok(Some(SOON))
}

/// If the last start failed a short time ago: why, and how long to wait.
fn backoff(pass: &Pass, backend: &BackendHandle) -> Result<Option<Blocked>, ReconcileError> {
    let retry = pass.timers.backoff(pass.object.meta().generation);
    // A backend that served until now gets no backoff, since its tenants are waiting.
    if retry.is_zero() || was_serving(pass) {
        return Ok(None);
    }
    let message = backend.run_dir.last_log_line().unwrap_or("the backend exited".into());
    if !has_failed(pass) {
        pass.warn("Failed", &message)?;
    }
    Ok(Some(Blocked { phase: Phase::Failed, why: (FAILED, message), retry }))
}

fn supervise<'d, Owner: BackendOwner<'d>>(owner: &mut Owner, backend: &BackendHandle) -> Next {
    let ports = owner.ports();
    // A backend that has been told to stop must not be given ports again.
    if ports.is_some() && owner.pass().timers.is_stopping() {
        return backend.stop(owner.pass());
    }
    // Open the watch before reading the status, so that no change is missed between the two.
    let is_watched = Owner::IS_WATCHED && has_answered(owner.pass());
    let watch = if is_watched { backend.control.watch().ok() } else { None };
    let Some((mut status, refusal)) = ask(backend, ports) else {
        return handle_silence(owner, backend);
    };
    owner.pass().timers.seen_running();
    owner.follow_spec(&mut status);
    if !is_up_to_date(owner, backend, &status) && owner.can_restart(&status) {
        return backend.stop(owner.pass());
    }

    let on_host = owner.maintain(&status, refusal.as_deref())?;
    let ports_open = refusal.map_or(Ok(()), |reason| Err(("PortFailed", reason)));
    let ready = component::readiness(&status).and(on_host).and(ports_open);
    backend.run_dir.trim_log()?;
    let phase = owner.phase(&ready);
    report(owner, phase, ready, Some(&status))?;
    Ok(Some(match owner.next_pass(&status) {
        NextPass::After(delay) => delay,
        NextPass::OnNewsWithin(limit) => next_heartbeat(owner.pass(), &status, watch)?.min(limit),
    }))
}

/// Sets the ports, if any are given. Returns the status and why a port could not be opened, or
/// none if the backend does not answer.
fn ask(
    backend: &BackendHandle,
    ports: Option<Vec<PortConfig>>,
) -> Option<(Status, Option<String>)> {
    let ping = || backend.control.ask(&Request::Ping).ok();
    match ports.map(|ports| backend.control.ask(&Request::SetPorts(ports))) {
        None => Some((ping()?, None)),
        Some(Err(ControlError::Refused(reason))) => Some((ping()?, Some(reason))),
        Some(answer) => Some((answer.ok()?, None)),
    }
}

/// Handles a backend that has processes and does not answer. It is given time to start or to die, and is then reported
/// as Degraded.
fn handle_silence<'d>(owner: &mut impl BackendOwner<'d>, backend: &BackendHandle) -> Next {
    let is_booting = owner.starts_slowly() && !backend.run_dir.path(CONTROL).exists();
    let pass = owner.pass();
    match pass.timers.since_start().filter(|_| !was_serving(pass)) {
        Some(age) if age < START_TIMEOUT || is_booting => {
            return Ok(Some((age / 20).clamp(SOON / 5, HEARTBEAT)));
        }
        None if pass.timers.silent_for(pass.began) < DEATH_GRACE => return Ok(Some(SOON * 4)),
        _ => {}
    }
    if pass.timers.is_stopping() {
        return backend.stop(pass);
    }
    report(owner, Phase::Degraded, Err(("NoAnswer", NO_ANSWER.into())), None)?;
    Ok(Some(HEARTBEAT))
}

/// Registers `watch`, so that news from the backend causes a pass. Returns the time until the next pass if there is no
/// news.
fn next_heartbeat(pass: &Pass, status: &Status, watch: Option<UnixStream>) -> io::Result<Duration> {
    if let Some(age) = pass.timers.since_start().filter(|_| !status.is_protected()) {
        return Ok((age / 4).clamp(SOON, HEARTBEAT));
    }
    let Some(watch) = watch else { return Ok(HEARTBEAT / 2) };
    let id = pass.object.meta().created_version;
    pass.daemon.backend_watches.hold(
        id,
        pass.key.clone(),
        watch,
        Instant::now() + NEWS_INTERVAL,
    )?;
    let is_idle = pass.object.has_condition(ConditionType::Ready)
        && pass.object.has_condition(ConditionType::UpToDate)
        && status.state == State::Serving
        && status.is_protected()
        && status.domain.is_none();
    Ok(if is_idle { IDLE_HEARTBEAT } else { HEARTBEAT })
}

fn fingerprint<'d>(owner: &impl BackendOwner<'d>, backend: &BackendHandle) -> Vec<u8> {
    owner.settings().fingerprint(&backend.run_dir.dir, &owner.fixed_settings())
}

fn is_up_to_date<'d>(
    owner: &impl BackendOwner<'d>,
    backend: &BackendHandle,
    status: &Status,
) -> bool {
    has_recorded_settings(owner, backend) && !owner.is_outdated(status)
}

/// Whether the run directory's fingerprint is that of the present spec.
fn has_recorded_settings<'d>(owner: &impl BackendOwner<'d>, backend: &BackendHandle) -> bool {
    let recorded = backend.fingerprint();
    let wanted = if legacy::is_legacy(&recorded) {
        owner.legacy_fingerprint().to_string().into()
    } else {
        fingerprint(owner, backend)
    };
    recorded == wanted
}

fn report_blocked<'d>(owner: &mut impl BackendOwner<'d>, blocked: Blocked) -> Next {
    report(owner, blocked.phase, Err(blocked.why), None)?;
    Ok(Some(blocked.retry))
}

/// Stores the object's status and its Component. Adds an event if the object has just become ready or degraded.
pub fn report<'d>(
    owner: &mut impl BackendOwner<'d>,
    phase: Phase,
    ready: Result<(), Unmet>,
    status: Option<&Status>,
) -> Result<(), ReconcileError> {
    let backend = handle_of(owner.pass());
    let up_to_date = if status.is_none_or(|status| is_up_to_date(owner, &backend, status)) {
        Ok(())
    } else {
        Err(("Attached", "the change takes effect once no VMM is attached".into()))
    };
    let mut conditions = Conditions { ready, up_to_date, others: Vec::new() };
    let own = owner.status(status, &mut conditions);
    let component = owner.settings().component.clone();

    let pass = owner.pass();
    match &conditions.ready {
        Ok(()) if pass.object.phase() != Some(phase) => {
            pass.derive_event(Severity::Normal, "Serving", "the backend is serving".into(), 1);
        }
        Err((reason, message))
            if phase == Phase::Degraded && *reason != pass.object.unready_reason() =>
        {
            pass.derive_event(Severity::Warning, reason, message.clone(), 1);
        }
        _ => {}
    }
    component::report(pass, &component, status, || backend.control.status().ok());
    let mut list = vec![
        (ConditionType::Ready, conditions.ready),
        (ConditionType::UpToDate, conditions.up_to_date),
    ];
    list.extend(conditions.others);
    pass.report(&pass.common(phase, &list), &own)?;
    Ok(())
}

fn handle_of(pass: &Pass) -> BackendHandle {
    BackendHandle::of(pass.daemon, &pass.key)
}

fn was_serving(pass: &Pass) -> bool {
    // A backend in any of these states answers its tenant's reads.
    let is_degraded = ["WritesLost", "DiskFull", "FileMissing", "Error", "RepositoryUnavailable"]
        .contains(&pass.object.unready_reason().as_str())
        && pass.object.phase() == Some(Phase::Degraded);
    (pass.object.has_condition(ConditionType::Ready) || is_degraded) && !pass.timers.is_stopping()
}

fn has_answered(pass: &Pass) -> bool {
    matches!(pass.object.phase(), Some(Phase::Ready | Phase::Degraded))
        && pass.object.unready_reason() != "NoAnswer"
}

fn has_failed(pass: &Pass) -> bool {
    pass.object.phase() == Some(Phase::Failed)
}
