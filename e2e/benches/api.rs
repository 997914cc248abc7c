//! What apply and list cost for each object, in a small store and in one ten times as large.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::time::{Duration, Instant};

use bulkhead::client::{Api, list_all};
use bulkhead::demo::percentile;
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_proto::{ApplyRequest, CommonStatus, Key, Kind, MachineSpec, Object, Selection};

const SIZES: [usize; 2] = [500, 5000];
const ROUNDS: usize = 15;
const APPLIES: usize = 20;
/// Two stores of one size differ by about this much.
const NOISE: f64 = 1.15;

/// A stopped machine is checked like any other, and starts nothing.
fn request(numbers: impl Iterator<Item = usize>, vcpus: u32) -> ApplyRequest {
    let spec = MachineSpec {
        image: "linux".into(),
        running: Some(false),
        vcpus: Some(vcpus),
        ..MachineSpec::default()
    };
    let machine = |number| {
        Object::new(&Key::new(Kind::named("Machine"), "bench", &format!("m{number}")), &spec)
            .to_resource()
    };
    ApplyRequest { resources: numbers.map(machine).collect(), dry_run: false }
}

async fn list(api: &mut Api) -> Vec<Object> {
    list_all(api, &Selection { kind: "Machine".into(), ..Selection::default() }).await.unwrap().0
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
    (daemon, api)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut stores = [filled(SIZES[0]).await, filled(SIZES[1]).await];
    let mut samples: [[Vec<Duration>; 2]; 2] = Default::default();
    for round in 0..ROUNDS {
        for (index, (_, api)) in stores.iter_mut().enumerate() {
            settle(api).await;
            let start = Instant::now();
            assert_eq!(list(api).await.len(), SIZES[index]);
            samples[0][index].push(start.elapsed() / SIZES[index] as u32);

            let start = Instant::now();
            for _ in 0..APPLIES {
                api.apply(request([fastrand::usize(..SIZES[index])].into_iter(), 2 + round as u32))
                    .await
                    .unwrap();
            }
            samples[1][index].push(start.elapsed() / APPLIES as u32);
            settle(api).await;
        }
    }
    println!("MICROSECONDS FOR EACH OBJECT   {} STORED   {} STORED   RATIO", SIZES[0], SIZES[1]);
    let within_noise = ["list", "apply"].into_iter().zip(samples).map(|(name, times)| {
        let [small, large] =
            times.map(|mut times| percentile(&mut times, 50).unwrap().as_secs_f64() * 1e6);
        println!("{name:<28}   {small:>10.1}   {large:>11.1}   {:>5.2}", large / small);
        large / small <= NOISE
    });
    assert!(
        within_noise.fold(true, |all, one| all & one),
        "a target of docs/performance.md was missed"
    );
}
