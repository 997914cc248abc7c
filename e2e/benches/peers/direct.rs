//! Compares a disk under O_DIRECT with `fio` running directly on the same file.

use std::process::Command;

use bulkhead_e2e::backend::{Site, WITH_HEARTBEATS};
use bulkhead_e2e::client::Operation;
use bulkhead_e2e::run;
use serde_json::Value;

use crate::disk::{Loader, OPERATIONS, filled};
use crate::table::{Reach, SAMPLE, Table, interleave};

pub fn compare(table: &mut Table) {
    if table.skip("disk: O_DIRECT", "fio") {
        return;
    }
    let backend = filled(Site::default()).serve(&[WITH_HEARTBEATS, &["--cache=direct"]].concat());
    for (blocks, order, depth) in [(1, "rand", 1), (1, "rand", 32), (1, "rand", 128), (32, "", 32)]
    {
        for (operation, name) in OPERATIONS {
            let verb = if operation == Operation::Read { "read" } else { "write" };
            let job = format!(
                "--name=peer --ioengine=io_uring --direct=1 --rw={order}{verb} --bs={}k --iodepth={depth} --norandommap \
                --iodepth_batch_submit={depth} --iodepth_batch_complete_max={depth} --time_based --runtime={}ms --output-format=json",
                4 * blocks,
                SAMPLE.as_millis()
            );
            let mut fio = Command::new("fio");
            fio.args(job.split(' ')).arg("--filename").arg(&backend.image);
            let mut loader = Loader::connect(&backend.socket, operation, depth, blocks);
            let [ours, theirs] = interleave(|index| match index {
                0 => loader.run_for(SAMPLE).rate,
                _ => {
                    serde_json::from_str::<Value>(&run(&mut fio)).unwrap()["jobs"][0][verb]["iops"]
                        .as_f64()
                        .unwrap()
                }
            });
            let measure =
                format!("disk: O_DIRECT {} KiB {name} a second, depth {depth}", 4 * blocks);
            table.add(
                &measure,
                ours,
                Some(("fio", theirs)),
                if depth == 32 { Reach::AtLeast(0.9) } else { Reach::None },
            );
        }
    }
}
