//! A state directory that an earlier release wrote opens, with all of its data.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use bulkhead_client::Context;
use bulkhead_e2e::backend::{Site, bulkhead};
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::fuse::{self, ROOT};
use bulkhead_e2e::mount::Mount;
use bulkhead_e2e::run;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use crate::command_line::{assert_has, refusal};
use crate::networks::network;
use crate::objects::{connect, volume};
use crate::shares::share;

crate::tests! {
    the_state_of_7baa5f3_opens_with_every_byte [Kvm, Root, Program("tar"), Program("xz")],
}

/// If this variable is set, the suite runs no test and writes a fixture to the file that it names.
pub const WRITE_FIXTURE: &str = "BULKHEAD_WRITE_FIXTURE";
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/state-7baa5f3.tar.xz");
/// The store has absolute paths, so the fixture is always mounted here.
const PLACE: &str = "/mnt";
const BYTES: usize = 1 << 20;
const CHUNK: usize = 64 << 10;
const WRITE_BYTES: usize = 4096;
const TEXT: &[u8] = b"written through the share\n";

/// A write: its offset, and the number that its pattern is made from.
type Write = (usize, u8);

const IMAGE: [Write; 2] = [(0, 1), (200 << 10, 2)];
const RAW: [Write; 2] = [(512, 3), (BYTES - WRITE_BYTES, 4)];
const QCOW2: [Write; 2] = [(CHUNK - 512, 5), (700 << 10, 6)];
const CLONE: [Write; 1] = [(2048, 7)];
const AFTER_SNAPSHOT: [Write; 1] = [(1024, 8)];
const RESTORED: [Write; 1] = [(202 << 10, 9)];
const ENCRYPTED: [Write; 1] = [(8192, 10)];

/// The bytes of a write. Every sector is different, but they compress well, to keep the fixture small.
fn pattern((offset, number): Write) -> Vec<u8> {
    let sector = |at| format!("{number:>3} {at:>11}\n").repeat(32).into_bytes();
    (offset..offset + WRITE_BYTES).step_by(512).flat_map(sector).collect()
}

fn model(layers: &[&[Write]]) -> Vec<u8> {
    let mut disk = vec![0; BYTES];
    for write in layers.concat() {
        disk[write.0..][..WRITE_BYTES].copy_from_slice(&pattern(write));
    }
    disk
}

/// Runs the work in a mount namespace in which an empty directory is at [`PLACE`].
fn in_place(work: impl FnOnce(&Path) + Send) {
    // Allow one run at a time: a daemon's processes are found by their paths, which two runs would share.
    let turn = File::open(PLACE).unwrap();
    turn.lock().unwrap();
    let site = Site::default();
    fs::create_dir(site.path("place")).unwrap();
    let work = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount_bind(site.path("place"), PLACE).unwrap();
        work(Path::new(PLACE));
    };
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

fn start(place: &Path) -> Daemon {
    Daemon::start_with(Some(place.join("state")), &["--listen", "127.0.0.1:0"], |_| {})
}

fn write(daemon: &Daemon, volume: &str, writes: &[Write]) {
    let mut tenant = connect(daemon, volume);
    writes.iter().for_each(|&write| tenant.write(write.0 as u64, &pattern(write)));
}

fn read(daemon: &Daemon, volume: &str) -> Vec<u8> {
    assert_eq!(daemon.wait(volume, "condition=Ready")["status"]["size"], "1Mi");
    let mut tenant = connect(daemon, volume);
    (0..BYTES as u64).step_by(CHUNK).flat_map(|offset| tenant.read(offset, CHUNK)).collect()
}

/// Mounts the share through the port of the machine `idle`, which never runs.
fn mount(daemon: &Daemon) -> Mount {
    daemon.wait("share/work", "jsonpath={.status.members[0].ready}=true");
    Mount::new(daemon.backend("share/work").ports[0].socket.as_ref().unwrap())
}

