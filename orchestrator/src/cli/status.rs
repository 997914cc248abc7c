//! `bulkhead status`: one backend's state, as text or JSON.

use std::io::{self, Write};

use bulkhead_backends::config::Keep;
use bulkhead_backends::control::{PortStatus, Recovery, ShareStatus, Status};
use clap::{Args, ValueEnum};
use tabwriter::TabWriter;

use super::session::{Target, backend_status};
use super::values::millis;
use super::{CliError, Session, host};
use crate::plain;

const SHOWN_RECOVERIES: usize = 10;

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// The arguments of `bulkhead status`.
#[derive(Args)]
pub struct Options {
    /// volume/NAME, network/NAME, share/NAME, component/NAME, or a backend's control socket
    #[arg(required_unless_present = "all")]
    target: Option<String>,
    /// Every backend that you run on this host, or those whose names begin so
    #[arg(long, value_name = "PREFIX", num_args = 0..=1, default_missing_value = "", conflicts_with = "target")]
    all: Option<String>,
    /// JSON has every field, and the requests in flight at each recovery
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let Some(target) = &self.target else {
            return Ok(host::print_all(
                &self.all.unwrap_or_default(),
                matches!(self.output, Format::Json),
            )?);
        };
        let status = match session.open_target(target).await? {
            Target::Socket(client) => client.status()?,
            Target::Object(mut api, reference) => {
                backend_status(api.inspect(reference.unwrap_or_default()).await?)?
            }
        };
        match self.output {
            Format::Json => writeln!(
                plain::stdout(),
                "{}",
                serde_json::to_string_pretty(&status).map_err(io::Error::from)?
            )?,
            Format::Text => print_status(&status)?,
        }
        Ok(())
    }
}

fn print_status(status: &Status) -> io::Result<()> {
    let release = &status.release;
    let pid = |pid: Option<i32>| pid.map_or("none".into(), |pid| pid.to_string());
    let mut out = TabWriter::new(plain::stdout());
    let trouble = host::trouble(status).map(|trouble| format!(": {trouble}"));
    writeln!(out, "State:\t{}{}", status.state, trouble.unwrap_or_default())?;
    let state = |connected| if connected { "connected" } else { "listening" };
    if let Some(disk) = &status.disk {
        let access = if disk.read_only { "read-only" } else { "writable" };
        writeln!(
            out,
            "Disk:\t{} ({} bytes, {access}, {})",
            disk.image.display(),
            disk.bytes,
            disk.cache
        )?;
        if let Some(format) = &disk.format {
            writeln!(out, "Format:\t{format}{}", if disk.encrypted { ", encrypted" } else { "" })?;
        }
        for file in &disk.backing {
            writeln!(out, "Backing:\t{} ({})", file.path.display(), file.format)?;
        }
        for (limit, unit) in [(disk.limits.requests, "requests"), (disk.limits.bytes, "bytes")] {
            if limit > 0 {
                writeln!(out, "Limit:\t{limit} {unit} a second")?;
            }
        }
        if let Some(error) = &disk.image_error {
            writeln!(out, "Image error:\t{error}")?;
        }
        if disk.host_errors > 0 || disk.flush_failed {
            let flushes = if disk.flush_failed {
                "; writes were lost, so flushes fail until that is acknowledged"
            } else {
                ""
            };
            writeln!(out, "Host errors:\t{}{flushes}", disk.host_errors)?;
        }
        writeln!(out, "Port:\t{} ({})", status.socket.display(), state(status.connected))?;
    }
    if let Some(share) = &status.share {
        let access = if share.read_only { "read-only" } else { "writable" };
        writeln!(out, "Share:\t{} ({access}, cache {})", share.directory.display(), share.cache)?;
        let ShareStatus { handles, max_handles, open_files, max_open_files, lock_waits, .. } =
            share;
        writeln!(
            out,
            "Handles:\t{handles} of {max_handles}, {open_files} of {max_open_files} open, {lock_waits} waits for a lock"
        )?;
    }
    if !status.is_switch() {
        for port in &status.ports {
            writeln!(out, "Port:\t{} ({})", port.name.escape_debug(), state(port.connected))?;
        }
    }
    if let Some(error) = &status.last_port_error {
        writeln!(out, "Last port error:\t{error}")?;
    }
    writeln!(out, "Component:\tgeneration {}, {} isolation", status.generation, status.isolation)?;
    if let Some(domain) = &status.domain {
        let engine =
            domain.engine.map_or("the upstream daemon".into(), |engine| engine.to_string());
        let vm = domain.vmm.zip(domain.started_from).map(|(vmm, from)| match from {
            Keep::Nothing => format!(" under {vmm}, last booted cold"),
            from => format!(" under {vmm}, last restored from the {from}'s snapshot"),
        });
        writeln!(
            out,
            "Domain:\t{engine}{}; pid {}, spare {}",
            vm.unwrap_or_default(),
            pid(status.component_pid),
            pid(domain.spare_pid)
        )?;
        if let Some(error) = &domain.snapshot_error {
            writeln!(out, "Last snapshot error:\t{}", error.escape_debug())?;
        }
    }
    let fallback = match (release.on_probation, release.on_previous_image) {
        (true, _) => " (on probation)",
        (false, true) => " (fell back to the previous image)",
        (false, false) => "",
    };
    writeln!(
        out,
        "Release:\trevision {}, version {}, image {:.12}{fallback}",
        release.revision, release.version, release.image_sha256
    )?;
    let [tender, standby, deputy] =
        [status.tender_pid, status.standby_pid, status.deputy_pid].map(pid);
    // A tenant is told no pids.
    if status.supervisor_pid != 0 {
        writeln!(
            out,
            "Processes:\ttender {tender}, standby {standby}, supervisor {}, deputy {deputy}",
            status.supervisor_pid
        )?;
    }
    if let Some(error) = &status.start_error {
        writeln!(out, "Cannot start one:\t{error}")?;
    }
    writeln!(
        out,
        "Requests:\t{} in flight, {} completed, {} replayed, {} malformed, {} poison",
        status.requests_in_flight,
        status.requests_completed,
        status.requests_replayed,
        status.requests_malformed,
        status.requests_poisoned
    )?;
    writeln!(out, "Recoveries:\t{}", status.recovery_count)?;
    out.flush()?;
    if status.is_switch() {
        print_ports(&status.ports)?;
    }
    if !status.recoveries.is_empty() {
        writeln!(plain::stdout())?;
    }
    print_recoveries(&status.recoveries[status.recoveries.len().saturating_sub(SHOWN_RECOVERIES)..])
}

