//! Measures a domain's downtime for each `--keep` setting, and its throughput beside the bare daemon's.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::time::{Duration, Instant};

use bulkhead_chaos::statistics::percentile;
use bulkhead_e2e::backend::{Backend, Site, kill};
use bulkhead_e2e::client::{DiskClient, Operation};
use bulkhead_e2e::engine::{QSD, await_spare, disk_in_vm, proxy_command, share_on, upstream};
use bulkhead_e2e::fuse::{self, ROOT};
use bulkhead_e2e::mount::{Mount, virtiofsd};
use bulkhead_e2e::tenant::Tenant;

const KILLS: usize = 7;
const SPELL: Duration = Duration::from_secs(2);

fn main() {
    let is_met = downtimes();
    disks();
    files();
    assert!(is_met, "a target of docs/performance.md was missed");
}

/// Measures the time from `kill -9` of the VMM until a read is answered, alternating between the
/// settings. Returns whether the targets were met.
fn downtimes() -> bool {
    let settings = [
        ("cold boot", "nothing", "256Mi"),
        ("kernel's snapshot", "kernel", "256Mi"),
        ("daemon's snapshot", "daemon", "256Mi"),
        ("daemon's snapshot", "daemon", "2560Mi"),
        ("spare", "spare", "256Mi"),
    ];
    let mut runs = settings.map(|(_, keep, memory)| {
        let backend = disk_in_vm(QSD, &["--keep", keep, "--domain-memory", memory]);
        (Tenant::connect(&backend.socket), backend, Vec::new())
    });
    for _ in 0..KILLS {
        for (tenant, backend, times) in &mut runs {
            tenant.read(0, 4096);
            let (vmm, began) = (await_spare(backend).component_pid, Instant::now());
            kill(vmm);
            tenant.read(0, 4096);
            times.push(began.elapsed());
            await_spare(backend);
        }
    }
    let medians =
        runs.each_mut().map(|(.., times)| percentile(times, 50).unwrap().as_secs_f64() * 1000.0);
    println!(
        "{:<20}{:>8}{:>12}{:>12}{:>14}",
        "downtime from", "memory", "median ms", "longest ms", "of cold boot"
    );
    for (((name, _, memory), (.., times)), median) in settings.iter().zip(&runs).zip(medians) {
        let (longest, share) =
            (times.iter().max().unwrap().as_secs_f64() * 1000.0, 100.0 * median / medians[0]);
        println!("{name:<20}{memory:>8}{median:>12.1}{longest:>12.1}{share:>13.2}%");
    }
    println!("ten times the memory takes {:.2} times as long\n", medians[3] / medians[2]);
    medians[2] <= medians[0] / 10.0
        && medians[4] <= medians[0] / 100.0
        && medians[3] <= 2.0 * medians[2]
}

fn rate(mut work: impl FnMut() -> usize) -> f64 {
    let (began, mut done) = (Instant::now(), 0);
    while began.elapsed() < SPELL {
        done += work();
    }
    done as f64 / began.elapsed().as_secs_f64()
}

fn disks() {
    const DEPTH: usize = 32;
    let row = |name: &str, socket: &std::path::Path| {
        let mut client = DiskClient::connect(socket, 1, DEPTH, 4096);
        let blocks = client.blocks();
        let [reads, writes] = [Operation::Read, Operation::Write].map(|operation| {
            rate(|| {
                (0..DEPTH)
                    .for_each(|slot| client.submit(slot, operation, fastrand::usize(..blocks), 1));
                let (mut done, mut left) = (Vec::new(), DEPTH);
                while left > 0 {
                    client.reap(SPELL, &mut done);
                    assert!(done.iter().all(|&(_, succeeded)| succeeded));
                    left -= done.len();
                }
                DEPTH
            })
        });
        println!("{name:<44}{reads:>10.0}{writes:>10.0}");
    };
    println!("{:<44}{:>10}{:>10}", "4 KiB requests a second, 32 at a time", "reads", "writes");
    for flags in [None, Some(&["--upstream-keeps-writes"][..]), Some(&[])] {
        let site = Site::default();
        let _daemon = upstream(
            &site,
            &format!("driver=file,filename={}", site.image.display()),
            "writable=on",
        );
        let Some(flags) = flags else {
            row(QSD, &site.path("upstream"));
            continue;
        };
        let mut command = proxy_command(&site);
        command.args(flags);
        row(&format!("proxy {}", flags.concat()), &site.serve_with(command).socket);
    }
    row(
        "engine in a process",
        &Backend::start(&["--engine", QSD, "--isolation", "process"]).socket,
    );
    row("engine in a VM", &disk_in_vm(QSD, &[]).socket);
}

fn files() {
    let row = |name: &str, mut mount: Mount| {
        let file = mount.create(ROOT, "file");
        let writes = rate(|| usize::from(mount.call(&file.write(0, &[1; 4096])).is_ok()));
        let reads = rate(|| usize::from(mount.call(&file.read(0, 4096)).is_ok()));
        let lives = rate(|| {
            let new = mount.create(ROOT, "new");
            [new.release(false), fuse::unlink(ROOT, "new"), fuse::forget(new.node, 1)]
                .iter()
                .for_each(|message| _ = mount.ok(message));
            1
        });
        println!("{name:<44}{reads:>10.0}{writes:>10.0}{lives:>20.0}");
    };
    println!(
        "\n{:<44}{:>10}{:>10}{:>20}",
        "file operations a second, one at a time", "reads", "writes", "create and unlink"
    );
    let site = Site::default();
    std::fs::create_dir(site.shared()).unwrap();
    let _daemon = virtiofsd(&site.shared(), &site.socket, &[]);
    row("virtiofsd", Mount::new(&site.socket));
    let backend = Backend::share(1, &["--engine=virtiofsd", "--isolation", "process"]);
    row("engine in a process", Mount::new(&backend.socket));
    let volume = Backend::start(&[]);
    let share = share_on(&volume, &[]);
    row("engine in a VM, on a volume", Mount::new(&share.socket));
}