pub fn write_fixture(fixture: &Path) {
    in_place(|place| {
        fs::write(place.join("base.img"), model(&[&IMAGE])).unwrap();
        fs::write(place.join("key"), "an old passphrase").unwrap();
        let mut daemon = start(place);
        let idle =
            "running: false, volumes: [raw], interfaces: [{network: lan}], mounts: [{share: work}]";
        let objects = [
            manifest("Namespace", "name: acme", "quota: {storage: 8Mi}"),
            manifest("Volume", "name: own, namespace: acme", "size: 1Mi"),
            manifest("Image", "name: base", &format!("disk: {PLACE}/base.img")),
            volume("raw", "size: 1Mi"),
            volume("qcow2", "size: 1Mi, format: qcow2"),
            volume("clone", "size: 1Mi, source: {image: base}"),
            volume("encrypted", &format!("size: 1Mi, encryption: {{keyFile: {PLACE}/key}}")),
            network("lan", "cidr: 10.7.0.0/24"),
            share("work", ""),
            manifest("Machine", "name: idle", idle),
        ];
        daemon.apply(&objects.concat());
        write(&daemon, "volume/raw", &RAW);
        write(&daemon, "volume/qcow2", &QCOW2);
        write(&daemon, "volume/clone", &CLONE);
        write(&daemon, "volume/encrypted", &ENCRYPTED);
        write(&daemon, "volume/own -n acme", &RAW);
        daemon.run("volume snapshot clone monday");
        write(&daemon, "volume/clone", &AFTER_SNAPSHOT);
        daemon.apply(&volume("restored", "size: 1Mi, source: {snapshot: monday}"));
        write(&daemon, "volume/restored", &RESTORED);
        // What was never written decrypts to noise, which no model can predict.
        let checksum = crc32fast::hash(&read(&daemon, "volume/encrypted"));
        fs::write(place.join("encrypted.crc32"), checksum.to_string()).unwrap();

        let mut work = mount(&daemon);
        let directory = work.handle(&fuse::make_directory(ROOT, "directory"));
        let file = work.create(directory, "file");
        work.ok(&file.write(0, TEXT));
        work.ok(&fuse::symlink(ROOT, "link", "directory/file"));
        drop(work);

        daemon.run(&format!("credentials issue acme --valid-for 3650d -o {PLACE}/acme.yaml"));
        daemon.wait("network/lan", "condition=Ready");
        daemon.kill();
        run(bulkhead().args(["teardown", "--force", "--state-dir"]).arg(&daemon.state_dir));
        fs::remove_file(place.join("base.img")).unwrap();
        let flags = ["--create", "--sparse", "--xz", "--numeric-owner", "--directory", PLACE];
        run(Command::new("tar").args(flags).arg("--file").arg(fixture).arg("."));
    });
}

fn the_state_of_7baa5f3_opens_with_every_byte() {
    in_place(|place| {
        let fixture = File::open(FIXTURE).unwrap();
        run(Command::new("tar").args(["--extract", "--xz", "--directory", PLACE]).stdin(fixture));
        let daemon = start(place);
        let expected: [(&str, &[&[Write]]); 5] = [
            ("volume/raw", &[&RAW]),
            ("volume/own -n acme", &[&RAW]),
            ("volume/qcow2", &[&QCOW2]),
            ("volume/clone", &[&IMAGE, &CLONE, &AFTER_SNAPSHOT]),
            ("volume/restored", &[&IMAGE, &CLONE, &RESTORED]),
        ];
        for (volume, layers) in expected {
            await_backend(&daemon, volume);
            assert!(read(&daemon, volume) == model(layers), "{volume}");
        }
        await_backend(&daemon, "volume/encrypted");
        let encrypted = read(&daemon, "volume/encrypted");
        assert!(encrypted[ENCRYPTED[0].0..][..WRITE_BYTES] == pattern(ENCRYPTED[0]));
        let checksum = fs::read_to_string(place.join("encrypted.crc32")).unwrap();
        assert_eq!(crc32fast::hash(&encrypted).to_string(), checksum);

        // The old snapshot and the old image can still be exported and cloned.
        daemon.run("volume export snapshot/monday monday.img");
        assert!(fs::read(daemon.site.path("monday.img")).unwrap() == model(&[&IMAGE, &CLONE]));
        daemon.apply(&volume("new", "size: 1Mi, source: {image: base}"));
        assert!(read(&daemon, "volume/new") == model(&[&IMAGE]));

        await_backend(&daemon, "share/work");
        let mut work = mount(&daemon);
        let directory = work.handle(&fuse::lookup(ROOT, "directory"));
        let file = work.open(directory, "file", libc::O_RDONLY);
        assert_eq!(work.ok(&file.read(0, 4096)), TEXT);
        let link = work.handle(&fuse::lookup(ROOT, "link"));
        assert_eq!(work.ok(&fuse::read_link(link)), b"directory/file");

        await_backend(&daemon, "network/lan");
        assert_eq!(daemon.get("machine/idle")["status"]["addresses"][0], "lan:10.7.0.2");

        // The old context names the port of the daemon that issued it.
        daemon.run("credentials issue acme -o new.yaml");
        let server = Context::load(Some(&daemon.site.path("new.yaml"))).unwrap().server;
        let as_tenant = format!("--context {PLACE}/acme.yaml --server {server}");
        assert_eq!(daemon.run(&format!("{as_tenant} get volumes -o name")), "volume/own\n");
        refusal(&mut daemon.command(&format!("{as_tenant} get volume/raw -n default")));
        assert_has(&daemon.get("namespace/acme").to_string(), "8Mi");
        assert!(!daemon.run("get events -A").contains("StoreRepaired"));
    });
}

/// Waits until the backend really serves. The stored status says Ready before this daemon has
/// started anything.
fn await_backend(daemon: &Daemon, object: &str) {
    bulkhead_e2e::eventually("its backend serves", || {
        let status = daemon.command(&format!("status {object} -o json")).output().unwrap().stdout;
        let status: serde_json::Value = serde_json::from_slice(&status).ok()?;
        let has_port = status["socket"] != "" || status["ports"][0].is_object();
        (status["state"] == "serving" && has_port).then_some(())
    });
}
