//! Commands that act on every backend of the host, or on one backend that is in trouble. None of them needs a daemon.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_backends::control::{Client, ControlError, Request, Rollout, State, Status};
use bulkhead_backends::supervisor::BackendError;
use bulkhead_host::{describe, process};
use bulkhead_proto::{Kind, Selection};
use clap::Args;
use serde_json::{Value, json};
use tabwriter::TabWriter;

use super::{CliError, Session};
use crate::fleet::{self, Member};
use crate::plain;
use bulkhead_client::list_all;

/// A request older than this is reported as trouble.
const SLOW: Duration = Duration::from_secs(1);
/// A tender with no heartbeat for this long is reported as trouble. It is twice the longest normal interval.
const SILENT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// The backend's most urgent problem, in words, if it has any.
pub fn trouble(status: &Status) -> Option<String> {
    let (held, waiting) = (status.requests_held, status.requests_in_flight);
    let [oldest, silence] = [status.oldest_request_micros, status.heartbeat_age_micros]
        .map(|micros| Duration::from_secs(micros / 1_000_000));
    let age = humantime::format_duration(oldest);
    Some(match status.state {
        State::DiskFull => format!("the host disk is full, and {held} requests are held"),
        State::FileMissing => {
            format!("its image is no longer at its path, and {held} requests are held")
        }
        State::Fetching if oldest >= SLOW => {
            format!("{held} requests wait for chunks of its backup, the oldest for {age}")
        }
        _ if let Some(error) =
            status.disk.as_ref().and_then(|disk| disk.handover_error.as_ref()) =>
        {
            match status.state {
                State::AwaitingImage => format!("its tenant's requests wait: {error}"),
                _ => format!("it cannot hand its image over: {error}"),
            }
        }
        State::Down => format!("{}, and {held} requests are held", status.why_down()),
        State::Starting if let Some(error) = &status.start_error => {
            format!("no tender can start: {error}")
        }
        _ if silence >= SILENT => format!(
            "no tender has run for {}, and all I/O is held",
            humantime::format_duration(silence)
        ),
        State::Fencing if oldest >= SLOW => {
            format!("all I/O is held until the last generation's host calls end, so far for {age}")
        }
        _ if oldest >= SLOW => {
            format!("{waiting} requests wait for the host, the oldest for {age}")
        }
        _ if status.disk.as_ref().is_some_and(|disk| disk.flush_failed) => {
            "the host has lost writes, so flushes fail until `bulkhead volume acknowledge`".into()
        }
        _ if let Some(error) =
            status.domain.as_ref().and_then(|domain| domain.start_error.as_ref()) =>
        {
            format!("it has no spare domain: {error}")
        }
        _ => format!(
            "it has no standby: {}",
            status.start_error.as_ref().filter(|_| status.standby_pid.is_none())?
        ),
    })
}

/// Asks the backends whose names begin with `prefix`. Those that do not answer are included, since
/// their names are unknown.
fn ask_all(prefix: &str, request: &Request) -> Vec<Member> {
    let mut members = fleet::ask_all(BTreeMap::new(), request);
    members.retain(|member| member.status.is_err() || member.name.starts_with(prefix));
    members
}

fn as_json(member: &Member) -> Value {
    let (status, error) =
        (member.status.as_ref().ok(), member.status.as_ref().err().map(|error| describe(error)));
    json!({ "name": member.name, "controlSocket": member.control, "status": status, "error": error })
}

pub fn print_all(prefix: &str, is_json: bool) -> io::Result<()> {
    let members = ask_all(prefix, &Request::Status);
    if is_json {
        return writeln!(plain::stdout(), "{:#}", Value::from_iter(members.iter().map(as_json)));
    }
    let mut out = TabWriter::new(plain::stdout());
    writeln!(
        out,
        "COMPONENT\tSERVICE\tSTATE\tSTANDBY\tIN FLIGHT\tRECOVERIES\tVERSION\tCONTROL SOCKET\tTROUBLE"
    )?;
    for Member { name, control, status } in &members {
        let [name, control] =
            [name, &control.display().to_string()].map(|text| text.escape_debug().to_string());
        match status {
            Ok(
                status @ Status {
                    service, state, requests_in_flight, recovery_count, release, ..
                },
            ) => {
                let (standby, trouble) =
                    (status.standby_pid.is_some(), trouble(status).unwrap_or("-".into()));
                writeln!(
                    out,
                    "{name}\t{service}\t{state}\t{standby}\t{requests_in_flight}\t{recovery_count}\t{}\t{control}\t{trouble}",
                    release.version
                )?
            }
            Err(_) => writeln!(
                out,
                "{name}\t-\tunknown\t-\t-\t-\t-\t{control}\tits supervisor does not answer"
            )?,
        }
    }
    out.flush()
}

