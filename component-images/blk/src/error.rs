//! Why an image is refused, or a request on it fails.

use alloc::string::String;

use bulkhead_abi::HostError;
use bulkhead_abi::blk::Format;

/// The result of work on an image.
pub type Result<T> = core::result::Result<T, Error>;

/// What is wrong with an image. In each message, "it" is the image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the host could not read or write it")]
    Host(HostError),
    #[error("it is not in the format {0}")]
    NotOfFormat(Format),
    #[error("it uses {0}, which Bulkhead does not support")]
    Unsupported(&'static str),
    #[error("it uses the {0} {1:.40}, which Bulkhead does not support")]
    Unknown(&'static str, String),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("it is truncated or damaged: {0} at {1:#x} lies outside the file")]
    Outside(&'static str, u64),
    #[error("it is damaged: {0} at {1:#x} is not on a cluster's boundary")]
    Misaligned(&'static str, u64),
    #[error("it is damaged: {0} at {1:#x} overlaps something else")]
    Overlap(&'static str, u64),
    #[error("it is damaged: {0}; `qemu-img check -r all` may mend it")]
    NeedsRepair(&'static str),
    #[error("the compressed cluster at {0:#x} {1}")]
    Compressed(u64, &'static str),
    #[error(
        "it names the backing file {0:.120}, which it was not granted; flatten it with `qemu-img convert`, or give a backend --backing"
    )]
    NotGranted(String),
    #[error("it has no backing file, and one was granted")]
    NoBacking,
    #[error("its backing file is {0:.40}, and was granted as {1}")]
    BackingFormat(String, Format),
    #[error(
        "its last writes are pending, as when its backend runs or was killed; serve it once for writing, and stop that backend"
    )]
    Pending,
    #[error(
        "its last writes are pending on another host, whose backend was killed; run that backend again, or if that host has gone, this one"
    )]
    PendingElsewhere,
    #[error("it is encrypted, and no key was given")]
    NoKey,
    #[error("it is not encrypted, and a key was given")]
    NotEncrypted,
    #[error("the key is wrong")]
    WrongKey,
    #[error("the key is wrong; the line break at the end of its file counts as part of it")]
    WrongKeyWithBreak,
    #[error("it has {0} bytes, which is more than the size asked for")]
    Larger(u64),
    #[error("its base has {0} bytes, which is more than the size asked for")]
    LargerBase(u64),
    #[error("it cannot grow: {0}")]
    CannotGrow(&'static str),
    #[error("it has more clusters than Bulkhead supports")]
    TooLarge,
}

impl From<HostError> for Error {
    fn from(error: HostError) -> Self {
        Self::Host(error)
    }
}

pub fn ensure(condition: bool, otherwise: Error) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}
