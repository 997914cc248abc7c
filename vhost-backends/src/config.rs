//! What an operator decides about a backend.

use std::path::PathBuf;
use std::time::Duration;

use bulkhead_host::confine::Confinement;
use bulkhead_recovery::rejuvenation;
use bulkhead_vmms::Isolation;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendConfig {
    pub port: SocketConfig,
    pub control: PathBuf,
    pub disk: DiskConfig,
    /// In place of the one that the binary embeds.
    pub component_image: Option<PathBuf>,
    pub isolation: Isolation,
    pub confinement: Confinement,
    pub policy: Policy,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketConfig {
    pub path: PathBuf,
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl SocketConfig {
    pub fn private(path: PathBuf) -> Self {
        Self { path, mode: 0o600, uid: None, gid: None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskConfig {
    pub image: PathBuf,
    /// Serve the bytes as they are, even if they look like another format.
    pub declared_raw: bool,
    pub read_only: bool,
    pub cache: Cache,
    pub on_full: OnFull,
    pub serial: String,
    pub block_bytes: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Cache {
    Cached,
    Direct,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnFull {
    Hold,
    Error,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub hang_budget: Duration,
    pub stuck_after: Duration,
    pub poll_limit: Duration,
    pub rejuvenation: rejuvenation::Limits,
    pub allow_chaos: bool,
}
