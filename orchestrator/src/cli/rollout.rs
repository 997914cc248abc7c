//! `bulkhead rollout`: restarts, upgrades and rolls back under load.

use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_backend_main::executable;
use bulkhead_backends::control::{self, Request};
use bulkhead_proto::RolloutRequest;
use bulkhead_proto::rollout_request::Action;
use clap::{Args, Subcommand};

use super::session::{Target, backend_status};
use super::{CliError, Session, host};

/// The subcommands of `bulkhead rollout`.
#[derive(Subcommand)]
pub enum Rollout {
    /// Replace the tender and the component with fresh ones of the same release, or restart a machine
    Restart {
        /// KIND/NAME, or a backend's control socket
        target: String,
    },
    /// Move to a new release: with no flags, the daemon's binary, or for a control socket and --all this one
    Upgrade {
        /// The new tender binary, and with no --image the image in it
        #[arg(long, value_name = "FILE")]
        binary: Option<String>,
        /// The new component image
        #[arg(long, value_name = "FILE")]
        image: Option<String>,
        /// volume/NAME, network/NAME, share/NAME, component/NAME, or a backend's control socket
        #[arg(required_unless_present = "all")]
        target: Option<String>,
        /// Every backend that you run on this host, or those whose names begin so, until one fails
        #[arg(long, value_name = "PREFIX", num_args = 0..=1, default_missing_value = "", conflicts_with = "target")]
        all: Option<String>,
        /// With --all, how many go at once
        #[arg(long, value_name = "COUNT", default_value_t = 4, conflicts_with = "target", value_parser = clap::value_parser!(u8).range(1..=32))]
        batch: u8,
        #[command(flatten)]
        trial: ProbationArgs,
    },
    /// Go back to the release before the last upgrade or undo
    Undo {
        /// volume/NAME, network/NAME, share/NAME, component/NAME, or a backend's control socket
        target: String,
        #[command(flatten)]
        trial: ProbationArgs,
    },
}

// The probation of an upgrade or an undo. Clap would show a doc comment as help.
#[derive(Args)]
pub struct ProbationArgs {
    /// Any fault within this time rolls the release back
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = bulkhead_proto::duration::parse)]
    probation: Duration,
}

impl Rollout {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (action, target, probation, files, all) = match self {
            Self::Restart { target } => {
                (Action::Restart, target, Duration::ZERO, [None, None], None)
            }
            Self::Undo { target, trial } => {
                (Action::Undo, target, trial.probation, [None, None], None)
            }
            Self::Upgrade { binary, image, target, all, batch, trial } => (
                Action::Upgrade,
                target.unwrap_or_default(),
                trial.probation,
                [binary, image],
                all.map(|prefix| (prefix, batch)),
            ),
        };
        let [binary, image] = files.map(|file| file.map(path::absolute).transpose());
        let (binary, image) = (binary?, image?);
        let direct = || {
            Ok::<_, io::Error>(match action {
                Action::Restart => control::Rollout::Restart,
                Action::Undo => control::Rollout::Undo { probation },
                Action::Upgrade if binary.is_none() && image.is_none() => {
                    control::Rollout::Upgrade {
                        binary: Some(executable::for_upgrade(std::env::current_exe()?)),
                        image: None,
                        probation,
                    }
                }
                Action::Upgrade => control::Rollout::Upgrade {
                    binary: binary.clone().map(executable::for_upgrade),
                    image: image.clone(),
                    probation,
                },
            })
        };
        if let Some((prefix, batch)) = all {
            if session.named_namespace().is_some()
                || session.context()?.server.starts_with("https:")
            {
                return Err(CliError::Usage(
                    "--all is for this host, with no remote server or -n; for a namespace write --all NAMESPACE/",
                ));
            }
            return host::upgrade_all(&prefix, batch.into(), direct()?);
        }
        let status = match session.open_target(&target).await? {
            Target::Socket(client) => client.ask(&Request::Rollout(direct()?))?,
            Target::Object(mut api, reference) => {
                let [binary, image] = [binary, image]
                    .map(|file: Option<PathBuf>| file.unwrap_or_default().display().to_string());
                let probation = humantime::format_duration(probation).to_string();
                let report = api
                    .rollout(RolloutRequest {
                        reference,
                        action: action.into(),
                        binary,
                        image,
                        probation,
                    })
                    .await?;
                if report.get_ref().status_json.is_empty() {
                    return Ok(writeln!(io::stdout(), "{target} is restarting")?);
                }
                backend_status(report)?
            }
        };
        let (revision, version, image) =
            (status.release.revision, status.release.version, status.release.image_sha256);
        Ok(writeln!(
            io::stdout(),
            "serving revision {revision}: version {version}, image {image:.12}"
        )?)
    }
}
