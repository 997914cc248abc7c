//! An entropy source, which must never give the same bytes twice though each generation starts from one snapshot.

use std::collections::BTreeSet;

use bulkhead_backends::control::{Fault, Request, Rollout};
use bulkhead_e2e::TIMEOUT;
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS};
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::tenant::{Shape, Tenant};
use bulkhead_recovery::Failpoint;

use crate::guests::await_progress;
use crate::shares::boot_with_device;
use crate::takeover::doom;

crate::tests! {
    no_generation_repeats_the_bytes_of_another,
    a_linux_guest_reads_through_crashes_and_takeovers [Program(QEMU)],
}

/// Makes a request with room for `len` bytes, and returns those that it was given.
fn draw(tenant: &mut Tenant, len: usize) -> Vec<u8> {
    // `submit` appends a byte for a disk's status, which here is just the buffer's last byte.
    let request = tenant.submit(&[], len - 1, Shape::default());
    let (head, written) = tenant.collect();
    assert_eq!(head, request.head);
    let (last, mut bytes) = tenant.result(&request);
    bytes.push(last as u8);
    assert!(
        bytes[written as usize..].iter().all(|&byte| byte == 0xee),
        "it wrote beyond its count"
    );
    bytes[..written as usize].into()
}

fn serve(ports: usize) -> Backend {
    Site::default().serve_sockets("rng", ports, WITH_HEARTBEATS)
}

fn no_generation_repeats_the_bytes_of_another() {
    let backend = serve(2);
    let mut tenants = [0, 1].map(|port| Tenant::connect(&backend.port(port)));
    let mut seen = BTreeSet::new();
    let mut draw_new = || {
        for (tenant, (asked, given)) in tenants.iter_mut().zip([(64, 64), (4096, 256)]) {
            let bytes = draw(tenant, asked);
            assert_eq!(bytes.len(), given);
            // Check every 16-byte window, to catch a stream that repeats at another offset.
            assert!(bytes.windows(16).all(|run| seen.insert(run.to_vec())), "{bytes:x?}");
        }
    };
    draw_new();
    for _ in 0..10 {
        for fault in [Fault::Crash, Fault::KillTender] {
            backend.inject(fault);
            draw_new();
        }
        backend.ask(&Request::Rollout(Rollout::Restart));
        draw_new();
        // The request whose bytes were written and never completed is replayed.
        let tender = doom(&backend, Failpoint::ReplyWritten, 0);
        draw_new();
        assert!(tender.ends_within(TIMEOUT));
    }
    let status = backend.await_whole();
    assert_eq!((status.recovery_count, status.requests_completed), (40, 82));
}

fn a_linux_guest_reads_through_crashes_and_takeovers() {
    let backend = serve(1);
    let mut guest = boot_with_device(&backend, "vhost-user-rng-pci", &[], &[]);
    guest.shell("grep -q virtio_rng /sys/class/misc/hw_random/rng_current");
    guest.shell("(until [ -e /stop ]; do head -c 4096 /dev/hwrng >> /bytes || touch /failed; done; touch /ended) &");
    for fault in [Fault::Crash, Fault::Hang, Fault::DropRequest, Fault::KillTender].repeat(5) {
        await_progress(&backend.control, 20);
        backend.inject(fault);
    }
    guest.shell("touch /stop; until [ -e /ended ]; do sleep 0.1; done; [ ! -e /failed ] && [ $(wc -c < /bytes) -gt 20000 ]");
    guest.shell("od -v -An -tx8 /bytes | sort | uniq -d > /twice && [ ! -s /twice ]");
    let status = backend.status();
    assert!(status.recovery_count == 20 && status.requests_replayed > 0 && status.connections == 1);
}
