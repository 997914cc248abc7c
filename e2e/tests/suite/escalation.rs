//! Faults that a restore does not cure, and leaks and ageing that rejuvenation does cure.

use std::time::Duration;

use bulkhead_backends::control::{Fault, Request, Rollout, State, Status};
use bulkhead_e2e::backend::{Backend, kill};
use bulkhead_e2e::load::Load;
use bulkhead_e2e::tenant::Tenant;
use bulkhead_faulty::{
    COSTLY_OFFSET, CRASHING_OFFSET, DROWSY_OFFSET, HANGING_OFFSET, OVERREACHING_OFFSET,
};
use bulkhead_images::faulty::{LEAKY, PICKY, SLUGGISH};
use bulkhead_recovery::Cause;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use vhost::VhostBackend;
use virtio_bindings::virtio_blk::*;

use crate::recovery::field;

crate::tests! {
    a_poison_request_fails_alone,
    injected_poison_fails_one_request_of_a_load,
    a_component_that_cannot_start_holds_io_until_it_can [Root],
    a_costly_request_is_no_poison_at_the_least_budget,
    a_component_that_is_preempted_as_it_falls_asleep_is_still_woken,
    the_frontend_is_answered_during_a_cold_boot,
    rejuvenation_cures_a_leaking_image,
    rejuvenation_follows_age_and_request_count,
    an_injected_leak_is_cured,
    flipped_bits_never_bring_down_the_tender,
}

fn causes(status: &Status) -> Vec<Cause> {
    let mut causes: Vec<_> = status.recoveries.iter().map(|recovery| recovery.cause).collect();
    causes.dedup();
    causes
}

fn a_poison_request_fails_alone() {
    let poisons = [
        (CRASHING_OFFSET, Cause::Crash),
        (HANGING_OFFSET, Cause::Hang),
        (OVERREACHING_OFFSET, Cause::BadCommand),
    ];
    for (poison, cause) in poisons {
        let backend = Backend::with_component(PICKY, &[]);
        let mut tenant = Tenant::connect(&backend.socket);
        let offsets = [0, 4096, poison, 8192, 12288];
        let writes = offsets.map(|offset| tenant.submit_write(offset, &[7; 4096]));
        writes.iter().for_each(|_| _ = tenant.collect());
        for (write, offset) in writes.iter().zip(offsets) {
            assert_eq!(
                tenant.result(write).0,
                if offset == poison { VIRTIO_BLK_S_IOERR } else { VIRTIO_BLK_S_OK }
            );
        }
        assert_eq!(tenant.read(0, 16384), [7; 16384]);
        let status = backend.status();
        let steps: Vec<_> =
            status.recoveries.iter().map(|recovery| recovery.step.unwrap()).collect();
        assert_eq!(
            (steps, causes(&status), status.requests_poisoned),
            (vec![1, 2, 2, 2, 3], vec![cause], 1)
        );
    }
}

fn injected_poison_fails_one_request_of_a_load() {
    let backend = Backend::start(&["--allow-chaos"]);
    let load = Load::start(&backend.socket);
    for _ in 0..6 {
        assert_eq!(backend.inject(Fault::Poison).step, Some(3));
        load.await_requests(1000);
    }
    load.finish_with_errors(6);
}

fn a_component_that_cannot_start_holds_io_until_it_can() {
    // Run the backend as the test's own user, so that the test may change its resource limits.
    let backend = Backend::start(&["--isolation", "process", "--user", "0:0"]);
    let mut tenant = Tenant::connect(&backend.socket);
    let before = backend.status();
    // With no address space to spare, the launcher's children die as they map the image.
    let launcher = field(before.component_pid, "PPid") as i32;
    let limit = |current| {
        prlimit(Pid::from_raw(launcher), Resource::As, Rlimit { current, maximum: None }).unwrap()
    };
    limit(Some((field(Some(launcher), "VmSize") + 1024) << 10));
    kill(before.component_pid);
    let status = backend.await_status("it is down", |status| {
        status.recovery_count >= 5 && status.state == State::Down
    });
    assert_eq!(
        status.recoveries.iter().map(|recovery| recovery.step.unwrap()).take(5).collect::<Vec<_>>(),
        [1, 2, 4, 4, 4]
    );

    let write = tenant.submit_write(0, &[1; 512]);
    tenant.frontend.get_vring_base(0).unwrap();
    tenant.start_queue().unwrap();
    assert_eq!(tenant.uncollected(), 0);
    limit(None);
    assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
    assert_eq!(
        backend.await_status("it serves", |status| status.state == State::Serving).tender_pid,
        before.tender_pid
    );
}

