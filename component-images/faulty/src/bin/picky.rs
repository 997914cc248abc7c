//! Fails on three particular requests, every time.
#![no_std]
#![no_main]

use bulkhead_faulty::{CRASHING_OFFSET, Faulty, HANGING_OFFSET, OVERREACHING_OFFSET};

bulkhead_runtime::component_image!(bulkhead_abi::blk::DiskPage, |_| Faulty::new(|_, command| {
    match command.call.offset {
        CRASHING_OFFSET => panic!("cannot stomach this sector"),
        HANGING_OFFSET => loop {
            core::hint::spin_loop();
        },
        OVERREACHING_OFFSET => command.call.len += 512,
        _ => {}
    }
}));
