//! A copy of a tenant's memory that follows only the dirty log must end up equal to that memory.

use std::time::Duration;

use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::Backend;
use bulkhead_e2e::engine::QSD;
use bulkhead_e2e::frames::{mac, numbered};
use bulkhead_e2e::fuse::ROOT;
use bulkhead_e2e::migration::{LOG_ALL, Replica, send_log};
use bulkhead_e2e::mount::Mount;
use bulkhead_e2e::nic::{FULL, Nic};
use bulkhead_e2e::tenant::{Descriptor, MEMORY_BYTES, Tenant, WRITE};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_recovery::Failpoint;
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

use crate::takeover::doom;

crate::tests! {
    a_disk_logs_every_page_whatever_dies,
    an_engines_disk_logs_every_page_whatever_dies [Program(QSD)],
    a_share_logs_every_page_whatever_dies,
    a_switch_logs_every_page_whatever_dies,
    a_ring_that_starts_during_a_migration_waits_for_its_log,
}

const REQUESTS: u16 = 40;
const COMPLETION: [Failpoint; 5] = [
    Failpoint::ReplyWritten,
    Failpoint::UsedEntryWritten,
    Failpoint::UsedIndexPublished,
    Failpoint::LedgerCleared,
    Failpoint::CompletionFinished,
];

/// Serves the requests that wait in the tenant's disabled ring, in a migration in which the tender dies at `at`.
fn migrate_through(backend: &Backend, tenant: &mut Tenant, at: Failpoint, skip: u64, count: u16) {
    let mut replica = Replica::begin(&tenant.frontend, &tenant.memory_file);
    tenant.set_logging(true);
    let tender = doom(backend, at, skip);
    tenant.frontend.set_vring_enable(0, true).unwrap();
    let mut copied = 0;
    eventually("all are completed", || {
        copied += replica.pass(&tenant.frontend);
        (tenant.uncollected() == count).then_some(())
    });
    assert!(tender.ends_within(TIMEOUT), "{at:?} was never reached");
    backend.inject(Fault::Crash);
    tenant.frontend.set_vring_enable(0, false).unwrap();
    copied += replica.pass(&tenant.frontend);
    assert_eq!(replica.stale_pages(), [0; 0], "{at:?}");
    assert!((count.into()..1000).contains(&copied), "{copied} pages");
    assert_eq!(replica.pass(&tenant.frontend), 0);
    tenant.set_logging(false);
}

fn log_a_disks_reads(backend: &Backend) {
    let mut tenant = Tenant::connect(&backend.socket);
    tenant.write(0, &[7; 1 << 20]);
    tenant.frontend.set_vring_enable(0, false).unwrap();
    // With the last skip, no later completion marks the used ring again.
    for (at, skip) in COMPLETION.into_iter().flat_map(|at| [(at, 3), (at, u64::from(REQUESTS) - 1)])
    {
        for index in 0..REQUESTS {
            tenant.submit_read(u64::from(index) << 12, 512 << (index % 6));
        }
        migrate_through(backend, &mut tenant, at, skip, REQUESTS);
        (0..REQUESTS).for_each(|_| _ = tenant.collect());
    }

    // The status of a malformed request is written too.
    let status = tenant.buffer(&[0xee], WRITE, 8192);
    let head =
        tenant.link(&[Descriptor { address: MEMORY_BYTES, len: 16, flags: 0, next: 0 }, status]);
    tenant.offer(head);
    migrate_through(backend, &mut tenant, Failpoint::CompletionFinished, 0, 1);
    assert_eq!(tenant.peek(status.address, 1), [1]);
}

fn a_disk_logs_every_page_whatever_dies() {
    for cache in ["cached", "direct"] {
        log_a_disks_reads(&Backend::start(&["--cache", cache]));
    }
}

fn an_engines_disk_logs_every_page_whatever_dies() {
    log_a_disks_reads(&Backend::start(&["--engine", QSD, "--isolation", "process"]));
}

fn a_share_logs_every_page_whatever_dies() {
    let backend = Backend::share(1, &["--migratable"]);
    let mut mount = Mount::new(&backend.socket);
    for (round, at) in (1..).zip(COMPLETION) {
        let file = mount.create(ROOT, &round.to_string());
        mount.ok(&file.write(0, &[round; 40_000]));
        mount.tenant.frontend.set_vring_enable(0, false).unwrap();
        let reads: Vec<_> = (0..REQUESTS).map(|_| mount.submit(&file.read(0, 40_000))).collect();
        migrate_through(&backend, &mut mount.tenant, at, 5, REQUESTS);
        for read in reads {
            assert!(mount.finish(read).unwrap() == [round; 40_000]);
        }
        mount.tenant.frontend.set_vring_enable(0, true).unwrap();
    }
}

fn a_switch_logs_every_page_whatever_dies() {
    for (at, skip) in
        [(Failpoint::FrameDelivered, 9), (Failpoint::FrameDelivered, u64::from(REQUESTS) - 1)]
    {
        let switch = Backend::switch(2, &[]);
        let [mut sender, mut receiver] = [0, 1].map(|port| Nic::connect(&switch.port(port), FULL));
        let mut replica = receiver.begin_migration();
        let tender = doom(&switch, at, skip);
        for number in 0..REQUESTS {
            sender.send(&numbered(mac(1), mac(2), number.into(), 1400));
            replica.pass(&receiver.frontend);
        }
        eventually("all have come", || (receiver.uncollected(0) == REQUESTS).then_some(()));
        assert!(tender.ends_within(TIMEOUT));
        (0..2).for_each(|ring| receiver.frontend.set_vring_enable(ring, false).unwrap());
        replica.pass(&receiver.frontend);
        assert_eq!(replica.stale_pages(), [0; 0]);
    }
}

/// QEMU starts a network's rings first, and frames would be written with no log, or with one that it no longer reads.
fn a_ring_that_starts_during_a_migration_waits_for_its_log() {
    let backend = Backend::start(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    // A frontend that merely accepts the feature is served without a log.
    tenant.frontend.get_vring_base(0).unwrap();
    tenant.frontend.set_features(tenant.features | LOG_ALL).unwrap();
    tenant.start_queue().unwrap();
    tenant.read(0, 512);

    let _old_log = send_log(&tenant.frontend, MEMORY_BYTES as usize);
    tenant.set_logging(true);
    tenant.frontend.get_vring_base(0).unwrap();
    tenant.submit_read(0, 4096);
    tenant.start_queue().unwrap();
    assert_eq!(tenant.try_collect(Duration::from_millis(200)), None);
    let mut replica = Replica::begin(&tenant.frontend, &tenant.memory_file);
    eventually("it is completed", || (tenant.uncollected() == 1).then_some(()));
    tenant.frontend.set_vring_enable(0, false).unwrap();
    replica.pass(&tenant.frontend);
    assert_eq!(replica.stale_pages(), [0; 0]);
}
