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
}
