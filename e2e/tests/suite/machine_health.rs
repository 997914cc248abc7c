//! A machine's status shows when a backend that it uses is lost or unhealthy.

use std::fs;

use bulkhead_chaos::test_bed::guest::READY;
use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::qemu::{Console, QEMU};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_host::process;
use serde_json::Value;

use crate::command_line::assert_has;
use crate::machines::{machine, vmm_pid};
use crate::networks::{member, network};
use crate::objects::volume;
use crate::shares::share;

crate::tests! {
    a_dead_mount_shows_until_its_machine_is_restarted [Kvm, Program(QEMU)],
    a_machine_is_not_ready_while_its_volume_or_its_network_is_not [Kvm, Program(QEMU)],
}

/// Waits until `machine/web` is not ready for this reason, and returns the object.
#[track_caller]
fn await_reason(daemon: &Daemon, reason: &str, message: &str) -> Value {
    let web =
        daemon.wait("machine/web", &format!("jsonpath={{.status.conditions[0].reason}}={reason}"));
    assert_eq!(web["status"]["phase"], "Running");
    assert_has(&web["status"]["conditions"].to_string(), message);
    let event = daemon.get(&format!("event/machine.web.{}", reason.to_lowercase()));
    assert_has(&event.to_string(), message);
    web
}

fn kill_backend(daemon: &Daemon, object: &str) {
    let control = daemon.control(object);
    let dir = control.path().parent().unwrap().to_str().unwrap();
    daemon.kill_processes(|line| line.starts_with("bulkhead") && line.contains(dir));
}

fn a_dead_mount_shows_until_its_machine_is_restarted() {
    let mut daemon = Daemon::start(&[]);
    let spec = "mounts: [{share: work}], stopTimeout: 0s";
    daemon.apply(&[daemon.guest_image(), share("work", ""), machine("web", spec)].concat());
    let mount = "mkdir /mnt && mount -t virtiofs work /mnt && echo x >>/mnt/file";
    daemon.attach("web").shell(mount);
    let pid = vmm_pid(&daemon.wait("machine/web", "condition=Ready"));
    assert!(!daemon.run("describe machine/web").contains("Warning"));

    kill_backend(&daemon, "share/work");
    assert_eq!(vmm_pid(&await_reason(&daemon, "MountLost", "share/work")), pid);
    daemon.wait("share/work", "condition=Ready");

    // A new daemon must detect the lost mount by itself.
    assert!(daemon.replace(&[]));
    daemon.apply(&machine("web", &format!("{spec}, restartPolicy: OnFailure")));
    await_reason(&daemon, "MountLost", "restart the machine");

    let mut log = Console::spawn(daemon.command("logs -f web"));
    log.expect(READY, TIMEOUT);
    daemon.run("rollout restart machine/web");
    log.expect(READY, TIMEOUT);
    assert_ne!(vmm_pid(&daemon.wait("machine/web", "condition=Ready")), pid);
    daemon.attach("web").shell(mount);
    assert_eq!(fs::read(daemon.state_dir.join("shares/default/work/file")).unwrap(), b"x\nx\n");
}

fn a_machine_is_not_ready_while_its_volume_or_its_network_is_not() {
    let daemon = Daemon::start(&[]);
    let objects =
        [volume("data", "size: 16Mi"), network("lan", ""), member("web", "volumes: [data]")];
    daemon.apply(&(daemon.guest_image() + &objects.concat()));
    let mut guest = daemon.attach("web");
    let pid = vmm_pid(&daemon.wait("machine/web", "condition=Ready"));
    let recovers = || assert_eq!(vmm_pid(&daemon.wait("machine/web", "condition=Ready")), pid);

    // A stopped VMM cannot reconnect, so its device stays lost after the backend's total loss.
    let vmm = process::Process::open(pid.unwrap()).unwrap();
    for (object, reason) in [("volume/data", "DiskLost"), ("network/lan", "InterfaceLost")] {
        vmm.signal(rustix::process::Signal::STOP);
        kill_backend(&daemon, object);
        await_reason(&daemon, reason, object);
        vmm.signal(rustix::process::Signal::CONT);
        recovers();
    }

    // Without its control socket, a backend keeps serving but cannot answer the daemon.
    for (object, reason) in [("network/lan", "NetworkNotReady"), ("volume/data", "VolumeNotReady")]
    {
        let control = daemon.control(object).path().to_owned();
        fs::rename(&control, control.with_extension("away")).unwrap();
        eventually(reason, || {
            let ready = daemon.get("machine/web")["status"]["conditions"][0].to_string();
            (ready.contains(reason) && ready.contains("does not answer")).then_some(())
        });
        await_reason(&daemon, reason, object);
        fs::rename(control.with_extension("away"), &control).unwrap();
        recovers();
    }
    assert_has(&daemon.get("event/machine.web.recovered").to_string(), "has cleared");
    daemon.await_progress("volume/data", 100);
    guest.assert_clean();
}
