//! Compares what programs in a Linux guest feel: on Bulkhead's devices, and on QEMU's own disk and tap with virtiofsd.

use std::fmt::Write;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_backends::control::Fault;
use bulkhead_chaos::local_process::LocalProcess;
use bulkhead_chaos::test_bed::guest::{self, EXITED, READY};
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS, program};
use bulkhead_e2e::image::qemu_img;
use bulkhead_e2e::mount::virtiofsd;
use bulkhead_e2e::namespace::{Namespace, ip};
use bulkhead_e2e::qemu::{Console, QEMU, qemu_command};
use bulkhead_e2e::{TIMEOUT, find_program, run};
use bulkhead_linux_images::Kernel;
use bulkhead_vmms::machine::{Accelerator, Host, Vmm};
use serde_json::Value;

use crate::table::{Reach, Table, interleave, seconds};

const PROGRAMS: [&str; 4] = ["fio", "sqlite3", "iperf3", "tcc"];
pub const CLOUD_IMAGE: &str = "BULKHEAD_CLOUD_IMAGE";
/// The most time that a workload may take, as a multiple of the peer's. It is 0.9 of the peer's speed.
const MOST_TIME: Reach = Reach::AtMost(1.11);
const CRASH_INTERVAL: Duration = Duration::from_millis(100);
const FIO: &str =
    "fio --name=load --filename=/disk/file --size=32m --direct=1 --ioengine=libaio --bs=4k";

/// Each workload's name, its peer, and its command in the guest.
fn workloads() -> [(&'static str, &'static str, String); 7] {
    let fio = |flags| format!("{FIO} {flags} >/dev/null");
    let sqlite = "rm -f /disk/db; (echo 'create table t(x);'; seq 200 | sed 's/.*/insert into t values(&);/') | sqlite3 /disk/db";
    [
        ("fio's random reads at depth 1", "QEMU's disk", fio("--rw=randread --iodepth=1")),
        (
            "fio's random writes at depth 32",
            "QEMU's disk",
            fio("--rw=randwrite --iodepth=32 --loops=3"),
        ),
        ("200 transactions of SQLite", "QEMU's disk", sqlite.into()),
        ("iperf3 to send 256 MiB", "QEMU's tap", "iperf3 -c $HOST -n 256M >/dev/null".into()),
        ("iperf3 to receive 256 MiB", "QEMU's tap", "iperf3 -c $HOST -n 256M -R >/dev/null".into()),
        (
            "tar to unpack 330 files",
            "virtiofsd",
            "cd /share && mkdir new$$ && tar -xf /tree.tar -C new$$".into(),
        ),
        (
            "tcc to compile 300 of them",
            "virtiofsd",
            "cd $(ls -d /share/new* | head -n 1) && tcc -nostdinc -c *.c".into(),
        ),
    ]
}

fn init() -> String {
    format!(
        r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /tmp /disk /share
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
ip link set eth0 up; ip address add "${{HOST%.1}}.2/24" dev eth0
mount -t ext4 /dev/vda /disk && mount -t virtiofs share /share && stty -echo && echo '{READY}'
while read -r line; do sh -c "$line" </dev/null; echo "{EXITED} $?"; done
"#
    )
}

/// Writes a tree of C files that each include ten headers, and returns its archive.
fn source_tree(site: &Site) -> Vec<u8> {
    fs::create_dir(site.path("tree")).unwrap();
    for header in 0..30 {
        let lines = (0..100).map(|line| format!("int declared_{header}_{line}(int);\n"));
        site.write(&format!("tree/{header}.h"), String::from_iter(lines).as_bytes());
    }
    for file in 0..300 {
        let mut text = String::new();
        for header in file..file + 10 {
            writeln!(text, "#include \"{}.h\"", header % 30).unwrap();
        }
        for line in 0..100 {
            writeln!(text, "int defined_{file}_{line}(int x) {{ return x * {line} + {file}; }}")
                .unwrap();
        }
        site.write(&format!("tree/{file}.c"), text.as_bytes());
    }
    run(Command::new("tar").args(["-cf", "../tree.tar", "."]).current_dir(site.path("tree")));
    fs::read(site.path("tree.tar")).unwrap()
}

pub fn accelerator() -> Accelerator {
    Vmm::Qemu.accelerator(&Host::examine()).unwrap()
}

/// Boots a guest whose host has the address `10.7.N.1` on the device `tapN`.
fn boot(site: &Site, kernel: &Kernel, number: usize, devices: &str) -> Console {
    let host = format!("10.7.{number}.1");
    let initramfs = site.path("initramfs");
    let mut qemu = qemu_command(accelerator(), kernel, &initramfs, 1024, &format!("HOST={host}"));
    qemu.args(devices.split_whitespace());
    qemu.args(["-device", "virtio-net-pci,netdev=net,romfile=,vectors=0"]);
    qemu.args(["-device", "vhost-user-fs-pci,chardev=share,tag=share"]);
    let mut console = Console::spawn(qemu);
    console.expect(READY, TIMEOUT);
    ip(&format!("address add {host}/24 dev tap{number}\nlink set tap{number} up\n"));
    console
}

fn with_filesystem() -> Site {
    let site = Site::default();
    File::create(&site.image).unwrap().set_len(256 << 20).unwrap();
    let mut mkfs = Command::new(find_program("mke2fs").unwrap());
    run(mkfs.args(["-qt", "ext4", "-E", "lazy_itable_init=0"]).arg(&site.image));
    site
}

