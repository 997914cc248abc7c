//! The sealed images, as bytes.
#![no_std]

macro_rules! image {
    ($name:literal) => {
        include_bytes!(concat!(env!("IMAGE_DIR"), "/", $name))
    };
}

pub static BLK: &[u8] = image!("blk");
pub static FS: &[u8] = image!("fs");
pub static NET: &[u8] = image!("net");
pub static RNG: &[u8] = image!("rng");

/// The image of the service with this name.
pub fn of_service(service: &str) -> Option<&'static [u8]> {
    match service {
        bulkhead_abi::blk::SERVICE => Some(BLK),
        bulkhead_abi::fs::SERVICE => Some(FS),
        bulkhead_abi::net::SERVICE => Some(NET),
        bulkhead_abi::rng::SERVICE => Some(RNG),
        _ => None,
    }
}

/// See the `faulty` crate.
#[cfg(feature = "faulty")]
pub mod faulty {
    pub static HOSTILE: &[u8] = image!("hostile");
    pub static LEAKY: &[u8] = image!("leaky");
    pub static PICKY: &[u8] = image!("picky");
    pub static PUPPET: &[u8] = image!("puppet");
    pub static SLUGGISH: &[u8] = image!("sluggish");
    pub static STILLBORN: &[u8] = image!("stillborn");
    pub static UNRULY: &[u8] = image!("unruly");
    pub static UNWRITABLE: &[u8] = image!("unwritable");
}
