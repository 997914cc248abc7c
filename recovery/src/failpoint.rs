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
    /// At these two it is a share's component that crashes: on a request, and on an outcome.
    BeforeCall,
    AfterCall,
    /// A domain's write to its journal, which has not been made yet.
    JournalTaken,
    /// Into a domain's queue, which has not been kicked yet.
    RequestsCopied,
}

impl Failpoint {
    pub fn is_for_component(self) -> bool {
        matches!(self, Self::BeforeCall | Self::AfterCall)
    }
}
