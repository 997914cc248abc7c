#![no_std]
#![no_main]

use bulkhead_runtime::image::window;

bulkhead_runtime::component_image!(
    bulkhead_abi::blk::SERVICE,
    bulkhead_blk::Storage::new(&window().expect("the image was entered").disk)
);
