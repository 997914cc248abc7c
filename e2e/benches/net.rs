//! Frames a second and the stall per fault, beside DPDK's vhost port, and what one service's crashes
//! do to the other's latency in a guest.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use bulkhead::statistics::percentile;
use bulkhead_backends::control::Fault;
use bulkhead_e2e::PATIENCE;
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS};
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::dpdk::testpmd;
use bulkhead_e2e::frames::{mac, numbered};
use bulkhead_e2e::nic::{EVENT_INDEX, MERGEABLE, Nic, PLAIN, RING_SIZE};
use bulkhead_e2e::qemu::Console;
use rustix::process::Signal;
use tabwriter::TabWriter;

const REPEATS: usize = 5;
const SAMPLE: Duration = Duration::from_secs(1);
const AFTERMATH: Duration = Duration::from_millis(2);
const BURST: u64 = 32;
/// Of frames on their way. The receiver has a buffer for each, so neither backend has to drop one.
const WINDOW: u64 = RING_SIZE as u64 - BURST;
/// A median latency may rise so far while the other service crashes.
const MAX_DISTURBANCE: f64 = 1.15;

/// One thread that sends on one port and receives on the other.
struct Client {
    nics: [Nic; 2],
    frame: Vec<u8>,
    /// Otherwise it waits for interrupts.
    polls: bool,
    on_their_way: u64,
}

struct Sample {
    frames_per_second: u64,
    longest_gap: Duration,
}

impl Client {
    fn connect(site: &Site) -> Self {
        let nics = [0, 1].map(|port| {
            Nic::connect_with(&site.port(port), PLAIN | MERGEABLE | EVENT_INDEX, 1, 2048)
        });
        let mut client =
            Self { nics, frame: numbered(mac(0), mac(1), 0, 64), polls: false, on_their_way: 0 };
        client.nics[1].send(&numbered(mac(1), mac(0), 0, 64));
        client.nics[0].receive();
        client
    }

    /// Returns how many frames have arrived.
    fn turn(&mut self) -> u64 {
        let [sender, receiver] = &mut self.nics;
        let count = (sender.room(0) as u64).min(WINDOW - self.on_their_way).min(BURST);
        (0..count).for_each(|_| _ = sender.stage(0, [0; 10], &self.frame));
        sender.flush();
        let arrived = receiver.discard_received();
        self.on_their_way = (self.on_their_way + count).saturating_sub(arrived);
        if count + arrived == 0 {
            if self.polls {
                thread::yield_now()
            } else {
                _ = receiver.sleep(&[0], Duration::from_millis(1))
            }
        }
        arrived
    }

    fn run_until(&mut self, mut is_over: impl FnMut(Instant) -> bool) -> Sample {
        let (start, mut frames, mut longest_gap) = (Instant::now(), 0, Duration::ZERO);
        let mut last = start;
        loop {
            let (arrived, now) = (self.turn(), Instant::now());
            assert!(now - last < PATIENCE, "no frame comes");
            if arrived > 0 {
                (frames, longest_gap, last) = (frames + arrived, longest_gap.max(now - last), now);
                if is_over(now) {
                    return Sample {
                        frames_per_second: (frames as f64 / (now - start).as_secs_f64()) as u64,
                        longest_gap,
                    };
                }
            }
        }
    }

    fn run_for(&mut self, time: Duration) -> Sample {
        let end = Instant::now() + time;
        self.run_until(|now| now >= end)
    }

    /// The longest gap from just before `disturb` is called until just after it returns.
    fn stall_during(&mut self, disturb: impl FnOnce() + Send) -> Duration {
        self.run_for(Duration::from_millis(10));
        thread::scope(|scope| {
            let (disturbing, mut end) = (scope.spawn(disturb), None);
            self.run_until(|now| {
                disturbing.is_finished() && now >= *end.get_or_insert(now + AFTERMATH)
            })
            .longest_gap
        })
    }
}

fn start_dpdk(site: &Site) -> Console {
    let device = |port: usize| {
        let _ = std::fs::remove_file(site.port(port));
        format!("net_vhost{port},iface={},queues=1", site.port(port).display())
    };
    let mut dpdk = testpmd(
        site,
        &[device(0), device(1)],
        &["--forward-mode=io", "--no-lsc-interrupt", "--disable-link-check", "--no-flush-rx"],
    );
    dpdk.expect("Press enter to exit", PATIENCE);
    dpdk
}

fn compare_rates(switch: &Backend, out: &mut impl Write) {
    let site = Site::default();
    let dpdk = start_dpdk(&site);
    let mut clients = [Client::connect(switch), Client::connect(&site)];
    writeln!(out, "FRAMES A SECOND\tBULKHEAD\tDPDK\tRATIO").unwrap();
    for len in [64, 1500] {
        let mut rates: [[Vec<u64>; 2]; 2] = Default::default();
        for polls in [false, true].repeat(REPEATS) {
            // DPDK spins while it is idle, which would take a processor from Bulkhead.
            for ((client, rates), signal) in
                clients.iter_mut().zip(&mut rates).zip([Signal::STOP, Signal::CONT])
            {
                dpdk.signal(signal);
                (client.frame, client.polls) = (numbered(mac(0), mac(1), 0, len), polls);
                rates[usize::from(polls)].push(client.run_for(SAMPLE).frames_per_second);
            }
        }
        let [ours, theirs] = rates.map(|by_mode| {
            by_mode.map(|mut rates| percentile(&mut rates, 50)).into_iter().flatten().max().unwrap()
        });
        writeln!(out, "{len} bytes\t{ours}\t{theirs}\t{:.2}", ours as f64 / theirs as f64).unwrap();
    }
}

