//! What a tender tells its component.

use strum::FromRepr;
use zerocopy::transmute;

use crate::{Call, RingEntry};

/// A service's own description of its resources, such as [`crate::blk::DiskSettings`].
pub type Settings = [u8; 56];

/// How many of a request's first bytes fit its event.
pub const HEAD_BYTES: usize = 32;

/// One descriptor chain, seen as a readable and a writable run of bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Request {
    /// Valid in this generation, until the request completes.
    pub id: u64,
    pub port: u16,

    /// The virtio features that the tenant negotiated.
    pub features: u64,
    pub readable: u32,
    pub writable: u32,
    /// A copy of the first readable bytes, padded with zeros.
    pub head: [u8; HEAD_BYTES],
    /// The request is being offered a second time, with all of its readable bytes in the window.
    pub in_scratch: bool,
}

/// Why a host call has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum HostError {
    Unsupported = 1,
    Failed,
}

/// A fault for the runtime to inject. `Crash`, `Hang` and `Drop` strike at the next request, outcome or probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Chaos {
    Crash,
    Hang,
    Drop,
    Leak,
    BitFlip,
    /// Panics the kernel of a Linux component. A sealed component has no kernel, and ignores this.
    PanicKernel,
}

/// One entry of the ring from the tender to the component.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The first event of a generation. The settings are sent each time, because a snapshot never describes resources.
    Configure(Settings),
    Request(Request),
    /// The end of a call that failed, or that did not complete its request.
    Outcome(Call, Result<(), HostError>),
    Probe(u64),
    Chaos(Chaos, u64),
}

impl Event {
    pub fn encode(self) -> RingEntry {
        let (tag, body): ([u16; 4], [u64; 7]) = match self {
            Self::Configure(settings) => ([1, 0, 0, 0], transmute!(settings)),
            Self::Request(request) => {
                let [a, b, c, d]: [u64; 4] = transmute!(request.head);
                let lengths = transmute!([request.readable, request.writable]);
                (
                    [2, request.port, request.in_scratch.into(), 0],
                    [request.id, request.features, lengths, a, b, c, d],
                )
            }
            Self::Outcome(call, result) => {
                let [a, b, c, d]: [u64; 4] = transmute!(call);
                ([3, result.err().map_or(0, |error| error as u16), 0, 0], [a, b, c, d, 0, 0, 0])
            }
            Self::Probe(number) => ([4, 0, 0, 0], [number, 0, 0, 0, 0, 0, 0]),
            Self::Chaos(fault, seed) => ([5, fault as u16, 0, 0], [seed, 0, 0, 0, 0, 0, 0]),
        };
        let [a, b, c, d, e, f, g] = body;
        [transmute!(tag), a, b, c, d, e, f, g]
    }

    pub fn decode([tag, a, b, c, d, e, f, g]: RingEntry) -> Option<Self> {
        let [kind, first, second, _]: [u16; 4] = transmute!(tag);
        Some(match kind {
            1 => Self::Configure(transmute!([a, b, c, d, e, f, g])),
            2 => {
                let [readable, writable]: [u32; 2] = transmute!(c);
                let head = transmute!([d, e, f, g]);
                Self::Request(Request {
                    id: a,
                    port: first,

                    features: b,
                    readable,
                    writable,
                    head,
                    in_scratch: second != 0,
                })
            }
            3 => Self::Outcome(
                transmute!([a, b, c, d]),
                HostError::from_repr(first as u8).map_or(Ok(()), Err),
            ),
            4 => Self::Probe(a),
            5 => Self::Chaos(Chaos::from_repr(first as u8)?, a),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_event_survives_encoding() {
        let call = Call {
            op: 3,
            completes: 1,
            resource: 2,
            start: 4,
            request: 5,
            offset: 6,
            len: 7,
            cookie: 8,
        };
        let head = core::array::from_fn(|index| index as u8);
        for event in [
            Event::Configure([9; 56]),
            Event::Request(Request {
                id: 1,
                port: 2,

                features: 4,
                readable: 5,
                writable: 6,
                head,
                in_scratch: true,
            }),
            Event::Outcome(call, Ok(())),
            Event::Outcome(call, Err(HostError::Unsupported)),
            Event::Probe(u64::MAX),
            Event::Chaos(Chaos::BitFlip, 77),
        ] {
            assert_eq!(Event::decode(event.encode()), Some(event));
        }
    }
}
