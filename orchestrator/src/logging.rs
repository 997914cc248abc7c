//! The flag that chooses the format of a log.

pub use bulkhead_backend_main::logging::start;
use bulkhead_backends::config::Logging;
use tracing::level_filters::LevelFilter;

// The choice between a text and a JSON log. Clap would show a doc comment as help.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct LogFormat {
    /// Log lines of text, or one JSON object to a line
    #[arg(long = "log-format", value_name = "FORMAT", default_value = "text", action = clap::ArgAction::Set,
        value_parser = bulkhead_client::values::one_of([("text", false), ("json", true)]))]
    pub is_json: bool,
}

impl LogFormat {
    pub fn at(self, level: LevelFilter) -> Logging {
        Logging { is_json: self.is_json, level: level.to_string() }
    }
}
