//! `bulkhead chaos`: injects one fault, or finds the targets of a run.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{self, PathBuf};

use bulkhead_backends::control::{Client, Fault, Request};
use bulkhead_proto::{ChaosRequest, MachineSpec, Reference};
use clap::{Args, Subcommand};
use humantime::format_duration;
use tabwriter::TabWriter;

use super::session::{Target, backend_status};
use super::status::print_recoveries;
use super::{CliError, Session, block_on};
use crate::fleet;
use crate::plain;
use bulkhead_chaos::run::{self as chaos, InjectionArgs, TargetBackend, Targets};
use bulkhead_client::{Api, objects};

/// The subcommands of `bulkhead chaos`.
#[derive(Subcommand)]
pub enum Chaos {
    /// Cause one fault, and wait for the recovery
    Inject(Inject),
    /// Play scenarios of faults against live machines, and write a verdict as JSON and HTML
    Run(chaos::Options),
    /// List the scenarios that are shipped
    List,
}

/// The arguments of `bulkhead chaos inject`.
#[derive(Args)]
pub struct Inject {
    #[command(flatten)]
    injection: InjectionArgs,
    /// volume/NAME, network/NAME, share/NAME, component/NAME, or a backend's control socket
    target: String,
}

impl Chaos {
    pub fn run(self, session: &Session) -> Result<(), CliError> {
        match self {
            Self::Inject(inject) => block_on(inject.run(session)),
            Self::Run(options) => {
                let targets = (!options.targets.is_empty())
                    .then(|| block_on(find_targets(session, &options.targets)));
                Ok(chaos::run(&options, targets.transpose()?)?)
            }
            Self::List => {
                let mut out = TabWriter::new(plain::stdout());
                writeln!(out, "SCENARIO\tDESCRIPTION")?;
                for scenario in chaos::shipped()? {
                    writeln!(out, "{}\t{}", scenario.name, scenario.description)?;
                }
                Ok(out.flush()?)
            }
        }
    }
}

/// Finds the control socket of each target. A run uses the control sockets and not the API, since it may kill the
/// daemon.
async fn find_targets(session: &Session, names: &[String]) -> Result<Targets, CliError> {
    let not_here = || {
        CliError::Usage(
            "a run signals processes, so start it on the targets' host, as their daemon's user",
        )
    };
    let server = session.context()?.server();
    let (mut backends, mut api_socket) = (Vec::<TargetBackend>::new(), None);
    for typed in names {
        let controls = match session.open_target(typed).await? {
            Target::Socket(client) => vec![path::absolute(client.path())?],
            Target::Object(mut api, reference) => {
                api_socket =
                    Some(PathBuf::from(server.strip_prefix("unix://").ok_or_else(not_here)?));
                let (members, mut controls) =
                    (fleet::ask_all(BTreeMap::new(), &Request::Ping), Vec::new());
                for service in services(&mut api, reference.unwrap_or_default()).await? {
                    let wanted = backend_status(api.inspect(service).await?)?;
                    let member = members.iter().find(|member| {
                        member.status.as_ref().is_ok_and(|status| {
                            (status.supervisor_pid, &status.name)
                                == (wanted.supervisor_pid, &wanted.name)
                        })
                    });
                    controls.push(member.ok_or_else(not_here)?.control.clone());
                }
                controls
            }
        };
        for control in controls {
            let backend = TargetBackend::connect(Client::new(&control))?;
            // If the backend runs in a container and this process does not, its pids name other
            // processes here.
            if !backend.shares_pid_namespace() {
                return Err(not_here());
            }
            match backends.iter().find(|known| known.name() == backend.name()) {
                None => backends.push(backend),
                Some(known) if known.at_start.supervisor_pid == backend.at_start.supervisor_pid => {
                }
                Some(_) => return Err(CliError::Usage("two of the targets have the same name")),
            }
        }
    }
    Ok(Targets { backends, api_socket, test_bed: None })
}

/// The volumes, networks and shares of a machine, or else the object itself.
async fn services(api: &mut Api, object: Reference) -> Result<Vec<Reference>, CliError> {
    if object.kind != "Machine" {
        return Ok(vec![object]);
    }
    let machine = api.get(object.clone()).await?;
    let spec: MachineSpec =
        objects([machine.get_ref()]).next().map(|machine| machine.spec()).unwrap_or_default();
    let named = (spec.volumes.into_iter().map(|volume| ("Volume", volume)))
        .chain(spec.interfaces.into_iter().map(|interface| ("Network", interface.network)))
        .chain(spec.mounts.into_iter().map(|mount| ("Share", mount.share)));
    Ok(named.map(|(kind, name)| Reference { kind: kind.into(), name, ..object.clone() }).collect())
}

impl Inject {
    async fn run(self, session: &Session) -> Result<(), CliError> {
        let request = self.injection.request().map_err(CliError::Usage)?;
        let Self { injection: InjectionArgs { fault, delay, duration, at, skip }, target } = self;
        let status = match session.open_target(&target).await? {
            Target::Socket(client) => client.ask(&request)?,
            Target::Object(mut api, reference) => {
                let [delay, duration] = [delay, duration].map(|time| {
                    time.map(|time| format_duration(time).to_string()).unwrap_or_default()
                });
                let failpoint = at.map_or("", Into::into).into();
                backend_status(
                    api.chaos(ChaosRequest {
                        reference,
                        fault: fault.to_string(),
                        delay,
                        duration,
                        failpoint,
                        skip,
                    })
                    .await?,
                )?
            }
        };
        let summary = match request {
            Request::SlowDisk { delay, duration } => {
                format!(
                    "host calls wait up to {} for the next {}",
                    format_duration(delay),
                    format_duration(duration)
                )
            }
            Request::Failpoint { at, .. } => format!(
                "the {} will die at {}",
                if at.is_for_component() { "component" } else { "tender" },
                <&str>::from(at)
            ),
            Request::Inject(Fault::Leak) => {
                "the component leaks on every request until it is restored".into()
            }
            Request::Inject(Fault::BitFlip) => {
                "one bit of the component's memory is flipped".into()
            }
            Request::Inject(Fault::KillStandby) => "a new standby is ready".into(),
            _ => return Ok(print_recoveries(&status.recoveries)?),
        };
        Ok(writeln!(plain::stdout(), "{summary}")?)
    }
}
