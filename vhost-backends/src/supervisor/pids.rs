//! Checking the component's pid, which a tender writes to the shared state. A chaos run kills that
//! process with the operator's rights, so a compromised tender must not be able to choose it.

use std::fs;

use bulkhead_host::process::Process;

use super::backend::SupervisedBackend;
use crate::domain::runner;

/// How many processes to examine, from the component up through its ancestors. A sealed component's process is a
/// child of its tender's launcher. A domain's process is its runner or the runner's child.
const MAX_DEPTH: usize = 3;

/// The component's pid. `None` unless the kernel says that the process descends from the tender or from a runner of this backend.
pub fn component_pid(backend: &SupervisedBackend, tender: Option<i32>) -> Option<i32> {
    let pid = i32::try_from(backend.shared.component_pid.get()).ok().filter(|&pid| pid > 0)?;
    let parent = |&pid: &i32| Process::open(pid).ok()?.status_field("PPid")?.try_into().ok();
    let mut ancestors = std::iter::successors(Some(pid), parent).take(MAX_DEPTH);
    ancestors.any(|pid| Some(pid) == tender || is_own_runner(backend, pid)).then_some(pid)
}

/// Whether the process is a runner of this backend. A runner can outlive the supervisor that started it, so it is
/// recognized by its arguments.
fn is_own_runner(backend: &SupervisedBackend, pid: i32) -> bool {
    let control = backend.handles.config.control.display();
    let command = format!("bulkhead\0{}\0{control}\0", runner::ARGS.join("\0"));
    // Check `comm` first, since a process can make a read of its `cmdline` block.
    [("comm", "bulkhead-domain\n"), ("cmdline", &command)].iter().all(|(file, expected)| {
        fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|found| found == *expected)
    })
}
