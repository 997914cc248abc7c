//! A backend's cgroup, processors and polling limit.

use std::fs;

use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Site, kill};
use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::load::Load;
use bulkhead_e2e::{TIMEOUT, eventually};

use crate::command_line::{assert_has, refusal};
use crate::needs::own_cgroup;
use crate::networks::network;
use crate::objects::{refused, volume};
use crate::shares::share;

crate::tests! {
    every_process_of_a_backend_keeps_its_cgroup_and_processors [Kvm, Cgroups],
    a_cgroup_or_processor_that_cannot_be_had_is_refused [Kvm],
}

fn every_process_of_a_backend_keeps_its_cgroup_and_processors() {
    let (daemon, cgroup) =
        (Daemon::start(&[]), tempfile::tempdir_in(own_cgroup().unwrap()).unwrap().keep());
    let cpu = rustix::thread::sched_getcpu();
    let scheduling = format!("scheduling: {{cgroup: {cgroup:?}, cpus: '{cpu}', pollLimit: 0s}}");
    daemon.apply(
        &[
            volume("a", &format!("size: 16Mi, {scheduling}")),
            network("b", &scheduling),
            share("c", &scheduling),
        ]
        .concat(),
    );
    let controls = ["volume/a", "network/b", "share/c"].map(|object| daemon.control(object));
    let load = Load::start(&controls[0].status().unwrap().socket);
    for control in &controls {
        kill(Some(
            eventually("it has a deputy", || {
                control.status().ok().filter(|status| status.deputy_pid.is_some())
            })
            .supervisor_pid,
        ))
        .ends_within(TIMEOUT);
        let status = [Fault::KillTender, Fault::Crash].map(|fault| control.inject(fault).unwrap())
            [1]
        .clone();
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap();
        for pid in [status.supervisor_pid, status.tender_pid.unwrap(), status.standby_pid.unwrap()]
        {
            assert!(members.lines().any(|member| member == pid.to_string()));
            assert_has(
                &fs::read_to_string(format!("/proc/{pid}/status")).unwrap(),
                &format!("Cpus_allowed_list:\t{cpu}\n"),
            );
        }
    }
    load.await_requests(5000);
    load.finish();
    daemon.wait("volume/a", "jsonpath={.status.attached}=false");
    daemon.run("delete all --all");
    eventually("the cgroup is empty", || fs::remove_dir(&cgroup).ok());
}

fn a_cgroup_or_processor_that_cannot_be_had_is_refused() {
    let (daemon, site) = (Daemon::start(&[]), Site::default());
    for (scheduling, cause) in [
        ("cgroup: /etc", "is not a cgroup"),
        ("cpus: all", "such as 0-3,8"),
        ("cpus: '1023'", "processor 1023 is offline"),
        ("pollLimit: 1s", "above the most"),
    ] {
        assert_has(
            &refused(&daemon, &volume("a", &format!("size: 1Mi, scheduling: {{{scheduling}}}"))),
            cause,
        );
    }
    assert_has(&refusal(&mut site.command(&["--cpus=1023"])), "processor 1023 is offline");
    assert_has(
        &refusal(site.command(&[]).arg("--cgroup").arg(site.dir.path())),
        "cannot join the cgroup",
    );
}
