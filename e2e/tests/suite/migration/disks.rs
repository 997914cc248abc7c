//! Two backends that share an image, and a tenant that moves between them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use bulkhead_backends::control::{Fault, Request, State};
use bulkhead_e2e::backend::{Backend, DISK_BYTES, Site, kill};
use bulkhead_e2e::filesystem::Filesystem;
use bulkhead_e2e::fuse_disk::{FuseDisk, LoopDevice};
use bulkhead_e2e::image::{self, QEMU_IMG};
use bulkhead_e2e::migration::send_log;
use bulkhead_e2e::tenant::{MEMORY_BYTES, Tenant};
use bulkhead_e2e::{TIMEOUT, seed};
use vhost::VhostBackend;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};

use crate::command_line::{assert_has, refusal};
use crate::frontends::{set_write_cache, writes_through};
use crate::lost_writes::{BAD, bad_block, flush};

crate::tests! {
    every_format_moves_back_and_forth_through_faults [Program(QEMU_IMG)],
    only_one_tenant_has_the_image_and_other_programs_stay_out [Program(QEMU_IMG)],
    a_disk_that_has_grown_arrives_with_its_size [Program(QEMU_IMG)],
    a_removed_image_can_be_saved_after_its_tenant_has_gone,
    the_pending_entries_of_a_lost_source_are_kept [Program(QEMU_IMG)],
    a_write_cache_that_is_off_stays_off [Mounts],
    an_image_with_lost_writes_stays_until_they_are_acknowledged [Mounts],
    a_block_device_is_refused [Mounts],
}

/// How long to watch for a request that must not be served.
const CHANCE_TO_GO_WRONG: Duration = Duration::from_millis(300);
const CLONE: &str = "create -f raw base.img 16M; create -f qcow2 -F raw -b base.img disk.img";

fn serve(image: &Path, flags: &[&str]) -> Backend {
    Site::with_image(image).serve(&[&["--migratable"], flags].concat())
}

/// Stops the tenant's queue as the end of a migration does.
fn switch_over(tenant: &mut Tenant) {
    send_log(&tenant.frontend, MEMORY_BYTES as usize);
    tenant.set_logging(true);
    tenant.frontend.get_vring_base(0).unwrap();
}

/// Moves the tenant. Its old connection is open until the queue has started, as a VMM's is.
fn migrate(tenant: &mut Tenant, to: &Backend) {
    switch_over(tenant);
    let _old = tenant.move_to(&to.socket);
    tenant.start_queue().unwrap();
}

fn is_active(backend: &Backend) -> bool {
    backend.status().disk.unwrap().active.unwrap()
}

fn await_inactive(backend: &Backend) {
    backend.await_status("the image is released", |status| {
        status.disk.as_ref().unwrap().active == Some(false)
    });
}

fn every_format_moves_back_and_forth_through_faults() {
    let mut random = fastrand::Rng::with_seed(seed());
    let secret = "--object secret,id=k,file=key";
    let encrypted = format!(
        "create {secret} -f qcow2 -o encrypt.format=luks,encrypt.key-secret=k,encrypt.iter-time=10,encrypt.hash-alg=sha512 disk.img 16M"
    );
    for (steps, flags) in [
        ("create -f raw disk.img 16M", "--format raw --cache direct"),
        (CLONE, "--format qcow2 --backing raw:DIR/base.img"),
        ("create -f qcow2 -o cluster_size=4096 disk.img 16M", "--format qcow2 --cache direct"),
        (&encrypted, "--format qcow2 --key-file DIR/key"),
    ] {
        let site = Site::default();
        site.write("key", b"secret");
        image::make(&site.dir, steps);
        let flags = flags.replace("DIR", site.dir.path().to_str().unwrap());
        let flags = Vec::from_iter(flags.split(' '));
        let mut model = vec![0; DISK_BYTES as usize];
        let source = serve(&site.image, &flags);
        let mut tenant = Tenant::connect(&source.socket);
        tenant.write(512, &[0; 512]);
        // The second backend starts while the first is writing.
        let mut backends = [source, serve(&site.image, &flags)];
        let mut pauses = Vec::new();
        for round in 0..20 {
            for _ in 0..10 {
                let offset = random.usize(..model.len() / 512 - 32) * 512;
                let bytes = &mut model[offset..][..random.usize(1..32) * 512];
                random.fill(bytes);
                tenant.write(offset as u64, bytes);
            }
            let statuses = backends.each_ref().map(Backend::await_whole);
            let began = Instant::now();
            // This write is under way or waiting as the queue stops.
            let last = tenant.submit_write(0, &[round; 512]);
            model[..512].fill(round);
            migrate(&mut tenant, &backends[usize::from(1 - round % 2)]);
            let victim = &statuses[random.usize(..2)];
            let is_calm = round % 3 == 0;
            if !is_calm {
                std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
                kill(if random.bool() { victim.tender_pid } else { Some(victim.supervisor_pid) });
            }
            assert_eq!(tenant.finish(&last).0, VIRTIO_BLK_S_OK);
            assert_eq!(tenant.read(0, 512), [round; 512]);
            pauses.extend(is_calm.then(|| began.elapsed()));
            for (offset, expected) in (0..).step_by(1 << 20).zip(model.chunks(1 << 20)) {
                assert!(
                    tenant.read(offset, expected.len()) == expected,
                    "{flags:?}, round {round}"
                );
            }
        }
        pauses.sort();
        print!("[{:.0?}] ", pauses[pauses.len() / 2]);
        drop(tenant);
        backends.iter().for_each(await_inactive);
        // A pool that was left in the file at each move would make it many times as long.
        assert!(fs::metadata(&site.image).unwrap().len() < 2 * DISK_BYTES);
        backends.iter_mut().for_each(|backend| _ = backend.control.stop(false, TIMEOUT).unwrap());
        if flags.contains(&"--key-file") {
            let options = "driver=qcow2,encrypt.key-secret=k,file.filename=disk.img";
            image::assert_clean(&site.dir, &format!("{secret} --image-opts {options}"));
        } else if flags.contains(&"qcow2") {
            image::assert_clean(&site.dir, "disk.img");
            assert!(image::read(&site.dir, "disk.img") == model);
        }
    }
}

