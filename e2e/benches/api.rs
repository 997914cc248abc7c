//! What apply and list cost for each object, in a small store and in one ten times as large.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::time::{Duration, Instant};

use bulkhead_chaos::statistics::percentile;
use bulkhead_client::{Api, list_all};
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_proto::{
    ApplyRequest, CommonStatus, Key, Kind, ListRequest, MachineSpec, Object, Selection,
};

/// The object count of each store. The second small store is a control, which shows the noise.
const SIZES: [usize; 3] = [500, 5000, 500];
const ROUNDS: usize = 61;
/// The number of pages in one full listing of the large store.
const PAGES: usize = 10;
const APPLIES: usize = 10;
/// The most that the large store may cost, relative to a small one: the same, plus 5% for noise.
const MAX_RATIO: f64 = 1.05;

/// An apply of stopped machines, which are validated like any other but start no VMM.
fn request(numbers: impl Iterator<Item = usize>, vcpus: u32) -> ApplyRequest {
    let spec = MachineSpec {
        image: "linux".into(),
        running: Some(false),
        vcpus: Some(vcpus),
        ..MachineSpec::default()
    };
    let machine = |number| {
        Object::new(&Key::new(Kind::Machine, "bench", &format!("m{number:04}")), &spec)
            .to_resource()
    };
    ApplyRequest { resources: numbers.map(machine).collect(), dry_run: false }
}

async fn list(api: &mut Api) -> Vec<Object> {
    list_all(api, &Selection { kind: "Machine".into(), ..Selection::default() }).await.unwrap().0
}

/// Fetches a page and returns its length. The token moves on, and wraps after the last page.
async fn next_page(api: &mut Api, token: &mut String) -> usize {
    let selection = Some(Selection { kind: "Machine".into(), ..Selection::default() });
    let request = ListRequest { selection, page_size: 0, page_token: std::mem::take(token) };
    let page = api.list(request).await.unwrap().into_inner();
    *token = page.next_page_token;
    page.items.len()
}

async fn settle(api: &mut Api) {
    while list(api).await.iter().any(|machine| {
        machine.status::<CommonStatus>().observed_generation != machine.meta().generation
    }) {}
}

async fn filled(size: usize) -> (Daemon, Api) {
    let daemon = Daemon::start(&[]);
    daemon.apply(&manifest("Namespace", "name: bench", "quota: {vcpus: 1000000}"));
    daemon.apply(&manifest("Image", "name: linux", &format!("kernel: {:?}", daemon.site.image)));
    let mut api = daemon.context().connect().await.unwrap();
    for first in (0..size).step_by(500) {
        api.apply(request(first..first + 500, 1)).await.unwrap();
    }
    settle(&mut api).await;
    (daemon, api)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut stores = Vec::new();
    for size in SIZES {
        stores.push(filled(size).await);
    }
    let mut samples: [[Vec<Duration>; SIZES.len()]; 2] = Default::default();
    for round in 0..ROUNDS {
        // The stores take turns, so that each meets the same caches and interruptions.
        let mut lists = SIZES.map(|_| (String::new(), Duration::ZERO, 0));
        for _ in 0..PAGES {
            for ((_, api), (token, time, count)) in stores.iter_mut().zip(&mut lists) {
                let start = Instant::now();
                *count += next_page(api, token).await;
                *time += start.elapsed();
            }
        }
        for (index, (token, time, count)) in lists.into_iter().enumerate() {
            assert_eq!((token.as_str(), count), ("", SIZES[1]));
            samples[0][index].push(time / count as u32);
        }

        for (index, (_, api)) in stores.iter_mut().enumerate() {
            let start = Instant::now();
            // A different object each time, so that every apply is a change.
            for number in round * APPLIES..(round + 1) * APPLIES {
                let vcpus = 2 + (number / SIZES[0]) as u32;
                api.apply(request([number % SIZES[index]].into_iter(), vcpus)).await.unwrap();
            }
            samples[1][index].push(start.elapsed() / APPLIES as u32);
            settle(api).await;
        }
    }
    println!(
        "MICROSECONDS FOR EACH OBJECT   {} STORED   {} STORED   RATIO   CONTROL",
        SIZES[0], SIZES[1]
    );
    let within_limit = ["list", "apply"].into_iter().zip(samples).map(|(name, times)| {
        let [small, large, control] =
            times.map(|mut times| percentile(&mut times, 50).unwrap().as_secs_f64() * 1e6);
        let (ratio, control) = (large / small, control / small);
        println!("{name:<28}   {small:>10.1}   {large:>11.1}   {ratio:>5.2}   {control:>7.2}");
        ratio <= MAX_RATIO
    });
    let within_limit = within_limit.fold(true, |all, one| all & one);
    drop(stores);
    assert!(within_limit, "a target of docs/performance.md was missed");
}
