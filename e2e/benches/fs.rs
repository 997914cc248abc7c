//! Bulkhead beside virtiofsd, through the same frontend, in one run.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use bulkhead::statistics::percentile;
use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS};
use bulkhead_e2e::fuse::{self, Message, Opened, ROOT, word};
use bulkhead_e2e::mount::{Mount, virtiofsd};
use tabwriter::TabWriter;

const FILE_BYTES: usize = 256 << 20;
const LARGE_BYTES: usize = 1 << 20;
const NAMES: usize = 1000;
const REPEATS: usize = 5;
const SAMPLE: Duration = Duration::from_millis(500);
/// Requests that go on after a fault, so that its whole stall falls in the sample.
const AFTERMATH: Duration = Duration::from_millis(2);

struct Client {
    mount: Mount,
    file: Opened,
}

impl Client {
    /// With a file that is all in the page cache, and many empty ones.
    fn prepare(site: &Site) {
        let mut content = vec![0; FILE_BYTES];
        fastrand::fill(&mut content);
        fs::create_dir_all(site.shared()).unwrap();
        fs::write(site.shared().join("large"), content).unwrap();
        (0..NAMES).for_each(|name| _ = File::create(site.shared().join(name.to_string())).unwrap());
        rustix::fs::syncfs(File::open(site.shared()).unwrap()).unwrap();
    }

    fn connect(site: &Site) -> Self {
        let mut mount = Mount::connect(&site.socket, 7);
        mount.ok(&fuse::init());
        Self { file: mount.open(ROOT, "large", libc::O_RDWR), mount }
    }

    /// Requests a second, with so many in flight. Each is followed by `payload` bytes, and must get `reply` bytes.
    fn pipeline(
        &mut self,
        depth: usize,
        [payload, reply]: [usize; 2],
        request: impl Fn(Opened, usize) -> Message,
    ) -> u64 {
        let (start, mut pending, mut sent) = (Instant::now(), VecDeque::new(), 0);
        loop {
            while pending.len() < depth && start.elapsed() < SAMPLE {
                pending.push_back(self.mount.submit_padded(&request(self.file, sent), payload));
                sent += 1;
            }
            let Some(oldest) = pending.pop_front() else {
                return (sent as f64 / start.elapsed().as_secs_f64()) as u64;
            };
            assert_eq!(self.mount.await_end(&oldest), 16 + reply);
        }
    }

    fn read(&mut self, depth: usize) -> u64 {
        self.pipeline(depth, [0, LARGE_BYTES], |file, index| {
            file.read((index * LARGE_BYTES % FILE_BYTES) as u64, LARGE_BYTES)
        })
    }

    fn write(&mut self, depth: usize) -> u64 {
        self.pipeline(depth, [LARGE_BYTES, 8], |file, index| {
            file.begin_write((index * LARGE_BYTES % FILE_BYTES) as u64, LARGE_BYTES, 0)
        })
    }

    fn look_up(&mut self, depth: usize) -> u64 {
        self.pipeline(depth, [0, fuse::ENTRY_BYTES], |_, index| {
            fuse::lookup(ROOT, (index % NAMES).to_string())
        })
    }

    /// The requests of a small file's life, one after the other.
    fn live(&mut self, _: usize) -> u64 {
        let (start, mut files) = (Instant::now(), 0);
        while start.elapsed() < SAMPLE {
            let file = self.mount.create(ROOT, "new");
            let steps = [
                file.write(0, b"small"),
                file.flush(1),
                file.release(false),
                fuse::rename(ROOT, "new", ROOT, "old", 0),
                fuse::unlink(ROOT, "old"),
                fuse::forget(file.node, 1),
            ];
            steps.iter().for_each(|step| _ = self.mount.ok(step));
            files += 1;
        }
        (f64::from(files) / start.elapsed().as_secs_f64()) as u64
    }
}

