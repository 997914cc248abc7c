//! The stock daemons that a domain can run, and the settings that the host passes to the init.

use serde::{Deserialize, Serialize};

/// The virtio device that an engine implements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceKind {
    Blk,
    Fs,
}

/// A stock vhost-user daemon.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Engine {
    QemuStorageDaemon,
    Spdk,
    Virtiofsd,
}

impl Engine {
    pub fn program(self) -> &'static str {
        match self {
            Self::QemuStorageDaemon => "qemu-storage-daemon",
            Self::Spdk => "vhost",
            Self::Virtiofsd => "virtiofsd",
        }
    }

    pub fn how_to_install(self) -> &'static str {
        match self {
            Self::QemuStorageDaemon => "install the package qemu-system-common",
            Self::Spdk => "it is build/bin/vhost of SPDK 24.01 or later",
            Self::Virtiofsd => "`cargo install virtiofsd` gives one; it must be 1.13 or later",
        }
    }

    pub fn kind(self) -> DeviceKind {
        if self == Self::Virtiofsd { DeviceKind::Fs } else { DeviceKind::Blk }
    }

    pub fn usual_mebibytes(self) -> u64 {
        if self == Self::Spdk { 512 } else { 256 }
    }
}

/// The settings that an engine is started with. Its start depends on nothing else, so they go into the key of its
/// snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EngineInit {
    pub engine: Engine,
    pub read_only: bool,
    /// The size of a disk. A share uses neither this nor `block_bytes`.
    pub bytes: u64,
    pub block_bytes: u32,
    /// Further arguments for virtiofsd.
    pub flags: Vec<String>,
}
