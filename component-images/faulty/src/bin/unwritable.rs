//! A bad release: it boots, answers probes and reads, and panics on every write.
#![no_std]
#![no_main]

use bulkhead_abi::blk::Op;

bulkhead_runtime::component_image!(bulkhead_abi::blk::DiskPage, |_| bulkhead_faulty::Faulty::new(
    |_, command| assert!(command.call.op != Op::Write as u8, "regression")
));