fn compare(out: &mut impl Write) {
    let sites = [(); 3].map(|()| Site::default());
    sites.iter().for_each(Client::prepare);
    let [ours, inline, pooled] = sites;
    let backend = ours.serve_share(1, WITH_HEARTBEATS);
    let _peers = [(&inline, "--thread-pool-size=0"), (&pooled, "--thread-pool-size=4")].map(
        |(site, pool)| {
            virtiofsd(&site.shared(), &site.socket, &[pool, "--inode-file-handles=never"])
        },
    );
    let mut clients = [&*backend, &inline, &pooled].map(Client::connect);
    writeln!(out, "A SECOND\tDEPTH\tBULKHEAD\tVIRTIOFSD\tWITH 4 THREADS\tRATIO TO THE BETTER")
        .unwrap();
    type Load = fn(&mut Client, usize) -> u64;
    let loads: [(_, Load, &[usize]); 4] = [
        ("1 MiB reads", Client::read, &[1, 4]),
        ("1 MiB writes", Client::write, &[1, 4]),
        ("lookups", Client::look_up, &[1, 7]),
        ("files created, written, renamed and unlinked", Client::live, &[1]),
    ];
    for (label, load, depths) in loads {
        for &depth in depths {
            let samples: Vec<_> = (0..REPEATS)
                .map(|_| clients.each_mut().map(|client| load(client, depth)))
                .collect();
            let [ours, inline, pooled] = [0, 1, 2].map(|index| {
                percentile(&mut Vec::from_iter(samples.iter().map(|rates| rates[index])), 50)
                    .unwrap()
            });
            writeln!(
                out,
                "{label}\t{depth}\t{ours}\t{inline}\t{pooled}\t{:.2}",
                ours as f64 / inline.max(pooled) as f64
            )
            .unwrap();
        }
    }
}

/// A backend whose tenant has looked up so many files, and asks for the attributes of any of them.
struct Crowd {
    backend: Backend,
    mount: Mount,
    nodes: Vec<u64>,
}

impl Crowd {
    fn gather(files: usize) -> Self {
        let backend = Backend::share(1, WITH_HEARTBEATS);
        (0..files)
            .for_each(|name| _ = File::create(backend.shared().join(name.to_string())).unwrap());
        rustix::fs::syncfs(File::open(backend.shared()).unwrap()).unwrap();
        let mut mount = Mount::new(&backend.socket);
        let found = mount.call_all((0..files).map(|name| fuse::lookup(ROOT, name.to_string())));
        Self {
            nodes: found.into_iter().map(|reply| word(&reply.unwrap(), 0)).collect(),
            backend,
            mount,
        }
    }

    /// The longest that one request took, from just before the fault until just after the recovery.
    fn stall(&mut self, fault: Fault) -> Duration {
        std::thread::scope(|scope| {
            let (injecting, mut end, mut longest) =
                (scope.spawn(|| self.backend.inject(fault)), None, Duration::ZERO);
            while !injecting.is_finished()
                || Instant::now() < *end.get_or_insert(Instant::now() + AFTERMATH)
            {
                let began = Instant::now();
                self.mount.ok(&fuse::get_attributes(*fastrand::choice(&self.nodes).unwrap()));
                longest = longest.max(began.elapsed());
            }
            longest
        })
    }
}

/// Returns whether the larger journal took at most twice as long.
fn measure_stalls(out: &mut impl Write) -> bool {
    let (mut crowds, mut met) = ([100, 100_000].map(Crowd::gather), true);
    writeln!(out, "\nMEDIAN AND P99 STALL\tFAULTS\t100 FILES\t100,000 FILES\tRATIO OF THE MEDIANS")
        .unwrap();
    for (label, fault, count) in
        [("component crash", Fault::Crash, 300), ("tender killed", Fault::KillTender, 100)]
    {
        let stalls: Vec<_> =
            (0..count).map(|_| crowds.each_mut().map(|crowd| crowd.stall(fault))).collect();
        let [[few, few_p99], [many, many_p99]] = [0, 1].map(|index| {
            [50, 99].map(|percent| {
                percentile(&mut Vec::from_iter(stalls.iter().map(|pair| pair[index])), percent)
                    .unwrap()
                    .as_secs_f64()
                    * 1000.0
            })
        });
        writeln!(
            out,
            "{label}\t{count}\t{few:.2} / {few_p99:.2} ms\t{many:.2} / {many_p99:.2} ms\t{:.2}",
            many / few
        )
        .unwrap();
        met &= many <= 2.0 * few;
    }
    met
}

fn main() {
    let mut out = TabWriter::new(std::io::stdout());
    compare(&mut out);
    out.flush().unwrap();
    let is_flat = measure_stalls(&mut out);
    out.flush().unwrap();
    assert!(is_flat, "a target of docs/performance.md was missed");
}
