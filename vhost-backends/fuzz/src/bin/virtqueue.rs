//! Fuzzes a port with arbitrary contents of its rings and ledger.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bulkhead_backends::fuzz::virtqueue(bytes);
});
