//! After the host loses a write, no flush or status may report the data as durable.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use bulkhead_backends::control::{Request, Status};
use bulkhead_e2e::backend::{Site, bulkhead};
use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::filesystem::Filesystem;
use bulkhead_e2e::fuse_disk::{FuseDisk, LoopDevice};
use bulkhead_e2e::tenant::{Tenant, header};
use bulkhead_e2e::{eventually, run};
use virtio_bindings::virtio_blk::*;

use crate::command_line::{assert_has, refusal};
use crate::objects::{connect, volume};
use crate::tenancy::as_tenant;

crate::tests! {
    a_lost_write_outlives_total_loss_and_a_reboot_until_it_is_acknowledged [Kvm, Mounts],
    the_daemon_hears_of_a_loss_that_only_a_dead_backend_was_told [Kvm, Mounts],
    a_loss_shows_on_a_filesystem_gone_read_only_and_in_a_copy_of_it [Kvm, Mounts],
    a_start_does_not_swallow_a_loss [Kvm, Mounts],
    a_block_device_keeps_its_loss_without_a_daemon [Mounts],
}

/// The unreliable disk fails the write of any block that begins with these bytes.
pub const BAD: &[u8] = b"this block cannot be written";

pub fn bad_block() -> Vec<u8> {
    [BAD, &[9; 4096][BAD.len()..]].concat()
}

pub fn flush(tenant: &mut Tenant) -> u32 {
    tenant.request(&header(VIRTIO_BLK_T_FLUSH, 0), 0).0
}

/// Connects as soon as the port listens, without waiting for the volume to be ready.
pub fn attach(socket: &Path) -> Tenant {
    eventually("the port listens", || std::os::unix::net::UnixStream::connect(socket).ok());
    Tenant::connect(socket)
}

/// The reason why the object is not ready, or an empty string.
pub fn reason(daemon: &Daemon, object: &str) -> String {
    daemon.get(object)["status"]["conditions"][0]["reason"].as_str().unwrap_or_default().into()
}

#[track_caller]
pub fn await_reason(daemon: &Daemon, object: &str, wanted: &str) {
    eventually(wanted, || (reason(daemon, object) == wanted).then_some(()));
}

/// Kills every process of every backend, and waits until the volume has a new backend.
pub fn total_loss(daemon: &Daemon, volume: &str) {
    let before = daemon.backend(volume).supervisor_pid;
    daemon.kill_processes(|_| true);
    eventually("the backend is back", || {
        let output = daemon.command(&format!("status {volume} -o json")).output().unwrap();
        let status: serde_json::Value = serde_json::from_slice(&output.stdout).ok()?;
        (status["supervisorPid"] != before && status["tenderPid"].is_number()).then_some(())
    });
}

/// Writes and flushes two blocks, then overwrites the second with data whose writeback will fail.
fn write_badly(tenant: &mut Tenant) {
    tenant.write(0, &[1; 8192]);
    assert_eq!(flush(tenant), VIRTIO_BLK_S_OK);
    tenant.write(4096, &bad_block());
}

fn a_lost_write_outlives_total_loss_and_a_reboot_until_it_is_acknowledged() {
    for format in ["raw", "qcow2"] {
        let filesystem = Filesystem::unreliable(64, BAD);
        let listen = ["--listen", "127.0.0.1:0"];
        let mut daemon = Daemon::start_with(Some(filesystem.path("s")), &listen, |_| {});
        daemon.apply(&volume("v", &format!("size: 4Mi, format: {format}")));
        daemon.run("credentials issue default -o default.yaml");
        let mut tenant = connect(&daemon, "volume/v");
        let socket = daemon.backend("volume/v").socket;
        write_badly(&mut tenant);
        assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_IOERR);
        filesystem.mend();
        drop(tenant);
        let assert_remembered = |daemon: &Daemon| {
            await_reason(daemon, "volume/v", "WritesLost");
            let mut tenant = attach(&socket);
            assert_eq!(tenant.read(0, 4096), [1; 4096]);
            assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_IOERR);
            for words in ["volume snapshot v s", "volume export v out"] {
                assert_has(&refusal(&mut daemon.command(words)), "lost writes");
            }
        };
        assert_remembered(&daemon);
        let acknowledge = "volume acknowledge v";
        assert_has(&refusal(&mut as_tenant(&daemon, "default", acknowledge)), "only the operator");
        total_loss(&daemon, "volume/v");
        assert_remembered(&daemon);

        daemon.kill();
        daemon.kill_processes(|_| true);
        filesystem.mount_again();
        assert!(daemon.replace(&[]));
        assert_remembered(&daemon);

        daemon.run(acknowledge);
        daemon.wait("volume/v", "condition=Ready");
        total_loss(&daemon, "volume/v");
        let mut tenant = connect(&daemon, "volume/v");
        assert_eq!((flush(&mut tenant), tenant.read(0, 8192)), (VIRTIO_BLK_S_OK, vec![1; 8192]));
        daemon.run("volume snapshot v s");
    }
}

