//! The `bulkhead backend` that serves a volume, a network or a share, as the daemon runs it.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use bulkhead_backends::TENDER_ARGS;
use bulkhead_backends::config::PortConfig;
use bulkhead_backends::control::{Client, ControlError, Request, State, Status};
pub use bulkhead_client::state_dir::CONTROL;
use bulkhead_host::process::{self, Process};
use bulkhead_host::sched::placement::{PlacementError, parse_processors};
use bulkhead_proto::{
    ComponentSpec, ConditionType, Invalid, Key, Kind, Object, Phase, RecoveryPolicy, Scheduling,
    Severity, rules,
};

use super::component;
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::run_dir::RunDir;
use crate::daemon::{Daemon, steps};
use crate::fleet::{self, Member};

/// What the running backend was started with.
const ARGUMENTS: &str = "arguments.json";

pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// For what a calm backend would not report: that it is stuck, or that its file has gone.
pub const IDLE_HEARTBEAT: Duration = Duration::from_secs(10);
pub const SOON: Duration = Duration::from_millis(5);
/// The least time between two passes that a backend's news causes.
const NEWS_INTERVAL: Duration = Duration::from_millis(200);
/// A backend that is being killed stops answering a moment before its last process has gone.
const DEATH_GRACE: Duration = Duration::from_millis(500);
const START_TIMEOUT: Duration = Duration::from_secs(5);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub const NO_ANSWER: &str =
    "its backend does not answer, and may still be serving a VMM; SIGTERM to its tender drains it";

/// The kinds that have one.
pub const KINDS: [Kind; 3] = [Kind::Volume, Kind::Network, Kind::Share];

pub fn control(daemon: &Daemon, key: &Key) -> Client {
    Client::new(&daemon.layout.run_dir(key).path(CONTROL))
}

fn name(key: &Key) -> String {
    format!("{}/{key}", key.namespace)
}

/// Every backend of the host, and those of the daemon's that should be there.
pub fn measure_all(daemon: &Daemon) -> Vec<Member> {
    let keys: Vec<_> = daemon.store.read(|state| {
        let objects = KINDS.into_iter().flat_map(|kind| state.range(kind, None, None));
        objects
            .filter(|(_, object)| !object.is_being_deleted())
            .map(|(key, _)| key.clone())
            .collect()
    });
    let expected = keys.iter().map(|key| (daemon.layout.run_dir(key).path(CONTROL), name(key)));
    fleet::ask_all(expected.collect(), &Request::Measure)
}

/// For a backend that does not answer: its tenders, which can outlive their supervisors. One that
/// has no control socket has not begun to serve, or has finished.
pub fn find_tenders(run_dir: &RunDir) -> Vec<Process> {
    let tender =
        format!("bulkhead\0{}\0{}\0", TENDER_ARGS.join("\0"), run_dir.path(CONTROL).display());
    // An address-space holder has its tender's command line.
    let is_tender = |proc: &Path| {
        [("comm", "bulkhead-tender\n"), ("cmdline", &tender)].iter().all(|(file, expected)| {
            fs::read_to_string(proc.join(file)).is_ok_and(|found| found == *expected)
        })
    };
    if run_dir.path(CONTROL).exists() { process::find(is_tender) } else { Vec::new() }
}

pub fn check_isolation(daemon: &Daemon, isolation: &str) -> Result<(), Invalid> {
    let problem = "this host has no usable KVM; the operator can set it to process";
    if isolation == "process" || daemon.has_kvm {
        Ok(())
    } else {
        Err(Invalid::new("spec.isolation", problem))
    }
}

pub fn check_scheduling(scheduling: Option<&Scheduling>) -> Result<(), Invalid> {
    let Some(Scheduling { cgroup, cpus, .. }) = scheduling else { return Ok(()) };
    if !cgroup.is_empty() && !Path::new(cgroup).join("cgroup.procs").exists() {
        return Err(Invalid::new("spec.scheduling.cgroup", format!("{cgroup} is not a cgroup")));
    }
    if cpus.is_empty() {
        return Ok(());
    }
    let wanted =
        parse_processors(cpus).map_err(|problem| Invalid::new("spec.scheduling.cpus", problem))?;
    let own = (!cgroup.is_empty()).then(|| Path::new(cgroup).join("cpuset.cpus.effective"));
    let lists = own.into_iter().chain(["/sys/devices/system/cpu/online".into()]);
    let mut lists = lists.filter_map(|list| parse_processors(&fs::read_to_string(list).ok()?).ok());
    let lacking =
        lists.find_map(|list| wanted.iter().copied().find(|processor| !list.contains(processor)));
    lacking.map_or(Ok(()), |processor| {
        Err(Invalid::new("spec.scheduling.cpus", PlacementError::Processor(processor).to_string()))
    })
}

