//! A host disk that fails, fills or stalls must not be treated as a fault of the component.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use bulkhead_backends::control::{Fault, State};
use bulkhead_e2e::backend::{Backend, DISK_BYTES, Site, WITH_HEARTBEATS};
use bulkhead_e2e::engine::{QSD, vm_flags};
use bulkhead_e2e::fuse_disk::{FuseDisk, LoopDevice};
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::run;
use bulkhead_e2e::tenant::{Tenant, header};
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_blk::*;

crate::tests! {
    a_failing_disk_gives_io_errors [Mounts],
    a_failed_flush_is_remembered_across_generations [Mounts],
    a_full_disk_holds_writes_until_there_is_room [Mounts],
    a_full_disk_holds_an_engines_writes_too [Mounts, Program(QSD), Program(QEMU)],
    a_full_disk_fails_writes_on_request [Mounts],
    a_held_write_moves_with_its_tenants_memory [Mounts],
    held_writes_block_neither_the_frontend_nor_sigterm [Mounts],
    a_disk_that_stalls_for_70_seconds_causes_no_recovery [Mounts],
}

fn a_failing_disk_gives_io_errors() {
    let disk = FuseDisk::mount();
    let backend = Site::with_image(&disk.path).serve(&["--cache", "direct"]);
    let mut tenant = Tenant::connect(&backend.socket);
    disk.medium().failing = true;
    let write = tenant.submit_write(0, &[1; 512]);
    assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_IOERR);
    assert_eq!(tenant.request(&header(VIRTIO_BLK_T_IN, 0), 512).0, VIRTIO_BLK_S_IOERR);
    disk.medium().failing = false;
    tenant.write(0, &[1; 512]);
    let status = backend.status();
    assert_eq!((status.generation, status.disk.unwrap().host_errors), (1, 2));
}

