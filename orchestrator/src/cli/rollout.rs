use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_backends::control::{self, Client, Request};
use clap::{Args, Subcommand};

use super::CliError;

#[derive(Subcommand)]
pub enum Rollout {
    /// Replace the tender and the component with fresh ones of the same release
    Restart {
        /// The backend's control socket
        target: PathBuf,
    },
    /// Move to a new release: with no flags, this binary and the image in it
    Upgrade {
        /// The new tender binary, and with no --image the image in it
        #[arg(long, value_name = "FILE")]
        binary: Option<String>,
        /// The new component image
        #[arg(long, value_name = "FILE")]
        image: Option<String>,
        #[command(flatten)]
        trial: Trial,
    },
    /// Go back to the release before the last upgrade or undo
    Undo(Trial),
}

#[derive(Args)]
pub struct Trial {
    /// The backend's control socket
    target: PathBuf,
    /// Any fault within this time rolls the release back
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = humantime::parse_duration)]
    probation: Duration,
}

impl Rollout {
    pub fn run(self) -> Result<(), CliError> {
        let (target, rollout) = match self {
            Self::Restart { target } => (target, control::Rollout::Restart),
            Self::Undo(Trial { target, probation }) => {
                (target, control::Rollout::Undo { probation })
            }
            Self::Upgrade { binary, image, trial: Trial { target, probation } } => {
                let image = image.map(path::absolute).transpose()?;
                let binary = binary
                    .map(path::absolute)
                    .or_else(|| image.is_none().then(std::env::current_exe))
                    .transpose()?;
                (target, control::Rollout::Upgrade { binary, image, probation })
            }
        };
        let release = Client::new(&target).ask(&Request::Rollout(rollout))?.release;
        let (revision, version, image) = (release.revision, release.version, release.image_sha256);
        Ok(writeln!(
            io::stdout(),
            "serving revision {revision}: version {version}, image {image:.12}"
        )?)
    }
}
