#![no_std]
#![no_main]

use bulkhead_runtime::image::window;

bulkhead_runtime::component_image!(
    bulkhead_abi::fs::SERVICE,
    bulkhead_fs::Files::new(window().expect("the image was entered"))
);
