//! Compares Bulkhead with its peers in one table, printed and written to `target/bench.json`. It fails if a target
//! is missed.
//!
//! Name groups to run only those: `cargo bench --bench peers -- disk net`.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

mod backup;
mod bridge;
mod crowded;
mod direct;
mod disk;
mod fs;
mod guest;
mod migration;
mod net;
mod qcow2;
mod scale;
mod spdk;
mod table;

use std::process::ExitCode;

use self::table::Table;

type Group = fn(&mut Table);

const GROUPS: [(&str, Group); 20] = [
    ("crowded", crowded::compare),
    ("crowded-fs", fs::compare_crowded),
    ("crowded-net", net::compare_crowded),
    ("disk", disk::compare_cached),
    ("luks", disk::compare_encrypted),
    ("qcow2", qcow2::compare),
    ("direct", direct::compare),
    ("spdk", spdk::compare),
    ("net", net::compare_rates),
    ("fs", fs::compare),
    ("disk-stalls", disk::measure_stalls),
    ("net-stalls", net::measure_stalls),
    ("fs-stalls", fs::measure_stalls),
    ("independence", net::measure_independence),
    ("scale", scale::measure),
    ("guest", guest::compare),
    ("boot", guest::compare_boots),
    ("migration", migration::compare),
    ("backup", backup::compare),
    ("restore", backup::measure_restore),
];

fn main() -> ExitCode {
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    assert!(
        named.iter().all(|name| GROUPS.iter().any(|(group, _)| group == name)),
        "there is no such group"
    );
    let mut table = Table::begin();
    for (_, measure) in GROUPS
        .iter()
        .filter(|(group, _)| named.is_empty() || named.iter().any(|name| name == group))
    {
        measure(&mut table);
    }
    table.finish()
}
