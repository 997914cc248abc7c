//! Imports, exports, snapshots, growth and deletions can be cancelled, survive the death of any
//! process, and delay no other work.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::Duration;

use bulkhead_backends::control::Request;
use bulkhead_e2e::backend::{Site, bulkhead};
use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::filesystem::Filesystem;
use bulkhead_e2e::image::{self, QEMU_IMG, qemu_img};
use bulkhead_e2e::load::Load;
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::tenant::Tenant;
use bulkhead_e2e::{TIMEOUT, eventually, seed};
use bulkhead_host::process::{self, Process};
use bulkhead_proto::piece::Content;
use bulkhead_proto::{ExportRequest, Reference};
use rustix::process::Signal;

use crate::command_line::{assert_has, refusal};
use crate::lost_writes::{await_reason, total_loss};
use crate::objects::{block_on, connect, volume};

crate::tests! {
    a_terabyte_of_holes_costs_nothing [Kvm],
    a_program_that_asks_for_no_digest_gets_a_sha256 [Kvm],
    an_export_whose_client_is_killed_leaves_nothing [Kvm],
    a_filesystem_without_unnamed_files_gets_a_whole_file_or_none [Kvm, Mounts, Program("fuse2fs")],
    an_import_and_a_snapshot_are_whole_or_gone_wherever_the_daemon_dies [Kvm],
    a_stalled_snapshot_fails_and_lets_writes_go_on [Mounts],
    a_growth_that_waits_for_its_disk_holds_no_read [Mounts],
    a_growth_moves_no_table_that_has_room [Program(QEMU_IMG)],
    a_growth_that_stops_in_its_hold_lets_reads_and_overwrites_go_on [Program(QEMU_IMG)],
    a_snapshot_ends_with_its_client [Kvm],
    growth_survives_the_death_of_any_process [Program(QEMU_IMG)],
    a_growth_and_a_deletion_can_be_cancelled [Kvm, Mounts, Program(QEMU)],
    silent_backends_delay_no_other [Kvm],
}

fn digest(printed: &str) -> &str {
    printed.split("digest ").nth(1).unwrap()
}

/// Reading or hashing every byte would take hours, and the test would hit its deadline.
fn a_terabyte_of_holes_costs_nothing() {
    let daemon = Daemon::start(&[]);
    let file = File::create(daemon.site.path("in")).unwrap();
    file.set_len(4 << 40).unwrap();
    file.write_all_at(b"far", 3 << 40).unwrap();
    let imported = daemon.run("volume import raw in");
    assert_eq!(digest(&daemon.run("volume export raw raw.out")), digest(&imported));
    daemon.apply(&volume("qcow2", "size: 4Ti, format: qcow2"));
    connect(&daemon, "volume/qcow2").write(3 << 40, &[b"far", &[0; 509][..]].concat());
    assert_eq!(digest(&daemon.run("volume export qcow2 qcow2.out")), digest(&imported));
    let mut far = [0; 3];
    File::open(daemon.site.path("qcow2.out")).unwrap().read_exact_at(&mut far, 3 << 40).unwrap();
    assert_eq!(&far, b"far");
}

fn a_program_that_asks_for_no_digest_gets_a_sha256() {
    let daemon = Daemon::start(&[]);
    let content = image::content(&mut fastrand::Rng::with_seed(seed()), 4 << 20);
    daemon.site.write("in", &content);
    let imported = daemon.run("volume import v in --sha256");
    daemon.run("volume snapshot v s");
    let snapshot =
        Some(Reference { kind: "snapshot".into(), name: "s".into(), ..Default::default() });
    let mut received = Vec::new();
    let sha256 = block_on(async {
        let mut api = daemon.context().connect().await.unwrap();
        let request = ExportRequest { snapshot, ..Default::default() };
        let mut pieces = api.export(request).await.unwrap().into_inner();
        loop {
            match pieces.message().await.unwrap().unwrap().content.unwrap() {
                Content::Data(data) => received.extend(data),
                Content::Zeros(len) => received.extend(vec![0; len as usize]),
                Content::Sha256(sha256) => return sha256,
                newer => panic!("{newer:?}"),
            }
        }
    });
    assert!(received == content);
    assert_has(&imported, &format!("sha256 {sha256}"));
}

fn files(daemon: &Daemon) -> Vec<String> {
    let dirs = ["volumes", "volumes/default"].map(|dir| fs::read_dir(daemon.state_dir.join(dir)));
    let entries = dirs.into_iter().flatten().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.retain(|name| name != "default");
    names.sort();
    names
}

