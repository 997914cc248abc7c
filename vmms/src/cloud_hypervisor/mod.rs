//! The driver for Cloud Hypervisor.

mod api;
mod domain;
mod machine;

use crate::driver::Driver;

const PROGRAM: &str = "cloud-hypervisor";

/// The [`Driver`] for Cloud Hypervisor. Its two supertraits are implemented in `machine` and `domain`.
pub struct CloudHypervisor;

impl Driver for CloudHypervisor {
    fn programs(&self) -> &'static [&'static str] {
        &[PROGRAM]
    }

    fn how_to_install(&self) -> &'static str {
        "get it from github.com/cloud-hypervisor/cloud-hypervisor"
    }
}
