//! Sound, but slow to boot, and slow with two particular requests.
#![no_std]
#![no_main]
#![allow(unsafe_code)]

use core::sync::atomic::Ordering::SeqCst;

use bulkhead_abi::entry::Signal;
use bulkhead_faulty::{COSTLY_OFFSET, DROWSY_OFFSET, Faulty};
use bulkhead_runtime::image::{signal, window};

/// About 300 ms and 100 ms.
const BOOT_CYCLES: u64 = 900_000_000;
const REQUEST_CYCLES: u64 = 300_000_000;

bulkhead_runtime::component_image!(bulkhead_abi::blk::DiskPage, |_| {
    spin(BOOT_CYCLES);
    Faulty::new(|_, command| {
        if command.call.offset == COSTLY_OFFSET {
            spin(REQUEST_CYCLES);
        } else if command.call.offset == DROWSY_OFFSET {
            let is_asleep = &window().expect("the image was entered").component_asleep;
            is_asleep.store(1, SeqCst);
            // The tender's probe wakes it.
            while is_asleep.load(SeqCst) != 0 {}
            signal(Signal::Sleep);
        }
    })
});

fn spin(cycles: u64) {
    // SAFETY: every x86-64 processor has the instruction.
    let now = || unsafe { core::arch::x86_64::_rdtsc() };
    let start = now();
    while now().wrapping_sub(start) < cycles {}
}
