//! A share's directory is tracked by identity, not by path: what a deletion removes, and what
//! happens when the directory moves.

use std::fs;
use std::os::unix::fs::symlink;

use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::eventually;
use bulkhead_e2e::fuse::{self, ROOT};
use libc::ESTALE;

use super::{Mounted, mount_by_hand, share};
use crate::command_line::assert_has;
use crate::objects::refused;

#[track_caller]
fn await_reason(daemon: &Daemon, object: &str, reason: &str) {
    eventually(reason, || {
        let ready = daemon.get(object)["status"]["conditions"][0].clone();
        (ready["status"] == "False" && ready["reason"] == reason).then_some(())
    })
}

pub fn a_deletion_crosses_no_mount_and_says_why_it_waits() {
    let mut daemon = Daemon::start(&[]);
    let (own, dataset) =
        (daemon.state_dir.join("shares/default/work"), daemon.site.path("dataset"));
    fs::create_dir(&dataset).unwrap();
    let precious = dataset.join("precious");
    fs::write(&precious, "precious").unwrap();
    for (source, beneath) in [(&dataset, "a/data"), (&precious, "a/file"), (&dataset, "")] {
        daemon.apply(&share("work", ""));
        daemon.wait("share/work", "condition=Ready");
        fs::create_dir_all(own.join("a/data")).unwrap();
        ["a/file", "junk"].iter().for_each(|name| fs::write(own.join(name), "").unwrap());
        let mounted = Mounted::on(&own.join(beneath), &["--bind"], source);
        daemon.run("delete share/work --wait=false");
        await_reason(&daemon, "share/work", "Mounted");
        assert_has(&daemon.run("get events"), "nothing is mounted on \"work");
        assert!(precious.exists() && !own.join("junk").exists());

        daemon.replace(&[]);
        drop(mounted);
        eventually("it is gone", || daemon.run("get shares -o name").is_empty().then_some(()));
        daemon.assert_nothing_left();
        assert_eq!(fs::read_to_string(&precious).unwrap(), "precious");
    }
}

pub fn no_host_path_is_deleted_through_another_share() {
    let daemon = Daemon::start(&[]);
    let on = |name, path: &str| share(name, &format!("hostPath: {:?}", daemon.site.path(path)));
    let volume = |path: &str| {
        manifest("Volume", "name: disk", &format!("hostPath: {:?}", daemon.site.path(path)))
    };
    for path in ["outer/middle/inner", "images", "data"] {
        fs::create_dir_all(daemon.site.path(path)).unwrap();
    }
    fs::write(daemon.site.path("images/disk"), vec![0; 1 << 20]).unwrap();
    daemon.apply(
        &[on("middle", "outer/middle"), on("again", "outer/middle"), volume("images/disk")]
            .concat(),
    );
    for (manifest, reason) in [
        (on("new", "outer/middle/inner"), "whose guests could delete it"),
        (on("new", "outer"), "has the hostPath of share/"),
        (on("new", "images"), "has the hostPath of volume/disk"),
    ] {
        assert_has(&refused(&daemon, &manifest), reason);
    }

    // The operator moves a directory into a share of Bulkhead's, and leaves a link in its place.
    daemon.apply(&(share("own", "") + &on("data", "data")));
    daemon.wait("share/own", "condition=Ready");
    let moved = daemon.state_dir.join("shares/default/own/data");
    fs::write(daemon.site.path("data/precious"), "").unwrap();
    fs::rename(daemon.site.path("data"), &moved).unwrap();
    symlink(&moved, daemon.site.path("data")).unwrap();
    daemon.run("delete share/own --wait=false");
    await_reason(&daemon, "share/own", "InUse");
    assert!(moved.join("precious").exists());
    fs::rename(&moved, daemon.site.path("rescued")).unwrap();
    eventually("it is gone", || (!daemon.run("get shares -o name").contains("own")).then_some(()));
}

pub fn a_directory_that_has_moved_takes_no_write() {
    let daemon = Daemon::start(&[]);
    let mut mount = mount_by_hand(&daemon, "work", "");
    let (own, aside) = (daemon.state_dir.join("shares/default/work"), daemon.site.path("aside"));
    let file = mount.create(ROOT, "file");
    let changes = [file.write(0, b"lost"), fuse::make_directory(ROOT, "lost"), file.sync(false)];
    mount.ok(&file.write(0, b"kept"));
    fs::rename(&own, &aside).unwrap();
    fs::create_dir(&own).unwrap();
    changes.iter().for_each(|change| assert_eq!(mount.call(change), Err(ESTALE)));
    assert_eq!(mount.ok(&file.read(0, 4)), b"kept");
    await_reason(&daemon, "share/work", "DirectoryMoved");

    fs::rename(&aside, &own).unwrap();
    mount.ok(&file.write(0, b"more"));
    daemon.wait("share/work", "condition=Ready");

    // Renaming the parent leaves no sign on the directory itself, so every sync checks the path.
    mount.ok(&file.sync(false));
    fs::rename(own.parent().unwrap(), &aside).unwrap();
    assert_eq!(mount.call(&file.sync(false)), Err(ESTALE));
    fs::rename(&aside, own.parent().unwrap()).unwrap();

    mount.ok(&file.write(0, b"last"));
    fs::remove_dir_all(&own).unwrap();
    changes.iter().for_each(|change| assert_eq!(mount.call(change), Err(ESTALE)));
    await_reason(&daemon, "share/work", "DirectoryMoved");
}