fn print_ports(ports: &[PortStatus]) -> io::Result<()> {
    let mut out = TabWriter::new(plain::stdout());
    if !ports.is_empty() {
        writeln!(out, "\nPORT\tCONNECTED\tLEASE\tLEARNED\tSENT\tRECEIVED\tDISCARDED\tDROPPED")?;
    }
    for port @ PortStatus {
        name, connected, learned_addresses, frames_sent, frames_received, ..
    } in ports
    {
        let [discarded, dropped] = [&port.discarded, &port.dropped].map(|counts| {
            let counts = counts.iter().filter(|&(_, &count)| count > 0);
            let listed: Vec<_> =
                counts.map(|(reason, count)| format!("{reason}={count}")).collect();
            if listed.is_empty() { "0".into() } else { listed.join(",") }
        });
        let (name, lease) =
            (name.escape_debug(), port.lease.map_or("-".into(), |lease| lease.to_string()));
        writeln!(
            out,
            "{name}\t{connected}\t{lease}\t{learned_addresses}\t{frames_sent}\t{frames_received}\t{discarded}\t{dropped}"
        )?;
    }
    out.flush()
}

pub fn print_recoveries(recoveries: &[Recovery]) -> io::Result<()> {
    let mut out = TabWriter::new(plain::stdout());
    if !recoveries.is_empty() {
        writeln!(out, "GENERATION\tTIME\tCAUSE\tSTEP\tDETECT\tRESTORE\tREPLAYED\tMESSAGE")?;
    }
    for Recovery {
        generation,
        time,
        cause,
        step,
        detect_micros,
        restore_micros,
        requests_replayed,
        message,
        ..
    } in recoveries
    {
        let step = step.map_or("takeover".into(), |step| step.to_string());
        let (detect, restore, message) =
            (millis(*detect_micros), millis(*restore_micros), message.as_deref().unwrap_or("-"));
        writeln!(
            out,
            "{generation}\t{time}\t{cause}\t{step}\t{detect}\t{restore}\t{requests_replayed}\t{message}"
        )?;
    }
    out.flush()
}
