use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use bulkhead_backends::control::{Client, Fault, Request, SLOW_DISK_DELAY, SLOW_DISK_DURATION};
use bulkhead_recovery::Failpoint;
use clap::{Args, Subcommand};
use humantime::{format_duration, parse_duration};

use super::status::print_recoveries;
use super::{CliError, values};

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
    /// The backend's control socket
    target: PathBuf,
    /// slow-disk: each host call waits from half of this to all of it [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// slow-disk: how long the disk stays slow [default: 10s]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// kill-tender: return at once, and let the tender die when it reaches this point
    #[arg(long, value_name = "FAILPOINT", value_parser = values::variant::<Failpoint>())]
    at: Option<Failpoint>,
    /// Pass the failpoint this many times first
    #[arg(long, value_name = "COUNT", default_value_t = 0, requires = "at")]
    skip: u64,
}

impl Chaos {
    pub fn run(self) -> Result<(), CliError> {
        let Self::Inject(Inject { fault, target, delay, duration, at, skip }) = self;
        let request = match (fault, at, delay.or(duration)) {
            (Fault::SlowDisk, None, _) => Request::SlowDisk {
                delay: delay.unwrap_or(SLOW_DISK_DELAY),
                duration: duration.unwrap_or(SLOW_DISK_DURATION),
            },
            (Fault::KillTender, Some(at), None) => Request::Failpoint { at, skip },
            (_, None, None) => Request::Inject(fault),
            _ => {
                return Err(CliError::Usage(
                    "--delay and --for go with slow-disk, and --at goes with kill-tender",
                ));
            }
        };
        let status = Client::new(&target).ask(&request)?;
        let summary = match request {
            Request::SlowDisk { delay, duration } => {
                format!(
                    "host calls wait up to {} for the next {}",
                    format_duration(delay),
                    format_duration(duration)
                )
            }
            Request::Failpoint { at, .. } => format!("the tender will die at {}", <&str>::from(at)),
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
