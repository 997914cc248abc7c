//! Clones, snapshots, imports, exports, growth and encryption, through the daemon.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::image::{self, QEMU_IMG, qemu_img};
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::{eventually, run, seed};
use bulkhead_proto::piece::Content;
use bulkhead_proto::{ImportRequest, Metadata, Piece, Volume, VolumeSpec};

use crate::bad_images::bomb;
use crate::command_line::{assert_has, refusal};
use crate::images::{PASSPHRASE, SECRET};
use crate::machines::machine;
use crate::needs::find_program;
use crate::objects::{block_on, connect, refused, volume};
use crate::tenancy::{apply_as, as_tenant, host_tenants};

crate::tests! {
    a_clone_is_thin_and_its_snapshot_exports_and_restores [Kvm, Program(QEMU_IMG)],
    a_tenant_imports_and_exports_within_its_quota [Kvm, Program(QEMU_IMG)],
    a_bad_import_or_image_leaves_nothing [Kvm, Program(QEMU_IMG)],
    an_encrypted_volume_opens_in_other_tools [Kvm, Program(QEMU_IMG), Program("cryptsetup")],
    a_guest_sees_its_volume_grow [Kvm, Program(QEMU)],
}

pub const GROWTH: &[&str] = &["new size", "detected capacity change"];
const BYTES: usize = 16 << 20;

/// Writes a raw image, `first`, and a compressed copy, `first.qcow2`. Returns their content.
fn make_images(daemon: &Daemon) -> Vec<u8> {
    let content = image::content(&mut fastrand::Rng::with_seed(seed()), BYTES);
    daemon.site.write("first", &content);
    qemu_img(&daemon.site.dir, "convert -c -f raw -O qcow2 first first.qcow2");
    content
}

pub fn base(file: &std::path::Path, format: &str) -> String {
    manifest("Image", "name: base", &format!("disk: {file:?}, {format}"))
}

fn sha256sum(daemon: &Daemon, file: &str) -> String {
    run(Command::new("sha256sum").arg(daemon.site.path(file)))[..64].into()
}

#[track_caller]
fn export(daemon: &Daemon, words: &str) -> Vec<u8> {
    let _ = fs::remove_file(daemon.site.path("out"));
    assert_has(
        &daemon.run(&format!("volume export {words} out --sha256")),
        &sha256sum(daemon, "out"),
    );
    fs::read(daemon.site.path("out")).unwrap()
}

fn a_clone_is_thin_and_its_snapshot_exports_and_restores() {
    let daemon = Daemon::start(&[]);
    let (mut model, original) = (make_images(&daemon), daemon.site.path("first.qcow2"));
    daemon.apply(
        &(base(&original, "format: qcow2") + &volume("a", "size: 32Mi, source: {image: base}")),
    );
    assert_eq!(daemon.wait("volume/a", "condition=Ready")["status"]["format"], "qcow2");
    fs::write(original, "the original no longer matters").unwrap();
    assert!(
        daemon.state_dir.join("volumes/default/a.img").metadata().unwrap().blocks() * 512 < 1 << 20
    );
    for (manifests, cause) in [
        (volume("b", "size: 8Mi, source: {image: base}"), "has 16Mi, which is more"),
        (volume("b", "size: 32Mi, source: {}"), "either an image, a snapshot or a backup"),
        (volume("a", "size: 32Mi, format: raw"), "cannot change"),
        (base(&daemon.site.path("first"), ""), "cannot change"),
        (manifest("Machine", "name: m", "image: base, volumes: [a]"), "has only a disk"),
        (manifest("Machine", "name: m", "vcpus: 1"), "unless there is a volume"),
    ] {
        assert_has(&refused(&daemon, &manifests), cause);
    }
    assert_has(&refusal(&mut daemon.command("delete image/base")), "in use by volume/a");

    let mut tenant = connect(&daemon, "volume/a");
    model.resize(2 * BYTES, 0);
    for offset in [512, BYTES + 512] {
        tenant.write(offset as u64, &[7; 512]);
        model[offset..][..512].fill(7);
    }
    assert!(export(&daemon, "a") == model);
    daemon.run("volume snapshot a monday");
    assert_has(&refusal(&mut daemon.command("volume snapshot a monday")), "exists already");
    tenant.write(0, &[8; 4096]);
    drop(tenant);
    daemon.wait("volume/a", "jsonpath={.status.attached}=false");
    daemon.run("delete volume/a");
    assert_has(
        &refusal(&mut daemon.command("delete image/base")),
        "in use by volumesnapshot/monday",
    );
    image::assert_clean(&daemon.state_dir, "volumes/default/monday.snapshot");
    assert!(export(&daemon, "snapshot/monday") == model);

    daemon.apply(&volume("b", "size: 32Mi, source: {snapshot: monday}"));
    daemon.wait("volume/b", "condition=Ready");
    assert!(export(&daemon, "b") == model);
    assert_has(&refusal(&mut daemon.command("delete snapshot/monday")), "in use by volume/b");
    daemon.run("delete all --all");
    daemon.run("delete image/base");
    daemon.assert_nothing_left();
    assert_eq!(fs::read_dir(daemon.state_dir.join("images")).unwrap().count(), 0);
}