fn the_daemon_hears_of_a_loss_that_only_a_dead_backend_was_told() {
    let filesystem = Filesystem::unreliable(64, BAD);
    let daemon = Daemon::start_in(filesystem.path("s"));
    daemon.apply(&volume("v", "size: 4Mi"));
    let mut tenant = connect(&daemon, "volume/v");
    write_badly(&mut tenant);
    // With the backend stopped, sync the image here. This stands for a flush that was in the kernel
    // when the backend died.
    for (process, _) in daemon.processes() {
        process.signal(rustix::process::Signal::STOP);
    }
    File::open(filesystem.path("s/volumes/default/v.img")).unwrap().sync_data().unwrap_err();
    daemon.kill_processes(|_| true);
    await_reason(&daemon, "volume/v", "WritesLost");

    filesystem.mend();
    daemon.run("volume acknowledge v");
    let mut tenant = connect(&daemon, "volume/v");
    assert_eq!(tenant.read(4096, 4096), [1; 4096], "what is served is what the disk has");
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
}

fn a_loss_shows_on_a_filesystem_gone_read_only_and_in_a_copy_of_it() {
    let filesystem = Filesystem::unreliable(64, BAD);
    let mut daemon = Daemon::start_in(filesystem.path("s"));
    daemon.apply(&(volume("v", "size: 4Mi") + &volume("w", "size: 4Mi")));
    let [mut first, mut second] = ["volume/v", "volume/w"].map(|name| connect(&daemon, name));
    write_badly(&mut first);
    assert_eq!(flush(&mut first), VIRTIO_BLK_S_IOERR);
    await_reason(&daemon, "volume/v", "WritesLost");
    daemon.kill();
    let elsewhere = Site::default();
    run(Command::new("cp").arg("-r").args([filesystem.path("s"), elsewhere.path("s")]));
    let copy = Daemon::start_in(elsewhere.path("s"));
    copy.wait("volume/v", "condition=UpToDate");
    let socket = eventually("the copy is served", || {
        let output = copy.command("status volume/v -o json").output().unwrap();
        Some(serde_json::from_slice::<Status>(&output.stdout).ok()?.socket)
    });
    assert_eq!(flush(&mut attach(&socket)), VIRTIO_BLK_S_IOERR);

    assert!(daemon.replace(&[]));
    second.write(0, &[1; 4096]);
    run(Command::new("mount").args(["-o", "remount,abort"]).arg(filesystem.path("")));
    assert_eq!(flush(&mut second), VIRTIO_BLK_S_IOERR);
    await_reason(&daemon, "volume/w", "WritesLost");
}

/// The write is still dirty when the backend dies, so the error goes to the next backend's image job.
fn a_start_does_not_swallow_a_loss() {
    let filesystem = Filesystem::unreliable(64, BAD);
    let image = filesystem.path("disk.qcow2");
    std::fs::write(&image, bulkhead_blk::qcow2::create(None, None)).unwrap();
    let site = Site::with_image(&image);
    let state_dir = site.path("state").display().to_string();
    let mut backend = site.serve(&["--format=qcow2", "--size=4Mi", "--state-dir", &state_dir]);
    write_badly(&mut Tenant::connect(&backend.socket));
    backend.kill_all();
    backend.run_again();
    let mut tenant = Tenant::connect(&backend.socket);
    assert_eq!((tenant.read(0, 512), flush(&mut tenant)), (vec![1; 512], VIRTIO_BLK_S_IOERR));
    let copy = backend.control.ask(&Request::Snapshot(backend.path("copy")));
    assert_has(&copy.unwrap_err().to_string(), "lost writes");
}

fn a_block_device_keeps_its_loss_without_a_daemon() {
    let disk = FuseDisk::mount();
    disk.medium().bad_block = Some(BAD);
    let device = LoopDevice::attach(&disk.path, 512);
    let site = Site::with_image(&device.path);
    let state_dir = site.path("state").display().to_string();
    let mut backend = site.serve(&["--state-dir", &state_dir]);
    let mut tenant = Tenant::connect(&backend.socket);
    write_badly(&mut tenant);
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_IOERR);
    assert!(!backend.stop().success());

    backend.run_again();
    let mut tenant = Tenant::connect(&backend.socket);
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_IOERR);
    let mut acknowledge = bulkhead();
    acknowledge.args(["volume", "acknowledge"]).arg(&backend.control_socket);
    disk.medium().failing = true;
    assert_has(&refusal(&mut acknowledge), "still fails");
    disk.medium().failing = false;
    run(&mut acknowledge);
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
    assert!(backend.stop().success());
    backend.run_again();
    assert_eq!(flush(&mut Tenant::connect(&backend.socket)), VIRTIO_BLK_S_OK);
}
