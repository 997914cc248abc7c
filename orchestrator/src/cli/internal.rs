//! `bulkhead internal ...`: the helper processes that Bulkhead starts from this executable.

use std::ffi::OsString;
use std::path::Path;

use bulkhead_repository::{FETCHER_ARGS, WORKER_ARGS, run_fetcher, run_worker};
use clap::CommandFactory;

use super::backend::Virtiofsd;
use super::{Cli, CliError};
use crate::convert::{TOOL_ARGS, enter_tool};
use crate::metrics::run_exporter;

/// Runs the helper that `args` name. Their first word is `internal`.
pub fn run(args: &[OsString]) -> Result<(), CliError> {
    match args {
        [_, role, _control] if role == "exporter" => run_exporter()?,
        [_, role, ..] if role == "guest" => bulkhead_chaos::test_bed::guest::run()?,
        [_, role, init, arguments @ ..] if role == TOOL_ARGS[1] => {
            enter_tool(init, arguments).map_err(std::io::Error::other)?
        }
        [_, role, _job] if role == WORKER_ARGS[1] => run_worker()?,
        [_, role, job] if role == FETCHER_ARGS[1] => run_fetcher(Path::new(job))?,
        [_, role, dir] if role == "manual" => write_manual_pages(Path::new(dir))?,
        _ => bulkhead_backend_main::run_internal(args)?,
    }
    Ok(())
}

fn write_manual_pages(dir: &Path) -> std::io::Result<()> {
    clap_mangen::generate_to(Cli::command(), dir)?;
    clap_mangen::generate_to(Virtiofsd::command(), dir)
}