#[track_caller]
fn await_only_the_volume(daemon: &Daemon) {
    eventually("the snapshot has gone", || {
        daemon.run("get snapshots -o name").is_empty().then_some(())
    });
    eventually("its files have gone", || {
        (files(daemon) == ["v.img", "v.img.origin"]).then_some(())
    });
}

fn an_export_whose_client_is_killed_leaves_nothing() {
    let mut daemon = Daemon::start(&[]);
    daemon.site.write("in", &vec![1; 256 << 20]);
    daemon.run("volume import v in");
    fs::create_dir(daemon.site.path("out")).unwrap();
    for kills_daemon in [false, true] {
        let mut client =
            daemon.command("volume export v out/v").stderr(Stdio::null()).spawn().unwrap();
        eventually("it has begun", || {
            (!daemon.run("get snapshots -o name").is_empty()).then_some(())
        });
        Process::open(client.id() as i32).unwrap().signal(Signal::STOP);
        eventually("the snapshot is whole", || {
            daemon.run("get snapshots").contains("Ready").then_some(())
        });
        if kills_daemon {
            assert!(daemon.replace(&[]));
        }
        client.kill().unwrap();
        assert!(!client.wait().unwrap().success());
        await_only_the_volume(&daemon);
        assert_eq!(fs::read_dir(daemon.site.path("out")).unwrap().count(), 0);
    }
}

fn a_filesystem_without_unnamed_files_gets_a_whole_file_or_none() {
    let destination = Filesystem::over_fuse(200);
    let daemon = Daemon::start(&[]);
    let names = || {
        let entries = fs::read_dir(destination.path("")).unwrap().flatten();
        let names = entries.map(|entry| entry.file_name().into_string().unwrap());
        Vec::from_iter(names.filter(|name| name != "lost+found"))
    };
    let export = format!("volume export v {}", destination.path("out").display());
    let content = vec![1; 64 << 20];
    daemon.site.write("in", &content);
    daemon.run("volume import v in");
    for signal in [Signal::KILL, Signal::TERM] {
        let mut client = daemon.command(&export).spawn().unwrap();
        let process = Process::open(client.id() as i32).unwrap();
        eventually("it has begun", || {
            (!daemon.run("get snapshots -o name").is_empty()).then_some(())
        });
        assert!(matches!(&names()[..], [name] if name.ends_with(".partial")));
        process.signal(signal);
        assert!(!client.wait().unwrap().success());
        eventually("the partial file has gone", || names().is_empty().then_some(()));
        await_only_the_volume(&daemon);
    }
    daemon.run(&export);
    eventually("only the export is there", || (names() == ["out"]).then_some(()));
    assert!(fs::read(destination.path("out")).unwrap() == content);
}

fn an_import_and_a_snapshot_are_whole_or_gone_wherever_the_daemon_dies() {
    let mut daemon = Daemon::start(&[]);
    let content = image::content(&mut fastrand::Rng::with_seed(seed()), 1 << 20);
    daemon.site.write("in", &content);
    daemon.run("volume import v in");
    let cases = [("volume import w in", "volume/w"), ("volume snapshot v s", "snapshot/s")];
    for (words, object) in cases {
        let (mut whole, mut gone) = (0, 0);
        for steps in 1.. {
            daemon.wait("volume/v", "condition=Ready");
            let is_up = daemon.replace(&["--die-after-steps", &steps.to_string()]);
            let succeeded = is_up && daemon.command(words).output().unwrap().status.success();
            let is_ready = succeeded
                && daemon.command(&format!("wait {object}")).output().unwrap().status.success();
            assert!(daemon.replace(&[]));
            let exists = eventually("it is whole or gone", || {
                let found = daemon.command(&format!("get {object}")).output().unwrap();
                let is_whole = String::from_utf8_lossy(&found.stdout).contains("Ready");
                (is_whole || !found.status.success()).then_some(is_whole)
            });
            assert!(exists || !succeeded);
            if exists {
                let _ = fs::remove_file(daemon.site.path("out"));
                daemon.run(&format!("volume export {object} out"));
                assert!(fs::read(daemon.site.path("out")).unwrap() == content);
                daemon.run(&format!("delete {object}"));
            }
            *(if exists { &mut whole } else { &mut gone }) += 1;
            await_only_the_volume(&daemon);
            if is_ready {
                break;
            }
        }
        assert!(whole > 1 && whole + gone > 4, "{words}: {whole} whole and {gone} gone");
    }
}

