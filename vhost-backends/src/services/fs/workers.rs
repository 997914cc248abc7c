//! The threads that make a share's host calls, so that a slow one blocks no other request.
//!
//! While a job is queued, some worker is looking for it. One that takes a job and leaves others
//! behind first calls the next worker, so a burst of quick jobs wakes few threads.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bulkhead_host::sched::affinity::{self, CpuChoice};
use bulkhead_host::{clock, locked};
use rustix::event::{EventfdFlags, eventfd};

const STACK_BYTES: usize = 128 << 10;
/// A worker that has had nothing to do for so long ends, unless it is the last.
const IDLE_LIFE: Duration = Duration::from_secs(10);

/// Each thread has a copy of its own.
pub trait Worker: Clone + Send + Sync + 'static {
    type Job: Send;
    type Done: Send;

    fn work(&mut self, job: Self::Job) -> Self::Done;
}

struct Staff<Job> {
    jobs: VecDeque<Job>,
    threads: usize,
    /// Those that are polling, being woken or being started.
    looking: usize,
    asleep: usize,
    /// Wake-ups that no thread has taken yet.
    calls: usize,
    is_closed: bool,
}

struct Pool<W: Worker> {
    model: W,
    limit: usize,
    staff: Mutex<Staff<W::Job>>,
    wake: Condvar,
    has_jobs: AtomicBool,
    poll_nanos: AtomicU64,
    done: Mutex<VecDeque<W::Done>>,
    done_count: AtomicUsize,
    wants_doorbell: AtomicBool,
    doorbell: OwnedFd,
}

pub struct Workers<W: Worker>(Arc<Pool<W>>);

impl<W: Worker> Workers<W> {
    pub fn new(model: W, limit: usize) -> io::Result<Self> {
        Ok(Self(Arc::new(Pool {
            model,
            limit,
            staff: Mutex::new(Staff {
                jobs: VecDeque::new(),
                threads: 0,
                looking: 0,
                asleep: 0,
                calls: 0,
                is_closed: false,
            }),
            wake: Condvar::new(),
            has_jobs: AtomicBool::new(false),
            poll_nanos: AtomicU64::new(0),
            done: Mutex::default(),
            done_count: AtomicUsize::new(0),
            wants_doorbell: AtomicBool::new(false),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })))
    }

    /// Starts the first thread, which stays. If no other can be started, jobs wait for this one.
    pub fn start(&self) -> io::Result<()> {
        self.0.hire(&mut locked(&self.0.staff))
    }

    pub fn submit(&self, job: W::Job) {
        let mut staff = locked(&self.0.staff);
        staff.jobs.push_back(job);
        self.0.has_jobs.store(true, Relaxed);
        self.0.find_taker(staff);
    }

    pub fn next_done(&self) -> Option<W::Done> {
        let done =
            (self.0.done_count.load(SeqCst) > 0).then(|| locked(&self.0.done).pop_front())??;
        self.0.done_count.fetch_sub(1, SeqCst);
        Some(done)
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.0.doorbell.as_fd()
    }

    /// Returns whether a job is done already.
    pub fn expect_doorbell(&self, is_wanted: bool) -> bool {
        self.0.wants_doorbell.store(is_wanted, SeqCst);
        self.0.done_count.load(SeqCst) > 0
    }

    pub fn set_polling(&self, time: Duration) {
        self.0.poll_nanos.store(time.as_nanos() as u64, Relaxed);
    }
}

impl<W: Worker> Drop for Workers<W> {
    /// Each thread ends once it has nothing to do.
    fn drop(&mut self) {
        locked(&self.0.staff).is_closed = true;
        self.0.wake.notify_all();
    }
}

impl<W: Worker> Pool<W> {
    fn find_taker(self: &Arc<Self>, mut staff: MutexGuard<Staff<W::Job>>) {
        if staff.jobs.is_empty() || staff.looking > 0 {
            return;
        }
        if staff.asleep > 0 {
            (staff.asleep, staff.looking, staff.calls) = (staff.asleep - 1, 1, staff.calls + 1);
            drop(staff);
            self.wake.notify_one();
        } else if staff.threads < self.limit {
            let _ = self.hire(&mut staff);
        }
    }

    fn hire(self: &Arc<Self>, staff: &mut Staff<W::Job>) -> io::Result<()> {
        let pool = Arc::clone(self);
        thread::Builder::new().name("bulkhead-worker".into()).stack_size(STACK_BYTES).spawn(
            move || {
                // Its job would never end. A takeover redoes it.
                if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pool.work())).is_err() {
                    std::process::abort();
                }
            },
        )?;
        (staff.threads, staff.looking) = (staff.threads + 1, staff.looking + 1);
        Ok(())
    }

    fn work(self: &Arc<Self>) {
        let mut worker = self.model.clone();
        while let Some(job) = self.next_job() {
            affinity::follow(CpuChoice::Common);
            let done = worker.work(job);
            let is_first_to_look = {
                let mut staff = locked(&self.staff);
                staff.looking += 1;
                staff.looking == 1
            };
            locked(&self.done).push_back(done);
            self.done_count.fetch_add(1, SeqCst);
            if self.wants_doorbell.swap(false, SeqCst) {
                let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
            }
            let until = clock::now() + Duration::from_nanos(self.poll_nanos.load(Relaxed));
            while is_first_to_look && !self.has_jobs.load(Relaxed) && clock::now() < until {
                thread::yield_now();
            }
        }
    }

    /// The caller counts as looking.
    fn next_job(self: &Arc<Self>) -> Option<W::Job> {
        let mut staff = locked(&self.staff);
        loop {
            staff.looking -= 1;
            if let Some(job) = staff.jobs.pop_front() {
                self.has_jobs.store(!staff.jobs.is_empty(), Relaxed);
                self.find_taker(staff);
                return Some(job);
            }
            staff.asleep += 1;
            while staff.calls == 0 {
                if staff.is_closed {
                    return None;
                }
                let is_idle;
                (staff, is_idle) = match staff.threads {
                    1 => (self.wake.wait(staff).unwrap_or_else(PoisonError::into_inner), false),
                    _ => {
                        let (staff, wait) = self
                            .wake
                            .wait_timeout(staff, IDLE_LIFE)
                            .unwrap_or_else(PoisonError::into_inner);
                        (staff, wait.timed_out())
                    }
                };
                if is_idle && staff.calls == 0 && staff.threads > 1 {
                    (staff.asleep, staff.threads) = (staff.asleep - 1, staff.threads - 1);
                    return None;
                }
            }
            staff.calls -= 1;
        }
    }
}
