//! What follows [`super::Request::Backup`] on its connection: an image's chunks, as they were at one instant.
//!
//! 1. The reader sends a [`Base`].
//! 2. The supervisor holds all writes, and answers [`Frame::Frozen`].
//! 3. The reader sends one byte. It may first wait for other disks, which are then all read at the same instant.
//! 4. The supervisor lets writes go on. It sends [`Frame::Planned`], the chunks in any order, and [`Frame::End`].

use std::io::{self, Read, Write};

use bulkhead_abi::blk::BootId;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The earlier backup that the reader has. All zeros if it has none.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Base {
    pub map_id: u64,
    pub epoch: u64,
    pub file_bytes: u64,
}

/// The image at the instant of the backup.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frozen {
    /// What to send as the base of a later backup.
    pub now: Base,
    /// The size that a tenant sees.
    pub disk_bytes: u64,
    /// The boot in which the image's pending entries count.
    pub boot: BootId,
    /// Each chunk before this one that is not sent is as in the base. Each from here on that is not sent is zeros.
    pub kept_chunks: u64,
}

/// One message from the supervisor.
#[derive(Debug)]
pub enum Frame {
    Frozen(Frozen),
    /// About how many bytes will be sent.
    Planned(u64),
    /// A chunk's number and its bytes. It has none if it is a hole.
    Chunk(u64, Vec<u8>),
    End,
    Failed(String),
}

/// What each frame begins with.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct FrameHeader {
    tag: u32,
    len: u32,
    number: u64,
}

impl Frame {
    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        let (tag, number, payload) = match self {
            Self::Frozen(frozen) => (0, 0, frozen.as_bytes()),
            Self::Planned(bytes) => (1, *bytes, &[][..]),
            Self::Chunk(number, bytes) => (2, *number, &bytes[..]),
            Self::End => (3, 0, &[][..]),
            Self::Failed(reason) => (4, 0, reason.as_bytes()),
        };
        to.write_all(FrameHeader { tag, len: payload.len() as u32, number }.as_bytes())?;
        to.write_all(payload)
    }

    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut header = FrameHeader::new_zeroed();
        from.read_exact(header.as_mut_bytes())?;
        let mut payload = vec![0; header.len as usize];
        from.read_exact(&mut payload)?;
        let frame = match header.tag {
            0 => Frozen::read_from_bytes(&payload).ok().map(Self::Frozen),
            1 => Some(Self::Planned(header.number)),
            2 => Some(Self::Chunk(header.number, payload)),
            3 => Some(Self::End),
            4 => Some(Self::Failed(String::from_utf8_lossy(&payload).into())),
            _ => None,
        };
        frame.ok_or(io::ErrorKind::InvalidData.into())
    }
}

impl Base {
    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        to.write_all(self.as_bytes())
    }

    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut base = Self::default();
        from.read_exact(base.as_mut_bytes()).map(|()| base)
    }
}
