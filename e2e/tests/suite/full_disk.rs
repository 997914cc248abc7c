//! The daemon keeps working on a full disk, and quotas count the space that is really used.

use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::filesystem::Filesystem;
use bulkhead_e2e::image::{QEMU_IMG, qemu_img};
use bulkhead_e2e::{eventually, run};
use bulkhead_proto::piece::Content;
use bulkhead_proto::{
    ExportRequest, ImportRequest, Metadata, Piece, Reference, Volume, VolumeSpec, quantity,
};
use tokio_stream::wrappers::ReceiverStream;
use virtio_bindings::virtio_blk::*;

use crate::command_line::{assert_has, refusal};
use crate::lost_writes::{attach, await_reason, flush, total_loss};
use crate::objects::{block_on, connect, refused, volume};
use crate::tenancy::{apply_as, as_tenant, host_tenants};

crate::tests! {
    tenants_stop_short_of_the_headroom [Kvm, Mounts, Program("mkfs.xfs"), Program("mkfs.btrfs")],
    another_program_fills_ext4 [Kvm, Mounts],
    another_program_fills_xfs [Kvm, Mounts, Program("mkfs.xfs")],
    another_program_fills_btrfs [Kvm, Mounts, Program("mkfs.btrfs")],
    a_quota_counts_what_an_image_holds_beyond_its_size [Kvm, Program(QEMU_IMG)],
    an_import_with_snapshots_counts_with_all_that_it_can_grow_to [Kvm, Program(QEMU_IMG)],
    a_quota_counts_an_import_and_an_export_that_are_under_way [Kvm],
}

/// The filesystems to test, each with the size in MiB to make it: about the least that works.
const FILESYSTEMS: [(&str, u64); 3] = [("ext4", 96), ("xfs", 300), ("btrfs", 256)];
const MEBIBYTE: usize = 1 << 20;

fn tenants_stop_short_of_the_headroom() {
    for (kind, mebibytes) in FILESYSTEMS {
        let filesystem = Filesystem::new(kind, mebibytes);
        let daemon =
            Daemon::start_with(Some(filesystem.path("s")), &["--listen", "127.0.0.1:0"], |_| {});
        daemon.run("credentials issue default -o default.yaml");
        daemon.apply(&(volume("hog", "size: 1Gi, onFull: error") + &volume("held", "size: 1Gi")));
        let [mut hog, mut held] = ["volume/hog", "volume/held"].map(|name| connect(&daemon, name));
        let mut fits = |index: &u64| {
            let write = hog.submit_write(index << 20, &vec![1; MEBIBYTE]);
            hog.finish(&write).0 == VIRTIO_BLK_S_OK
        };
        let written = (0..1024).take_while(&mut fits).count() as u64;
        assert_eq!(flush(&mut hog), VIRTIO_BLK_S_OK);
        let space = filesystem.space();
        assert!(written > mebibytes / 4, "{kind}: {written} MiB");
        assert!(space.free_bytes > space.headroom_bytes() * 3 / 4, "{kind}: {space:?}");

        let write = held.submit_write(0, &vec![2; 6 * MEBIBYTE]);
        await_reason(&daemon, "volume/held", "DiskFull");
        daemon.site.write("in", &vec![3; 8 * MEBIBYTE]);
        assert_has(&refusal(&mut daemon.command("volume import new in")), "disk is full");
        // On XFS and btrfs a snapshot shares its volume's blocks, so it needs no space.
        if kind == "ext4" {
            assert_has(&refusal(&mut daemon.command("volume snapshot hog s")), "No space left");
        }
        // A new object needs space in the store, so a tenant's apply is refused too.
        if kind == "ext4" {
            fs::write(filesystem.path("more"), vec![1; 2 * MEBIBYTE]).unwrap();
            assert_has(
                &refusal(&mut apply_as(&daemon, "default", &volume("new", "size: 1Mi"))),
                "disk is full",
            );
        }
        drop(hog);
        daemon.wait("volume/hog", "jsonpath={.status.attached}=false");
        daemon.run("delete volume/hog");
        assert_eq!(held.finish(&write).0, VIRTIO_BLK_S_OK);
    }
}

