//! The log of a daemon or a backend, on standard error.

use bulkhead_backends::config::Logging;
use tracing::level_filters::LevelFilter;

/// Installs the process's logger. Call it once.
pub fn start(logging: &Logging) {
    // Internal errors are not logged: if standard error is closed, reporting that to standard error would panic.
    let log = tracing_subscriber::fmt()
        .with_writer(crate::plain::stderr)
        .with_max_level(logging.level.parse().unwrap_or(LevelFilter::INFO))
        .with_target(false)
        .log_internal_errors(false);
    if logging.is_json { log.json().flatten_event(true).init() } else { log.init() }
}