fn a_stalled_snapshot_fails_and_lets_writes_go_on() {
    let (destination, site) = (Filesystem::new("ext4", 400), Site::default());
    fs::write(&site.image, vec![1; 256 << 20]).unwrap();
    let backend = site.serve(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    let mut snapshot = bulkhead();
    snapshot
        .args(["volume", "snapshot"])
        .arg(&backend.control_socket)
        .arg(destination.path("copy"));
    let free = destination.space().free_bytes;
    std::thread::scope(|scope| {
        let refused = scope.spawn(|| refusal(&mut snapshot));
        eventually("the copy has begun", || (destination.space().free_bytes < free).then_some(()));
        // Freezing takes a while, so pause the supervisor to keep the copy from finishing first.
        let supervisor = Process::open(backend.status().supervisor_pid).unwrap();
        supervisor.signal(Signal::STOP);
        let frozen = destination.freeze();
        supervisor.signal(Signal::CONT);
        tenant.write(255 << 20, &[2; 4096]);
        drop(frozen);
        assert_has(&refused.join().unwrap(), "given up");
    });
    assert!(!destination.path("copy").exists());
    backend.ask(&Request::Snapshot(destination.path("copy")));
    assert_eq!(fs::read(destination.path("copy")).unwrap()[255 << 20], 2);
}

fn a_growth_that_waits_for_its_disk_holds_no_read() {
    let filesystem = Filesystem::new("ext4", 64);
    fs::write(filesystem.path("disk"), bulkhead_blk::qcow2::create(None, None)).unwrap();
    let backend =
        Site::with_image(&filesystem.path("disk")).serve(&["--format=qcow2", "--size=1Mi"]);
    let mut tenant = Tenant::connect(&backend.socket);
    tenant.write(0, &[1; 512]);
    let job = format!("image-job\0{}\0", backend.image.display());
    let is_blocked = |proc: &std::path::Path| {
        let [line, status] = ["cmdline", "status"]
            .map(|file| fs::read_to_string(proc.join(file)).unwrap_or_default());
        line.ends_with(&job) && status.contains("disk sleep")
    };
    std::thread::scope(|scope| {
        let frozen = filesystem.freeze();
        let growing = scope.spawn(|| backend.control.ask(&Request::Resize(1 << 30)));
        eventually("the image job waits", || process::find(is_blocked).pop());
        for _ in 0..100 {
            assert_eq!(tenant.read(0, 512), [1; 512]);
        }
        drop(frozen);
        assert_eq!(growing.join().unwrap().unwrap().disk.unwrap().bytes, 1 << 30);
    });
}

/// Moving the qcow2 tables is the only part of a growth that holds requests while it waits for the
/// host's disk, so it must happen only when needed.
fn a_growth_moves_no_table_that_has_room() {
    for cache in ["--cache=cached", "--cache=direct"] {
        let site = Site::default();
        fs::write(&site.image, bulkhead_blk::qcow2::create(None, None)).unwrap();
        let mut backend = site.serve(&["--format=qcow2", "--size=1Mi", cache]);
        let mut tenant = Tenant::connect(&backend.socket);
        tenant.write(0, &[1; 512]);
        let table_offsets = || {
            let mut offsets = [0; 16];
            File::open(&backend.image).unwrap().read_exact_at(&mut offsets, 40).unwrap();
            offsets
        };
        let before = table_offsets();
        for bytes in [1 << 30, 4 << 40] {
            backend.ask(&Request::Resize(bytes));
            tenant.write(bytes - 512, &[2; 512]);
            assert_eq!(tenant.read(bytes - 512, 512), [2; 512]);
        }
        assert_eq!(table_offsets(), before);
        assert_eq!(tenant.read(0, 512), [1; 512]);
        drop(tenant);
        assert!(backend.stop().success());
        image::assert_clean(&backend.dir, "disk.img");
    }
}

/// Stops the supervisor while a growth holds requests, so that nothing ends the hold. A stalled
/// disk or the supervisor's death would have the same effect.
fn a_growth_that_stops_in_its_hold_lets_reads_and_overwrites_go_on() {
    let site = Site::default();
    site.write("raw", &[[1; 512], [0; 512]].concat().repeat(4));
    qemu_img(&site.dir, "convert -S 512 -f raw -O qcow2 -o cluster_size=512 raw disk.img");
    qemu_img(&site.dir, "resize disk.img 1M");
    let mut backend = site.serve(&["--format=qcow2"]);
    let mut tenant = Tenant::connect(&backend.socket);
    assert_eq!(tenant.read(0, 512), [1; 512]);
    let supervisor = Process::open(backend.await_whole().supervisor_pid).unwrap();
    let line = format!("image-job\0{}\0", backend.image.display());
    let is_image_job = |proc: &std::path::Path| {
        fs::read_to_string(proc.join("cmdline")).is_ok_and(|found| found.ends_with(&line))
    };
    let length = || backend.image.metadata().unwrap().len();
    let before = length();
    std::thread::scope(|scope| {
        // Moving tables of this size takes hundreds of synchronous writes, which leaves time to interrupt.
        scope.spawn(|| backend.control.ask(&Request::Resize(100 << 30)));
        eventually("the tables are being moved", || (length() > before).then_some(()));
        supervisor.signal(Signal::STOP);
        let jobs = process::find(is_image_job);
        jobs.iter().for_each(Process::kill);
        let first_write = tenant.submit_write(512 << 10, &[3; 512]);
        let read = tenant.submit_read(0, 512);
        let is_served = tenant.try_collect(Duration::from_secs(3)).is_some();
        if is_served {
            tenant.write(1024, &[2; 512]);
        }
        supervisor.signal(Signal::CONT);
        assert!(is_served && !jobs.is_empty());
        assert_eq!(tenant.result(&read).1, [1; 512]);
        assert_eq!(tenant.finish(&first_write).0, 0);
    });
    drop(tenant);
    assert!(backend.stop().success());
    image::assert_clean(&backend.dir, "disk.img");
    backend.run_again();
    let mut tenant = Tenant::connect(&backend.socket);
    assert_eq!([tenant.read(1024, 512), tenant.read(512 << 10, 512)], [[2; 512], [3; 512]]);
}

fn a_snapshot_ends_with_its_client() {
    let daemon = Daemon::start(&[]);
    daemon.apply(&volume("v", "size: 1Mi"));
    daemon.wait("volume/v", "condition=Ready");
    // A snapshot needs the tender to fix its point in time, so stopping the tenders keeps it pending.
    let status = daemon.backend("volume/v");
    let tenders =
        [status.tender_pid, status.standby_pid].map(|pid| Process::open(pid.unwrap()).unwrap());
    for deletes in [false, true] {
        tenders.iter().for_each(|tender| tender.signal(Signal::STOP));
        let mut client =
            daemon.command("volume snapshot v s").stderr(Stdio::null()).spawn().unwrap();
        eventually("it has begun", || {
            daemon.run("get snapshots").contains("Pending").then_some(())
        });
        if deletes {
            daemon.run("delete snapshot/s");
        } else {
            client.kill().unwrap();
        }
        assert!(!client.wait().unwrap().success());
        await_only_the_volume(&daemon);
    }
    tenders.iter().for_each(|tender| tender.signal(Signal::CONT));
    daemon.run("volume snapshot v s");
}

fn growth_survives_the_death_of_any_process() {
    let (site, mut random) = (Site::default(), fastrand::Rng::with_seed(seed()));
    qemu_img(&site.dir, "create -f qcow2 -o cluster_size=4096 disk.img 16M");
    let job = format!("image-job\0{}\0", site.image.display());
    let mut backend = site.serve(&["--format", "qcow2"]);
    let load = Load::start(&backend.socket);
    let is_image_job = |proc: &std::path::Path| {
        fs::read_to_string(proc.join("cmdline")).is_ok_and(|line| line.ends_with(&job))
    };
    let (mut bytes, mut cut_short) = (16 << 20, 0);
    for round in 0..=36 {
        let status = backend.await_whole();
        let (control, wanted) = (backend.control.clone(), bytes + (1 << 30));
        let growing = std::thread::spawn(move || control.ask(&Request::Resize(wanted)));
        let jobs = eventually("the image job has started", || {
            Some(process::find(is_image_job))
                .filter(|found| !found.is_empty() || growing.is_finished())
        });
        // Sleep for a random time, so that the fault strikes at a random step.
        std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        let open = |pid: Option<i32>| Process::open(pid.unwrap()).unwrap();
        match round % 4 {
            _ if round == 36 => {
                process::kill_together(&[
                    open(Some(status.supervisor_pid)),
                    open(status.deputy_pid),
                ]);
            }
            0 => jobs.iter().for_each(Process::kill),
            1 if round < 12 => jobs.iter().for_each(|job| job.signal(Signal::STOP)),
            1 | 2 => open(status.tender_pid).kill(),
            _ => open(Some(status.supervisor_pid)).kill(),
        }
        // An image job that was stopped before it held requests blocks nothing, so resume it afterwards.
        load.await_requests(2000);
        jobs.iter().for_each(|job| job.signal(Signal::CONT));
        cut_short += u32::from(growing.join().unwrap().is_err());
        assert!(jobs.iter().all(|job| job.ends_within(TIMEOUT)));
        load.await_requests(2000);
        if round == 36 {
            load.finish();

            process::kill_together(&[open(status.tender_pid), open(status.standby_pid)]);
            break;
        }
        backend.await_status("it is over", |status| !status.disk.as_ref().unwrap().busy);
        bytes = backend.status().disk.unwrap().bytes;
    }
    assert!(
        cut_short > 0 && bytes > 4 << 30,
        "{cut_short} were cut short, and it has {bytes} bytes"
    );
    backend.run_again();
    assert!(backend.stop().success());
    image::assert_clean(&backend.dir, "disk.img");
}

fn a_growth_and_a_deletion_can_be_cancelled() {
    // The machine's run directory has a copy of its initramfs, with a debug build of `bulkhead` in it.
    let filesystem = Filesystem::new("ext4", 256);
    let daemon = Daemon::start_in(filesystem.path("s"));
    daemon.apply(&volume("v", "size: 1Mi, format: qcow2"));
    connect(&daemon, "volume/v").write(0, &[3; 512]);
    filesystem.fill_blocks();
    assert_has(&refusal(&mut daemon.command("volume resize v 8Ti")), "has not grown");
    filesystem.empty();
    daemon.run("volume resize v 1Mi");
    assert_eq!(daemon.wait("volume/v", "condition=UpToDate")["status"]["size"], "1Mi");

    // A guest that ignores its power button keeps its volume's deletion waiting.
    let manifests =
        volume("w", "size: 1Mi") + &crate::machines::machine("m", "volumes: [w], stopTimeout: 5m");
    let deaf = daemon.guest_image().replace("quiet", "quiet acpi=off");
    daemon.apply(&(deaf + &manifests));
    daemon.wait("machine/m", "condition=Ready");
    daemon.run("delete machine/m volume/w --wait=false");
    await_reason(&daemon, "machine/m", "Stopping");
    assert_has(&refusal(&mut daemon.command("delete --cancel machine/m")), "name both");
    daemon.run("delete --cancel volume/w");
    daemon.kill_processes(|line| line.contains("qemu"));
    daemon.run("wait machine/m --for=delete --timeout=1m");
    daemon.wait("volume/w", "condition=Ready");
}

/// Each silent backend blocks its reconciliation for five seconds. With a fixed pool of workers,
/// the victim would be restarted only after several such waits.
fn silent_backends_delay_no_other() {
    const SILENT: usize = 48;
    let daemon = Daemon::start(&[]);
    let names: Vec<_> = (0..SILENT).map(|number| format!("v{number}")).collect();
    daemon.apply(&String::from_iter(names.iter().map(|name| volume(name, "size: 1Mi"))));
    daemon.apply(&volume("victim", "size: 1Mi"));
    daemon.run("wait volumes --timeout=2m");
    total_loss(&daemon, "volume/victim");
    let victim = daemon.control("volume/victim");
    for name in &names {
        let status = daemon.control(&format!("volume/{name}")).status().unwrap();
        Process::open(status.supervisor_pid).unwrap().signal(Signal::STOP);
    }
    names.iter().for_each(|name| await_reason(&daemon, &format!("volume/{name}"), "NoAnswer"));
    let run_dir = victim.path().parent().unwrap().to_str().unwrap();
    for _ in 0..3 {
        let before = victim.status().unwrap().supervisor_pid;
        let began = std::time::Instant::now();
        daemon.kill_processes(|line| line.contains(run_dir));
        eventually("it is back", || {
            victim.status().ok().filter(|now| now.supervisor_pid != before)
        });
        assert!(began.elapsed() < Duration::from_secs(5), "{:?}", began.elapsed());
        daemon.wait("volume/victim", "condition=Ready");
    }
}
