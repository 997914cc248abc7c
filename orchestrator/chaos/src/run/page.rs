//! The verdict as one HTML page, which loads nothing and runs nothing.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::plot::plot;
use super::verdict::{BackendSummary, Outcome, Verdict};
use crate::statistics::percentile;
use bulkhead_client::values::millis;

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .2em } h2, summary { font-size: 1.15em; font-weight: 600; margin: 1.6em 0 .5em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3em .8em .3em 0; border-bottom: 1px solid #d8dee4; vertical-align: top; overflow-wrap: anywhere }
th { white-space: nowrap } td:first-child { min-width: 8em }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.passed { color: #1a7f37 } .failed { color: #cf222e; font-weight: 600 } .skipped, .note { color: #59636e }
td.passed, td.failed, td.skipped { white-space: nowrap }
code { background: #f3f5f7; padding: .15em .4em; overflow-wrap: anywhere }
.mark:hover { stroke: #1f2328 }
";

pub fn page(verdict: &Verdict) -> Markup {
    let outcome = if verdict.passed { Outcome::Passed } else { Outcome::Failed };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Chaos run " (outcome) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "Chaos run " span class=(outcome) { (outcome) } }
                p.note { "Bulkhead " (verdict.version) ", from " (verdict.started_at) " for " (verdict.seconds.round()) " s" }
                p { "To make the same choices again: " code { (verdict.command) } }
                (plot(verdict))
                h2 { "Checks" }
                table {
                    @for check in &verdict.checks {
                        tr { td { (check.name) } td class=(check.outcome) { (check.outcome) } td { (check.detail) } }
                    }
                }
                h2 { "Backends" }
                (table(BackendSummary::COLUMNS, 1, verdict.backends.iter().map(BackendSummary::cells)))
                p.note { "A stall is the time to detect plus the time to restore, as the host measured them. It includes any wait for a slow disk, and the time that a stopped tender is given." }
                @for scenario in &verdict.log.scenarios {
                    h2 { (scenario.name) }
                    p.note { (scenario.description) }
                    (steps(verdict, &scenario.name))
                }
                @if !verdict.footprints.is_empty() {
                    details { summary { "Memory and descriptors" } (footprints(verdict)) }
                }
            }
        }
    }
}

/// The first `texts` columns hold text, and the rest hold numbers.
fn table<const N: usize>(
    columns: [&str; N],
    texts: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> Markup {
    html! {
        table {
            tr { @for (index, column) in columns.iter().enumerate() { th.number[index >= texts] { (column) } } }
            @for row in rows {
                tr { @for (index, cell) in row.iter().enumerate() { td.number[index >= texts] { (cell) } } }
            }
        }
    }
}

fn steps(verdict: &Verdict, scenario: &str) -> Markup {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for step in verdict.log.steps.iter().filter(|step| step.scenario == scenario) {
        alike.entry((&step.action, &step.backends)).or_default().push(step);
    }
    let rows = alike.iter().map(|((action, backends), steps)| {
        let recoveries =
            || steps.iter().flat_map(|step| &step.recoveries).map(|observed| &observed.recovery);
        let mut stalls: Vec<_> =
            recoveries().filter_map(|recovery| recovery.stall_micros()).collect();
        [
            action.to_string(),
            backends.join(", "),
            steps.len().to_string(),
            recoveries().count().to_string(),
            recoveries()
                .map(|recovery| u64::from(recovery.requests_replayed))
                .sum::<u64>()
                .to_string(),
            millis(percentile(&mut stalls, 50)),
            millis(percentile(&mut stalls, 100)),
        ]
    });
    table(
        ["Step", "On", "Times", "Recoveries", "Replayed", "Median stall", "Longest stall"],
        2,
        rows,
    )
}

fn footprints(verdict: &Verdict) -> Markup {
    let change = |[early, late]: [u64; 2]| format!("{early} → {late}");
    let rows = verdict.footprints.iter().map(|footprint| {
        [
            footprint.scenario.clone(),
            footprint.process.clone(),
            change(footprint.kibibytes),
            footprint.descriptors.map_or("-".into(), change),
            if footprint.flat { "yes" } else { "no" }.into(),
        ]
    });
    html! {
        p.note { "Medians of each scenario's second quarter and of its last." }
        (table(["Scenario", "Process", "KiB", "Descriptors", "Flat"], 2, rows))
    }
}
