//! Never finishes booting.
#![no_std]
#![no_main]

fn boot() -> bulkhead_blk::Blk {
    panic!("stillborn")
}

bulkhead_runtime::component_image!(bulkhead_abi::blk::DiskPage, |_| boot());