fn another_program_fills_ext4() {
    another_program_fills(FILESYSTEMS[0]);
}

fn another_program_fills_xfs() {
    another_program_fills(FILESYSTEMS[1]);
}

fn another_program_fills_btrfs() {
    another_program_fills(FILESYSTEMS[2]);
}

fn another_program_fills((kind, mebibytes): (&str, u64)) {
    let fills: [fn(&Filesystem); 2] = [Filesystem::fill_blocks, Filesystem::fill_inodes];
    for fill in fills {
        let filesystem = Filesystem::new(kind, mebibytes);
        let mut daemon = Daemon::start_in(filesystem.path("s"));
        let names = ["raw", "qcow2", "junk"];
        let specs = ["size: 4Mi", "size: 4Mi, format: qcow2", "size: 4Mi"];
        daemon.apply(&String::from_iter(
            names.iter().zip(specs).map(|(name, spec)| volume(name, spec)),
        ));
        let sockets = names.map(|name| {
            let mut tenant = connect(&daemon, &format!("volume/{name}"));
            tenant.write(0, &[5; 4096]);
            assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
            daemon.backend(&format!("volume/{name}")).socket
        });
        let assert_served = |daemon: &Daemon| {
            for (name, socket) in names.iter().zip(&sockets).take(2) {
                let mut tenant = attach(socket);
                assert_eq!(tenant.read(0, 4096), [5; 4096]);
                // Check that the status still changes, since a stale one could be right by chance.
                daemon.wait(&format!("volume/{name}"), "jsonpath={.status.attached}=true");
                drop(tenant);
                daemon.wait(&format!("volume/{name}"), "jsonpath={.status.attached}=false");
            }
        };
        fill(&filesystem);
        total_loss(&daemon, "volume/raw");
        assert_served(&daemon);

        daemon.kill();
        daemon.kill_processes(|_| true);
        fill(&filesystem);
        assert!(daemon.replace(&[]), "{}", daemon.log());
        assert_served(&daemon);

        // A deletion must work even while another program takes every block that becomes free.
        let is_done = AtomicBool::new(false);
        fill(&filesystem);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    fill(&filesystem);
                }
            });
            let deleted = daemon.command("delete volume/junk --timeout=1m").output();
            is_done.store(true, SeqCst);
            assert!(deleted.as_ref().unwrap().status.success(), "{deleted:?}");
        });
        assert!(!filesystem.path("s/volumes/default/junk.img").exists());
        filesystem.empty();
        daemon.apply(&volume("new", "size: 4Mi"));
        assert!(daemon.replace(&[]));
        assert_eq!(daemon.run("get volumes -o name"), "volume/new\nvolume/qcow2\nvolume/raw\n");
    }
}

#[track_caller]
fn await_used(daemon: &Daemon, namespace: &str, is_right: impl Fn(u64) -> bool) {
    eventually("the quota counts it", || {
        let status = &daemon.get(&format!("namespace/{namespace}"))["status"];
        is_right(quantity::bytes(status["used"]["storage"].as_str()?)).then_some(())
    });
}

fn a_quota_counts_what_an_image_holds_beyond_its_size() {
    let daemon = host_tenants("storage: 12Mi");
    qemu_img(&daemon.site.dir, "create -f qcow2 -o cluster_size=4096 fat 1M");
    for number in 1..=5 {
        let write = format!("write -P {number} 0 1M");
        run(Command::new("qemu-io").args(["-c", &write]).arg(daemon.site.path("fat")));
        qemu_img(&daemon.site.dir, &format!("snapshot -c s{number} fat"));
    }
    let acme = |words: &str| as_tenant(&daemon, "acme", words);
    run(&mut acme("volume import a fat --format qcow2"));
    await_used(&daemon, "acme", |used| (6 << 20..7 << 20).contains(&used));
    run(&mut acme("volume snapshot a one"));
    assert_has(&refusal(&mut acme("volume snapshot a two")), "quota");
    assert_has(&refusal(&mut acme("volume import b fat --format qcow2")), "quota");
    assert_has(&refusal(&mut apply_as(&daemon, "acme", &volume("b", "size: 4Mi"))), "quota");
    await_used(&daemon, "acme", |used| (10 << 20..12 << 20).contains(&used));
}

