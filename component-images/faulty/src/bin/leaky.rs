//! Leaks its whole heap in 4,096 requests.
#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec::Vec;

bulkhead_runtime::component_image!(bulkhead_abi::blk::DiskPage, |_| bulkhead_faulty::Faulty::new(
    |_, _| {
        core::hint::black_box(Vec::<u8>::with_capacity(bulkhead_abi::HEAP_BYTES / 4096)).leak();
    }
));
