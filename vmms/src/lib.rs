//! Ways to run a guest.
//!
//! A sealed image runs in Bulkhead's own KVM monitor (`sealed`) or in a confined [`process`]. A
//! tenant's Linux [`machine`] and a Linux component's [`domain`] run under `qemu`,
//! `cloud_hypervisor` or `firecracker`, each of which implements the traits in `driver`.

mod boot;
mod cloud_hypervisor;
mod dispatch;
pub mod domain;
mod driver;
mod error;
mod executor;
mod firecracker;
mod image;
mod layout;
pub mod machine;
mod monitor;
pub mod process;
mod qemu;
mod sandbox;
mod sealed;
mod snapshot;

pub use boot::Boot;
pub use error::VmmError;
pub use executor::Exit;
pub use image::{Image, ImageError, MAX_IMAGE_BYTES};
pub use monitor::{Isolation, Monitor};
pub use sandbox::Sandbox;
pub use sealed::check_kvm;
pub use snapshot::Snapshot;
