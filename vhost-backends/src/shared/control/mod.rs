//! The control socket's protocol: one line of JSON each way, on each connection.

pub mod backup;
mod client;
mod measures;
mod status;

use std::path::PathBuf;
use std::time::Duration;

use bulkhead_recovery::Failpoint;
use serde::{Deserialize, Serialize};

pub use self::client::{Client, ControlError};
pub use self::measures::{BUCKETS, Distribution, Measures, PortTraffic, RecoveryCount};
pub use self::status::{
    DiskStatus, DomainStatus, FlattenPhase, InFlightRequest, PortStatus, Recovery, ReleaseStatus,
    ShareStatus, State, Status, UPLINK_PORT,
};
use crate::shared::config::{BackendConfig, Limits, PortConfig};

/// The version of the protocol. A backend refuses any other.
pub const VERSION: u32 = 1;
/// The text of the one refusal after which a client should try again in a moment.
pub const BUSY: &str = "the disk is being copied or grown already";

/// The default delay of [`Fault::SlowDisk`], and below it the default duration.
pub(crate) const SLOW_DISK_DELAY: Duration = Duration::from_millis(100);
pub(crate) const SLOW_DISK_DURATION: Duration = Duration::from_secs(10);

/// The longest line, either way.
pub(crate) const MAX_LINE_BYTES: u64 = 1 << 20;

/// A fault that an operator can inject. The numbers pass between processes: add new ones at the end.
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
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum Fault {
    Crash = 1,
    Hang,
    DropRequest,
    Poison,
    Leak,
    BitFlip,
    SlowDisk,
    KillTender,
    StopTender,
    KillStandby,
    PanicKernel,
}

impl Fault {
    pub fn can_damage_data(self) -> bool {
        match self {
            Self::Poison | Self::BitFlip => true,
            Self::Crash
            | Self::Hang
            | Self::DropRequest
            | Self::Leak
            | Self::SlowDisk
            | Self::KillTender
            | Self::StopTender
            | Self::KillStandby
            | Self::PanicKernel => false,
        }
    }
}

/// A planned replacement of the tender and its component.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rollout {
    Restart,
    /// Moves to a new release. Without `binary`, the present binary stays. Without `image`, the binary's embedded
    /// image is used.
    Upgrade {
        binary: Option<PathBuf>,
        image: Option<PathBuf>,
        probation: Duration,
    },
    Undo {
        probation: Duration,
    },
}

/// A step in freeing an image from its backing files. The status says how far that has come.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Flatten {
    /// Begins to copy the backing files into the image, or goes on after a failure.
    Start,
    Cancel,
    /// Once all is copied: lets the backing files go. The client must have recorded that the image has none.
    Detach,
}

/// What a client can ask of a backend.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Ping,
    Status,
    /// A ping whose connection stays open until the backend's state changes.
    Watch,
    /// Asks for the status with its [`Measures`].
    Measure,
    Inject(Fault),
    /// For `duration`, delays each host call by between half of `delay` and all of it.
    SlowDisk {
        delay: Duration,
        duration: Duration,
    },
    /// The tender, or its component, dies on reaching this point, after passing it `skip` times.
    Failpoint {
        at: Failpoint,
        skip: u64,
    },
    ClearFailpoint,
    Rollout(Rollout),
    AddPort(Box<PortConfig>),
    RemovePort(String),
    /// Replaces the list of ports. A port that stays keeps its connection, and gets the new policy.
    SetPorts(Vec<PortConfig>),
    /// Grows a disk to this many bytes.
    Resize(u64),
    Limit(Limits),
    /// Copies a disk's image, as it is at one instant, to a new file. Hanging up cancels it.
    Snapshot(PathBuf),
    /// Turns the connection over to the protocol in [`backup`]. Chunks that change before they have been read are
    /// set aside in this directory.
    Backup(PathBuf),
    Flatten(Flatten),
    /// Accepts that the host has lost writes, so that flushes succeed again.
    AcknowledgeLoss,
    /// Takes the place of a foreground process that has died. The connection then stays open.
    Attach(Box<BackendConfig>),
    /// Returns at once. Without force, the backend drains first. The connection stays open until the
    /// backend ends, and then has a line with its failure, if any.
    Stop {
        force: bool,
    },
}

impl Request {
    fn may_take_long(&self) -> bool {
        matches!(
            self,
            Self::Inject(_)
                | Self::Rollout(_)
                | Self::Resize(_)
                | Self::Snapshot(_)
                | Self::AcknowledgeLoss
        )
    }

    /// The request that injects `fault`. `slowness` is a slow disk's delay and duration. `at` is a failpoint, and
    /// how many times to pass it first.
    pub fn for_fault(
        fault: Fault,
        slowness: [Option<Duration>; 2],
        at: Option<(Failpoint, u64)>,
    ) -> Result<Self, &'static str> {
        match (fault, slowness, at) {
            (Fault::SlowDisk, [delay, duration], None) => Ok(Self::SlowDisk {
                delay: delay.unwrap_or(SLOW_DISK_DELAY),
                duration: duration.unwrap_or(SLOW_DISK_DURATION),
            }),
            (Fault::KillTender | Fault::Crash, [None, None], Some((at, skip)))
                if at.is_for_component() == (fault == Fault::Crash) =>
            {
                Ok(Self::Failpoint { at, skip })
            }
            (_, [None, None], None) => Ok(Self::Inject(fault)),
            _ => Err(
                "a delay and a duration go with slow-disk; before-call and after-call go with crash, and other failpoints with kill-tender",
            ),
        }
    }
}

/// A request with the version of the protocol that it is in.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    pub version: u32,
    pub request: T,
}

/// A backend's answer to a [`Request`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Response {
    /// Except for [`Request::Status`], the status lists only the recoveries that took place meanwhile.
    Done(Box<Status>),
    Refused(String),
}
