#![no_std]
#![no_main]

bulkhead_runtime::component_image!(bulkhead_abi::disk::SERVICE, bulkhead_blk::Blk::default());
