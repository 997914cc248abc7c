//! Machines under QEMU, run by the daemon.

use std::fs;

use bulkhead_chaos::test_bed::guest::{POWERING_OFF, READY};
use bulkhead_e2e::backend::kill;
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::qemu::{Console, QEMU};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_linux_images::Kernel;
use serde_json::Value;

use crate::command_line::{assert_has, refusal};
use crate::objects::{refused, volume};
use crate::recovery::field;

crate::tests! {
    the_examples_apply_and_their_machine_boots [Kvm, Program(QEMU)],
    a_machine_stops_gracefully_and_follows_its_spec [Kvm, Program(QEMU)],
    restart_policies_decide_what_follows_an_exit [Program(QEMU)],
    a_vmm_is_unprivileged_and_its_arguments_stay_text [Kvm, Root, Program(QEMU)],
    what_this_host_cannot_run_is_refused_at_apply,
}

pub fn machine(name: &str, spec: &str) -> String {
    manifest("Machine", &format!("name: {name}"), &format!("image: linux, {spec}"))
}

pub fn vmm_pid(machine: &Value) -> Option<i32> {
    machine["status"]["pid"].as_i64().map(|pid| pid as i32)
}

fn the_examples_apply_and_their_machine_boots() {
    let daemon = Daemon::start(&[]);
    daemon.guest_image();
    let kernel = Kernel::get(|_| {}).unwrap().image;
    fs::create_dir(daemon.site.path("examples")).unwrap();
    for example in
        fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).unwrap().flatten()
    {
        // Adapt only the host paths, and the kernel arguments that the test's initramfs needs.
        let text = fs::read_to_string(example.path()).unwrap();
        let text = text
            .replace(": /vmlinuz", &format!(": {kernel:?}"))
            .replace(": /initrd.img", &format!(": {:?}", daemon.site.path("initramfs")));
        let text = text.replace("/run/", daemon.site.path("").to_str().unwrap());
        let text = text.replace(
            "cmdline: quiet",
            &format!("cmdline: quiet {}", bulkhead_chaos::test_bed::guest::KERNEL_ARGUMENTS),
        );
        fs::write(daemon.site.path("examples").join(example.file_name()), text).unwrap();
    }
    assert_eq!(daemon.run("apply -f examples").matches(" created").count(), 8);
    daemon.run("wait -f examples --timeout=1m");
    let mut console = daemon.attach("web");
    daemon.await_progress("volume/data", 100);
    assert_eq!(console.assert_clean().serial, "data");
    console.type_in(b"\x1d");
    assert!(console.exits_cleanly());

    assert_has(&daemon.run("top machines"), "machine/web");
    assert_eq!(daemon.run("logs web --tail 1").lines().count(), 1);
    assert_has(&refusal(&mut daemon.command("delete volume data")), "in use by machine/web");
    assert_has(&refusal(&mut daemon.command("delete image linux")), "in use by machine/web");
    daemon.run("delete -f examples");
    daemon.assert_nothing_left();
}

fn a_machine_stops_gracefully_and_follows_its_spec() {
    let daemon = Daemon::start(&[]);
    let web = |spec: &str| machine("web", &format!("volumes: [data], stopTimeout: 5m, {spec}"));
    daemon.apply(&(daemon.guest_image() + &volume("data", "size: 16Mi") + &web("")));
    let mut log = Console::spawn(daemon.command("logs -f web"));
    log.expect(READY, TIMEOUT);
    let first = vmm_pid(&daemon.wait("machine/web", "condition=Ready"));

    daemon.apply(&web("restartPolicy: Never"));
    assert_eq!(vmm_pid(&daemon.wait("machine/web", "condition=Ready")), first);
    daemon.run("rollout restart machine/web");
    for marker in [POWERING_OFF, READY] {
        log.expect(marker, TIMEOUT);
    }
    daemon.apply(&(web("memory: 300Mi") + &volume("data", "size: 32Mi")));
    for marker in [POWERING_OFF, READY] {
        log.expect(marker, TIMEOUT);
    }
    assert_eq!(daemon.wait("machine/web", "condition=Ready")["status"]["memory"], "300Mi");
    assert_eq!(daemon.get("volume/data")["status"]["size"], "32Mi");

    daemon.apply(&web("running: false"));
    log.expect(POWERING_OFF, TIMEOUT);
    daemon.wait("machine/web", "phase=Stopped");
    assert_has(&refusal(&mut daemon.command("console web")), "is not running");
    daemon.run("delete machine/web volume/data");
    assert!(log.exits_cleanly());
    daemon.assert_nothing_left();
}