fn only_one_tenant_has_the_image_and_other_programs_stay_out() {
    let site = Site::default();
    let plain = Site::with_image(&site.image).serve(&[]);
    assert_has(&refusal(&mut site.command(&["--migratable"])), "locked");
    drop(plain);

    let [source, destination] = [(); 2].map(|()| serve(&site.image, &[]));
    await_inactive(&source);
    for flags in [&[][..], &["--read-only"]] {
        assert_has(&refusal(&mut site.command(flags)), "locked");
    }
    let resize =
        Command::new(QEMU_IMG).args(["resize", "-f", "raw"]).arg(&site.image).arg("1G").output();
    assert_has(&String::from_utf8_lossy(&resize.unwrap().stderr), "lock");

    let mut tenant = Tenant::connect(&source.socket);
    tenant.write(0, &[1; 512]);
    let refused = destination.control.ask(&Request::Snapshot(site.path("copy"))).unwrap_err();
    assert_has(&refused.to_string(), "in use by another");
    let mut other = Tenant::connect(&destination.socket);
    let write = other.submit_write(0, &[2; 512]);
    destination.await_status("it says so", |status| status.state == State::AwaitingImage);
    // Neither a pause nor a fault gives the image up.
    tenant.frontend.get_vring_base(0).unwrap();
    source.inject(Fault::KillTender);
    kill(Some(source.await_whole().supervisor_pid));
    assert_eq!(other.try_collect(CHANCE_TO_GO_WRONG), None);
    // The frontend that waits can still stop its queue.
    other.frontend.get_vring_base(0).unwrap();

    // A migration that is given up after the switchover leaves the tenant where it was.
    tenant.start_queue().unwrap();
    switch_over(&mut tenant);
    await_inactive(&source);
    tenant.set_logging(false);
    tenant.start_queue().unwrap();
    assert_eq!(tenant.read(0, 512), [1; 512]);

    other.start_queue().unwrap();
    drop(tenant);
    assert_eq!(other.finish(&write).0, VIRTIO_BLK_S_OK);
    assert!(is_active(&destination) && !is_active(&source));
    destination.await_status("it serves", |status| status.state == State::Serving);
}

fn a_disk_that_has_grown_arrives_with_its_size() {
    for format in ["raw", "qcow2"] {
        let site = Site::default();
        image::make(&site.dir, &format!("create -f {format} disk.img 16M"));
        let [source, destination] = [(); 2].map(|()| serve(&site.image, &["--format", format]));
        let mut tenant = Tenant::connect(&source.socket);
        tenant.write(0, &[1; 512]);
        let grown = site.command(&["--migratable", "--format", format, "--size", "1Gi"]);
        assert_has(&refusal(&mut { grown }), "another backend is serving it");
        source.ask(&Request::Resize(5 << 40));
        tenant.write(4 << 40, &[2; 512]);
        migrate(&mut tenant, &destination);
        assert_eq!(tenant.read(4 << 40, 512), [2; 512]);
        tenant.write((5 << 40) - 512, &[3; 512]);
        assert_eq!(destination.status().disk.unwrap().bytes, 5 << 40);

        // With no tenant, either backend takes the image for as long as it needs it.
        drop(tenant);
        destination.await_status("it has gone", |status| !status.connected);
        destination.ask(&Request::Resize(6 << 40));
        let refused = source.control.ask(&Request::Resize(5 << 40)).unwrap_err();
        assert_has(&refused.to_string(), "cannot shrink");
        // The last one to stop frees the tables that the growths have replaced.
        for backend in [source, destination] {
            await_inactive(&backend);
            assert_eq!(backend.control.stop(false, TIMEOUT).unwrap(), None);
        }
        if format == "qcow2" {
            image::assert_clean(&site.dir, "disk.img");
        }
    }
}

