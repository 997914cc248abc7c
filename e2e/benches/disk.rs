//! Bulkhead beside qemu-storage-daemon, through the same `blkio` client, in one run.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use bulkhead::statistics::percentile;
use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS};
use bulkhead_e2e::client::{BLOCK_BYTES, DiskClient, Operation};
use bulkhead_e2e::{PATIENCE, peer};
use tabwriter::TabWriter;

const IMAGE_BYTES: usize = 256 << 20;
const REPEATS: usize = 5;
const SAMPLE: Duration = Duration::from_secs(1);
/// Reads that go on after a fault, so that its whole stall falls in the sample.
const AFTERMATH: Duration = Duration::from_millis(2);

/// Keeps 4 KiB random reads in flight.
struct Reader {
    client: DiskClient,
    blocks: usize,
    depth: usize,
}

struct Sample {
    reads_per_second: u64,
    /// The longest time in which no read completed.
    longest_gap: Duration,
}

impl Reader {
    fn connect(socket: &Path, depth: usize) -> Self {
        let client = DiskClient::connect(socket, 1, depth, BLOCK_BYTES);
        Self { blocks: client.blocks(), client, depth }
    }

    fn read_until(&mut self, mut is_over: impl FnMut(Instant) -> bool) -> Sample {
        let mut completed: Vec<_> = (0..self.depth).map(|slot| (slot, true)).collect();
        let (start, mut reads, mut in_flight) = (Instant::now(), 0, 0);
        let (mut last, mut longest_gap, mut over) = (start, Duration::ZERO, false);
        while !over || in_flight > 0 {
            for &(slot, _) in completed.iter().filter(|_| !over) {
                self.client.submit(slot, Operation::Read, fastrand::usize(..self.blocks), 1);
                in_flight += 1;
            }
            self.client.reap(PATIENCE, &mut completed);
            assert!(!completed.is_empty() && completed.iter().all(|&(_, succeeded)| succeeded));
            let now = Instant::now();
            (in_flight, reads) = (in_flight - completed.len(), reads + completed.len());
            (last, longest_gap, over) = (now, longest_gap.max(now - last), over || is_over(now));
        }
        Sample {
            reads_per_second: (reads as f64 / (last - start).as_secs_f64()) as u64,
            longest_gap,
        }
    }

    fn read_for(&mut self, time: Duration) -> Sample {
        let end = Instant::now() + time;
        self.read_until(|now| now >= end)
    }

    /// The longest gap from just before `disturb` is called until just after it returns.
    fn stall_during(&mut self, disturb: impl FnOnce() + Send) -> Duration {
        self.read_for(Duration::from_millis(10));
        std::thread::scope(|scope| {
            let (disturbing, mut end) = (scope.spawn(disturb), None);
            self.read_until(|now| {
                disturbing.is_finished() && now >= *end.get_or_insert(now + AFTERMATH)
            })
            .longest_gap
        })
    }
}

/// With an image that is all in the page cache.
fn filled_site() -> Site {
    let (site, mut content) = (Site::default(), vec![0; IMAGE_BYTES]);
    fastrand::fill(&mut content);
    site.write("disk.img", &content);
    std::fs::File::open(&site.image).unwrap().sync_all().unwrap();
    site
}

/// Returns whether Bulkhead was at least as fast at each depth.
fn compare_reads(backend: &Backend, out: &mut impl Write) -> bool {
    let mut met = true;
    let site = filled_site();
    let _peer = peer::start(&site, "raw", "io_uring");
    writeln!(out, "4 KiB RANDOM READS A SECOND\tBULKHEAD\tQEMU-STORAGE-DAEMON\tRATIO").unwrap();
    for depth in [1, 32, 128] {
        let mut readers =
            [&backend.socket, &site.socket].map(|socket| Reader::connect(socket, depth));
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..REPEATS {
            for (reader, rates) in readers.iter_mut().zip(&mut rates) {
                rates.push(reader.read_for(SAMPLE).reads_per_second);
            }
        }
        let [ours, theirs] = rates.map(|mut rates| percentile(&mut rates, 50).unwrap());
        writeln!(out, "depth {depth}\t{ours}\t{theirs}\t{:.2}", ours as f64 / theirs as f64)
            .unwrap();
        met &= ours >= theirs;
    }
    met
}

/// Returns whether the medians were within their targets.
fn measure_stalls(backend: &Backend, out: &mut impl Write) -> bool {
    let mut met = true;
    writeln!(out, "\nSTALL THAT THE CLIENT SEES\tDEPTH\tFAULTS\tMEDIAN\tP99").unwrap();
    for (label, fault, depth, count, gibibytes) in [
        ("no fault", None, 32, 300, 0),
        ("component crash", Some(Fault::Crash), 32, 300, 0),
        ("component crash", Some(Fault::Crash), 128, 300, 0),
        ("component hang", Some(Fault::Hang), 32, 50, 0),
        ("tender killed", Some(Fault::KillTender), 128, 100, 0),
        ("tender killed, 8 GiB touched", Some(Fault::KillTender), 128, 15, 8),
    ] {
        let mut reader = Reader::connect(&backend.socket, depth);
        if gibibytes > 0 {
            reader.client.add_ballast(gibibytes << 30);
        }
        let stall = |_| {
            reader.client.touch_ballast();
            reader.stall_during(|| match fault {
                Some(fault) => _ = backend.inject(fault),
                None => _ = backend.status(),
            })
        };
        let mut stalls: Vec<_> = (0..count).map(stall).collect();
        let [median, p99] = [50, 99]
            .map(|percent| percentile(&mut stalls, percent).unwrap().as_secs_f64() * 1000.0);
        writeln!(out, "{label}\t{depth}\t{count}\t{median:.2} ms\t{p99:.2} ms").unwrap();
        met &= match fault {
            Some(Fault::Crash) => median <= 1.0,
            Some(Fault::KillTender) => median <= 10.0,
            _ => true,
        };
    }
    met
}

fn main() {
    let backend = filled_site().serve(WITH_HEARTBEATS);
    println!(
        "{} isolation, {} processors\n",
        backend.status().isolation,
        std::thread::available_parallelism().unwrap()
    );
    let mut out = TabWriter::new(std::io::stdout());
    let fast = compare_reads(&backend, &mut out);
    out.flush().unwrap();
    let smooth = measure_stalls(&backend, &mut out);
    out.flush().unwrap();
    assert!(fast && smooth, "a target of docs/performance.md was missed");
}
