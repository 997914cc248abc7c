//! Fuzzes a share's checks with arbitrary calls from a component.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bulkhead_backends::fuzz::share(bytes);
});
