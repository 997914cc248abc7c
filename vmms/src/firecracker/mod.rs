//! The driver for Firecracker.

pub mod api;
mod domain;
mod machine;

use crate::driver::Driver;

const PROGRAM: &str = "firecracker";
const JAILER: &str = "jailer";
const CONFIG: &str = "config.json";

/// The [`Driver`] for Firecracker. Its two supertraits are implemented in `machine` and `domain`.
pub struct Firecracker;

impl Driver for Firecracker {
    fn programs(&self) -> &'static [&'static str] {
        &[PROGRAM, JAILER]
    }

    fn how_to_install(&self) -> &'static str {
        "get firecracker and its jailer from github.com/firecracker-microvm/firecracker"
    }
}
