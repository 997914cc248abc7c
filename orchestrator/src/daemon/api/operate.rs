//! The calls that reach a running backend or machine, and the issuing of credentials.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bulkhead_backend_main::executable::{self, Executable};
use bulkhead_backends::control::{self, Client, ControlError, Fault, Request, Rollout};
use bulkhead_host::describe;
use bulkhead_host::process::Process;
use bulkhead_proto::rollout_request::Action;
use bulkhead_proto::top_response::Usage;
use bulkhead_proto::{
    BackendReport, ChaosRequest, CredentialSpec, Invalid, IssueCredentialRequest, IssuedCredential,
    Key, Kind, MachineStatus, Object, Reference, RolloutRequest, Severity, TopRequest, TopResponse,
    VolumeStatus, nearest, quoted,
};
use bulkhead_recovery::Failpoint;
use bulkhead_vmms::machine::Runner;
use prost::Message;
use strum::VariantArray;
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::invalid;
use super::read::find;
use super::report;
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backend::handle;
use crate::daemon::pki;

const DEFAULT_PROBATION: Duration = Duration::from_secs(3);
const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_VALIDITY_DAYS: u32 = 3650;
/// The faults that a tenant may inject. They stay inside its own component, and harm no data.
const TENANTS_FAULTS: [Fault; 3] = [Fault::Crash, Fault::Hang, Fault::DropRequest];

/// The object that a reference names. For a Component, its owner.
pub fn subject(
    daemon: &Daemon,
    caller: &Caller,
    reference: Option<&Reference>,
) -> Result<Key, Status> {
    let key = caller.key(reference, AccessMode::Read)?;
    let object = daemon.store.read(|state| find(state, caller, &key))?;
    Ok(object.owner().filter(|_| key.kind == Kind::Component).unwrap_or(key))
}

fn backend(daemon: &Daemon, key: &Key) -> Result<Client, Status> {
    match key.kind {
        kind if kind.has_backend() => Ok(handle::control(daemon, key)),
        _ => Err(Status::invalid_argument(format!(
            "{key} has no backend; name a volume, a network, a share or a component"
        ))),
    }
}

pub fn ask(
    daemon: &Daemon,
    caller: &Caller,
    key: &Key,
    request: &Request,
) -> Result<BackendReport, Status> {
    let status = backend(daemon, key)?.ask(request).map_err(|error| match error {
        ControlError::Refused(reason) => Status::failed_precondition(reason),
        ControlError::Lost | ControlError::StillDraining | ControlError::StopCutShort => {
            Status::unavailable(error.to_string())
        }
        ControlError::Connect(..) | ControlError::NoAnswer(_) => {
            Status::unavailable(format!("the backend of {key} does not answer"))
        }
    })?;
    daemon.store.queue.add(key.clone(), Duration::ZERO);
    let report =
        if caller.is_operator() { report::whole(&status) } else { report::redacted(&status) };
    report.map_err(|error| Status::internal(error.to_string()))
}

pub fn acknowledge_loss(
    daemon: &Daemon,
    caller: &Caller,
    reference: Reference,
) -> Result<BackendReport, Status> {
    caller.require_operator("acknowledge lost writes")?;
    let key = caller.key_of_kind(Some(&reference), Kind::Volume, AccessMode::Write)?;
    let volume = daemon.store.read(|state| find(state, caller, &key))?;
    let report = ask(daemon, caller, &key, &Request::AcknowledgeLoss).map_err(|error| {
        if !error.message().contains("unknown variant") {
            return error;
        }
        Status::failed_precondition(
            "its backend is of an earlier release; `bulkhead stop` it first, and the next one \
             will know of the loss",
        )
    })?;
    daemon.error_check_fds.forget(&volume);
    // Clear the stored flag now. Otherwise, if the whole backend died before the volume's next
    // pass, the next backend would be told of the loss again.
    let was_lost = daemon.store.record(|transaction| {
        let mut volume = Object::clone(&*find(transaction, caller, &key)?);
        let status: VolumeStatus = volume.status();
        let was_lost = status.writes_lost;
        volume.status = VolumeStatus { writes_lost: false, ..status }.encode_to_vec();
        transaction.put(volume);
        Ok::<_, Status>(was_lost)
    })?;
    if was_lost {
        let message = "the operator has accepted what is on the disk";
        daemon.record_event(&key, Severity::Normal, "LossAcknowledged", message, 1)?;
    }
    Ok(report)
}

fn duration(field: &str, typed: &str) -> Result<Option<Duration>, Status> {
    let parse = |typed| {
        bulkhead_proto::duration::parse(typed).map_err(|error| invalid(Invalid::new(field, error)))
    };
    Some(typed).filter(|typed| !typed.is_empty()).map(parse).transpose()
}

fn variant<T: VariantArray + Copy + Into<&'static str>>(
    field: &str,
    typed: &str,
) -> Result<T, Status> {
    T::VARIANTS.iter().copied().find(|&variant| variant.into() == typed).ok_or_else(|| {
        let names = T::VARIANTS.iter().map(|&variant| variant.into());
        invalid(Invalid::new(
            field,
            format!("{} is unknown{}", quoted(typed), nearest(typed, names)),
        ))
    })
}

pub fn inspect(
    daemon: &Daemon,
    caller: &Caller,
    reference: Reference,
) -> Result<BackendReport, Status> {
    ask(daemon, caller, &subject(daemon, caller, Some(&reference))?, &Request::Status)
}

