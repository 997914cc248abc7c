#![no_std]
#![no_main]

use bulkhead_runtime::image::window;

bulkhead_runtime::component_image!(
    bulkhead_abi::net::SERVICE,
    bulkhead_net::Switch::new(window().expect("the image was entered"))
);
