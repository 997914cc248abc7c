//! Leaks a kibibyte on every request.
#![no_std]
#![no_main]

extern crate alloc;

bulkhead_runtime::component_image!(
    bulkhead_abi::disk::SERVICE,
    bulkhead_faulty::Faulty::new(|_, _| {
        core::hint::black_box(alloc::vec![1u8; 1024]).leak();
    })
);
