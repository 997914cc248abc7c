//! `bulkhead image`: builds the Linux image of a domain.

use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_linux_abi::engine::Engine;
use clap::Subcommand;
use indicatif::{HumanBytes, ProgressBar};

use super::{CliError, values};
use bulkhead_linux_images::{build_image, usual_image};

/// The subcommands of `bulkhead image`.
#[derive(Subcommand)]
pub enum Image {
    /// Make the Linux image in which an engine runs, from the distribution's kernel and the daemon on this host
    Build {
        #[arg(value_parser = values::variant::<Engine>())]
        engine: Engine,
        /// The daemon's program [default: qemu-storage-daemon, SPDK's vhost or virtiofsd, on PATH]
        #[arg(long, value_name = "FILE")]
        daemon: Option<PathBuf>,
        /// [default: ~/.cache/bulkhead/images/ENGINE, where backends look]
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
}

impl Image {
    pub fn run(self) -> Result<(), CliError> {
        let Self::Build { engine, daemon, output } = self;
        let dir: PathBuf =
            path::absolute(output.map_or_else(|| usual_image(engine), Ok)?)?.components().collect();
        let (daemon, progress) =
            (daemon.map(path::absolute).transpose()?, ProgressBar::new_spinner());
        progress.enable_steady_tick(Duration::from_millis(100));
        let step = |step: &str| {
            if progress.is_hidden() {
                let _ = writeln!(io::stderr(), "{step}");
            } else {
                progress.set_message(step.to_owned());
            }
        };
        let built = build_image(engine, daemon.as_deref(), &dir, step);
        progress.finish_and_clear();
        built?;
        let bytes = std::fs::read_dir(&dir)?
            .flatten()
            .flat_map(|entry| entry.metadata())
            .map(|file| file.len())
            .sum();
        Ok(writeln!(io::stdout(), "built {} ({})", dir.display(), HumanBytes(bytes))?)
    }
}
