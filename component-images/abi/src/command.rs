//! What a component asks of its tender. Any 64 bytes decode; the tender's grant check judges them.

use strum::FromRepr;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::Entry;

#[derive(Debug, Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Op {
    /// Answers the probe whose number is in `request`.
    Alive = 1,
    /// No host call: only the reply.
    Reply,
    /// From the disk into the request's writable bytes.
    Read,
    /// From the request's readable bytes to the disk.
    Write,
    Flush,
    /// Deallocates a range, which then reads as zeros.
    Punch,
    /// Zeroes a range and keeps it allocated.
    Zero,
    /// Writes zeros, for hosts that can do neither of the above.
    Fill,
    /// The command is a [`crate::net::Forward`].
    Forward,
    /// A [`crate::fs::Order`] is in the request's mailbox.
    Order,
    /// From the disk into the scratch of the [`crate::blk::DiskPage`], at `start`.
    Load,
    /// From the scratch to the disk.
    Store,
    /// The same, and durable once it is over.
    Commit,
    /// From the request's readable bytes into the scratch, at `offset`.
    Take,
    /// From the scratch, at `offset`, into the request's writable bytes.
    Give,
    /// Zeroes some of the request's writable bytes.
    Clear,
    /// Is over once the page's `wakes` is no longer `start`.
    Wait,
    /// Sets the journal's record number `resource` to [`Call::record`].
    Note,
    /// In an image job: sets the disk's length to `offset`.
    SetLength,
    /// In an image job: the outcome's `offset` is the next that is not in a hole.
    SkipHole,
    /// In an image job: these bytes of the scratch are the volume's at `offset`.
    Emit,
}

/// One host call on behalf of one request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Call {
    pub op: u8,
    /// Nonzero: on success the tender completes the request, and sends no outcome.
    pub completes: u8,
    pub resource: u16,
    /// Where the bytes lie in the request's readable or writable part.
    pub start: u32,
    pub request: u64,
    /// Where the bytes lie in the resource.
    pub offset: u64,
    pub len: u32,
    /// The component's own, handed back in the outcome.
    pub note: u32,
}

impl Call {
    pub fn note(index: usize, [first, second]: crate::blk::Record) -> Self {
        let [start, len]: [u32; 2] = transmute!(second);
        let (op, resource) = (Op::Note as u8, index as u16);
        Self { op, resource, offset: first, start, len, ..Self::default() }
    }

    pub fn record(&self) -> crate::blk::Record {
        [self.offset, transmute!([self.start, self.len])]
    }
}

/// Bytes that go into the request's writable part once the call has succeeded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    pub at: u32,
    /// The length that the tenant is told on completion.
    pub written: u32,
    pub len: u8,
    pub bytes: [u8; 23],
}

impl Reply {
    pub fn new<const N: usize>(at: u32, content: [u8; N], written: u32) -> Self {
        const { assert!(N <= 23) };
        let mut bytes = [0; 23];
        bytes[..N].copy_from_slice(&content);
        Self { at, written, len: N as u8, bytes }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Command {
    pub call: Call,
    pub reply: Reply,
}

impl Command {
    pub fn alive(probe: u64) -> Self {
        Self {
            call: Call { op: Op::Alive as u8, request: probe, ..Call::default() },
            ..Self::default()
        }
    }

    pub fn encode(self) -> Entry {
        transmute!(self)
    }

    pub fn decode(entry: Entry) -> Self {
        transmute!(entry)
    }
}
