//! What `bulkhead status -o json` prints. Fields are added, and never changed or removed.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use bulkhead_abi::fs::CacheMode;
use bulkhead_linux_abi::engine::Engine;
use bulkhead_recovery::Cause;
use bulkhead_vmms::Isolation;
use bulkhead_vmms::machine::Vmm;
use serde::{Deserialize, Serialize};

use super::Measures;
use crate::shared::config::{BackingFile, Cache, Format, Keep, Limits};

/// What a backend is doing. The numbers pass between processes: add new ones at the end.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::FromRepr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum State {
    /// There is no tender at this moment.
    Starting,
    Serving,
    /// Waiting for the host calls of the last generation.
    Fencing,
    /// Replaying one request at a time.
    Isolating,
    /// The component keeps failing; requests are held.
    Down,
    /// Writes are held until there is room.
    DiskFull,
    Stopped,
    /// Finishing the requests in flight.
    Stopping,
    /// Waiting for a domain to start, or to attach its data.
    Restoring,
    /// The image's path no longer leads to it, and writes are held.
    FileMissing,
    /// Requests are held until their chunks arrive from a backup.
    Fetching,
    /// The tenant's requests wait until this backend has its image, which it shares with others.
    AwaitingImage,
}

/// The status of one backend.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub service: String,
    pub state: State,
    pub generation: u64,
    pub isolation: Isolation,
    pub supervisor_pid: i32,
    pub deputy_pid: Option<i32>,
    pub tender_pid: Option<i32>,
    pub standby_pid: Option<i32>,
    /// The component's process under process isolation, or a domain's VMM.
    pub component_pid: Option<i32>,
    /// Why a missing tender or standby cannot be replaced.
    pub start_error: Option<String>,
    /// A disk's one port.
    pub socket: PathBuf,
    /// Whether any port is connected.
    pub connected: bool,
    /// Whether the disk is in use by a driver: a frontend is connected, and its guest has started a queue. Always
    /// false for other services.
    #[serde(default)]
    pub driven: bool,
    /// How many frontends the present ports have had.
    #[serde(default)]
    pub connections: u64,
    /// Empty for a disk.
    #[serde(default)]
    pub ports: Vec<PortStatus>,
    pub last_port_error: Option<String>,
    pub disk: Option<DiskStatus>,
    pub share: Option<ShareStatus>,
    /// Only for a Linux component.
    #[serde(default)]
    pub domain: Option<DomainStatus>,
    pub release: ReleaseStatus,
    pub heap_used_bytes: u64,
    pub requests_in_flight: u64,
    /// How long ago this tender took the oldest request in flight. Waits for a file lock are left out.
    #[serde(default)]
    pub oldest_request_micros: u64,
    /// The time since the tender's last heartbeat. An idle tender beats after three quarters of its `stuck_after`,
    /// and at least every 5 s.
    #[serde(default)]
    pub heartbeat_age_micros: u64,
    pub requests_held: u64,
    pub requests_completed: u64,
    pub requests_replayed: u64,
    pub requests_malformed: u64,
    pub requests_poisoned: u64,
    /// An injected fault has yet to strike at its failpoint, or the component has yet to recover.
    #[serde(default)]
    pub fault_pending: bool,
    pub recovery_count: u64,
    /// The most recent recoveries, oldest first.
    pub recoveries: Vec<Recovery>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measures: Option<Box<Measures>>,
}

/// The domains of a Linux component.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DomainStatus {
    /// None for a proxy.
    pub engine: Option<Engine>,
    /// None under process isolation.
    pub vmm: Option<Vmm>,
    /// The port of the disk that a share's filesystem is on.
    pub volume: Option<PathBuf>,
    pub keep: Keep,
    pub spare_pid: Option<i32>,
    /// The snapshot that the newest domain started from, if any.
    pub started_from: Option<Keep>,
    /// What was last wrong with a snapshot.
    pub snapshot_error: Option<String>,
    /// Why no domain can be started.
    pub start_error: Option<String>,
    /// Why the domain cannot reach its upstream daemon or its volume.
    pub waits_for: Option<String>,
}

/// The name of the port by which a daemon joins a switch to the host.
pub const UPLINK_PORT: &str = "uplink";

impl Status {
    pub fn is_switch(&self) -> bool {
        self.service == bulkhead_abi::net::SERVICE
    }

    /// Whether a stop would take a device from a tenant. Any tap but an uplink may have one behind it.
    pub fn has_tenant(&self) -> bool {
        let is_tenants_tap =
            |port: &PortStatus| port.connected && port.tap.is_some() && port.name != UPLINK_PORT;
        self.has_vmm() || self.ports.iter().any(is_tenants_tap)
    }

    /// Explains a state of [`State::Down`].
    pub fn why_down(&self) -> String {
        let Some(domain) = &self.domain else { return "the component keeps failing".into() };
        let last_words = || self.recoveries.last()?.message.clone();
        let why = domain.waits_for.clone().or(domain.start_error.clone()).or_else(last_words);
        why.unwrap_or("the component keeps failing".into())
    }

    /// Whether the standby is ready for the next fault, and the spare domain too if one is kept.
    pub fn is_protected(&self) -> bool {
        let has_spare =
            |domain: &DomainStatus| domain.keep != Keep::Spare || domain.spare_pid.is_some();
        self.standby_pid.is_some() && self.domain.as_ref().is_none_or(has_spare)
    }

