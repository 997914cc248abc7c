//! What a component asks of its tender. Any 64 bytes decode; the tender's grant check judges them.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::RingEntry;

/// The one operation that every service has. It answers the probe whose number is in [`Call::request`]. A service
/// numbers its own operations from `OP_ALIVE + 1`.
pub const OP_ALIVE: u8 = 1;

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
    /// Opaque to the tender, which hands it back in the outcome.
    pub cookie: u32,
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

/// The component's answer to one event: a host call, and the reply to deliver if the call succeeds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Command {
    pub call: Call,
    pub reply: Reply,
}

impl Command {
    pub fn alive(probe: u64) -> Self {
        Self { call: Call { op: OP_ALIVE, request: probe, ..Call::default() }, ..Self::default() }
    }

    pub fn encode(self) -> RingEntry {
        transmute!(self)
    }

    pub fn decode(entry: RingEntry) -> Self {
        transmute!(entry)
    }
}