fn a_tenant_imports_and_exports_within_its_quota() {
    let daemon = host_tenants("storage: 80Mi");
    let (content, acme) = (make_images(&daemon), |words: &str| as_tenant(&daemon, "acme", words));
    assert_has(&refusal(&mut acme("volume import a first --size 1Gi")), "quota");
    for (name, file, flags) in
        [("a", "first", ""), ("b", "first.qcow2", " --format qcow2 --size 24Mi")]
    {
        assert_has(
            &run(&mut acme(&format!("volume import {name} {file}{flags} --sha256"))),
            &sha256sum(&daemon, file),
        );
        run(&mut acme(&format!("wait volume/{name}")));
        run(&mut acme(&format!("volume export {name} {name}.out")));
        let exported = fs::read(daemon.site.path(&format!("{name}.out"))).unwrap();
        assert!(exported[..BYTES] == content && exported[BYTES..].iter().all(|&byte| byte == 0));
    }
    assert!(
        daemon
            .site
            .path("b.out")
            .metadata()
            .is_ok_and(|file| file.len() == 24 << 20 && file.blocks() * 512 <= BYTES as u64)
    );
    assert_has(&refusal(&mut acme("volume import a first")), "exists already");
    run(&mut acme("wait snapshots --for=delete"));
    run(&mut acme("volume snapshot b one"));
    assert_has(&refusal(&mut acme("volume snapshot b two")), "quota");
    assert_has(
        &refusal(&mut as_tenant(&daemon, "rival", "volume export snapshot/one theirs")),
        "no volumesnapshot/one",
    );
    assert_has(
        &refusal(&mut apply_as(
            &daemon,
            "rival",
            &volume("c", "size: 24Mi, source: {snapshot: one}"),
        )),
        "no volumesnapshot/one",
    );
    // A raw volume's format cannot change, or its guest's data would be parsed as a qcow2 header.
    assert_has(
        &refusal(&mut apply_as(&daemon, "acme", &volume("a", "size: 16Mi, format: qcow2"))),
        "cannot change",
    );
    assert_has(&refusal(&mut acme("volume import c first --key-file key")), "only the operator");
}

fn a_bad_import_or_image_leaves_nothing() {
    let daemon = Daemon::start(&[]);
    make_images(&daemon);
    bomb(&daemon.site, "zlib");
    qemu_img(
        &daemon.site.dir,
        &format!("create -f qcow2 -F raw -b {} thief 1M", daemon.site.path("first").display()),
    );
    daemon.site.write("short", &fs::read(daemon.site.path("first.qcow2")).unwrap()[..500_000]);
    for (words, cause) in [
        ("disk.img --format qcow2", "expands to more than a cluster"),
        ("thief --format qcow2", "names the backing file"),
        ("short --format qcow2", "truncated"),
        ("first --format qcow2", "not in the format qcow2"),
        ("first.qcow2 --format qcow2 --size 8Mi", "more than the size asked for"),
        ("first --size 1Mi", "more than the 1048576 bytes"),
        ("missing", "No such file"),
    ] {
        assert_has(&refusal(&mut daemon.command(&format!("volume import a {words}"))), cause);
    }
    for (last, cause) in [
        (Content::Sha256("0".repeat(64)), "checksum does not match"),
        (Content::Zeros(1), "ended before"),
    ] {
        let (metadata, spec) = (
            Metadata { name: "a".into(), ..Metadata::default() },
            VolumeSpec { size: "1Mi".into(), ..VolumeSpec::default() },
        );
        let mut volume =
            Some(Volume { metadata: Some(metadata), spec: Some(spec), ..Volume::default() });
        let requests = [Content::Data(vec![1]), last].map(|content| ImportRequest {
            volume: volume.take(),
            piece: Some(Piece { content: Some(content) }),
        });
        let refusal = block_on(async {
            daemon.context().connect().await.unwrap().import(tokio_stream::iter(requests)).await
        });
        assert_has(refusal.unwrap_err().message(), cause);
    }
    daemon.apply(&base(&daemon.site.path("thief"), "format: qcow2"));
    assert_has(&daemon.wait("image/base", "phase=Failed").to_string(), "names the backing file");
    daemon.assert_nothing_left();
}