fn an_import_with_snapshots_counts_with_all_that_it_can_grow_to() {
    let daemon = Daemon::start(&[]);
    let set_quota = |storage: &str| {
        let quota = format!("quota: {{storage: {storage}}}");
        daemon.apply(&bulkhead_e2e::daemon::manifest("Namespace", "name: default", &quota));
    };
    daemon.site.write("raw", &vec![1; 7 * MEBIBYTE]);
    qemu_img(&daemon.site.dir, "convert -f raw -O qcow2 raw fat");
    qemu_img(&daemon.site.dir, "resize fat 8M");
    qemu_img(&daemon.site.dir, "snapshot -c s fat");
    set_quota("12Mi");
    assert_has(&refusal(&mut daemon.command("volume import a fat --format qcow2")), "quota");
    set_quota("17Mi");
    daemon.run("volume import a fat --format qcow2");
    let counted = quantity::bytes(
        daemon.wait("volume/a", "condition=Ready")["status"]["held"].as_str().unwrap(),
    );
    assert_has(&refused(&daemon, &volume("b", "size: 4Mi")), "quota");
    assert_has(&refusal(&mut daemon.command("volume resize a 12Mi")), "quota");

    let mut tenant = connect(&daemon, "volume/a");
    for offset in (0..8 << 20).step_by(64 << 10) {
        tenant.write(offset, &[2; 512]);
    }
    let file = daemon.state_dir.join("volumes/default/a.img").metadata().unwrap();
    let held = std::os::unix::fs::MetadataExt::blocks(&file) * 512;
    assert!((14 << 20..=counted).contains(&held), "{held} held and {counted} counted");
    daemon.run("volume resize a 9Mi");
    await_used(&daemon, "default", |used| used == counted + (1 << 20));
}

fn a_quota_counts_an_import_and_an_export_that_are_under_way() {
    let daemon = Daemon::start(&[]);
    let namespace =
        bulkhead_e2e::daemon::manifest("Namespace", "name: default", "quota: {storage: 64Mi}");
    daemon.apply(&namespace);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let mut api = runtime.block_on(daemon.context().connect()).unwrap();

    let (sender, requests) = tokio::sync::mpsc::channel(1);
    let metadata = Some(Metadata { name: "slow".into(), ..Metadata::default() });
    let spec = Some(VolumeSpec { size: "48Mi".into(), ..VolumeSpec::default() });
    let first = ImportRequest {
        volume: Some(Volume { metadata, spec, ..Volume::default() }),
        piece: Some(Piece { content: Some(Content::Data(vec![1; 4096])) }),
    };
    block_on(sender.send(first)).unwrap();
    let mut importer = api.clone();
    let import = runtime.spawn(async move { importer.import(ReceiverStream::new(requests)).await });
    await_used(&daemon, "default", |used| used == 48 << 20);
    assert_has(&refused(&daemon, &volume("v", "size: 32Mi")), "quota");
    import.abort();
    await_used(&daemon, "default", |used| used == 0);

    // An export whose client has stopped reading must not keep a deleted snapshot's blocks.
    daemon.site.write("in", &vec![7; 32 * MEBIBYTE]);
    daemon.run("volume import v in");
    daemon.run("volume snapshot v s");
    let snapshot =
        Some(Reference { kind: "snapshot".into(), name: "s".into(), ..Default::default() });
    let export = api.export(ExportRequest { snapshot, sparse: true, ..Default::default() });
    let mut pieces = runtime.block_on(export).unwrap().into_inner();
    runtime.block_on(pieces.message()).unwrap();
    daemon.run("delete snapshot/s --timeout=1m");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.process.process.pid())).unwrap();
    let mut open = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    assert!(open.all(|file| !file.to_string_lossy().contains("s.snapshot")));
    let ending = loop {
        match runtime.block_on(pieces.message()) {
            Ok(piece) => assert!(piece.is_some()),
            Err(error) => break error,
        }
    };
    assert_has(ending.message(), "was deleted");
}
