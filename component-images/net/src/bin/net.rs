//! The sealed image of the `net` service.
#![no_std]
#![no_main]

bulkhead_runtime::component_image!(bulkhead_abi::net::NetPage, bulkhead_net::Switch::new);
