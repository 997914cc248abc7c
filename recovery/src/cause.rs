//! The reasons for which a generation ends.

use serde::{Deserialize, Serialize};

/// Why a generation ended. The numbers pass between processes: add new ones at the end.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::FromRepr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum Cause {
    Crash = 1,
    /// A command outside the grant, or a corrupt ring.
    BadCommand,
    Hang,
    LostRequest,
    MissedHeartbeat,
    /// The component was ended from outside, or its sandbox could not be made.
    Killed,
    Rejuvenation,
    TenderDied,
    TenderStuck,
    Restart,
    Upgrade,
    Rollback,
}

impl Cause {
    pub fn is_fault(self) -> bool {
        match self {
            Self::Rejuvenation | Self::Restart | Self::Upgrade | Self::Rollback => false,
            Self::Crash
            | Self::BadCommand
            | Self::Hang
            | Self::LostRequest
            | Self::MissedHeartbeat
            | Self::Killed
            | Self::TenderDied
            | Self::TenderStuck => true,
        }
    }

    pub fn replaces_tender(self) -> bool {
        matches!(
            self,
            Self::TenderDied | Self::TenderStuck | Self::Restart | Self::Upgrade | Self::Rollback
        )
    }

    /// Whether a request could have caused this fault, and so may be suspected of being poison.
    pub fn may_be_due_to_request(self) -> bool {
        match self {
            Self::Crash
            | Self::BadCommand
            | Self::Hang
            | Self::LostRequest
            | Self::MissedHeartbeat => true,
            Self::Killed
            | Self::Rejuvenation
            | Self::TenderDied
            | Self::TenderStuck
            | Self::Restart
            | Self::Upgrade
            | Self::Rollback => false,
        }
    }
}
