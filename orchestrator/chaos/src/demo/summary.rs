//! The tables that end the demo.

use std::io::{self, Write};

use bulkhead_backends::control::Recovery;
use tabwriter::TabWriter;

use crate::statistics::percentile;
use crate::test_bed::guest::Report;
use bulkhead_client::values::millis;

pub fn print(services: &[(&str, Vec<Recovery>)], report: &Report) -> io::Result<()> {
    let mut out = TabWriter::new(io::stdout());
    writeln!(
        out,
        "\nSERVICE\tCAUSE\tFAULTS\tWITH REPLAY\tREQUESTS REPLAYED\tSTALL MEDIAN\tSTALL P99"
    )?;
    for (service, recoveries) in services {
        let mut causes: Vec<_> = recoveries.iter().map(|recovery| recovery.cause).collect();
        causes.sort_by_key(|&cause| cause as u8);
        causes.dedup();
        for cause in causes {
            let caused: Vec<_> =
                recoveries.iter().filter(|recovery| recovery.cause == cause).collect();
            write_row(&mut out, &format!("{service}\t{cause}"), &caused)?;
        }
        write_row(&mut out, &format!("{service}\tall"), &Vec::from_iter(recoveries))?;
    }
    writeln!(
        out,
        "A stall is the time to detect plus the time to restore, as the host measured them.\n"
    )?;

    let (tally, traffic) = (report.tally.unwrap_or_default(), report.traffic.unwrap_or_default());
    writeln!(out, "DISK REQUESTS\tBLOCKS VERIFIED\tERRORS\tMISMATCHES\tKERNEL COMPLAINTS")?;
    writeln!(
        out,
        "{}\t{}\t{}\t{}\t{}",
        tally.requests,
        tally.blocks_verified,
        tally.errors,
        tally.mismatches,
        report.kernel_log.len()
    )?;
    writeln!(
        out,
        "\nPINGS\tLOST\tREORDERED\tDUPLICATED\tTCP BYTES VERIFIED\tERRORS\tMISMATCHES\tCARRIER CHANGES"
    )?;
    let counts = [
        traffic.pings,
        traffic.pings.saturating_sub(traffic.pings_answered),
        traffic.pings_reordered,
        traffic.pings_duplicated,
        traffic.bytes_verified,
        traffic.errors,
        traffic.mismatches,
        traffic.carrier_changes,
    ];
    writeln!(out, "{}", counts.map(|count| count.to_string()).join("\t"))?;
    let files = report.files.unwrap_or_default();
    writeln!(out, "\nFILE OPERATIONS\tFILES VERIFIED\tERRORS\tMISMATCHES")?;
    writeln!(
        out,
        "{}\t{}\t{}\t{}",
        files.requests, files.blocks_verified, files.errors, files.mismatches
    )?;
    for line in &report.kernel_log {
        writeln!(out, "{}", line.trim_end())?;
    }
    if report.is_clean() {
        writeln!(out, "\nThe guest noticed nothing.")?;
    }
    out.flush()
}

fn write_row(out: &mut impl Write, label: &str, recoveries: &[&Recovery]) -> io::Result<()> {
    let mut stalls: Vec<_> =
        recoveries.iter().filter_map(|recovery| recovery.stall_micros()).collect();
    let with_replay = recoveries.iter().filter(|recovery| recovery.requests_replayed > 0).count();
    let replayed: u64 =
        recoveries.iter().map(|recovery| u64::from(recovery.requests_replayed)).sum();
    let [median, p99] = [50, 99].map(|percent| millis(percentile(&mut stalls, percent)));
    writeln!(out, "{label}\t{}\t{with_replay}\t{replayed}\t{median}\t{p99}", recoveries.len())
}
