//! Reserving one processor for one thread of a process, for a while.
//!
//! Each thread moves itself, so a confined process needs no power over any other.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::locked;

/// Whether a thread runs on the reserved processor, or on all the others.
#[derive(Clone, Copy)]
pub enum CpuChoice {
    Reserved,
    Common,
}

struct CpuPlan {
    allowed: CpuSet,
    reserved: Option<usize>,
}

static PLAN: Mutex<Option<CpuPlan>> = Mutex::new(None);
static CHANGES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static FOLLOWED: Cell<u64> = const { Cell::new(0) };
}

/// Whether the calling thread may run on one processor only.
pub fn has_one_cpu() -> bool {
    sched_getaffinity(None).is_ok_and(|allowed| allowed.count() == 1)
}

/// Reserves the processor that the caller is on, in place of any other.
pub fn reserve_here() {
    let mut plan = locked(&PLAN);
    // Read the allowed processors afresh unless a reservation is in force: the operator may have changed them.
    let kept = plan.take().filter(|plan| plan.reserved.is_some()).map(|plan| plan.allowed);
    let reserved = nix::sched::sched_getcpu().ok();
    *plan =
        kept.or_else(|| sched_getaffinity(None).ok()).map(|allowed| CpuPlan { allowed, reserved });
    CHANGES.fetch_add(1, Release);
}

/// Ends the reservation.
pub fn release() {
    if locked(&PLAN).as_mut().and_then(|plan| plan.reserved.take()).is_some() {
        CHANGES.fetch_add(1, Release);
    }
}

/// Moves the calling thread, if the reservation has changed since the thread last called this.
pub fn follow(choice: CpuChoice) {
    let changes = CHANGES.load(Acquire);
    if FOLLOWED.replace(changes) != changes {
        take(choice);
    }
}

/// Moves the calling thread now, whether or not the reservation has changed.
pub fn take(choice: CpuChoice) {
    let wanted = locked(&PLAN).as_ref().map(|&CpuPlan { allowed, reserved }| {
        let Some(reserved) = reserved else { return allowed };
        let (mut own, mut rest) = (CpuSet::new(), allowed);
        own.set(reserved);
        rest.unset(reserved);
        if matches!(choice, CpuChoice::Reserved) { own } else { rest }
    });
    // The cgroup may no longer allow these processors, and then the thread stays where it is.
    if let Some(wanted) = wanted {
        let _ = sched_setaffinity(None, &wanted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_choices_share_out_the_processors_until_released() {
        let own = || sched_getaffinity(None).unwrap();
        let applied = |choice| {
            std::thread::spawn(move || {
                follow(choice);
                own()
            })
        };
        let allowed = own();
        for _ in 0..3 {
            reserve_here();
            take(CpuChoice::Common);
            let [reserved, common] = [CpuChoice::Reserved, CpuChoice::Common]
                .map(|choice| applied(choice).join().unwrap());
            assert_eq!((reserved.count(), common.count()), (1, (allowed.count() - 1).max(1)));
            assert_eq!(common, own());
            assert!(
                (0..CpuSet::MAX_CPU)
                    .all(|cpu| allowed.is_set(cpu) == (reserved.is_set(cpu) || common.is_set(cpu)))
            );
        }
        release();
        follow(CpuChoice::Common);
        assert_eq!([own(), applied(CpuChoice::Reserved).join().unwrap()], [allowed; 2]);
    }
}
