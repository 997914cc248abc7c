//! Tests that wait far more than they compute. In a run of the whole suite they go one after the
//! other beside the rest, each in a process of its own.

use std::collections::BTreeMap;
use std::process::{Command, Output};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};

use libtest_mimic::{Failed, Trial};

const WAITING: [&str; 6] = [
    "host_disk::a_disk_that_stalls",
    "full_disk::",
    "identity::",
    "machine_health::",
    "model::",
    "uplinks::nat_lets_out",
];

static OUTPUTS: Mutex<BTreeMap<String, Receiver<Output>>> = Mutex::new(BTreeMap::new());

/// Starts them, and moves them to the end of the list, where they only report.
pub fn start(trials: &mut [Trial]) {
    let is_waiting = |trial: &Trial| WAITING.iter().any(|prefix| trial.name().starts_with(prefix));
    trials.sort_by_key(is_waiting);
    let mut runs = Vec::new();
    for trial in trials.iter().filter(|trial| is_waiting(trial)) {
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

/// None for a test that is to run in this process.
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
