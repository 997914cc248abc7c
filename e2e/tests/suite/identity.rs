//! Files that are moved, replaced or left behind: Bulkhead goes by a file's identity, not its path.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use bulkhead_backends::control::State;
use bulkhead_e2e::backend::Site;
use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::engine::QSD;
use bulkhead_e2e::fuse_disk::LoopDevice;
use bulkhead_e2e::tenant::Tenant;
use bulkhead_proto::{Key, Kind};
use virtio_bindings::virtio_blk::*;

use crate::command_line::{assert_has, refusal};
use crate::lost_writes::{await_reason, total_loss};
use crate::objects::{connect, volume};
use crate::volumes::base;

crate::tests! {
    writes_wait_while_the_image_is_not_at_its_path [Program(QSD)],
    a_removed_files_data_can_be_saved [Kvm],
    a_guests_header_blocks_no_restart [Kvm, Mounts],
    a_new_object_neither_adopts_nor_deletes_anothers_file [Kvm],
    applying_again_brings_back_clones_and_their_snapshots [Kvm],
    a_replaced_file_is_served_only_once_it_is_accepted [Kvm],
    an_image_is_one_version_of_its_original [Kvm],
}

fn writes_wait_while_the_image_is_not_at_its_path() {
    for flags in [&[][..], &["--engine", QSD, "--isolation", "process"]] {
        let files = Site::default();
        let [dir, link, image, other] =
            ["dir", "link", "dir/image", "other"].map(|name| files.path(name));
        fs::create_dir(&dir).unwrap();
        fs::rename(&files.image, &image).unwrap();
        symlink(&image, &link).unwrap();
        let backend = Site::with_image(&link).serve(flags);
        let mut tenant = Tenant::connect(&backend.socket);
        for (fill, moved) in (1..).zip([&image, &dir, &link]) {
            tenant.write(0, &[fill; 512]);
            fs::rename(moved, &other).unwrap();
            fs::write(moved, [0; 512]).unwrap();
            // The tender sees a rename within a millisecond, but only the supervisor can see a
            // changed symlink, so wait for it.
            if moved == &link {
                backend.await_status("it is noticed", |status| status.state == State::FileMissing);
            }
            assert_eq!(tenant.try_collect(Duration::from_millis(2)), None);
            let write = tenant.submit_write(0, &[9; 512]);
            backend.await_status("the write is held", |status| {
                status.state == State::FileMissing && status.requests_held == 1
            });
            assert_eq!(tenant.read(0, 512), [fill; 512]);
            fs::remove_file(moved).unwrap();
            fs::rename(&other, moved).unwrap();
            assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
            assert_eq!(fs::read(&link).unwrap()[..512], [9; 512]);
            backend.await_status("it serves", |status| status.state == State::Serving);
        }
    }
}

fn a_removed_files_data_can_be_saved() {
    let daemon = Daemon::start(&[]);
    daemon.apply(&volume("v", "size: 1Mi"));
    connect(&daemon, "volume/v").write(0, &[4; 512]);
    fs::rename(
        daemon.site.write("new", &[0; 1 << 20]),
        daemon.state_dir.join("volumes/default/v.img"),
    )
    .unwrap();
    await_reason(&daemon, "volume/v", "FileMissing");
    // This change would normally restart the backend, whose descriptor is all that keeps the data.
    daemon.apply(&volume("v", "size: 1Mi, onFull: error"));
    daemon.run("volume export v saved");
    assert_eq!(fs::read(daemon.site.path("saved")).unwrap()[..512], [4; 512]);
    let control = bulkhead_client::state_dir::control_socket(
        &daemon.state_dir,
        &Key::new(Kind::Volume, "default", "v"),
    );
    bulkhead_e2e::eventually("the backend has noticed", || {
        (daemon.backend("volume/v").state == State::FileMissing).then_some(())
    });
    assert_has(&refusal(daemon.command("stop").arg(control)), "no longer at its path");

    // Deleting a volume or a share spares a file or directory that has replaced its own.
    daemon.apply(&bulkhead_e2e::daemon::manifest("Share", "name: work", ""));
    daemon.wait("share/work", "condition=Ready");
    let directory = daemon.state_dir.join("shares/default/work");
    fs::rename(&directory, daemon.site.path("moved")).unwrap();
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("theirs"), "").unwrap();
    await_reason(&daemon, "share/work", "DirectoryMoved");
    daemon.run("delete volume/v share/work");
    assert!(
        directory.join("theirs").exists()
            && daemon.state_dir.join("volumes/default/v.img").exists()
    );
}

fn a_guests_header_blocks_no_restart() {
    let header = &bulkhead_blk::qcow2::create(None, None)[..512];
    let (daemon, backing) = (Daemon::start(&[]), Site::default());
    let device = LoopDevice::attach(&backing.image, 512);
    for (name, path) in [("file", &daemon.site.image), ("device", &device.path)] {
        daemon.apply(&volume(name, &format!("hostPath: {path:?}")));
        connect(&daemon, &format!("volume/{name}")).write(0, header);
        total_loss(&daemon, &format!("volume/{name}"));
        assert_eq!(connect(&daemon, &format!("volume/{name}")).read(0, 512), header);
    }
    let mut backend = Site::default().serve(&[]);
    Tenant::connect(&backend.socket).write(0, header);
    backend.kill_all();
    backend.run_again();
    assert_eq!(Tenant::connect(&backend.socket).read(0, 512), header);
}

