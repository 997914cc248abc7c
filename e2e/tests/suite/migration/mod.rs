//! Tenants that are saved, restored and migrated, between backends that have no daemon.

pub mod cloud_hypervisor;
pub mod dirty_log;
pub mod disks;
pub mod guests;
pub mod shares;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_backends::control::Fault;

/// Has `inject` crash components and kill tenders for as long as `work` lasts, and adds up the counts that it returns.
fn with_faults(work: impl FnOnce(), inject: impl Fn(Fault) -> usize + Sync) -> usize {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let faults = [Fault::Crash, Fault::KillTender].into_iter().cycle();
        let injector =
            scope.spawn(|| faults.take_while(|_| !is_over.load(SeqCst)).map(&inject).sum());
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, SeqCst);
        outcome.unwrap();
        injector.join().unwrap()
    })
}
