//! Fuzzes a port with arbitrary vhost-user messages from a frontend.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bulkhead_backends::fuzz::messages(bytes);
});
