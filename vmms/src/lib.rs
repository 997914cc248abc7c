//! Ways to run a VM: a sealed image in our own monitor or in a confined process, and a Linux
//! [`machine`] or [`domain`] under another VMM.

mod boot;
pub mod domain;
mod image;
mod layout;
pub mod machine;
pub mod process;
mod sandbox;
mod sealed;
mod snapshot;

pub use boot::Boot;
pub use image::{Image, ImageError, MAX_IMAGE_BYTES};
pub use sandbox::{Exit, Isolation, Monitor, Sandbox, VmmError};
pub use sealed::check_kvm;
pub use snapshot::Snapshot;
