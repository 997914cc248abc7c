//! Checks on the settings that every backend takes.

use std::fs;
use std::path::Path;

use bulkhead_host::sched::placement::{PlacementError, parse_processors};
use bulkhead_proto::{Invalid, Scheduling};

use crate::daemon::context::Daemon;

pub fn check_isolation(daemon: &Daemon, isolation: &str) -> Result<(), Invalid> {
    let problem = "this host has no usable KVM; the operator can set it to process";
    if isolation == "process" || daemon.has_kvm {
        Ok(())
    } else {
        Err(Invalid::new("spec.isolation", problem))
    }
}

pub fn check_scheduling(scheduling: Option<&Scheduling>) -> Result<(), Invalid> {
    let Some(Scheduling { cgroup, cpus, .. }) = scheduling else { return Ok(()) };
    if !cgroup.is_empty() && !Path::new(cgroup).join("cgroup.procs").exists() {
        return Err(Invalid::new("spec.scheduling.cgroup", format!("{cgroup} is not a cgroup")));
    }
    if cpus.is_empty() {
        return Ok(());
    }
    let wanted =
        parse_processors(cpus).map_err(|problem| Invalid::new("spec.scheduling.cpus", problem))?;
    let own = (!cgroup.is_empty()).then(|| Path::new(cgroup).join("cpuset.cpus.effective"));
    let lists = own.into_iter().chain(["/sys/devices/system/cpu/online".into()]);
    let mut lists = lists.filter_map(|list| parse_processors(&fs::read_to_string(list).ok()?).ok());
    let lacking =
        lists.find_map(|list| wanted.iter().copied().find(|processor| !list.contains(processor)));
    lacking.map_or(Ok(()), |processor| {
        Err(Invalid::new("spec.scheduling.cpus", PlacementError::Processor(processor).to_string()))
    })
}
