//! Compares a cached disk with qemu-storage-daemon through one `blkio` client, and measures the
//! stall that each fault causes.

use std::path::Path;
use std::time::{Duration, Instant};

use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Site, WITH_HEARTBEATS};
use bulkhead_e2e::client::{BLOCK_BYTES, DiskClient, Operation};
use bulkhead_e2e::engine::QSD;
use bulkhead_e2e::{TIMEOUT, peer};
use bulkhead_host::process::Process;

use crate::table::{AFTERMATH, Reach, SAMPLE, Table, interleave};

pub const IMAGE_BYTES: usize = 256 << 20;
pub const OPERATIONS: [(Operation, &str); 2] =
    [(Operation::Read, "reads"), (Operation::Write, "writes")];

/// A load generator that keeps `depth` requests in flight. Requests of one block go to random
/// offsets, and longer ones are sequential.
pub struct Loader {
    client: DiskClient,
    operation: Operation,
    depth: usize,
    run: usize,
    blocks: usize,
    next: usize,
}

/// The result of one run of a [`Loader`].
pub struct Sample {
    pub requests: u64,
    pub rate: f64,
    /// The longest time in which no request completed.
    longest_gap: Duration,
}

impl Loader {
    pub fn connect(socket: &Path, operation: Operation, depth: usize, run: usize) -> Self {
        let mut client = DiskClient::connect(socket, 1, depth, run * BLOCK_BYTES);
        (0..depth).for_each(|slot| fastrand::fill(client.buffer(slot)));
        Self { blocks: client.blocks(), client, operation, depth, run, next: 0 }
    }

    pub fn run_until(&mut self, mut is_over: impl FnMut(Instant) -> bool) -> Sample {
        let mut completed: Vec<_> = (0..self.depth).map(|slot| (slot, true)).collect();
        let (start, mut requests, mut in_flight) = (Instant::now(), 0, 0);
        let (mut last, mut longest_gap, mut over) = (start, Duration::ZERO, false);
        while !over || in_flight > 0 {
            for &(slot, _) in completed.iter().filter(|_| !over) {
                self.next = if self.run == 1 {
                    fastrand::usize(..self.blocks)
                } else {
                    (self.next + self.run) % self.blocks
                };
                self.client.submit(slot, self.operation, self.next, self.run);
                in_flight += 1;
            }
            self.client.reap(TIMEOUT, &mut completed);
            assert!(!completed.is_empty() && completed.iter().all(|&(_, succeeded)| succeeded));
            let now = Instant::now();
            (in_flight, requests) =
                (in_flight - completed.len(), requests + completed.len() as u64);
            (last, longest_gap, over) = (now, longest_gap.max(now - last), over || is_over(now));
        }
        Sample { requests, rate: requests as f64 / (last - start).as_secs_f64(), longest_gap }
    }

    pub fn run_for(&mut self, time: Duration) -> Sample {
        let end = Instant::now() + time;
        self.run_until(|now| now >= end)
    }

    /// The longest gap from just before `disturb` is called until just after it returns.
    fn stall_during(&mut self, disturb: impl FnOnce() + Send) -> Duration {
        self.run_for(Duration::from_millis(10));
        std::thread::scope(|scope| {
            let (disturbing, mut end) = (scope.spawn(disturb), None);
            self.run_until(|now| {
                disturbing.is_finished() && now >= *end.get_or_insert(now + AFTERMATH)
            })
            .longest_gap
        })
    }
}

/// Fills the site's image with random bytes, which leaves all of it in the page cache.
pub fn filled(site: Site) -> Site {
    let mut content = vec![0; IMAGE_BYTES];
    fastrand::fill(&mut content);
    std::fs::write(&site.image, content).unwrap();
    std::fs::File::open(&site.image).unwrap().sync_all().unwrap();
    site
}

pub fn compare_cached(table: &mut Table) {
    let (backend, sites) =
        (filled(Site::default()).serve(WITH_HEARTBEATS), [(); 2].map(|()| filled(Site::default())));
    let peers =
        [peer::start(&sites[0], "raw", "io_uring"), peer::start(&sites[1], "raw", "threads")];
    let status = backend.status();
    let ours = [status.tender_pid, status.component_pid]
        .into_iter()
        .flatten()
        .map(|pid| Process::open(pid).unwrap());
    let servers = [ours.collect(), vec![peers[0].process.clone()], vec![peers[1].process.clone()]];
    let used = |index: usize| {
        servers[index].iter().map(|process: &Process| process.usage().0).sum::<Duration>()
    };
    for (operation, name) in OPERATIONS {
        for depth in [1, 32, 128] {
            let mut loaders = [&*backend, &sites[0], &sites[1]]
                .map(|site| Loader::connect(&site.socket, operation, depth, 1));
            let [ours, uring, threads] = interleave(|index| loaders[index].run_for(SAMPLE).rate);
            let measure = format!("disk: cached 4 KiB {name} a second, depth {depth}");
            table.add(&measure, ours, Some((QSD, uring.max(threads))), Reach::AtLeast(2.0));
            if depth == 32 {
                let [ours, uring, threads] = interleave(|index| {
                    let (before, requests) = (used(index), loaders[index].run_for(SAMPLE).requests);
                    (used(index) - before).as_secs_f64() * 1e6 / requests as f64
                });
                let measure = format!("disk: µs of processor for each of those {name}");
                table.add(&measure, ours, Some((QSD, uring.min(threads))), Reach::AtMost(1.0));
            }
        }
    }
}

pub fn measure_stalls(table: &mut Table) {
    let backend = filled(Site::default()).serve(WITH_HEARTBEATS);
    for (service, fault, depth, count, gibibytes) in [
        ("disk", None, 32, 300, 0),
        ("disk", Some(Fault::Crash), 32, 300, 0),
        ("disk", Some(Fault::Hang), 32, 50, 0),
        ("disk", Some(Fault::KillTender), 128, 100, 0),
        ("disk, 8 GiB touched", Some(Fault::KillTender), 128, 15, 8),
    ] {
        let mut loader = Loader::connect(&backend.socket, Operation::Read, depth, 1);
        if gibibytes > 0 {
            loader.client.add_ballast(gibibytes << 30);
        }
        let stall = |_| {
            loader.client.touch_ballast();
            loader.stall_during(|| {
                fault.map_or_else(|| _ = backend.status(), |fault| _ = backend.inject(fault))
            })
        };
        table.add_stalls(service, fault, (0..count).map(stall).collect());
    }
}
