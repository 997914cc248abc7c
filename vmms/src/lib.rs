//! Ways to run a sealed image: in a microVM of our own monitor, or in a confined process.

mod image;
mod layout;
pub mod process;
mod sandbox;
mod sealed;
mod snapshot;

pub use image::{Image, ImageError, MAX_IMAGE_BYTES};
pub use sandbox::{Exit, Isolation, Monitor, Sandbox, VmmError};
pub use sealed::check_kvm;
pub use snapshot::Snapshot;