fn restart_policies_decide_what_follows_an_exit() {
    let daemon = Daemon::start(&[]);
    // With no init to run, the guest's kernel panics, and never hears its power button.
    let policy = |name: &str, policy| {
        machine(
            name,
            &format!(
                "memory: 128Mi, cmdline: rdinit=/none, stopTimeout: 100ms, restartPolicy: {policy}"
            ),
        )
    };
    daemon.apply(
        &[
            daemon.guest_image(),
            policy("always", "Always"),
            policy("failure", "OnFailure"),
            policy("never", "Never"),
        ]
        .concat(),
    );
    let end = |name: &str, signal| {
        let pid = vmm_pid(&daemon.wait(&format!("machine/{name}"), "condition=Ready"));
        // Once the guest has printed something, QEMU has started far enough to exit cleanly on SIGTERM.
        eventually("the guest has spoken", || {
            (!daemon.run(&format!("logs {name}")).is_empty()).then_some(())
        });
        bulkhead_host::process::Process::open(pid.unwrap()).unwrap().signal(signal);
    };
    ["always", "failure", "never"].iter().for_each(|name| end(name, rustix::process::Signal::KILL));
    assert_has(&daemon.wait("machine/never", "phase=Failed").to_string(), "SIGKILL");
    for name in ["always", "failure"] {
        daemon.wait(&format!("machine/{name}"), "jsonpath={.status.restarts}=1");
        end(name, rustix::process::Signal::TERM);
    }
    daemon.wait("machine/always", "jsonpath={.status.restarts}=2");
    assert_eq!(daemon.wait("machine/failure", "phase=Succeeded")["status"]["restarts"], 1);
    assert_eq!(daemon.get("machine/never")["status"]["phase"], "Failed");

    // If a VMM outlives its runner, the daemon still finds and stops it.
    let pid = vmm_pid(&daemon.wait("machine/always", "condition=Ready"));
    assert!(kill(Some(field(pid, "PPid") as i32)).ends_within(TIMEOUT));
    assert_eq!(vmm_pid(&daemon.get("machine/always")), pid);
    daemon.run("delete machines --all");
    daemon.assert_nothing_left();
}

/// Asserts that the VMM runs as its own user, with no capabilities or network, under seccomp.
pub fn assert_confined(pid: Option<i32>) {
    assert!(field(pid, "Uid") >= 0x7400_0000 && field(pid, "CapEff") == 0);
    let proc = format!("/proc/{}", pid.unwrap());
    assert_ne!(
        fs::read_link(format!("{proc}/ns/net")).unwrap(),
        fs::read_link("/proc/self/ns/net").unwrap()
    );
    // Cloud Hypervisor's first thread only waits for the others, and has no filter.
    let threads = fs::read_dir(format!("{proc}/task"))
        .unwrap()
        .flatten()
        .map(|task| task.file_name().to_str().unwrap().parse().ok());
    let filters: Vec<_> =
        threads.filter(|&thread| thread != pid).map(|thread| field(thread, "Seccomp")).collect();
    assert!(!filters.is_empty() && filters.iter().all(|&mode| mode == 2), "{filters:?}");
}

fn a_vmm_is_unprivileged_and_its_arguments_stay_text() {
    let daemon = Daemon::start(&[]);
    let cmdline = format!(
        "-monitor stdio ,file=/etc/passwd $(id) {}",
        bulkhead_chaos::test_bed::guest::KERNEL_ARGUMENTS
    );
    let spec = format!("volumes: [data], stopTimeout: 0s, cmdline: {cmdline:?}");
    daemon.apply(
        &[
            daemon.guest_image(),
            volume("data", "size: 16Mi"),
            volume("other", "size: 1Mi"),
            machine("web", &spec),
        ]
        .concat(),
    );
    daemon.attach("web");
    assert_has(&daemon.run("logs web"), &cmdline);
    let pid = vmm_pid(&daemon.wait("machine/web", "condition=Ready"));
    assert_confined(pid);

    let port_owner = |name| {
        let socket =
            daemon.wait(name, "condition=Ready")["status"]["socket"].as_str().unwrap().to_owned();
        u64::from(std::os::unix::fs::MetadataExt::uid(&fs::metadata(socket).unwrap()))
    };
    assert_eq!([port_owner("volume/data"), port_owner("volume/other")], [field(pid, "Uid"), 0]);
}

fn what_this_host_cannot_run_is_refused_at_apply() {
    let site = bulkhead_e2e::backend::Site::default();
    let daemon = Daemon::start_with(None, &[], |serve| _ = serve.env("PATH", site.dir.path()));
    let image = manifest("Image", "name: linux", &format!("kernel: {:?}", site.image));
    for (vmm, program) in [
        ("qemu", "qemu-system-x86_64"),
        ("cloud-hypervisor", "cloud-hypervisor"),
        ("firecracker", "firecracker"),
    ] {
        let message = refused(&daemon, &(image.clone() + &machine("web", &format!("vmm: {vmm}"))));
        assert_has(
            &message,
            &format!("spec.vmm: this host cannot run {vmm}: {program} is not on PATH"),
        );
    }
}
