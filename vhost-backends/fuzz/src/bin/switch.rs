//! Fuzzes a switch's grant with arbitrary commands from a component.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bulkhead_backends::fuzz::switch(bytes);
});
