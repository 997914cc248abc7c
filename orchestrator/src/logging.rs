//! The log of a daemon or a backend, on standard error.

use bulkhead_backends::config::Logging;
use tracing::level_filters::LevelFilter;

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct LogFormat {
    /// Log lines of text, or one JSON object to a line
    #[arg(long = "log-format", value_name = "FORMAT", default_value = "text", action = clap::ArgAction::Set,
        value_parser = crate::cli::values::one_of([("text", false), ("json", true)]))]
    pub is_json: bool,
}

impl LogFormat {
    pub fn at(self, level: LevelFilter) -> Logging {
        Logging { is_json: self.is_json, level: level.to_string() }
    }
}

pub fn start(logging: &Logging) {
    // Reporting a closed standard error to standard error would panic.
    let log = tracing_subscriber::fmt()
        .with_writer(crate::plain::stderr)
        .with_max_level(logging.level.parse().unwrap_or(LevelFilter::INFO))
        .with_target(false)
        .log_internal_errors(false);
    if logging.is_json { log.json().flatten_event(true).init() } else { log.init() }
}