/// Upgrades `batch` backends at a time, and stops after the first batch with a failure.
pub fn upgrade_all(prefix: &str, batch: usize, upgrade: Rollout) -> Result<(), CliError> {
    let (members, request, mut done) =
        (ask_all(prefix, &Request::Ping), Request::Rollout(upgrade), 0);
    let release = |status: &Status| {
        format!("version {}, image {:.12}", status.release.version, status.release.image_sha256)
    };
    for batch in members.chunks(batch) {
        let upgraded = fleet::ask(
            batch
                .iter()
                .map(|member| (member.control.clone(), Some(member.name.clone())))
                .collect(),
            &request,
        );
        for (before, after) in batch.iter().zip(&upgraded) {
            let (name, before) = (
                before.name.escape_debug(),
                before.status.as_ref().map_or("unknown".into(), release),
            );
            match &after.status {
                Ok(after) => writeln!(plain::stdout(), "{name}: {before} -> {}", release(after))?,
                Err(error) => {
                    writeln!(plain::stdout(), "{name}: {before}: failed: {}", describe(error))?
                }
            }
        }
        done += upgraded.iter().filter(|member| member.status.is_ok()).count();
        if upgraded.iter().any(|member| member.status.is_err()) {
            return Err(CliError::RolloutStopped { done, all: members.len() });
        }
    }
    Ok(writeln!(plain::stdout(), "{done} backends upgraded")?)
}

/// The arguments of `bulkhead stop`.
#[derive(Args)]
pub struct Stop {
    /// The backend's control socket, as `status --all` shows it; a daemon starts its own again
    control: PathBuf,
    /// Wait for no request, and stop even though a VMM is attached
    #[arg(long)]
    force: bool,
}

impl Stop {
    pub fn run(self) -> Result<(), CliError> {
        let client = Client::new(&self.control);
        match (!self.force).then(|| client.ask(&Request::Ping)).transpose()? {
            Some(status) if status.has_tenant() => {
                return Err(CliError::Usage(
                    "a VMM is attached, and would lose its device; --force stops it all the same",
                ));
            }
            Some(status) if status.state == State::FileMissing => {
                return Err(CliError::Usage(
                    "its image is no longer at its path, and may go with it; save it with `bulkhead volume snapshot`, and then pass --force",
                ));
            }
            _ => {}
        }
        match client.stop(self.force, STOP_TIMEOUT) {
            Ok(Some(failure)) if failure != BackendError::Forced.to_string() || !self.force => {
                return Err(BackendError::Relayed(failure).into());
            }
            Ok(_) => {}
            Err(error) => {
                let processes = fleet::processes(&path::absolute(&self.control)?);
                if !self.force || processes.is_empty() || matches!(error, ControlError::Connect(..))
                {
                    return Err(error.into());
                }
                process::kill_together(&processes);
                if !processes.iter().all(|process| process.ends_within(STOP_TIMEOUT)) {
                    return Err(CliError::Timeout("the backend's processes to die".into()));
                }
            }
        }
        Ok(writeln!(plain::stdout(), "stopped")?)
    }
}

/// The arguments of `bulkhead support-bundle`.
#[derive(Args)]
pub struct Bundle {
    /// A new file, which only you can read
    #[arg(short, long, value_name = "FILE", default_value = "bulkhead-support.json")]
    output: PathBuf,
}

impl Bundle {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(&self.output);
        let mut file = file.map_err(|error| {
            CliError::File(self.output.display().to_string(), error.to_string())
        })?;
        let (system, objects) = (rustix::system::uname(), objects(session).await);
        let bundle = json!({
            "time": humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            "version": env!("CARGO_PKG_VERSION"),
            "kernel": system.release().to_string_lossy(),
            "kvm": bulkhead_vmms::check_kvm().map_or_else(|error| error.to_string(), |()| "usable".into()),
            "backends": Value::from_iter(ask_all("", &Request::Status).iter().map(as_json)),
            "metrics": bulkhead_backend_main::metrics::render(ask_all("", &Request::Measure), Default::default()),
            "objects": objects.as_ref().ok(),
            "daemonError": objects.as_ref().err().map(|error| describe(error)),
        });
        writeln!(file, "{bundle:#}")?;
        Ok(writeln!(plain::stdout(), "wrote {}", self.output.display())?)
    }
}

/// All objects but credentials, without the free text in which tenants may keep secrets.
async fn objects(session: &Session) -> Result<Vec<Value>, CliError> {
    let ((mut api, _), mut all) = (session.open().await?, Vec::new());
    for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Credential) {
        for object in
            list_all(&mut api, &Selection { kind: kind.to_string(), ..Selection::default() })
                .await?
                .0
        {
            let mut object = object.to_json(true);
            for (part, field) in [
                ("metadata", "annotations"),
                ("metadata", "labels"),
                ("spec", "cmdline"),
                ("spec", "cloudInit"),
            ] {
                object
                    .get_mut(part)
                    .and_then(Value::as_object_mut)
                    .map(|part| part.shift_remove(field));
            }
            all.push(object);
        }
    }
    Ok(all)
}
