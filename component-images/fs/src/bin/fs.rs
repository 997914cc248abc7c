//! The sealed image of the `fs` service.
#![no_std]
#![no_main]

bulkhead_runtime::component_image!(bulkhead_abi::fs::FsPage, bulkhead_fs::Files::new);
