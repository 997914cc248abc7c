//! The table of results: each figure, with the peer's figure and the target.

use std::process::ExitCode;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_backends::control::Fault;
use bulkhead_chaos::statistics::percentile;
use bulkhead_e2e::backend::{Backend, program};
use serde_json::{Value, json};

pub const REPEATS: usize = 5;
pub const SAMPLE: Duration = Duration::from_millis(500);
/// How long a load continues after a fault, so that the whole stall falls in the sample.
pub const AFTERMATH: Duration = Duration::from_millis(2);

/// A row's target. It applies to the ratio if the row has a peer, and otherwise to the figure.
#[derive(Clone, Copy)]
pub enum Reach {
    AtLeast(f64),
    AtMost(f64),
    /// The row is only informative.
    None,
}

/// Samples `N` contenders in rotation, so that noise hits them alike. Returns the median of each.
pub fn interleave<const N: usize>(mut sample: impl FnMut(usize) -> f64) -> [f64; N] {
    let rounds = [(); REPEATS].map(|()| std::array::from_fn::<_, N, _>(&mut sample));
    std::array::from_fn(|index| {
        let mut samples = rounds.map(|round| round[index]);
        samples.sort_by(f64::total_cmp);
        samples[REPEATS / 2]
    })
}

/// Runs `work` on a thread for each item, with a barrier so that they can start together.
pub fn all_at_once<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T, &Barrier) -> U + Sync,
) -> Vec<U> {
    let items = Vec::from_iter(items);
    let barrier = Barrier::new(items.len());
    thread::scope(|scope| {
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(|| work(item, &barrier))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The highest of a peer's rates under its several tunings.
pub fn best(rates: impl IntoIterator<Item = f64>) -> f64 {
    rates.into_iter().fold(0.0, f64::max)
}

/// Injects the fault. With none it asks for the status, which shows what the measuring costs by itself.
pub fn disturb(backend: &Backend, fault: Option<Fault>) {
    match fault {
        Some(fault) => _ = backend.inject(fault),
        None => _ = backend.status(),
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

fn shown(figure: f64) -> String {
    match figure {
        ..1.0 => format!("{figure:.3}"),
        ..100.0 => format!("{figure:.2}"),
        _ => format!("{figure:.0}"),
    }
}

/// The rows so far, as JSON. Each row is printed when it is added.
pub struct Table(Vec<Value>);

impl Table {
    pub fn begin() -> Self {
        Self::print(["MEASURE", "BULKHEAD", "PEER", "ITS FIGURE", "RATIO", "REACH", ""]);
        Self(Vec::new())
    }

    fn print([measure, ours, peer, theirs, ratio, reach, verdict]: [&str; 7]) {
        println!("{measure:<62}{ours:>10}  {peer:<23}{theirs:>10}{ratio:>8}{reach:>10}  {verdict}");
    }

    pub fn add(&mut self, measure: &str, ours: f64, peer: Option<(&str, f64)>, reach: Reach) {
        let ratio = peer.map(|(_, theirs)| ours / theirs);
        let (bound, is_met) = match (reach, ratio.unwrap_or(ours)) {
            (Reach::AtLeast(least), judged) => {
                (Some(format!(">= {}", shown(least))), Some(judged >= least))
            }
            (Reach::AtMost(most), judged) => {
                (Some(format!("<= {}", shown(most))), Some(judged <= most))
            }
            (Reach::None, _) => (None, None),
        };
        let (name, theirs) = peer.unzip();
        let [our_text, their_text, ratio_text] =
            [Some(ours), theirs, ratio].map(|figure| figure.map(shown).unwrap_or_default());
        let verdict = is_met.map_or("", |is_met| if is_met { "met" } else { "MISSED" });
        Self::print([
            measure,
            &our_text,
            name.unwrap_or(""),
            &their_text,
            &ratio_text,
            bound.as_deref().unwrap_or(""),
            verdict,
        ]);
        self.0.push(json!({"measure": measure, "bulkhead": ours, "peer": name, "peerFigure": theirs, "ratio": ratio, "reach": bound, "met": is_met}));
    }

    pub fn skip(&mut self, measure: &str, program: &str) -> bool {
        let is_missing = bulkhead_e2e::find_program(program).is_none();
        if is_missing {
            self.add_skipped(measure, &format!("{program} is not on PATH"));
        }
        is_missing
    }

    pub fn add_skipped(&mut self, measure: &str, reason: &str) {
        println!("{measure:<62}skipped: {reason}");
        self.0.push(json!({"measure": measure, "skipped": reason}));
    }

    /// Adds the stalls with no fault and with a crash, which `stall` measures in turns.
    pub fn add_crash_stalls(
        &mut self,
        service: &str,
        mut stall: impl FnMut(Option<Fault>) -> Duration,
    ) {
        let (calm, crashes): (Vec<_>, _) =
            (0..300).map(|_| (stall(None), stall(Some(Fault::Crash)))).unzip();
        let calm_p99 = self.add_percentiles(service, "no fault", calm, [Reach::None; 2]);
        self.add_percentiles(
            service,
            "a crash",
            crashes,
            [Reach::AtMost(0.5), Reach::AtMost(calm_p99 + 1.0)],
        );
    }

    /// Adds the stalls of a hang or of a tender's kill.
    pub fn add_stalls(&mut self, service: &str, fault: Fault, stalls: Vec<Duration>) {
        let (cause, most) =
            if fault == Fault::Hang { ("a hang", 27.0) } else { ("a tender's kill", 5.0) };
        self.add_percentiles(service, cause, stalls, [Reach::AtMost(most), Reach::None]);
    }

    /// Adds the median and the 99th percentile, and returns the latter.
    fn add_percentiles(
        &mut self,
        service: &str,
        cause: &str,
        mut stalls: Vec<Duration>,
        reaches: [Reach; 2],
    ) -> f64 {
        let [median, p99] =
            [50, 99].map(|percent| millis(percentile(&mut stalls, percent).unwrap()));
        for ((name, stall), reach) in [("median", median), ("p99", p99)].into_iter().zip(reaches) {
            self.add(&format!("{service}: ms of stall for {cause}, {name}"), stall, None, reach);
        }
        p99
    }

    pub fn finish(self) -> ExitCode {
        let misses = self.0.iter().filter(|row| row["met"] == false).count();
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let processor =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let report = json!({
            "processor": processor.map(|(_, name)| name),
            "cores": std::thread::available_parallelism().unwrap(),
            "kernel": rustix::system::uname().release().to_string_lossy(),
            "isolation": if bulkhead_vmms::check_kvm().is_ok() { "microvm" } else { "process" },
            "rows": self.0,
        });
        let path = program().parent().unwrap().with_file_name("bench.json");
        std::fs::write(&path, format!("{report:#}\n")).unwrap();
        println!("\n{misses} targets missed; wrote {}", path.display());
        if misses == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