type Condition = (ConditionType, Result<(), Unmet>);

pub struct BackendHandle {
    pub run_dir: RunDir,
    pub control: Client,
    /// It boots a domain or checks an image before it listens.
    starts_slowly: bool,
    component: ComponentSpec,
    scheduling: Scheduling,
}

impl BackendHandle {
    pub fn of(
        pass: &Pass,
        service: &str,
        isolation: &str,
        recovery: Option<RecoveryPolicy>,
        scheduling: Option<Scheduling>,
    ) -> Self {
        let component = ComponentSpec {
            service: service.into(),
            isolation: if isolation.is_empty() { "microvm" } else { isolation }.into(),
            recovery: Some(recovery.unwrap_or_default()),
        };
        // This fills in the policy's defaults.
        let key = Key::new(Kind::Component, &pass.key.namespace, &pass.key.name);
        let mut completed = Object::new(&key, &component);
        let _ = rules::admit(&mut completed);
        Self {
            run_dir: pass.daemon.layout.run_dir(&pass.key),
            control: control(pass.daemon, &pass.key),
            starts_slowly: false,
            component: completed.spec(),
            scheduling: scheduling.unwrap_or_default(),
        }
    }

    pub fn starting_slowly(self, starts_slowly: bool) -> Self {
        Self { starts_slowly, ..self }
    }

    /// Those that every service takes. Each value is joined to its flag, so none can pass for another.
    pub fn flags(&self) -> Vec<String> {
        let policy = self.component.recovery.clone().unwrap_or_default();
        let mut flags = vec![
            format!("--control-socket={}", self.run_dir.path(CONTROL).display()),
            format!("--isolation={}", self.component.isolation),
            format!("--hang-budget={}", policy.hang_budget),
            format!("--stuck-after={}", policy.stuck_after),
            format!("--rejuvenate-after={}", policy.rejuvenate_after),
            format!("--rejuvenate-requests={}", policy.rejuvenate_requests),
            format!("--rejuvenate-heap={}", policy.rejuvenate_heap_percent()),
        ];
        flags.extend(policy.allow_chaos.then(|| "--allow-chaos".into()));
        let Scheduling { cgroup, cpus, poll_limit } = &self.scheduling;
        let given = [("cgroup", cgroup), ("cpus", cpus), ("poll-limit", poll_limit)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty());
        flags.extend(given.map(|(flag, value)| format!("--{flag}={value}")));
        flags
    }

    pub fn is_running(&self) -> bool {
        self.run_dir.has_processes() || !find_tenders(&self.run_dir).is_empty()
    }

    pub fn is_attached(&self) -> bool {
        self.control.ask(&Request::Ping).is_ok_and(|status| status.connected)
    }

    /// Returns its status, and why a port could not be opened. None if it does not answer.
    pub fn set_ports(&self, ports: Vec<PortConfig>) -> Option<(Status, Option<String>)> {
        match self.control.ask(&Request::SetPorts(ports)) {
            Err(ControlError::Refused(reason)) => {
                Some((self.control.ask(&Request::Ping).ok()?, Some(reason)))
            }
            answer => Some((answer.ok()?, None)),
        }
    }

    /// Call it before asking for the status, so that no news falls in between.
    pub fn open_watch(&self, pass: &Pass) -> Option<UnixStream> {
        has_answered(pass).then(|| self.control.watch().ok()).flatten()
    }

    /// When to look again, once the status has been reported.
    pub fn next_heartbeat(&self, pass: &Pass, status: &Status, line: Option<UnixStream>) -> Next {
        let age = pass.timers.since_start().filter(|_| !status.is_protected());
        if let Some(age) = age {
            return Ok(Some((age / 4).clamp(SOON, HEARTBEAT)));
        }
        let is_idle = is_settled(pass)
            && status.state == State::Serving
            && status.is_protected()
            && status.domain.is_none();
        let Some(line) = line else { return Ok(Some(HEARTBEAT / 2)) };
        let id = pass.object.meta().created_version;
        pass.daemon.backend_watches.hold(
            id,
            pass.key.clone(),
            line,
            Instant::now() + NEWS_INTERVAL,
        )?;
        Ok(Some(if is_idle { IDLE_HEARTBEAT } else { HEARTBEAT }))
    }

