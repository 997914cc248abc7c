//! Rolling volumes back, flattening clones, declared snapshots, and images through pipes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use bulkhead_backends::control::Fault;
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::image::{self, QEMU_IMG};
use bulkhead_e2e::load::Load;
use bulkhead_e2e::{eventually, run, seed};

use crate::backups::{BYTES, Vault, assert_reads, restart_backend, scribble};
use crate::command_line::{assert_has, refusal};
use crate::objects::{connect, refused, volume};
use crate::volumes::base;

crate::tests! {
    snapshots_and_rollbacks_can_be_repeated_without_adding_layers [Kvm],
    a_rollback_is_whole_or_not_at_all_wherever_the_daemon_dies [Kvm],
    a_rollback_to_what_has_another_passphrase_keeps_the_volume [Kvm],
    a_clone_is_flattened_under_load_and_its_source_can_go [Kvm, Program(QEMU_IMG)],
    a_manifest_declares_a_snapshot_that_is_taken_once [Kvm],
    images_go_through_pipes_and_come_out_as_qcow2 [Kvm, Program(QEMU_IMG)],
}

/// Declares the image `base` and its clone `a`, and returns their content.
fn make_clone(daemon: &Daemon, bytes: usize) -> Vec<u8> {
    let content = image::content(&mut fastrand::Rng::with_seed(seed()), bytes);
    daemon.site.write("base", &content);
    daemon.apply(&(base(&daemon.site.path("base"), "format: raw") + &clone_manifest(bytes)));
    content
}

fn clone_manifest(bytes: usize) -> String {
    volume("a", &format!("size: '{bytes}', source: {{image: base}}"))
}

fn await_detached(daemon: &Daemon) {
    eventually("no VMM is attached", || (!daemon.backend("volume/a").connected).then_some(()));
}

fn snapshots_and_rollbacks_can_be_repeated_without_adding_layers() {
    let (daemon, mut random) = (Daemon::start(&[]), fastrand::Rng::with_seed(seed()));
    let mut model = make_clone(&daemon, 4 << 20);
    for round in 0..18 {
        let mut tenant = connect(&daemon, "volume/a");
        assert_reads(&mut tenant, &model);
        scribble(&mut tenant, &mut model, &mut random, 2);
        daemon.run(&format!("volume snapshot a s{round}"));
        scribble(&mut tenant, &mut model.clone(), &mut random, 2);
        let rollback = format!("volume rollback a s{round}");
        assert_has(&refusal(&mut daemon.command(&rollback)), "a VMM is attached");
        drop(tenant);
        await_detached(&daemon);
        daemon.run(&rollback);
        assert_eq!(daemon.backend("volume/a").disk.unwrap().backing.len(), 1);
    }
    daemon.run("volume resize a 8Mi");
    daemon.run("volume rollback a snapshot/s17");
    daemon.run("delete snapshots --all");
    model.resize(8 << 20, 0);
    assert_reads(&mut connect(&daemon, "volume/a"), &model);
    await_detached(&daemon);
    daemon.run("delete volume/a");
    daemon.assert_nothing_left();
}

fn a_rollback_is_whole_or_not_at_all_wherever_the_daemon_dies() {
    let (vault, mut random) = (Vault::new(), fastrand::Rng::with_seed(seed()));
    let mut daemon = vault.host();
    let mut saved = make_clone(&daemon, 4 << 20);
    scribble(&mut connect(&daemon, "volume/a"), &mut saved, &mut random, 4);
    daemon.run("volume snapshot a saved");
    daemon.run("volume backup a saved --to vault");
    for to in ["snapshot/saved", "backup/saved"] {
        for steps in 1.. {
            let mut changed = saved.clone();
            scribble(&mut connect(&daemon, "volume/a"), &mut changed, &mut random, 4);
            await_detached(&daemon);
            assert!(daemon.replace(&["--die-after-steps", &steps.to_string()]));
            let rollback = daemon.command(&format!("volume rollback a {to}")).output().unwrap();
            let restored =
                daemon.command("wait volume/a --for condition=Restored").output().unwrap();
            let has_lived =
                rollback.status.success() && restored.status.success() && !daemon.is_dead();
            assert!(daemon.replace(&[]));
            let work = daemon.state_dir.join("volumes/default/a.work");
            eventually("the rollback has ended", || (!work.exists()).then_some(()));
            daemon.run("volume export a out");
            let found = fs::read(daemon.site.path("out")).unwrap();
            fs::remove_file(daemon.site.path("out")).unwrap();
            assert!(
                found == saved || found == changed && !rollback.status.success(),
                "{to}, {steps} steps"
            );
            if has_lived {
                print!("[{to}: {steps} steps] ");
                assert!(steps > 4);
                break;
            }
            daemon.run("volume rollback a snapshot/saved");
        }
    }
}

fn a_rollback_to_what_has_another_passphrase_keeps_the_volume() {
    let vault = Vault::new();
    let daemon = vault.host();
    for (name, format) in [("a", ""), ("b", "format: qcow2")] {
        let key = daemon.site.write(name, name.as_bytes());
        daemon.apply(&volume(
            name,
            &format!("size: 1Mi, encryption: {{keyFile: {key:?}}}, {format}"),
        ));
        connect(&daemon, &format!("volume/{name}")).write(0, &name.as_bytes().repeat(4096));
        daemon.run(&format!("volume snapshot {name} {name}"));
        daemon.run(&format!("volume backup {name} {name} --to vault"));
    }
    for (name, other, kind) in [("a", "b", "snapshot"), ("a", "b", "backup"), ("b", "a", "backup")]
    {
        let rollback = |to: &str| daemon.command(&format!("volume rollback {name} {kind}/{to}"));
        eventually("no VMM is attached", || {
            (!daemon.backend(&format!("volume/{name}")).connected).then_some(())
        });
        assert_has(&refusal(&mut rollback(other)), "the key is wrong");
        run(&mut rollback(name));
        assert_eq!(
            connect(&daemon, &format!("volume/{name}")).read(0, 4096),
            name.as_bytes().repeat(4096)
        );
    }
}