fn a_costly_request_is_no_poison_at_the_least_budget() {
    let backend = Backend::with_component(SLUGGISH, &["--hang-budget", "1ms"]);
    let mut tenant = Tenant::connect(&backend.socket);
    for round in 0..3 {
        tenant.write(COSTLY_OFFSET, &[round; 512]);
    }
    let status = backend.status();
    assert_eq!((causes(&status), status.requests_poisoned), (vec![Cause::Hang], 0));
}

fn a_component_that_is_preempted_as_it_falls_asleep_is_still_woken() {
    let backend = Backend::with_component(SLUGGISH, &["--hang-budget", "1s"]);
    Tenant::connect(&backend.socket).write(DROWSY_OFFSET, &[1; 512]);
    assert_eq!(causes(&backend.status()), []);
}

/// A request that keeps crashing the current image makes the tender boot the previous image.
fn the_frontend_is_answered_during_a_cold_boot() {
    let backend = Backend::with_component(SLUGGISH, &[]);
    let image = Some(backend.write("picky", PICKY).into());
    let upgrade = Rollout::Upgrade { binary: None, image, probation: Duration::ZERO };
    backend.ask(&Request::Rollout(upgrade));
    let mut tenant = Tenant::connect(&backend.socket);
    let write = tenant.submit_write(CRASHING_OFFSET, &[1; 512]);
    let booting = backend.await_status("the previous image boots", |status| {
        status.state == State::Restoring || tenant.uncollected() > 0
    });
    tenant.frontend.get_features().unwrap();
    assert_eq!((tenant.uncollected(), backend.status().generation), (0, booting.generation));
    assert_eq!(tenant.finish(&write).0, VIRTIO_BLK_S_OK);
    assert!(backend.status().release.on_previous_image);
}

fn rejuvenation_cures_a_leaking_image() {
    // The image leaks its whole heap in about 4,000 requests.
    for (flags, cause) in
        [(&["--rejuvenate-heap", "0"][..], Cause::Crash), (&[], Cause::Rejuvenation)]
    {
        let backend = Backend::with_component(LEAKY, flags);
        let load = Load::start(&backend.socket);
        load.await_requests(30_000);
        load.finish();
        let status = backend.status();
        assert_eq!(causes(&status), [cause]);
        assert!(status.recovery_count >= 7);
    }
}

fn rejuvenation_follows_age_and_request_count() {
    for (flags, limit) in [
        (["--rejuvenate-after", "50ms"], "age limit"),
        (["--rejuvenate-requests", "1000"], "request limit"),
    ] {
        let backend = Backend::start(&flags);
        let load = Load::start(&backend.socket);
        let status =
            backend.await_status("it has been restored", |status| status.recovery_count >= 10);
        assert!(
            status.recoveries.iter().all(|recovery| recovery.message.as_deref() == Some(limit))
        );
        load.finish();
    }
}

fn an_injected_leak_is_cured() {
    let backend = Backend::start(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    backend.control.inject(Fault::Leak).unwrap();
    tenant.write(0, &[1; 512]);
    backend.await_status("the leak shows", |status| status.heap_used_bytes >= 64 << 10);
    (0..200).for_each(|_| tenant.write(0, &[1; 512]));
    let status =
        backend.await_status("the heap is small again", |status| status.heap_used_bytes < 4096);
    assert_eq!(causes(&status), [Cause::Rejuvenation]);
}

/// A flipped bit may cause a wrong answer, which nothing detects, but must do no other harm.
fn flipped_bits_never_bring_down_the_tender() {
    let backend = Backend::start(&["--allow-chaos"]);
    let (mut tenant, before) = (Tenant::connect(&backend.socket), backend.status());
    while backend.status().recovery_count < 10 {
        backend.control.inject(Fault::BitFlip).unwrap();
        let read = tenant.submit_read(0, 512);
        tenant.finish(&read);
    }
    backend.inject(Fault::Crash);
    tenant.write(0, &[1; 512]);
    assert_eq!(
        (tenant.read(0, 512), backend.status().tender_pid),
        (vec![1; 512], before.tender_pid)
    );
}