/// Returns the median.
fn report_stalls(
    out: &mut impl Write,
    label: &str,
    mut stalls: Vec<Duration>,
    lost: u64,
) -> Duration {
    let [median, p99] = [50, 99].map(|percent| percentile(&mut stalls, percent).unwrap());
    let [shown_median, p99] = [median, p99].map(|stall| stall.as_secs_f64() * 1000.0);
    writeln!(out, "{label}\t{}\t{shown_median:.2} ms\t{p99:.2} ms\t{lost}", stalls.len()).unwrap();
    median
}

/// Counts what was sent and never came, and forgets it.
fn settle(client: &mut Client) -> u64 {
    client.nics[0].settle();
    while client.nics[1].sleep(&[0], Duration::from_millis(50)) {
        client.on_their_way = client.on_their_way.saturating_sub(client.nics[1].discard_received());
    }
    std::mem::take(&mut client.on_their_way)
}

/// Returns whether the medians were within their targets, and nothing was lost.
fn compare_stalls(switch: &Backend, out: &mut impl Write) -> bool {
    writeln!(out, "\nSTALL THAT THE CLIENT SEES\tFAULTS\tMEDIAN\tP99\tFRAMES LOST").unwrap();
    let (mut client, mut met) = (Client::connect(switch), true);
    for (label, fault, count, target_millis) in [
        ("no fault", None, 300, 1),
        ("component crash", Some(Fault::Crash), 300, 1),
        ("component hang", Some(Fault::Hang), 50, 50),
        ("tender killed", Some(Fault::KillTender), 100, 10),
    ] {
        let disturb =
            || fault.map_or_else(|| _ = switch.status(), |fault| _ = switch.inject(fault));
        let mut lost = 0;
        let stall = |round| {
            let stall = client.stall_during(disturb);
            // A duplicate must not hide the loss of another round.
            lost += if fault == Some(Fault::KillTender) || round + 1 == count {
                settle(&mut client)
            } else {
                0
            };
            stall
        };
        let stalls = (0..count).map(stall).collect();
        met &= report_stalls(out, label, stalls, lost) <= Duration::from_millis(target_millis)
            && lost == 0;
    }

    let (site, mut lost) = (Site::default(), 0);
    let mut dpdk = start_dpdk(&site);
    let mut client = Client::connect(&site);
    let restart = |_| {
        client.run_for(Duration::from_millis(10));
        let start = Instant::now();
        dpdk.kill();
        dpdk = start_dpdk(&site);
        client.on_their_way -= client.nics[1].discard_received();
        // At once, which no VMM does, and the receiver first.
        [1, 0].into_iter().for_each(|port| client.nics[port].reconnect(&site.port(port)).unwrap());
        client.run_until(|_| true);
        let stall = start.elapsed();
        lost += settle(&mut client);
        stall
    };
    let stalls = (0..20).map(restart).collect();
    report_stalls(out, "DPDK killed and restarted", stalls, lost);
    met
}

/// Returns whether each service's latency stayed as it was.
fn measure_independence(out: &mut impl Write) -> bool {
    const ROUNDS: usize = 15;
    const CRASHES: u32 = 10;
    let daemon = Daemon::start(&[]);
    let machine = |name: &str, spec: &str| {
        manifest("Machine", &format!("name: {name}"), &format!("image: linux, {spec}"))
    };
    let manifests = [
        daemon.guest_image(),
        manifest("Network", "name: lan", "cidr: 10.7.0.0/24"),
        manifest("Volume", "name: data", "size: 64Mi"),
        machine("a", "interfaces: [{network: lan}], volumes: [data]"),
        machine("b", "interfaces: [{network: lan}]"),
    ];
    daemon.apply(&manifests.concat());
    let mut guest = daemon.attach("a");
    guest.talk_to("10.7.0.3");
    writeln!(out, "\nA GUEST'S LATENCY\tCALM MEDIAN\tP99\tCRASHING MEDIAN\tP99\tRATIO OF MEDIANS")
        .unwrap();
    let services = [
        ("disk, as the network crashes", "network/lan"),
        ("ping, as the disk crashes", "volume/data"),
    ];
    let is_undisturbed = services.into_iter().enumerate().map(|(measured, (label, crashing))| {
        let (control, mut laps) = (daemon.control(crashing), <[[Vec<u32>; 2]; 2]>::default());
        for crashes in [false, true].repeat(ROUNDS) {
            guest.lap();
            for _ in 0..CRASHES {
                thread::sleep(SAMPLE / CRASHES);
                if crashes { control.inject(Fault::Crash) } else { control.status() }.unwrap();
            }
            let lap = guest.lap();
            let latency = [lap.disk_latency, lap.ping_latency][measured];
            laps[usize::from(crashes)]
                .iter_mut()
                .zip(latency)
                .for_each(|(all, one)| all.extend(one));
        }
        let [[calm, calm_p99], [crashing, p99]] = laps
            .map(|laps| laps.map(|mut all| f64::from(percentile(&mut all, 50).unwrap()) / 1000.0));
        writeln!(
            out,
            "{label}\t{calm:.2} ms\t{calm_p99:.1} ms\t{crashing:.2} ms\t{p99:.1} ms\t{:.2}",
            crashing / calm
        )
        .unwrap();
        crashing / calm <= MAX_DISTURBANCE
    });
    is_undisturbed.fold(true, |all, one| all & one)
}

fn main() {
    let (switch, mut out) =
        (Backend::switch(2, WITH_HEARTBEATS), TabWriter::new(std::io::stdout()));
    compare_rates(&switch, &mut out);
    out.flush().unwrap();
    let smooth = compare_stalls(&switch, &mut out);
    out.flush().unwrap();
    let independent = measure_independence(&mut out);
    out.flush().unwrap();
    assert!(smooth && independent, "a target of docs/performance.md was missed");
}