fn an_encrypted_volume_opens_in_other_tools() {
    let daemon = Daemon::start(&[]);
    let mut model = make_images(&daemon);
    let key = format!(
        "size: 16Mi, encryption: {{keyFile: {}}}",
        daemon.site.write("key", PASSPHRASE.as_bytes())
    );
    daemon.apply(
        &[
            base(&daemon.site.path("first"), ""),
            volume("plain", &key),
            volume("clone", &format!("{key}, source: {{image: base}}")),
        ]
        .concat(),
    );
    model[512..1024].fill(7);
    for (name, options) in [("plain", "luks,"), ("clone", "qcow2,encrypt.")] {
        daemon.wait(&format!("volume/{name}"), "condition=Ready");
        connect(&daemon, &format!("volume/{name}")).write(512, &[7; 512]);
        daemon.run(&format!("volume snapshot {name} {name}"));
        let named = format!(
            "driver={options}key-secret=key,file.filename=state/volumes/default/{name}.snapshot"
        );
        qemu_img(&daemon.site.dir, &format!("convert {SECRET} --image-opts {named} -O raw seen"));
        let seen = fs::read(daemon.site.path("seen")).unwrap();
        assert!(
            seen.len() == BYTES
                && seen[512..1024] == [7; 512]
                && (name == "plain" || seen == model)
        );
        assert_has(
            &refusal(&mut daemon.command(&format!("volume export snapshot/{name} refused"))),
            "--decrypt",
        );
        assert!(export(&daemon, &format!("snapshot/{name} --decrypt")) == seen);
    }
    let words = "open --test-passphrase --key-file key state/volumes/default/plain.snapshot";
    run(Command::new(find_program("cryptsetup").unwrap())
        .args(words.split(' '))
        .current_dir(&daemon.site.dir));

    assert_has(
        &refused(&daemon, &volume("again", "size: 16Mi, source: {snapshot: plain}")),
        "is encrypted",
    );
    let wrong =
        format!("size: 16Mi, encryption: {{keyFile: {}}}", daemon.site.write("wrong", b"wrong"));
    daemon.apply(
        &[("again", &key), ("wrong", &wrong)]
            .map(|(name, key)| volume(name, &format!("{key}, source: {{snapshot: plain}}")))
            .concat(),
    );
    daemon.wait("volume/again", "condition=Ready");
    assert_eq!(connect(&daemon, "volume/again").read(512, 512), [7; 512]);
    assert_has(&daemon.wait("volume/wrong", "phase=Failed").to_string(), "the key is wrong");
    daemon.apply(&volume("wrong", &format!("{key}, source: {{snapshot: plain}}")));
    daemon.wait("volume/wrong", "condition=Ready");
    assert_eq!(connect(&daemon, "volume/wrong").read(512, 512), [7; 512]);
    daemon.run("support-bundle -o bundle");
    let shown = [
        daemon.log(),
        daemon.run("describe all"),
        daemon.run("logs volume/clone"),
        fs::read_to_string(daemon.site.path("bundle")).unwrap(),
    ];
    assert!(shown.iter().all(|text| !text.contains(PASSPHRASE)));
}

fn a_guest_sees_its_volume_grow() {
    let daemon = Daemon::start(&[]);
    let volumes = volume("a", "size: 16Mi, format: qcow2") + &volume("b", "size: 16Mi");
    daemon.apply(
        &(daemon.guest_image() + &volumes + &machine("m", "volumes: [a, b], stopTimeout: 0s")),
    );
    let mut guest = daemon.attach("m");
    for (name, device) in [("a", "vda"), ("b", "vdb")] {
        daemon.run(&format!("chaos inject kill-tender volume/{name}"));
        assert_has(&daemon.run(&format!("volume resize {name} 2Gi")), "has 2Gi");
        guest.shell(&format!("until grep -q 4194304 /sys/block/{device}/size; do sleep 0.1; done"));
        guest.shell(&format!("echo far | dd of=/dev/{device} bs=512 seek=4194303 conv=sync,fsync"));
    }
    daemon.apply(&volume("a", "size: 2Gi, format: qcow2, limits: {iops: 500, bandwidth: 10Mi}"));
    eventually("the limits are in force", || {
        (daemon.backend("volume/a").disk?.limits.requests == 500).then_some(())
    });
    daemon.await_progress("volume/a", 200);
    guest.assert_clean_but_for(GROWTH);
    daemon.wait("volume/a", "condition=UpToDate");
}