    /// While it is too early to expect an answer: when to ask again.
    pub fn grace(&self, pass: &mut Pass) -> Option<Duration> {
        if pass.timers.since_start().is_none() || was_serving(pass) {
            return (pass.timers.silent_for(pass.began) < DEATH_GRACE).then_some(SOON * 4);
        }
        let age = pass.timers.since_start()?;
        let is_booting = self.starts_slowly && !self.run_dir.path(CONTROL).exists();
        (age < START_TIMEOUT || is_booting).then(|| (age / 20).clamp(SOON / 5, HEARTBEAT))
    }

    pub fn was_started_with(&self, fingerprint: &[u8]) -> bool {
        fs::read(self.run_dir.path(ARGUMENTS)).is_ok_and(|running| running == fingerprint)
    }

    /// If the last start failed: for how long to wait, and why.
    pub fn backoff(&self, pass: &Pass) -> Result<Option<(Duration, Unmet)>, ReconcileError> {
        let wait = pass.timers.backoff(pass.object.meta().generation);
        // A backend that served until now is owed no backoff: its tenants are waiting.
        if pass.timers.since_start().is_none() || was_serving(pass) || wait.is_zero() {
            return Ok(None);
        }
        let reason = self.run_dir.last_log_line().unwrap_or("the backend exited".into());
        if !has_failed(pass) {
            pass.warn("Failed", &reason)?;
        }
        Ok(Some((wait, ("BackendFailed", reason))))
    }

    /// Returns what to report, unless the last failure still says more.
    pub fn start(
        &self,
        pass: &mut Pass,
        arguments: &[String],
        fingerprint: &[u8],
    ) -> Result<Option<Unmet>, ReconcileError> {
        let was_serving = was_serving(pass);
        pass.daemon.reserve.make_room();
        self.run_dir.write(ARGUMENTS, fingerprint)?;
        pass.timers.start(pass.object.meta().generation);
        // These are worth no restart, so they are in no fingerprint.
        let format = if pass.daemon.log_format.is_json { "json" } else { "text" };
        let observing = [format!("--name={}", name(&pass.key)), format!("--log-format={format}")];
        self.run_dir.spawn(&[arguments, &observing].concat())?;
        if was_serving {
            pass.warn("BackendLost", "the backend was not running, and is started again")?;
        }
        Ok((!has_failed(pass)).then(|| ("Starting", "the backend is starting".into())))
    }

    pub fn stop(&self, pass: &mut Pass) -> Next {
        let waited = pass.timers.stopping_for();
        if waited > STOP_TIMEOUT {
            self.run_dir.kill_processes();
            find_tenders(&self.run_dir).iter().for_each(Process::kill);
        } else if self.control.ask(&Request::Stop { force: false }).is_ok() {
            steps::done();
        }
        Ok(Some((waited / 2).clamp(SOON * 4, HEARTBEAT)))
    }

    /// Derives the component, and an event if its owner's phase is news. Returns the owner's conditions.
    pub fn report(
        &self,
        pass: &mut Pass,
        phase: Phase,
        ready: Result<(), Unmet>,
        status: Option<&Status>,
        fingerprint: &[u8],
    ) -> [Condition; 2] {
        match (&ready, pass.object.phase() == Some(phase)) {
            (Ok(()), false) => {
                pass.derive_event(Severity::Normal, "Serving", "the backend is serving".into(), 1)
            }
            (Err((reason, message)), _)
                if phase == Phase::Degraded && *reason != pass.object.unready_reason() =>
            {
                pass.derive_event(Severity::Warning, reason, message.clone(), 1)
            }
            _ => {}
        }
        component::report(pass, &self.component, status, || self.control.status().ok());
        let up_to_date = (status.is_none() || self.was_started_with(fingerprint))
            .then_some(())
            .ok_or(("Attached", "the change takes effect once no VMM is attached".into()));
        [(ConditionType::Ready, ready), (ConditionType::UpToDate, up_to_date)]
    }
}

fn is_settled(pass: &Pass) -> bool {
    pass.object.has_condition(ConditionType::Ready)
        && pass.object.has_condition(ConditionType::UpToDate)
}

fn was_serving(pass: &Pass) -> bool {
    // A backend in any of these states answers its tenant's reads.
    let is_degraded = ["WritesLost", "DiskFull", "FileMissing", "Error"]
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
