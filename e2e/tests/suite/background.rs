//! Tests that wait more than they compute, or keep only one processor busy. In a run of the whole suite they go beside the rest,
//! in two lanes, each test in a process of its own.

use std::collections::BTreeMap;
use std::process::{Command, Output};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};

use libtest_mimic::{Failed, Trial};

/// The tests of each lane, by the beginning of their names. Each lane takes about ten minutes.
const LANES: [&[&str]; 2] = [
    &[
        "host_disk::a_disk_that_stalls",
        "containment::a_hostile",
        "machine_health::",
        "full_disk::",
        "identity::",
        "model::",
        "shares::a_share_keeps_the_operators_directory",
        "daemon_death::",
        "booting::",
        "libvirt::",
    ],
    &[
        "networks::a_guest_cannot_pass_for_another",
        "uplinks::",
        "chaos::a_guest_loses_only_what_is_poisoned",
        "tenancy::",
        "kubernetes::",
        "host_storage::",
        "frontends::",
        "xdp::",
        "migration::guests::",
    ],
];

/// These tests see every backend of the host, or need a free processor. So they begin only once both lanes have ended.
const ALONE: [&str; 3] = ["monitoring::", "installation::", "polling::"];

/// Where each test that runs in a lane reports to, by its name.
static OUTPUTS: Mutex<BTreeMap<String, Receiver<Output>>> = Mutex::new(BTreeMap::new());

fn is_among(trial: &Trial, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| trial.name().starts_with(prefix))
}

/// Starts the lanes. Their tests move to near the end of the list, where they only report.
pub fn start(trials: &mut [Trial]) {
    trials.sort_by_key(|trial| (is_among(trial, &ALONE), is_among(trial, &LANES.concat())));
    for lane in LANES {
        let mut runs = Vec::new();
        for trial in trials.iter().filter(|trial| is_among(trial, lane)) {
            let (sender, receiver) = channel();
            OUTPUTS.lock().unwrap().insert(trial.name().into(), receiver);
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .args(["--exact", trial.name()])
                .env("BULKHEAD_SEED", bulkhead_e2e::seed().to_string());
            runs.push((command, sender));
        }
        std::thread::spawn(move || {
            for (mut command, sender) in runs {
                let _ = sender.send(command.output().unwrap());
            }
        });
    }
}

/// Waits for the outcome of a test that runs in a lane. Returns none for a test that is to run in this process.
pub fn outcome(name: &str) -> Option<Result<(), Failed>> {
    let receiver = OUTPUTS.lock().unwrap().remove(name)?;
    let Output { status, stdout, stderr } = receiver.recv().unwrap();
    let printed = String::from_utf8_lossy(&[stderr, stdout].concat()).into_owned();
    Some(if status.success() && printed.contains("1 passed") {
        Ok(())
    } else {
        Err(printed.into())
    })
}
