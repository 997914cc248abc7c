//! The result of a run, which is also its JSON report. Fields may be added, but never changed or
//! removed.

use std::io::{self, Write};

use bulkhead_backends::control::Status;
use bulkhead_vmms::Isolation;
use serde::Serialize;
use tabwriter::TabWriter;

use super::footprint::Footprint;
use super::play::RunLog;
use super::throughput::Throughput;
use crate::statistics::percentile;
use crate::test_bed::guest::Report;
use bulkhead_client::values::millis;

/// The whole report.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub passed: bool,
    pub seed: u64,
    /// A command line that repeats the run's random choices.
    pub command: String,
    pub version: &'static str,
    pub started_at: String,
    pub seconds: f64,
    pub checks: Vec<Check>,
    pub backends: Vec<BackendSummary>,
    pub guest: Option<Report>,
    pub footprints: Vec<Footprint>,
    #[serde(flatten)]
    pub log: RunLog,
}

/// How one check ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    Skipped,
}

/// One promise, and whether the run kept it.
#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub outcome: Outcome,
    pub detail: String,
}

/// One backend's counts over the run.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendSummary {
    pub name: String,
    pub service: String,
    pub isolation: Isolation,
    pub requests_completed: u64,
    pub requests_replayed: u64,
    pub requests_failed: u64,
    pub recoveries: usize,
    pub median_stall_micros: Option<u64>,
    pub longest_stall_micros: Option<u64>,
    pub throughput: Throughput,
}

impl BackendSummary {
    pub const COLUMNS: [&str; 7] = [
        "Backend",
        "Requests",
        "Replayed",
        "Failed",
        "Recoveries",
        "Median stall",
        "Longest stall",
    ];

    pub fn new(first: &Status, last: &Status, log: &RunLog, throughput: Throughput) -> Self {
        let gain = |count: fn(&Status) -> u64| count(last).saturating_sub(count(first));
        let recoveries: Vec<_> =
            log.recoveries().filter(|observed| observed.backend == first.name).collect();
        let mut stalls: Vec<_> =
            recoveries.iter().filter_map(|observed| observed.recovery.stall_micros()).collect();
        Self {
            name: first.name.clone(),
            service: first.service.clone(),
            isolation: first.isolation,
            requests_completed: gain(|status| status.requests_completed),
            requests_replayed: gain(|status| status.requests_replayed),
            requests_failed: gain(|status| {
                status.requests_poisoned
                    + status.requests_malformed
                    + status.disk.as_ref().map_or(0, |disk| disk.host_errors)
            }),
            recoveries: recoveries.len(),
            median_stall_micros: percentile(&mut stalls, 50),
            longest_stall_micros: percentile(&mut stalls, 100),
            throughput,
        }
    }

    pub fn cells(&self) -> [String; 7] {
        [
            self.name.clone(),
            self.requests_completed.to_string(),
            self.requests_replayed.to_string(),
            self.requests_failed.to_string(),
            self.recoveries.to_string(),
            millis(self.median_stall_micros),
            millis(self.longest_stall_micros),
        ]
    }
}

impl Verdict {
    pub fn print(&self) -> io::Result<()> {
        let plain = |text: &str| text.replace(char::is_control, " ");
        let mut out = TabWriter::new(io::stdout());
        writeln!(out, "\n{}", BackendSummary::COLUMNS.join("\t").to_uppercase())?;
        for backend in &self.backends {
            writeln!(out, "{}", backend.cells().map(|cell| plain(&cell)).join("\t"))?;
        }
        writeln!(out, "\nCHECK\tOUTCOME\tDETAIL")?;
        for Check { name, outcome, detail } in &self.checks {
            writeln!(out, "{name}\t{outcome}\t{}", plain(detail))?;
        }
        out.flush()
    }
}