pub fn rollout(
    daemon: &Daemon,
    caller: &Caller,
    request: RolloutRequest,
) -> Result<BackendReport, Status> {
    let key = subject(daemon, caller, request.reference.as_ref())?;
    let action = Action::try_from(request.action)
        .map_err(|_| invalid(Invalid::new("action", "is unknown")))?;
    if action != Action::Restart {
        caller.require_operator("change a release")?;
    } else if key.kind == Kind::Machine {
        let run_dir = daemon.layout.run_dir(&key);
        let is_stopping = Runner::find(&run_dir.dir).is_some_and(|runner| runner.request_stop());
        return is_stopping
            .then(BackendReport::default)
            .ok_or_else(|| Status::failed_precondition(format!("{key} is not running")));
    }
    let probation = duration("probation", &request.probation)?.unwrap_or(DEFAULT_PROBATION);
    let [binary, image] = [request.binary, request.image]
        .map(|path| Some(PathBuf::from(path)).filter(|path| path != ""));
    if binary.iter().chain(&image).any(|path| !path.is_absolute()) {
        return Err(Status::invalid_argument("binary and image must be absolute paths"));
    }
    let binary = match binary {
        Some(binary) => Some(executable::for_upgrade(binary)),
        None if image.is_none() => Some(Executable::backend()?.path()),
        None => None,
    };
    let rollout = match action {
        Action::Restart => Rollout::Restart,
        Action::Upgrade => Rollout::Upgrade { binary, image, probation },
        Action::Undo => Rollout::Undo { probation },
    };
    ask(daemon, caller, &key, &Request::Rollout(rollout))
}

pub fn chaos(
    daemon: &Daemon,
    caller: &Caller,
    request: ChaosRequest,
) -> Result<BackendReport, Status> {
    let key = subject(daemon, caller, request.reference.as_ref())?;
    let fault: Fault = variant("fault", &request.fault)?;
    if !TENANTS_FAULTS.contains(&fault) {
        caller.require_operator(&format!("inject {fault}"))?;
    }
    let at = Some(&request.failpoint)
        .filter(|typed| !typed.is_empty())
        .map(|typed| variant::<Failpoint>("failpoint", typed))
        .transpose()?;
    let slowness = [duration("delay", &request.delay)?, duration("duration", &request.duration)?];
    let request = control::Request::for_fault(fault, slowness, at.map(|at| (at, request.skip)))
        .map_err(Status::invalid_argument)?;
    ask(daemon, caller, &key, &request)
}

pub fn top(daemon: &Daemon, caller: &Caller, request: TopRequest) -> Result<TopResponse, Status> {
    let namespace = caller.scope(&request.namespace)?;
    let objects = |kind| {
        daemon.store.read(|state| {
            Vec::from_iter(
                state.range(kind, namespace.as_deref(), None).map(|(_, object)| object.clone()),
            )
        })
    };
    let usage = |key: Key, pid: i32| {
        let (cpu, resident_bytes) = Process::open(pid).ok()?.usage();
        Some(Usage {
            reference: Some(key.reference()),
            cpu_micros: cpu.as_micros() as u64,
            resident_bytes,
            ..Usage::default()
        })
    };
    let machines = objects(Kind::Machine)
        .into_iter()
        .filter_map(|machine| usage(machine.key(), machine.status::<MachineStatus>().pid));
    let backends = handle::KINDS.into_iter().flat_map(objects).filter_map(|object| {
        let backend = handle::control(daemon, &object.key()).ask(&Request::Ping).ok()?;
        let requests_completed = backend.requests_completed;
        let requests_in_flight = backend.requests_in_flight;
        Some(Usage {
            requests_completed,
            requests_in_flight,
            ..usage(object.key(), backend.tender_pid?)?
        })
    });
    Ok(TopResponse { usages: machines.chain(backends).collect() })
}

pub fn issue_credential(
    daemon: &Daemon,
    caller: &Caller,
    request: IssueCredentialRequest,
) -> Result<IssuedCredential, Status> {
    caller.require_operator("issue credentials")?;
    let valid_for = duration("validFor", &request.valid_for)?.unwrap_or(DAY * 365);
    if valid_for > DAY * MAX_VALIDITY_DAYS {
        return Err(invalid(Invalid::new(
            "validFor",
            format!("can be at most {MAX_VALIDITY_DAYS} days"),
        )));
    }
    let namespace = Key::of_namespace(&request.namespace);
    daemon.store.transact(|transaction| {
        if find(transaction, caller, &namespace)?.is_being_deleted() {
            return Err(Status::failed_precondition(format!("{namespace} is being deleted")));
        }
        let issued = daemon.authority.issue_for_tenant(&request.namespace, valid_for);
        let (certificate, key) = issued.map_err(|error| Status::internal(describe(&error)))?;
        let (name, sha256) = pki::fingerprint(certificate.der());
        let expires = humantime::format_rfc3339_seconds(SystemTime::now() + valid_for).to_string();
        let spec = CredentialSpec { namespace: request.namespace, sha256, expires };
        transaction.put(Object::new(&Key::new(Kind::Credential, "", &name), &spec));
        let certificate_authority = daemon.authority.certificate.clone();
        Ok(IssuedCredential {
            name,
            certificate_authority,
            client_certificate: certificate.pem(),
            client_key: key.serialize_pem(),
            ..Default::default()
        })
    })
}
