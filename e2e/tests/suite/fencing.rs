//! A write of the old generation, stalled in a real block device under O_DIRECT, races a newer one.

use std::time::Duration;

use bulkhead_backends::control::{Fault, State};
use bulkhead_e2e::backend::{Backend, Site, kill};
use bulkhead_e2e::fuse_disk::{FuseDisk, LoopDevice};
use bulkhead_e2e::tenant::Tenant;

use crate::containment::children;

crate::tests! {
    a_crashed_component_is_fenced [Mounts],
    a_killed_tender_is_fenced [Mounts],
    a_standby_whose_component_died_idle_still_waits_for_the_fence [Mounts],
    a_lost_backend_is_fenced [Mounts],
}

const OFFSET: u64 = 1 << 20;
/// How long to watch for an early replay. Without a fence it would come within a millisecond.
const CHANCE_TO_GO_WRONG: Duration = Duration::from_millis(500);

fn race(flags: &[&str], end_generation: impl FnOnce(&mut Backend, &mut Tenant)) {
    let disk = FuseDisk::mount();
    let device = LoopDevice::attach(&disk.path, 512);
    let mut backend =
        Site::with_image(&device.path).serve(&[&["--cache", "direct"], flags].concat());
    let mut tenant = Tenant::connect(&backend.socket);
    let old = disk.stall(OFFSET, || tenant.submit_write(OFFSET, &[1; 4096]));
    let releasing = Releasing(&disk);
    end_generation(&mut backend, &mut tenant);

    let state = backend.status().state;
    let completed = tenant.try_collect(CHANCE_TO_GO_WRONG).unwrap_or_else(|| {
        disk.release();
        tenant.collect()
    });
    assert_eq!(completed.0, old.head);
    tenant.write(OFFSET, &[2; 4096]);
    drop(releasing);
    assert!(tenant.read(OFFSET, 4096) == [2; 4096], "the old write landed on top of the newer one");
    assert_eq!(state, State::Fencing);
}

/// Releases the stalled write when dropped, so that a failed test can still stop its backend.
struct Releasing<'a>(&'a FuseDisk);

impl Drop for Releasing<'_> {
    fn drop(&mut self) {
        self.0.release();
    }
}

fn await_fault(backend: &Backend) {
    backend.await_status("the fault is noticed", |status| {
        status.state == State::Fencing || status.generation > 1
    });
}

fn a_crashed_component_is_fenced() {
    race(&[], |backend, _| {
        let control = backend.control.clone();
        std::thread::spawn(move || control.inject(Fault::Crash));
        await_fault(backend);
    });
}

fn a_killed_tender_is_fenced() {
    race(&[], |backend, tenant| {
        kill(backend.await_whole().tender_pid);
        await_fault(backend);
        // The successor answers the frontend while it waits.
        tenant.config(0, 8);
    });
}

fn a_standby_whose_component_died_idle_still_waits_for_the_fence() {
    race(&["--isolation", "process"], |backend, _| {
        let status = backend.await_whole();
        let component = children(status.standby_pid).into_iter().flat_map(children).next().unwrap();
        assert!(kill(component).ends_within(bulkhead_e2e::TIMEOUT));
        kill(status.tender_pid);
        await_fault(backend);
    });
}

fn a_lost_backend_is_fenced() {
    race(&[], |backend, tenant| {
        backend.kill_all();
        backend.run_again();
        tenant.reconnect(&backend.socket).unwrap();
    });
}
