//! Fuzzes the disk service's image parsing with damaged images.

#![no_main]

use bulkhead_blk::rig;

type Target = Box<dyn Fn(&[u8]) -> bool>;

thread_local! {
    static TARGET: Target = Box::new(rig::fuzz(rig::new_page()));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    TARGET.with(|target| target(bytes));
});
