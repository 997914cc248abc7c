use std::io::{self, Write};
use std::time::Duration;

use bulkhead_backends::control::{Fault, Request};
use bulkhead_proto::ChaosRequest;
use bulkhead_recovery::Failpoint;
use clap::{Args, Subcommand};
use humantime::format_duration;

use super::session::{Target, backend_status};
use super::status::print_recoveries;
use super::{CliError, Session, values};

#[derive(Subcommand)]
pub enum Chaos {
    /// Cause one fault, and wait for the recovery
    Inject(Inject),
}

#[derive(Args)]
pub struct Inject {
    /// poison and bit-flip need a backend started with --allow-chaos
    #[arg(value_parser = values::variant::<Fault>())]
    fault: Fault,
    /// volume/NAME, network/NAME, share/NAME, component/NAME, or a backend's control socket
    target: String,
    /// slow-disk: each host call waits from half of this to all of it [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = bulkhead_proto::duration::parse)]
    delay: Option<Duration>,
    /// slow-disk: how long the disk stays slow [default: 10s]
    #[arg(long = "for", value_name = "TIME", value_parser = bulkhead_proto::duration::parse)]
    duration: Option<Duration>,
    /// kill-tender, or crash on a share: return at once, and let the fault come at this point
    #[arg(long, value_name = "FAILPOINT", value_parser = values::variant::<Failpoint>())]
    at: Option<Failpoint>,
    /// Pass the failpoint this many times first
    #[arg(long, value_name = "COUNT", default_value_t = 0, requires = "at")]
    skip: u64,
}

impl Chaos {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let Self::Inject(Inject { fault, target, delay, duration, at, skip }) = self;
        let request = Request::for_fault(fault, [delay, duration], at.map(|at| (at, skip)))
            .map_err(CliError::Usage)?;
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
        Ok(writeln!(io::stdout(), "{summary}")?)
    }
}
