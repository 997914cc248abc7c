//! Tests that run inside an emulated AMD host, so that they get ordinary KVM on any real host.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bulkhead_backends::control::{Client, Fault};
use bulkhead_chaos::test_bed::guest;
use bulkhead_e2e::backend::{Backend, Site, backend_program, program};
use bulkhead_e2e::daemon::{Daemon, image_manifest};
use bulkhead_e2e::engine::{self, QSD};
use bulkhead_e2e::qemu::{Console, QEMU, qemu_command};
use bulkhead_e2e::{TIMEOUT, debian13, eventually, seed};
use bulkhead_linux_images::{Initramfs, Kernel};
use bulkhead_vmms::machine::Accelerator;

use crate::domains::{Setting, survive_domain_faults};
use crate::guests::await_progress;
use crate::host_storage;
use crate::machines::{assert_confined, machine, vmm_pid};
use crate::migration::cloud_hypervisor::{migrate_between_backends, migrate_locally_and_restore};
use crate::needs::find_program;
use crate::networks::{member, network};
use crate::objects::volume;
use crate::recovery::survive_faults;
use crate::shares::share;

crate::tests! {
    the_monitor_recovers_on_amd_kvm [Program(QEMU), OnHost, Program("busybox")],
    cloud_hypervisor_survives_faults_and_total_loss [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor")],
    cloud_hypervisor_migrates_and_restores_under_load [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor")],
    cloud_hypervisor_migrates_live_through_faults [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor"), Program("ip")],
    firecracker_survives_faults [Program(QEMU), OnHost, Program("busybox"), Program("firecracker"), Program("jailer")],
    cloud_hypervisor_talks_through_faults [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor")],
    cloud_hypervisor_keeps_its_mount_through_faults [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor")],
    domains_recover_under_cloud_hypervisor [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor"), Program(QSD), Program("virtiofsd")],
    domains_recover_under_firecracker [Program(QEMU), OnHost, Program("busybox"), Program("cloud-hypervisor"), Program("firecracker"), Program(QSD), Program("virtiofsd")],
    firecracker_talks_through_faults_on_a_tap [Program(QEMU), OnHost, Program("busybox"), Program("firecracker"), Program("jailer"), Program("ip")],
}

/// Set inside the emulated host, to the test that this binary should run there.
pub const INNER_TEST: &str = "BULKHEAD_INNER_TEST";
const RECOVERY: &str = "recovery: {hangBudget: 250ms, stuckAfter: 10s}";
const VERDICT: &str = "the test ended with ";
pub const EMULATED_TIMEOUT: Duration = Duration::from_secs(280);

/// What the emulated host's lines to the harness begin with.
const MARK: &str = "emulated host:";
/// The emulated host reports every ten seconds. After this much silence it has stopped.
const SILENCE_LIMIT: Duration = Duration::from_secs(90);

/// Firecracker's jailer cannot pivot out of an initramfs, so everything moves to a tmpfs first. A test that
/// outlasts `DEADLINE` ends with the ends of the logs and a list of the processes.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
if [ ! -d /proc ]; then
  mkdir /new; mount -t tmpfs root /new
  for entry in /*; do [ "$entry" = /new ] || cp -a "$entry" /new; done
  mkdir -p /new/proc /new/sys /new/var/tmp
  exec switch_root /new /init
fi
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mkdir /dev/pts; mount -t devpts pts /dev/pts
for module in /modules/*; do insmod "$module"; done
chgrp 104 /dev/kvm; chmod 660 /dev/kvm
(
  while read -r uptime _ </proc/uptime && [ "${uptime%.*}" -lt "$DEADLINE" ]; do
    read -r load _ </proc/loadavg
    echo "emulated host: up for $uptime s, load $load"
    sleep 10
  done
  tail -n 15 /var/tmp/*/*.log /var/tmp/*/state/run/*/log
  top -b -n 1 | head -n 20
  ps -o pid,stat,args | grep -v '\[.*\]$'
  echo "emulated host: the test ended with a timeout"
) &
PATH=/bin RUST_BACKTRACE=0 /bin/deps/suite
echo "emulated host: the test ended with $?"
poweroff -f
"#;

pub fn run_in_emulated_host(test: &str, vmm: &[&str]) {
    let (site, kernel) = (Site::default(), Kernel::get(|_| {}).unwrap());
    let mut initramfs = Initramfs::create(&site.path("host")).unwrap();
    initramfs.add_file("/init", INIT.as_bytes()).unwrap();
    let mut modules = vec!["irqbypass", "kvm", "ccp", "kvm-amd", "tun", "llc", "stp", "bridge"];
    if test == host_storage::INNER_TEST {
        modules.extend(host_storage::MODULES.split_whitespace());
    }
    initramfs.add_modules(&kernel, &modules).unwrap();
    initramfs.add_program("/bin/bulkhead", &program()).unwrap();
    if let Some(backend) = backend_program() {
        initramfs.add_program("/bin/bulkhead-backend", &backend).unwrap();
    }
    // Put the suite one folder below the binary that it tests, as in Cargo's target directory.
    initramfs.add_program("/bin/deps/suite", &std::env::current_exe().unwrap()).unwrap();
    for name in ["busybox"].iter().chain(vmm) {
        initramfs.add_program(&format!("/bin/{name}"), &find_program(name).unwrap()).unwrap();
    }
    if !vmm.is_empty() {
        guest::write_initramfs(&site.path("guest"), &kernel, &program()).unwrap();
        initramfs.add_file("/guest/initramfs", &fs::read(site.path("guest")).unwrap()).unwrap();
        initramfs.add_file("/guest/kernel", &fs::read(&kernel.image).unwrap()).unwrap();
    }
    let has_domains = test.ends_with("-domains");
    for engine in [QSD, "virtiofsd"].iter().filter(|_| has_domains) {
        for file in fs::read_dir(engine::image(engine)).unwrap().flatten() {
            initramfs
                .add_file(
                    Path::new("/images").join(engine).join(file.file_name()),
                    &fs::read(file.path()).unwrap(),
                )
                .unwrap();
        }
    }
    initramfs.finish().unwrap();

    let deadline = EMULATED_TIMEOUT * (1 + u32::from(has_domains));
    let machine = qemu_command(
        Accelerator::Tcg,
        &kernel,
        &site.path("host"),
        if has_domains { 4096 } else { 2048 },
        &format!(
            "nokaslr {INNER_TEST}={test} BULKHEAD_SEED={} DEADLINE={}",
            seed(),
            deadline.as_secs()
        ),
    );
    // Prefer QEMU 10. Under 7.2's emulation of SVM, a guest of the emulated host now and then stops for good.
    let mut qemu = debian13::command(QEMU);
    for firmware in ["share/qemu", "share/seabios"] {
        qemu.arg("-L").arg(debian13::usr().join(firmware));
    }
    qemu.args(machine.get_args());
    qemu.args(["-cpu", "EPYC,+svm,+npt", "-no-reboot"]);
    let monitor = site.path("monitor");
    qemu.args(["-monitor", &format!("unix:{},server=on,wait=off", monitor.display())]);
    let mut console = Console::spawn(qemu);
    let verdict = loop {
        let Some(line) = console.await_line(MARK, SILENCE_LIMIT) else {
            let state = processor_state(&monitor)
                .unwrap_or_else(|error| format!("QEMU's monitor gave no answer: {error}"));
            panic!(
                "the emulated host has stopped, after:\n{}\n{state}",
                console.transcript.join("\n")
            );
        };
        if let Some(verdict) = line.strip_prefix(VERDICT) {
            break verdict.to_owned();
        }
    };
    assert!(verdict == "0", "{}", console.transcript.join("\n"));
    let marked = console.transcript.iter().filter_map(|line| line.split_once(MARK));
    print!("{}", String::from_iter(marked.map(|(figures, _)| figures)));
}

/// Asks QEMU where the emulated processor is and which interrupts it has pending, and ends QEMU. The kernel runs
/// with `nokaslr`, so its `System.map` names the addresses.
fn processor_state(monitor: &Path) -> io::Result<String> {
    let mut monitor = UnixStream::connect(monitor)?;
    monitor.set_read_timeout(Some(TIMEOUT))?;
    writeln!(monitor, "{}x/16i $pc\ninfo lapic\nquit", "info registers\n".repeat(3))?;
    let answer = io::read_to_string(monitor)?;
    // The monitor echoes each command with escape sequences, and the vector registers say nothing of use.
    let lines = answer.lines().filter(|line| !line.contains('\x1b') && !line.contains("MM"));
    Ok(Vec::from_iter(lines).join("\n"))
}

/// Says how far a test has come, if it runs in the emulated host. The harness shows that when the test fails.
pub fn note_progress(stage: &str) {
    if std::env::var_os(INNER_TEST).is_some() {
        println!("{MARK} {stage}");
    }
}

/// Runs a test inside the emulated host. Emulation is many times slower, so hang budgets are larger.
pub fn run_inner(test: &str) {
    if test == "monitor" {
        return survive_faults(
            &Backend::start(&["--isolation", "microvm", "--hang-budget", "250ms"]),
            100,
        );
    }
    if test == host_storage::INNER_TEST {
        return host_storage::in_emulated_host();
    }
    if test == "migration" {
        return migrate_locally_and_restore();
    }
    if test == "live-migration" {
        return migrate_between_backends();
    }
    let daemon = Daemon::start(&[]);
    let image = image_manifest("/guest/kernel".as_ref(), "/guest/initramfs".as_ref());
    if let Some(vmm) = test.strip_suffix("-network") {
        return talk_through_faults(&daemon, image, vmm);
    }
    if let Some(vmm) = test.strip_suffix("-domains") {
        let images = ["/images/qemu-storage-daemon", "/images/virtiofsd"].map(Path::new);
        // Firecracker has no virtio-fs device, so the tenant is Cloud Hypervisor's either way.
        return survive_domain_faults(
            &daemon,
            Setting { engine: QSD, images, vmm, tenants_vmm: "cloud-hypervisor", guest: image },
        );
    }
    if test == "share" {
        return churn_through_faults(&daemon, image);
    }
    let data = volume("data", &format!("size: 16Mi, {RECOVERY}"));
    daemon.apply(
        &(image
            + &data
            + &machine(
                "web",
                &format!("vmm: {test}, volumes: [data], restartPolicy: Never, stopTimeout: 20s, cloudInit: {{}}"),
            )),
    );
    let pid = vmm_pid(&daemon.wait("machine/web", "condition=Ready"));
    let mut console = daemon.attach("web");
    assert_confined(pid);

    let control = Client::new(&daemon.backend("volume/data").socket.with_file_name("control"));
    for fault in ["crash", "kill-tender"].repeat(20) {
        await_progress(&control, 20);
        daemon.run(&format!("chaos inject {fault} volume/data"));
    }
    let status = control.status().unwrap();
    print!("[{} recoveries, {} replayed] ", status.recovery_count, status.requests_replayed);
    assert!(status.recovery_count >= 40);
    // Skip total loss for Firecracker, which never reconnects.
    for _ in 0..if test == "firecracker" { 0 } else { 3 } {
        daemon.run("chaos inject slow-disk volume/data");
        await_progress(&control, 50);
        daemon.kill_processes(|line| line.contains("/control"));
        eventually("the backend is back", || control.status().ok());
        await_progress(&control, 100);
        assert!(control.status().unwrap().requests_replayed > 0);
    }
    daemon.run("volume resize data 32Mi");
    // Cloud Hypervisor cannot be told of a new size.
    if test == "firecracker" {
        console.shell("until grep -q 65536 /sys/block/vda/size; do sleep 0.1; done");
    }
    console.shell("grep -q instance-id /dev/vdb");
    console.assert_clean_but_for(crate::volumes::GROWTH);
    assert_eq!(vmm_pid(&daemon.get("machine/web")), pid);

    daemon.run("delete machine/web volume/data --wait=false");
    // Firecracker asks for a shutdown with Ctrl-Alt-Del, and this guest has no keyboard driver.
    if test != "firecracker" {
        console.expect(guest::POWERING_OFF, EMULATED_TIMEOUT / 4);
    }
    daemon.run("wait volume/data --for=delete --timeout=2m");
    daemon.assert_nothing_left();
}

fn talk_through_faults(daemon: &Daemon, image: String, vmm: &str) {
    let lan = network("lan", &format!("cidr: 10.7.0.0/24, {RECOVERY}"));
    let machines = [("a", 1), ("b", 2)]
        .map(|(name, vcpus)| member(name, &format!("vmm: {vmm}, vcpus: {vcpus}")));
    daemon.apply(&(image + &lan + &machines[0]));
    let mut guest = daemon.attach("a");
    guest.expect_lease("10.7.0.2/24 gateway  resolvers");
    daemon.apply(&machines[1]);
    daemon.attach("b");
    // Under two emulators a guest cannot keep up with 100 pings a second or with a stream that
    // fills every queue, and its kernel drops the excess. So slow both down.
    guest.shell("cd /proc/sys/net/ipv4; echo 4096 32768 32768 | tee tcp_rmem > tcp_wmem");
    guest.talk_to("10.7.0.3 100ms");
    let control = daemon.control("network/lan");
    for fault in [Fault::Crash, Fault::KillTender].repeat(20) {
        await_progress(&control, 20);
        control.inject(fault).unwrap();
    }
    guest.assert_clean();

    daemon.kill_processes(|line| line.contains("/control"));
    let mut guest = daemon.attach("b");
    guest.shell("until ping -c 1 -W 5 10.7.0.2; do sleep 1; done");
    daemon.run("delete all --all");
    daemon.assert_nothing_left();
}

fn churn_through_faults(daemon: &Daemon, image: String) {
    let mounter = machine("a", "vmm: cloud-hypervisor, mounts: [{share: work}], stopTimeout: 0s");
    daemon.apply(&(image + &share("work", RECOVERY) + &mounter));
    let (mut guest, control) = (daemon.attach("a"), daemon.control("share/work"));
    guest.churn("work");
    for fault in [Fault::Crash, Fault::KillTender].repeat(20) {
        await_progress(&control, 20);
        control.inject(fault).unwrap();
    }
    guest.assert_clean();
    daemon.run("delete all --all");
    daemon.assert_nothing_left();
}

fn cloud_hypervisor_migrates_and_restores_under_load() {
    run_in_emulated_host("migration", &["cloud-hypervisor"]);
}

fn cloud_hypervisor_migrates_live_through_faults() {
    run_in_emulated_host("live-migration", &["cloud-hypervisor", "ip"]);
}

fn cloud_hypervisor_keeps_its_mount_through_faults() {
    run_in_emulated_host("share", &["cloud-hypervisor", "rm"]);
}

fn cloud_hypervisor_talks_through_faults() {
    run_in_emulated_host("cloud-hypervisor-network", &["cloud-hypervisor"]);
}

fn firecracker_talks_through_faults_on_a_tap() {
    run_in_emulated_host("firecracker-network", &["firecracker", "jailer", "ip"]);
}

fn domains_recover_under_cloud_hypervisor() {
    run_in_emulated_host("cloud-hypervisor-domains", &["cloud-hypervisor"]);
}

fn domains_recover_under_firecracker() {
    run_in_emulated_host("firecracker-domains", &["cloud-hypervisor", "firecracker"]);
}

fn the_monitor_recovers_on_amd_kvm() {
    run_in_emulated_host("monitor", &[]);
}

fn cloud_hypervisor_survives_faults_and_total_loss() {
    run_in_emulated_host("cloud-hypervisor", &["cloud-hypervisor"]);
}

fn firecracker_survives_faults() {
    run_in_emulated_host("firecracker", &["firecracker", "jailer"]);
}
