//! Tests that run inside an emulated AMD host, whose KVM is the ordinary kind whatever this host has.

use std::fs;
use std::process::Command;
use std::time::Duration;

use bulkhead::demo::{await_progress, guest};
use bulkhead::linux::{Accelerator, Console, Initramfs, Kernel, QEMU, qemu_command};
use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Backend, Site, program};

use crate::guests::{assert_clean, lose_everything};
use crate::needs::find_program;
use crate::recovery::survive_faults;

crate::tests! {
    the_monitor_recovers_on_amd_kvm [Program(QEMU), Program("busybox")],
    cloud_hypervisor_survives_faults_and_total_loss [Program(QEMU), Program("busybox"), Program("cloud-hypervisor")],
    firecracker_survives_faults [Program(QEMU), Program("busybox"), Program("firecracker")],
}

/// Set inside the emulated host, to the test that this binary should run there.
pub const INNER_TEST: &str = "BULKHEAD_INNER_TEST";
const VERDICT: &str = "inner test ended with";
const EMULATED_PATIENCE: Duration = Duration::from_secs(280);

/// The suite goes one folder below the binary that it tests, as Cargo has it.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /var/tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t tmpfs tmp /var/tmp
mkdir /dev/pts; mount -t devpts pts /dev/pts
for module in /modules/*; do insmod "$module"; done
RUST_BACKTRACE=0 /bin/deps/suite
echo "inner test ended with $?"
poweroff -f
"#;

fn run_in_emulated_host(test: &str, vmm: Option<&str>) {
    let (site, kernel) = (Site::default(), Kernel::get(|_| {}).unwrap());
    let mut initramfs = Initramfs::create(&site.path("host")).unwrap();
    initramfs.add_file("/init", INIT.as_bytes()).unwrap();
    initramfs.add_modules(&kernel, &["irqbypass", "kvm", "ccp", "kvm-amd"]).unwrap();
    initramfs.add_program("/bin/bulkhead", &program()).unwrap();
    initramfs.add_program("/bin/deps/suite", &std::env::current_exe().unwrap()).unwrap();
    for name in ["busybox"].into_iter().chain(vmm) {
        initramfs.add_program(&format!("/bin/{name}"), &find_program(name).unwrap()).unwrap();
    }
    if vmm.is_some() {
        guest::write_initramfs(&site.path("guest"), &kernel, &program()).unwrap();
        initramfs.add_file("/guest/initramfs", &fs::read(site.path("guest")).unwrap()).unwrap();
        initramfs.add_file("/guest/kernel", &fs::read(&kernel.image).unwrap()).unwrap();
    }
    initramfs.finish().unwrap();

    let mut qemu = qemu_command(
        Accelerator::Tcg,
        &kernel,
        &site.path("host"),
        2048,
        &format!("{INNER_TEST}={test}"),
    );
    qemu.args(["-cpu", "EPYC,+svm,+npt", "-no-reboot"]);
    let mut console = Console::spawn(qemu).unwrap();
    let verdict =
        console.expect(VERDICT, EMULATED_PATIENCE).unwrap_or_else(|error| panic!("{error}"));
    console.transcript.retain(|line| !line.contains("TCG doesn't support"));
    assert!(verdict == "0", "{}", console.transcript.join("\n"));
    print!("{}", console.transcript.last().unwrap().split(VERDICT).next().unwrap());
}

pub fn run_inner(test: &str) {
    // Emulation makes the component many times slower.
    let flags = ["--isolation", "microvm", "--hang-budget", "250ms", "--stuck-after", "10s"];
    let mut backend = Backend::start(&flags);
    let socket = backend.socket.to_str().unwrap().to_owned();
    let arguments =
        format!("console=ttyS0 quiet panic=-1 reboot=k no_timer_check {}", guest::KERNEL_ARGUMENTS);
    let mut vmm = Command::new(format!("/bin/{test}"));
    match test {
        "monitor" => return survive_faults(&backend, 100),
        "cloud-hypervisor" => {
            vmm.args([
                "--kernel",
                "/guest/kernel",
                "--initramfs",
                "/guest/initramfs",
                "--cmdline",
                &arguments,
            ]);
            vmm.args(["--memory", "size=256M,shared=on", "--serial", "tty", "--console", "off"]);
            vmm.args(["--disk", &format!("vhost_user=true,socket={socket}")]);
        }
        _ => {
            let machine = serde_json::json!({
                "boot-source": {"kernel_image_path": "/guest/kernel", "initrd_path": "/guest/initramfs", "boot_args": arguments},
                "drives": [{"drive_id": "disk", "is_root_device": false, "socket": socket, "cache_type": "Writeback"}],
                "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
            });
            vmm.args([
                "--no-api",
                "--enable-pci",
                "--config-file",
                &backend.write("machine.json", machine.to_string().as_bytes()),
            ]);
        }
    }
    let mut console = Console::spawn(vmm).unwrap();
    console.expect(guest::READY, EMULATED_PATIENCE / 2).unwrap_or_else(|error| panic!("{error}"));
    println!("the guest is up");
    for fault in [Fault::Crash, Fault::KillTender].repeat(20) {
        await_progress(&backend.control, 20).unwrap();
        backend.inject(fault);
    }
    println!("it has survived the faults");
    // Firecracker never reconnects.
    if test == "cloud-hypervisor" {
        lose_everything(&mut backend, 3);
    }
    assert_clean(&mut console);
}

fn the_monitor_recovers_on_amd_kvm() {
    run_in_emulated_host("monitor", None);
}

fn cloud_hypervisor_survives_faults_and_total_loss() {
    run_in_emulated_host("cloud-hypervisor", Some("cloud-hypervisor"));
}

fn firecracker_survives_faults() {
    run_in_emulated_host("firecracker", Some("firecracker"));
}