fn a_clone_is_flattened_under_load_and_its_source_can_go() {
    let mut daemon = Daemon::start(&[]);
    let original = make_clone(&daemon, 4 * BYTES);
    daemon.apply(&clone_manifest(4 * BYTES).replace("name: a", "name: b"));
    let socket = daemon.wait("volume/b", "condition=Ready")["status"]["socket"].clone();
    daemon.apply(&volume("plain", "size: 1Mi"));
    daemon.wait("volume/plain", "condition=Ready");
    assert_has(&refusal(&mut daemon.command("volume flatten plain")), "is no clone");

    let load = Load::start(socket.as_str().unwrap().as_ref());
    let control = daemon.control("volume/b");
    let mut flattening = daemon.command("volume flatten b").stdout(Stdio::null()).spawn().unwrap();
    while flattening.try_wait().unwrap().is_none() {
        load.await_requests(200);
        control.inject(Fault::Crash).unwrap();
    }
    assert!(flattening.wait().unwrap().success());

    let (mut tenant, mut model) = (connect(&daemon, "volume/a"), original);
    scribble(&mut tenant, &mut model, &mut fastrand::Rng::with_seed(seed()), 20);
    daemon.run("volume flatten a");
    let image = fs::File::open(daemon.state_dir.join("images/base.img")).unwrap();
    daemon.run("delete image/base");
    assert_eq!(
        image.metadata().unwrap().blocks(),
        0,
        "its space is free though two backends had it open"
    );
    load.await_requests(1000);
    load.finish();
    assert_reads(&mut tenant, &model);
    daemon.run("volume snapshot a flat");
    image::assert_clean(&daemon.state_dir, "volumes/default/flat.snapshot");
    assert!(
        image::read(
            &daemon.site.dir,
            daemon.state_dir.join("volumes/default/flat.snapshot").to_str().unwrap()
        ) == model
    );
    drop(tenant);

    // The manifest still names the image. It finds the flat volume again even if the store is lost.
    assert_has(&daemon.apply(&clone_manifest(4 * BYTES)), "unchanged");
    daemon.kill();
    for entry in fs::read_dir(&daemon.state_dir).unwrap().flatten() {
        if entry.file_name().to_string_lossy().contains(".db") {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    assert!(daemon.replace(&[]));
    assert_has(&daemon.apply(&clone_manifest(4 * BYTES)), "created");
    restart_backend(&daemon, "volume/a");
    assert_reads(&mut connect(&daemon, "volume/a"), &model);
}

fn a_manifest_declares_a_snapshot_that_is_taken_once() {
    let daemon = Daemon::start(&[]);
    let snapshot = |of: &str| manifest("VolumeSnapshot", "name: first", &format!("volume: {of}"));
    assert_has(&refused(&daemon, &snapshot("a")), "there is no volume/a");
    let both = snapshot("a") + &volume("a", "size: 1Mi");
    daemon.apply(&both);
    assert_eq!(daemon.wait("snapshot/first", "condition=Ready")["spec"]["size"], "1Mi");
    connect(&daemon, "volume/a").write(0, &[1; 4096]);
    assert_eq!(daemon.apply(&both).matches("unchanged").count(), 2);
    assert_has(&refused(&daemon, &snapshot("b")), "cannot change");
    await_detached(&daemon);
    daemon.run("volume rollback a first");
    assert_reads(&mut connect(&daemon, "volume/a"), &[0; 1 << 20]);
}

fn images_go_through_pipes_and_come_out_as_qcow2() {
    let daemon = Daemon::start(&[]);
    daemon.apply(&volume("a", "size: 1500Mi"));
    let mut tenant = connect(&daemon, "volume/a");
    // The writes cross a cluster's end and a table's, and leave a table empty.
    for offset in [0, (512 << 20) - 1024, (1500 << 20) - 4096] {
        tenant.write(offset, &[5; 4096]);
    }
    let digest = |printed: &str| printed.rsplit_once("digest ").unwrap().1[..64].to_owned();
    let expected = digest(&daemon.run("volume export a a.raw"));
    daemon.run("volume export a a.qcow2 --format qcow2");
    image::assert_clean(&daemon.site.dir, "a.qcow2");
    image::qemu_img(&daemon.site.dir, "compare a.raw a.qcow2");
    assert!(daemon.site.path("a.qcow2").metadata().unwrap().len() < 1 << 20);
    for format in ["raw", "qcow2"] {
        let mut export = daemon.command(&format!("volume export a - --format {format}"));
        let mut export = export.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        run(daemon
            .command(&format!("volume import {format} -"))
            .stdin(export.stdout.take().unwrap()));
        assert!(export.wait().unwrap().success());
        assert_eq!(digest(&daemon.run(&format!("volume export {format} {format}.out"))), expected);
    }
    assert_has(
        &refusal(daemon.command("volume import none -").stdin(Stdio::piped())),
        "nothing has come",
    );
}