fn a_failed_flush_is_remembered_across_generations() {
    let disk = FuseDisk::mount();
    let mut backend = Site::with_image(&disk.path).serve(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    let mut flush = || tenant.request(&header(VIRTIO_BLK_T_FLUSH, 0), 0).0;
    assert_eq!(flush(), VIRTIO_BLK_S_OK);
    disk.medium().failing = true;
    assert_eq!(flush(), VIRTIO_BLK_S_IOERR);
    disk.medium().failing = false;
    for fault in [Fault::Crash, Fault::KillTender] {
        backend.inject(fault);
        assert_eq!(flush(), VIRTIO_BLK_S_IOERR);
    }
    assert!(backend.status().disk.unwrap().flush_failed && !backend.stop().success());
}

/// A small tmpfs that a test can fill. It is unmounted when dropped.
pub struct SmallFilesystem(tempfile::TempDir);

impl SmallFilesystem {
    pub fn mount(size: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        run(Command::new("mount")
            .args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"])
            .arg(dir.path()));
        Self(dir)
    }

    pub fn path(&self) -> &std::path::Path {
        self.0.path()
    }

    /// Mounts a filesystem that holds a sparse image and has no free space.
    fn full() -> Self {
        let filesystem = Self::mount("1m");
        fs::File::create(filesystem.path().join("disk.img")).unwrap().set_len(DISK_BYTES).unwrap();
        fs::write(filesystem.path().join("filler"), vec![1; 1 << 20]).unwrap();
        filesystem
    }

    fn serve(&self, flags: &[&str]) -> Backend {
        Site::with_image(&self.0.path().join("disk.img")).serve(flags)
    }

    fn make_room(&self) {
        fs::remove_file(self.0.path().join("filler")).unwrap();
    }
}

impl Drop for SmallFilesystem {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

fn await_held(backend: &Backend) {
    backend.await_status("the write is held", |status| {
        status.state == State::DiskFull
            && status.disk.as_ref().unwrap().full
            && status.requests_held == 1
    });
}

fn a_full_disk_holds_writes_until_there_is_room() {
    let filesystem = SmallFilesystem::full();
    let backend = filesystem.serve(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    let write = tenant.submit_write(0, &[3; 8192]);
    for fault in [Fault::Crash, Fault::Crash, Fault::KillTender] {
        await_held(&backend);
        assert_eq!(tenant.read(1 << 20, 512), [0; 512]);
        assert_ne!(backend.inject(fault).step, Some(2));
    }
    await_held(&backend);
    filesystem.make_room();
    assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
    assert_eq!(tenant.read(0, 8192), [3; 8192]);
    backend.await_status("nothing is held", |status| {
        status.state == State::Serving && status.requests_held == 0
    });
}

fn a_full_disk_holds_an_engines_writes_too() {
    let site = Site::default();
    for flags in
        [["--engine", QSD, "--isolation", "process"].map(String::from).into(), vm_flags(&site, QSD)]
    {
        let filesystem = SmallFilesystem::full();
        let backend = filesystem.serve(&Vec::from_iter(flags.iter().map(String::as_str)));
        let mut tenant = Tenant::connect(&backend.socket);
        let write = tenant.submit_write(0, &[3; 8192]);
        await_held(&backend);
        assert_eq!(tenant.read(1 << 20, 512), [0; 512]);
        assert_eq!((tenant.frontend.get_vring_base(0).unwrap(), tenant.uncollected()), (2, 0));
        tenant.start_queue().unwrap();
        await_held(&backend);
        filesystem.make_room();
        assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
        assert_eq!(tenant.read(0, 8192), [3; 8192]);
    }
}

/// Cloud Hypervisor's snapshots and local migrations keep the tenant's memory but not the ledger.
fn a_held_write_moves_with_its_tenants_memory() {
    let filesystem = SmallFilesystem::full();
    let backend = filesystem.serve(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    let write = tenant.submit_write(0, &[3; 8192]);
    await_held(&backend);
    assert_eq!(tenant.read(1 << 20, 512), [0; 512]);
    for leaves_ledger in [false, true, true] {
        tenant.frontend.set_vring_enable(0, false).unwrap();
        backend.await_status("the write is parked", |status| status.requests_held == 0);
        if leaves_ledger {
            tenant.ledger = None;
            tenant.reconnect(&backend.socket).unwrap();
        } else {
            tenant.frontend.set_vring_enable(0, true).unwrap();
        }
        await_held(&backend);
    }
    filesystem.make_room();
    assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
    assert_eq!((tenant.read(0, 8192), tenant.uncollected()), (vec![3; 8192], 0));
}

fn a_full_disk_fails_writes_on_request() {
    let filesystem = SmallFilesystem::full();
    let backend = filesystem.serve(&["--on-full", "error"]);
    let mut tenant = Tenant::connect(&backend.socket);
    let write = tenant.submit_write(0, &[3; 8192]);
    assert_eq!((tenant.finish(&write).0, backend.status().generation), (VIRTIO_BLK_S_IOERR, 1));
}

fn held_writes_block_neither_the_frontend_nor_sigterm() {
    let filesystem = SmallFilesystem::full();
    let mut backend = filesystem.serve(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    let write = tenant.submit_write(0, &[3; 8192]);
    await_held(&backend);
    assert_eq!((tenant.frontend.get_vring_base(0).unwrap(), tenant.uncollected()), (1, 0));
    backend.await_status("the write is left to the ledger", |status| status.requests_held == 0);
    tenant.start_queue().unwrap();
    await_held(&backend);
    assert!(backend.stop().success());

    filesystem.make_room();
    backend.run_again();
    tenant.reconnect(&backend.socket).unwrap();
    assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
    assert_eq!(tenant.read(0, 8192), [3; 8192]);
}

/// Stalls a direct write to a block device and a cached write to a file, both at once to save time.
fn a_disk_that_stalls_for_70_seconds_causes_no_recovery() {
    let disks = [FuseDisk::mount(), FuseDisk::mount()];
    let device = LoopDevice::attach(&disks[0].path, 512);
    let backends = [
        Site::with_image(&device.path).serve(&[&["--cache", "direct"], WITH_HEARTBEATS].concat()),
        Site::with_image(&disks[1].path).serve(WITH_HEARTBEATS),
    ];
    let mut tenants = backends.each_ref().map(|backend| Tenant::connect(&backend.socket));
    let writes = [0, 1]
        .map(|index| disks[index].stall(4096, || tenants[index].submit_write(4096, &[1; 4096])));
    let stalled = Instant::now();
    while stalled.elapsed() < Duration::from_secs(70) {
        for tenant in &mut tenants {
            assert_eq!(tenant.try_collect(Duration::from_secs(1)), None);
            tenant.frontend.get_features().unwrap();
        }
    }
    for index in [0, 1] {
        disks[index].release();
        assert_eq!(tenants[index].finish(&writes[index]).0, VIRTIO_BLK_S_OK);
        assert_eq!(backends[index].status().generation, 1);
    }
}