pub fn lose_store(daemon: &mut Daemon) {
    daemon.kill();
    for file in ["store.db", "store-copy.db", "store.db-journal", "store-copy.db-journal"] {
        let _ = fs::remove_file(daemon.state_dir.join(file));
    }
    assert!(daemon.replace(&[]));
}

fn a_new_object_neither_adopts_nor_deletes_anothers_file() {
    let mut daemon = Daemon::start(&[]);
    daemon.apply(&volume("lost", "size: 1Mi"));
    connect(&daemon, "volume/lost").write(0, &[6; 512]);
    lose_store(&mut daemon);
    let strays = ["volumes/default/stray.img", "images/base.img", "shares/default/work/secret"];
    for stray in strays.map(|name| daemon.state_dir.join(name)) {
        fs::create_dir_all(stray.parent().unwrap()).unwrap();
        fs::write(stray, [8; 1 << 20]).unwrap();
    }
    for (object, manifest) in [
        ("volume/stray", volume("stray", "size: 1Mi")),
        ("volume/lost", volume("lost", "size: 1Mi, format: qcow2")),
        ("image/base", base(&daemon.site.image, "")),
        ("share/work", bulkhead_e2e::daemon::manifest("Share", "name: work", "")),
    ] {
        daemon.apply(&manifest);
        await_reason(&daemon, object, "ForeignFile");
        assert!(daemon.replace(&[]));
        daemon.run(&format!("delete {object}"));
    }
    assert_has(&refusal(&mut daemon.command("volume import stray disk.img")), "exists already");
    assert!(
        strays.iter().all(|name| fs::read(daemon.state_dir.join(name)).unwrap() == [8; 1 << 20])
    );
    daemon.apply(&volume("lost", "size: 1Mi"));
    assert_eq!(connect(&daemon, "volume/lost").read(0, 512), [6; 512]);
}

fn applying_again_brings_back_clones_and_their_snapshots() {
    let mut daemon = Daemon::start(&[]);
    let image = base(daemon.site.write("original", &[1; 1 << 20]).as_ref(), "");
    let first = volume("first", "size: 1Mi, source: {image: base}");
    let second = volume("second", "size: 1Mi, source: {snapshot: monday}");
    daemon.apply(&(image.clone() + &first));
    connect(&daemon, "volume/first").write(512, &[2; 512]);
    daemon.run("volume snapshot first monday");
    daemon.apply(&second);
    connect(&daemon, "volume/second").write(1024, &[3; 512]);
    daemon.run("volume resize second 8Mi");
    fs::remove_file(daemon.site.path("original")).unwrap();
    daemon.kill();
    daemon.kill_processes(|_| true);
    lose_store(&mut daemon);
    daemon.apply(&[second.as_str(), &first, &image].concat());
    let expected = [[1; 512], [2; 512], [3; 512]].concat();
    assert_eq!(connect(&daemon, "volume/second").read(0, 1536), expected);

    // A new image with the same name and path must not be accepted as the clone's base.
    daemon.run("delete volume/second snapshot/monday --timeout=1m");
    daemon.kill();
    daemon.kill_processes(|_| true);
    lose_store(&mut daemon);
    daemon.apply(&image);
    daemon.wait("image/base", "condition=Ready");
    daemon.run("delete image/base");
    daemon.site.write("original", &[7; 1 << 20]);
    daemon.apply(&image);
    daemon.wait("image/base", "condition=Ready");
    daemon.apply(&first);
    await_reason(&daemon, "volume/first", "ForeignFile");
}

fn a_replaced_file_is_served_only_once_it_is_accepted() {
    let daemon = Daemon::start(&[]);
    let image = base(daemon.site.write("original", &[1; 1 << 20]).as_ref(), "");
    daemon.apply(
        &[image, volume("clone", "size: 1Mi, source: {image: base}"), volume("v", "size: 1Mi")]
            .concat(),
    );
    for name in ["clone", "v"] {
        connect(&daemon, &format!("volume/{name}")).write(512, &[2; 512]);
    }
    daemon.run("volume snapshot v s");
    let file = |name: &str| daemon.state_dir.join(name);
    fs::write(file("volumes/default/s.snapshot"), [0; 4096]).unwrap();
    for name in ["images/base.img", "volumes/default/v.img"] {
        fs::rename(daemon.site.write("new", &[9; 1 << 20]), file(name)).unwrap();
    }
    for object in ["clone", "snapshot/s"] {
        assert_has(
            &refusal(&mut daemon.command(&format!("volume export {object} out"))),
            "replaced",
        );
    }
    daemon.kill_processes(|_| true);
    for object in ["volume/clone", "volume/v", "image/base", "snapshot/s"] {
        await_reason(&daemon, object, "FileReplaced");
    }
    fs::remove_file(file("volumes/default/v.img.origin")).unwrap();
    assert_eq!(connect(&daemon, "volume/v").read(0, 512), [9; 512]);
}

fn an_image_is_one_version_of_its_original() {
    const BYTES: usize = 192 << 20;
    let daemon = Daemon::start(&[]);
    let [original, next] =
        [1, 2].map(|fill| daemon.site.write(&fill.to_string(), &vec![fill; BYTES]));
    daemon.apply(&base(original.as_ref(), ""));
    bulkhead_e2e::eventually("the copy has begun", || {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", daemon.process.process.pid())).ok()?;
        let mut open = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let is_over = daemon.state_dir.join("images/base.img").exists();
        (is_over || open.any(|file| file.as_os_str() == original.as_str())).then_some(())
    });
    fs::rename(next, original).unwrap();
    daemon.wait("image/base", "condition=Ready");
    assert!(fs::read(daemon.state_dir.join("images/base.img")).unwrap() == vec![1; BYTES]);
}