pub fn compare(table: &mut Table) {
    if !rustix::process::geteuid().is_root() {
        return table.add_skipped("guest", "taps need root");
    }
    if !PROGRAMS.iter().any(|program| table.skip("guest", program)) {
        // The kernel may have to be downloaded, which the namespace has no network for.
        let kernel = Kernel::get(|_| {}).unwrap();
        Namespace::default().enter(|| compare_workloads(table, &kernel));
    }
}

fn compare_workloads(table: &mut Table, kernel: &Kernel) {
    let site = with_filesystem();
    let mut initramfs =
        guest::begin_initramfs(&site.path("initramfs"), kernel, &program()).unwrap();
    for name in PROGRAMS {
        initramfs.add_program(&format!("/bin/{name}"), &find_program(name).unwrap()).unwrap();
    }
    initramfs.add_file("/init", init().as_bytes()).unwrap();
    initramfs.add_file("/tree.tar", &source_tree(&site)).unwrap();
    initramfs.finish().unwrap();
    let mut server = Command::new("iperf3");
    let _server =
        LocalProcess::start(server.arg("--server").stdout(Stdio::null()), || true).unwrap();

    let disk = with_filesystem().serve(WITH_HEARTBEATS);
    let switch = Backend::switch(1, &[WITH_HEARTBEATS, &["--tap=tap0"]].concat());
    let share = Backend::share(1, &[WITH_HEARTBEATS, &["--cache=auto"]].concat());
    let [disk_socket, switch_socket, share_socket] =
        [&disk, &switch, &share].map(|it| it.socket.display());
    let ours = format!(
        "-chardev socket,id=disk,path={disk_socket} -device vhost-user-blk-pci,chardev=disk \
        -chardev socket,id=net,path={switch_socket} -netdev vhost-user,id=net,chardev=net \
        -chardev socket,id=share,path={share_socket}"
    );
    fs::create_dir(site.shared()).unwrap();
    let _virtiofsd =
        virtiofsd(&site.shared(), &site.socket, &["--cache=auto", "--inode-file-handles=never"]);
    let theirs = format!(
        "-drive if=virtio,format=raw,file={} -netdev tap,id=net,ifname=tap1,script=no,downscript=no \
        -chardev socket,id=share,path={}",
        site.image.display(),
        site.socket.display()
    );
    let mut guests = [boot(&site, kernel, 0, &ours), boot(&site, kernel, 1, &theirs)];
    for (name, peer, command) in workloads() {
        let [ours, theirs] = interleave(|index| seconds(|| guests[index].shell(&command)));
        table.add(&format!("guest: seconds for {name}"), ours, Some((peer, theirs)), MOST_TIME);
    }

    let [calm, crashing] = interleave(|index| p99_micros(&mut guests[0], &disk, index == 1));
    let measure = "guest: µs of fio's p99 with a crash every 100 ms";
    table.add(measure, crashing, Some(("with no crash", calm)), Reach::AtMost(1.1));
}

/// The 99th percentile of the guest's reads, while the disk is crashed, or else asked for its status, at each interval.
fn p99_micros(guest: &mut Console, disk: &Backend, crashes: bool) -> f64 {
    let command = format!(
        "{FIO} --rw=randread --time_based --runtime=2 --output-format=json | tr -d ' \\n' | sed 's/^/report/'; echo"
    );
    let report = thread::scope(|scope| {
        let running = scope.spawn(|| {
            guest.type_in(format!("{command}\n").as_bytes());
            let report = guest.expect("report", TIMEOUT);
            guest.expect(EXITED, TIMEOUT);
            report
        });
        while !running.is_finished() {
            thread::sleep(CRASH_INTERVAL);
            if crashes { disk.control.inject(Fault::Crash) } else { disk.control.status() }
                .unwrap();
        }
        running.join().unwrap()
    });
    let report: Value = serde_json::from_str(&report).unwrap();
    report["jobs"][0]["read"]["clat_ns"]["percentile"]["99.000000"].as_f64().unwrap() / 1000.0
}

/// Boots thin clones of a cloud image, until the login prompt.
pub fn compare_boots(table: &mut Table) {
    let measure = "guest: seconds to boot a clone of a cloud image";
    let Ok(base) = std::env::var(CLOUD_IMAGE) else {
        return table.add_skipped(measure, &format!("{CLOUD_IMAGE} is not set"));
    };
    let [ours, theirs] = interleave(|index| {
        let site = Site::default();
        qemu_img(&site.dir, &format!("create -f qcow2 -F qcow2 -b {base} disk.img"));
        let mut qemu = Command::new(QEMU);
        qemu.args(["-accel", &accelerator().to_string()]);
        let machine = "-M q35,memory-backend=ram -m 512 -object memory-backend-memfd,id=ram,size=512M,share=on \
            -nodefaults -display none -serial stdio";
        qemu.args(machine.split_whitespace());
        let began = Instant::now();
        let _backend;
        if index == 0 {
            qemu.args(["-chardev", &format!("socket,id=disk,path={}", site.socket.display())]);
            qemu.args(["-device", "vhost-user-blk-pci,chardev=disk"]);
            _backend = site.serve(&["--format=qcow2", &format!("--backing=qcow2:{base}")]);
        } else {
            qemu.args(["-drive", &format!("if=virtio,format=qcow2,file={}", site.image.display())]);
        }
        let mut console = Console::spawn(qemu);
        console.expect("ttyS0", TIMEOUT * 4);
        began.elapsed().as_secs_f64()
    });
    table.add(measure, ours, Some(("QEMU's disk", theirs)), MOST_TIME);
}