    /// Whether a VMM is connected. Taps are left out, since a tap always counts as connected.
    pub fn has_vmm(&self) -> bool {
        let is_vmm = |port: &PortStatus| port.connected && port.tap.is_none();
        self.connected && (self.ports.is_empty() || self.ports.iter().any(is_vmm))
    }
}

/// The image of a disk, or the upstream daemon of a proxy.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiskStatus {
    pub image: PathBuf,
    pub bytes: u64,
    pub block_bytes: u32,
    pub read_only: bool,
    pub cache: Cache,
    pub full: bool,
    /// The host has lost writes, and no operator has acknowledged that.
    pub flush_failed: bool,
    pub host_errors: u64,
    /// None for a proxy.
    pub format: Option<Format>,
    #[serde(default)]
    pub backing: Vec<BackingFile>,
    #[serde(default)]
    pub encrypted: bool,
    /// The rate limits, for each second.
    #[serde(default)]
    pub limits: Limits,
    /// A snapshot or a backup is being taken, or the disk is growing.
    #[serde(default)]
    pub busy: bool,
    /// Why a request last failed in the image's format.
    pub image_error: Option<String>,
    /// What a backup under way holds on the host's disk: chunks that have changed before it has read them.
    #[serde(default)]
    pub set_aside_bytes: u64,
    /// None unless the image is being flattened.
    #[serde(default)]
    pub flatten: Option<FlattenPhase>,
    /// The offset that the flattening has reached.
    #[serde(default)]
    pub flattened_bytes: u64,
    /// Whether this backend has the right to write. None unless that right passes between backends.
    #[serde(default)]
    pub active: Option<bool>,
    /// Why the image cannot be acquired or released.
    #[serde(default)]
    pub handover_error: Option<String>,
}

/// How far the copying of an image's backing files has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FlattenPhase {
    Copying,
    Copied,
    Failed,
}

/// The directory of a share that the sealed component serves.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShareStatus {
    pub directory: PathBuf,
    pub read_only: bool,
    pub cache: CacheMode,
    /// The journal's entries: one for each file that a tenant knows, and one for each open file.
    pub handles: u64,
    pub max_handles: u32,
    /// The locks that one owner holds on a file count as one more open file.
    pub open_files: u64,
    pub max_open_files: u32,
    pub lock_waits: u64,
    /// Some kind of lock holds only within each guest.
    #[serde(default)]
    pub guest_locks: bool,
    /// The space that the share's files take on the host's disk. None unless they have been counted.
    #[serde(default)]
    pub held_bytes: Option<u64>,
    /// The share's files are being counted, and changes wait until that is done.
    #[serde(default)]
    pub counting: bool,
    /// Whether the directory was removed, renamed or replaced, so that changes are refused. None if the backend's
    /// release does not check this.
    #[serde(default)]
    pub moved: Option<bool>,
}

/// The binary and the component image that a backend runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseStatus {
    pub revision: u64,
    pub version: String,
    pub image_sha256: String,
    pub on_probation: bool,
    /// The previous image runs, because it served a request on which this image failed.
    pub on_previous_image: bool,
}

/// The record of one recovery.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recovery {
    /// The generation that the recovery began.
    pub generation: u64,
    pub time: String,
    pub cause: Cause,
    /// The step of the escalation. None for a takeover.
    pub step: Option<u8>,
    /// From the last sign of health to detection, where that is known.
    pub detect_micros: Option<u64>,
    /// From detection to the new generation's first answer; none if it never gave one.
    pub restore_micros: Option<u64>,
    pub requests_replayed: u32,
    pub message: Option<String>,
    /// Up to sixteen of the requests in flight.
    pub requests: Vec<InFlightRequest>,
}

impl Recovery {
    /// None if the new generation never answered.
    pub fn stall_micros(&self) -> Option<u64> {
        Some(self.detect_micros.unwrap_or(0) + self.restore_micros?)
    }
}

/// A request that was in flight at a fault.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InFlightRequest {
    #[serde(default)]
    pub port: u16,
    pub queue: u16,
    pub descriptor: u16,
    pub readable_bytes: u32,
    pub writable_bytes: u32,
    /// The request was waiting for the component.
    pub at_component: bool,
    /// The request's header, in hexadecimal. It holds no payload.
    pub header: String,
}

/// One port. "Sent" counts what came from its tenant, and "received" what went to its tenant.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortStatus {
    pub name: String,
    pub number: u16,
    pub socket: Option<PathBuf>,
    pub tap: Option<String>,
    pub connected: bool,
    /// How many frontends it has had.
    #[serde(default)]
    pub connections: u64,
    /// The MAC addresses learned on the port. An expired address counts until it is replaced.
    pub learned_addresses: usize,
    pub lease: Option<Ipv4Addr>,
    pub frames_sent: u64,
    pub bytes_sent: u64,
    pub frames_received: u64,
    pub bytes_received: u64,
    /// The frames from the port that were refused, by reason.
    pub discarded: BTreeMap<String, u64>,
    /// The frames for the port that it did not get, by reason.
    pub dropped: BTreeMap<String, u64>,
}
