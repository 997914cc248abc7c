//! The sealed image of the `blk` service.
#![no_std]
#![no_main]

bulkhead_runtime::component_image!(bulkhead_abi::blk::DiskPage, bulkhead_blk::Storage::new);
