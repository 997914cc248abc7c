//! Fuzzes a disk's grant with arbitrary writes to the window by a component.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bulkhead_backends::fuzz::window(bytes);
});
