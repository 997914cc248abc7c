//! The points at which a test can make a tender or its component die.

use serde::{Deserialize, Serialize};

/// A point between two steps of the tender at which it can be told to die. Each is named for the
/// step just done.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum Failpoint {
    RequestTaken = 1,
    CallsSubmitted,
    ReplyWritten,
    CompletionAnnounced,
    UsedEntryWritten,
    UsedIndexPublished,
    LedgerCleared,
    CompletionFinished,
    MessagePeeked,
    MessageStored,
    MessageConsumed,
    MessageApplied,
    AnswerStored,
    AnswerSent,
    FenceCleared,
    QueueResumed,
    FrameRead,
    FrameDelivered,
    BacklogDelivered,
    CallIntended,
    CallMade,
    CallNoted,
    CountsCommitted,
    /// At this point and the next, a share's component crashes and not the tender: before it sees a request,
    /// and before it sees an outcome.
    BeforeCall,
    AfterCall,
    /// The tender has taken a domain's write to its journal, and has not made it yet.
    JournalTaken,
    /// The tender has copied requests into a domain's queue, and has not kicked it yet.
    RequestsCopied,
}

impl Failpoint {
    pub fn is_for_component(self) -> bool {
        matches!(self, Self::BeforeCall | Self::AfterCall)
    }
}