fn a_removed_image_can_be_saved_after_its_tenant_has_gone() {
    for is_removed_first in [true, false] {
        let site = Site::default();
        let backend = serve(&site.image, &[]);
        let mut tenant = Some(Tenant::connect(&backend.socket));
        tenant.as_mut().unwrap().write(0, &[1; 512]);
        if tenant.take_if(|_| !is_removed_first).is_some() {
            await_inactive(&backend);
        }
        fs::remove_file(&site.image).unwrap();
        backend.await_status("it is noticed", |status| status.state == State::FileMissing);
        drop(tenant);
        backend.await_status("it has gone", |status| !status.connected);
        backend.ask(&Request::Snapshot(site.path("copy")));
        assert!(fs::read(site.path("copy")).unwrap().starts_with(&[1; 512]));
    }
}

fn the_pending_entries_of_a_lost_source_are_kept() {
    let site = Site::default();
    image::make(&site.dir, CLONE);
    site.write("base.img", &vec![5; DISK_BYTES as usize]);
    let backing = format!("raw:{}", site.path("base.img").display());
    let flags = ["--format", "qcow2", "--backing", &backing];
    let [mut source, destination] = [(); 2].map(|()| serve(&site.image, &flags));
    let mut tenant = Tenant::connect(&source.socket);
    tenant.write(512, &[1; 512]);
    tenant.frontend.get_vring_base(0).unwrap();
    source.kill_all();

    // A log of another boot stands for one of another host, whose page cache may have the clusters.
    let image = fs::File::options().read(true).write(true).open(&site.image).unwrap();
    let flip_boot = || {
        use std::os::unix::fs::FileExt;
        let mut byte = [0];
        image.read_exact_at(&mut byte, 4096 + 8).unwrap();
        image.write_all_at(&[!byte[0]], 4096 + 8).unwrap();
    };
    flip_boot();
    tenant.move_to(&destination.socket);
    tenant.start_queue().unwrap();
    let read = tenant.submit_read(0, 1024);
    let status =
        destination.await_status("it waits", |status| status.state == State::AwaitingImage);
    assert_has(&status.disk.unwrap().handover_error.unwrap(), "pending on another host");
    flip_boot();
    assert_eq!(tenant.finish(&read), (VIRTIO_BLK_S_OK, [[5; 512], [1; 512]].concat()));
}

fn a_write_cache_that_is_off_stays_off() {
    let disk = FuseDisk::mount();
    let [source, destination] = [(); 2].map(|()| serve(&disk.path, &["--format", "raw"]));
    let mut tenant = Tenant::connect(&source.socket);
    tenant.write(0, &[1; 512]);
    set_write_cache(&mut tenant, false);
    migrate(&mut tenant, &destination);
    tenant.read(0, 512);
    assert!(writes_through(&disk, &mut tenant));
    destination.inject(Fault::KillTender);
    assert!(writes_through(&disk, &mut tenant));

    set_write_cache(&mut tenant, true);
    migrate(&mut tenant, &source);
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
    assert!(!writes_through(&disk, &mut tenant));
}

fn an_image_with_lost_writes_stays_until_they_are_acknowledged() {
    let filesystem = Filesystem::unreliable(64, BAD);
    let image = filesystem.path("disk.img");
    fs::write(&image, [1; 1 << 20]).unwrap();
    let state = Site::default();
    let flags = ["--format", "raw", "--state-dir", state.dir.path().to_str().unwrap()];
    let [source, destination] = [(); 2].map(|()| serve(&image, &flags));
    let mut tenant = Tenant::connect(&source.socket);
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
    tenant.write(0, &bad_block());
    switch_over(&mut tenant);
    source.await_status("the loss shows", |status| status.disk.as_ref().unwrap().flush_failed);
    tenant.move_to(&destination.socket);
    tenant.start_queue().unwrap();
    destination.await_status("it waits", |status| status.state == State::AwaitingImage);

    tenant.frontend.get_vring_base(0).unwrap();
    tenant.move_to(&source.socket);
    tenant.start_queue().unwrap();
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_IOERR);
    source.ask(&Request::AcknowledgeLoss);
    migrate(&mut tenant, &destination);
    assert_eq!(tenant.read(4096, 512), [1; 512]);
    // Linux reports the failure to every process of this host that had the image open.
    destination.ask(&Request::AcknowledgeLoss);
    tenant.write(0, &[2; 4096]);
    assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
}

fn a_block_device_is_refused() {
    let site = Site::default();
    let device = LoopDevice::attach(&site.image, 512);
    let mut command = Site::with_image(&device.path).command(&["--migratable"]);
    assert_has(&refusal(&mut command), "only a file");
}
