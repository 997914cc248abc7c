//! Throughput over time, with a panel for each backend and a mark for each step, as one SVG.

use maud::{Markup, html};

use super::action::Category;
use super::play::PlayedStep;
use super::verdict::{BackendSummary, Verdict};
use bulkhead_client::values::millis;

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 16.0;
const HEADER: f64 = 52.0;
/// The heights of a panel's title, its row of marks, and its curve.
const TITLE: f64 = 26.0;
const MARKS: f64 = 12.0;
const CURVE: f64 = 110.0;
const PANEL: f64 = TITLE + MARKS + CURVE;
const AXIS: f64 = 26.0;
const LETTER_WIDTH: f64 = 6.0;
const GREY: &str = "#59636e";
const RULE: &str = "#d8dee4";
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const LEGEND: [(Category, &str, &str); 4] = [
    (Category::Component, "#d55e00", "component fault"),
    (Category::Process, "#cc79a7", "process killed"),
    (Category::SlowDisk, "#e69f00", "slow disk"),
    (Category::Rollout, "#009e73", "rollout"),
];

/// Rounds up to 1, 2 or 5 times a power of ten.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.max(1.0).log10().floor());
    [1.0, 2.0, 5.0]
        .map(|digit| digit * power)
        .into_iter()
        .find(|&round| round >= value)
        .unwrap_or(10.0 * power)
}

fn tenths(position: f64) -> f64 {
    (position * 10.0).round() / 10.0
}

fn x(verdict: &Verdict, time: f64) -> f64 {
    tenths(LEFT + (RIGHT - LEFT) * time / verdict.seconds.max(0.001))
}

pub fn plot(verdict: &Verdict) -> Markup {
    let bottom = HEADER + PANEL * verdict.backends.len() as f64;
    let tick = round_up(verdict.seconds / 10.0);
    let ticks =
        (0..).map(|count| f64::from(count) * tick).take_while(|&time| time <= verdict.seconds);
    let shown =
        LEGEND.iter().filter(|(sort, ..)| verdict.log.steps.iter().any(|step| step.sort == *sort));
    html! {
        svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (WIDTH) " " (bottom + AXIS) } role="img"
            font-family="system-ui, sans-serif" font-size="12" fill=(GREY) {
            title { "Requests a second over time, with each fault marked" }
            rect width="100%" height="100%" fill="#fff" {}
            text x=(LEFT) y="18" { "Requests a second" }
            @for ((_, colour, meaning), place) in shown.rev().zip(1..) {
                @let left = RIGHT - 125.0 * f64::from(place);
                rect x=(left) y="8" width="3" height="12" fill=(colour) {}
                text x=(left + 9.0) y="18" { (meaning) }
            }
            @for (index, scenario) in verdict.log.scenarios.iter().enumerate() {
                @let (from, to) = (x(verdict, scenario.start), x(verdict, scenario.end));
                @let letters = ((to - from - 4.0) / LETTER_WIDTH) as usize;
                rect x=(from) y="30" width=(tenths(to - from)) height=(bottom - 30.0) fill=(["#f3f5f7", "#fff"][index % 2]) {
                    title { (scenario.name) }
                }
                text x=(from + 4.0) y="45" { (String::from_iter(scenario.name.chars().take(letters))) }
            }
            @for (index, backend) in verdict.backends.iter().enumerate() {
                g transform={ "translate(0 " (HEADER + PANEL * index as f64) ")" } { (panel(verdict, backend)) }
            }
            @for time in ticks {
                text x=(x(verdict, time)) y=(bottom + 17.0) text-anchor="middle" { (time) " s" }
            }
        }
    }
}

fn panel(verdict: &Verdict, backend: &BackendSummary) -> Markup {
    let highest = backend.throughput.iter().map(|&(_, rate)| rate).max().unwrap_or(0).max(1) as f64;
    let tick = round_up(highest / 3.0);
    let y = |rate: f64| tenths(PANEL - CURVE * rate / highest);
    let point = |&(time, rate): &(f64, u64)| format!("{},{} ", x(verdict, time), y(rate as f64));
    let steps = verdict.log.steps.iter().filter(|step| step.backends.contains(&backend.name));
    html! {
        text x=(LEFT) y=(TITLE - 7.0) fill="#1f2328" font-weight="600" { (backend.name) }
        @for rate in (0..).map(|count| f64::from(count) * tick).take_while(|&rate| rate <= highest) {
            path d={ "M" (LEFT) " " (y(rate)) "H" (RIGHT) } stroke=(RULE) {}
            text x=(LEFT - 6.0) y=(y(rate) + 4.0) text-anchor="end" {
                @if rate >= 1000.0 { (rate / 1000.0) "k" } @else { (rate) }
            }
        }
        polyline points=(String::from_iter(backend.throughput.iter().map(point))) fill="none" stroke="#0072b2" stroke-linejoin="round" {}
        @for step in steps {
            @let colour = LEGEND.iter().find(|(sort, ..)| *sort == step.sort).map_or(GREY, |(_, colour, _)| colour);
            rect.mark x=(x(verdict, step.start)) y=(TITLE) width="2" height=(MARKS - 2.0) fill=(colour) {
                title { (step.start) " s: " (step.action) (outcome(step, backend)) }
            }
        }
    }
}

fn outcome(step: &PlayedStep, backend: &BackendSummary) -> String {
    let own = step.recoveries.iter().filter(|observed| observed.backend == backend.name);
    own.map(|observed| {
        format!("\n{}: {}", observed.recovery.cause, millis(observed.recovery.stall_micros()))
    })
    .collect()
}
