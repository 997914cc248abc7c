//! Compares a disk on tmpfs with SPDK's polling vhost target.
//!
//! `blkio` needs memory slots, which SPDK lacks, so both are driven by the frontend of a domain's init.

use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Instant;

use bulkhead_chaos::local_process::LocalProcess;
use bulkhead_e2e::backend::{Site, WITH_HEARTBEATS};
use bulkhead_e2e::client::{BLOCK_BYTES, Operation};
use bulkhead_linux_abi::engine::DeviceKind;
use bulkhead_linux_abi::queue::{BlockHeader, Shape};
use bulkhead_linux_init::frontend::{DaemonQueue, Frontend};
use rustix::process::Signal;
use serde_json::json;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use zerocopy::IntoBytes;

use crate::disk::{IMAGE_BYTES, OPERATIONS, filled};
use crate::table::{Reach, SAMPLE, Table, interleave};

const PROGRAM: &str = "vhost";

fn start_spdk(site: &Site) -> LocalProcess {
    let call = |method, params| json!({"method": method, "params": params});
    let config = json!({"subsystems": [
        {"subsystem": "bdev", "config": [call("bdev_aio_create", json!({"name": "disk", "filename": site.image, "block_size": 512}))]},
        {"subsystem": "vhost_blk", "config": [call("vhost_create_blk_controller", json!({"ctrlr": "port", "dev_name": "disk"}))]},
    ]});
    site.write("config", config.to_string().as_bytes());
    let mut spdk = Command::new(PROGRAM);
    spdk.args("--no-huge -s 1024 --no-pci --iova-mode va --disable-cpumask-locks --num-trace-entries 0 -S . --json config -r".split(' '));
    spdk.arg(site.path("rpc")).current_dir(&site.dir).stdout(Stdio::null()).stderr(Stdio::null());
    LocalProcess::start(&mut spdk, || site.socket.exists()).unwrap()
}

fn rate(
    DaemonQueue { queue, kick, call, .. }: &mut DaemonQueue,
    operation: Operation,
    depth: usize,
) -> f64 {
    let (kind, shape) = match operation {
        Operation::Read => (VIRTIO_BLK_T_IN, Shape::block(0, BLOCK_BYTES as u32)),
        _ => (VIRTIO_BLK_T_OUT, Shape::block(BLOCK_BYTES as u32, 0)),
    };
    let mut free = Vec::from_iter((0..depth).map(|_| queue.reserve(shape).unwrap()));
    let (start, mut requests) = (Instant::now(), 0);
    while start.elapsed() < SAMPLE || free.len() < depth {
        for slot in free.drain(..if start.elapsed() < SAMPLE { free.len() } else { 0 }) {
            let sector = 8 * fastrand::u64(..(IMAGE_BYTES / BLOCK_BYTES) as u64);
            queue.set_header(slot, BlockHeader { kind, priority: 0, sector }.as_bytes());
            queue.submit(slot, 0);
        }
        if queue.needs_kick() {
            kick.ring();
        }
        if free.len() < depth && !queue.expect_signal() {
            call.wait();
        }
        queue.decline_signal();
        while let Some((slot, _)) = queue.reap().unwrap() {
            assert_eq!(queue.status(slot), Some(0));
            free.push(slot);
            requests += 1;
        }
    }
    free.into_iter().for_each(|slot| queue.free(slot));
    f64::from(requests) / start.elapsed().as_secs_f64()
}

pub fn compare(table: &mut Table) {
    if table.skip("disk: on tmpfs", PROGRAM) {
        return;
    }
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| filled(Site::with_image(&dir.path().join(name))));
    let (backend, spdk) = (ours.serve(WITH_HEARTBEATS), start_spdk(&theirs));
    let connect = |site: &Site| {
        Frontend::greet(UnixStream::connect(&site.socket).unwrap(), DeviceKind::Blk)
            .unwrap()
            .start_private()
            .unwrap()
    };
    let mut sessions = [connect(&backend), connect(&theirs)];
    for (operation, name) in OPERATIONS {
        for depth in [32, 128] {
            let [ours, theirs] = interleave(|index| {
                // SPDK spins while idle, so stop it during Bulkhead's samples.
                spdk.process.signal([Signal::STOP, Signal::CONT][index]);
                rate(&mut sessions[index], operation, depth)
            });
            table.add(
                &format!("disk: 4 KiB {name} a second on tmpfs, depth {depth}"),
                ours,
                Some(("SPDK", theirs)),
                Reach::AtLeast(1.0),
            );
        }
    }
}
