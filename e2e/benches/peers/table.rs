//! The table of results: each figure, with the peer's figure and the target.

use std::time::Duration;

use bulkhead_backends::control::Fault;
use bulkhead_chaos::statistics::percentile;
use bulkhead_e2e::backend::program;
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
        println!("{measure:<62}{ours:>10}  {peer:<20}{theirs:>10}{ratio:>8}{reach:>10}  {verdict}");
    }

    pub fn add(&mut self, measure: &str, ours: f64, peer: Option<(&str, f64)>, reach: Reach) {
        let ratio = peer.map(|(_, theirs)| ours / theirs);
        let (bound, is_met) = match (reach, ratio.unwrap_or(ours)) {
            (Reach::AtLeast(least), judged) => (Some(format!(">= {least}")), Some(judged >= least)),
            (Reach::AtMost(most), judged) => (Some(format!("<= {most}")), Some(judged <= most)),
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
            println!("{measure:<62}skipped: {program} is not on PATH");
            self.0
                .push(json!({"measure": measure, "skipped": format!("{program} is not on PATH")}));
        }
        is_missing
    }

    pub fn add_stalls(&mut self, service: &str, fault: Option<Fault>, mut stalls: Vec<Duration>) {
        let (cause, reaches) = match fault {
            Some(Fault::Crash) => ("a crash", [Reach::AtMost(0.5), Reach::AtMost(5.0)]),
            Some(Fault::Hang) => ("a hang", [Reach::AtMost(27.0), Reach::None]),
            Some(_) => ("a tender's kill", [Reach::AtMost(5.0), Reach::None]),
            None => ("no fault", [Reach::None; 2]),
        };
        let [median, p99] =
            [50, 99].map(|percent| millis(percentile(&mut stalls, percent).unwrap()));
        for ((name, stall), reach) in [("median", median), ("p99", p99)].into_iter().zip(reaches) {
            self.add(&format!("{service}: ms of stall for {cause}, {name}"), stall, None, reach);
        }
    }

    pub fn finish(self) {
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
        println!("\nwrote {}", path.display());
    }
}
