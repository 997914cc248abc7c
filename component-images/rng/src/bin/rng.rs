//! The sealed image of the `rng` service.
#![no_std]
#![no_main]

bulkhead_runtime::component_image!(bulkhead_abi::rng::RngPage, bulkhead_rng::Entropy::new);
