//! Finding the layers of a frame of which only the first bytes may be at hand.

use bulkhead_abi::net::Discard;
use smoltcp::wire::{EthernetProtocol, IpAddress, IpProtocol, Ipv4Address, Ipv6Address};

pub const ETHERNET_BYTES: usize = 14;
const TAG_BYTES: usize = 4;
const MAX_TAGS: usize = 2;
const TAG_TYPES: [u16; 2] = [0x8100, 0x88a8];
const FRAGMENT_UNIT: usize = 8;
const IPV4_BYTES: usize = 20;
pub const IPV6_BYTES: usize = 40;

/// An Ethernet address.
pub type Mac = [u8; 6];

pub fn is_group(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

/// An Ethernet frame whose headers have been located.
pub struct Frame<'a> {
    /// The first bytes, or all of them.
    pub head: &'a [u8],
    pub len: usize,
    pub destination: Mac,
    pub source: Mac,
    /// The protocol that follows the VLAN tags. `network` is the offset of its header.
    pub protocol: EthernetProtocol,
    pub network: usize,
    /// The IP header. `None` if the frame is not IP, or if the header is truncated or malformed.
    pub ip: Option<Ip>,
}

/// What the switch needs from an IPv4 or IPv6 header.
#[derive(Clone, Copy)]
pub struct Ip {
    pub source: IpAddress,
    pub destination: IpAddress,
    pub is_fragment: bool,
    pub payload: Payload,
}

/// Where an IP packet's transport header is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Begins(IpProtocol, usize),
    /// The packet is a fragment other than the first, so it has no transport header.
    Continues,
    /// The transport header cannot be seen: it lies behind extension headers that outrun [`Frame::head`], or in a later
    /// fragment.
    Hidden,
}

impl<'a> Frame<'a> {
    pub fn parse(head: &'a [u8], len: usize) -> Result<Self, Discard> {
        let mut network = ETHERNET_BYTES;
        let runt = Discard::Runt;
        let mut protocol = word(head, network - 2).ok_or(runt)?;
        while TAG_TYPES.contains(&protocol) && network < ETHERNET_BYTES + MAX_TAGS * TAG_BYTES {
            network += TAG_BYTES;
            protocol = word(head, network - 2).ok_or(runt)?;
        }
        let (destination, source) = array(head, 0).zip(array(head, 6)).ok_or(runt)?;
        if is_group(source) || source == [0; 6] {
            return Err(Discard::Malformed);
        }
        let protocol = protocol.into();
        let ip = match protocol {
            EthernetProtocol::Ipv4 => ipv4(head, network),
            EthernetProtocol::Ipv6 => ipv6(head, network),
            _ => None,
        };
        let ip = ip.map(|(ip, end)| match ip.payload {
            // This first fragment ends within the first 8 bytes of its transport header. Any bytes beyond its stated
            // length are padding, which the receiver drops, so they must not be taken for that header.
            Payload::Begins(_, at) if ip.is_fragment && at + FRAGMENT_UNIT > end => {
                Ip { payload: Payload::Hidden, ..ip }
            }
            _ => ip,
        });
        Ok(Self { head, len, destination, source, protocol, network, ip })
    }

    pub fn array<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        array(self.head, at)
    }

    /// Where the header of this protocol begins, if the frame has one.
    pub fn transport(&self, wanted: IpProtocol) -> Option<usize> {
        match self.ip?.payload {
            Payload::Begins(protocol, at) if protocol == wanted => Some(at),
            _ => None,
        }
    }

    /// The source and the destination port.
    pub fn udp_ports(&self) -> Option<(u16, u16)> {
        let at = self.transport(IpProtocol::Udp)?;
        word(self.head, at).zip(word(self.head, at + 2))
    }

    /// A hash that is the same for all frames of a connection.
    pub fn flow(&self) -> u32 {
        let Some(ip) = self.ip else { return 0 };
        let low = |address| match address {
            IpAddress::Ipv4(address) => address.to_bits(),
            IpAddress::Ipv6(address) => address.to_bits() as u32,
        };
        let ports = (self.transport(IpProtocol::Tcp).or(self.transport(IpProtocol::Udp)))
            .filter(|_| !ip.is_fragment)
            .and_then(|at| self.array(at));
        let addresses = u64::from(low(ip.source)) << 32 | u64::from(low(ip.destination));
        hash(
            u64::from(hash(addresses)) << 32
                | u64::from(u32::from_le_bytes(ports.unwrap_or([0; 4]))),
        )
    }
}

pub fn hash(value: u64) -> u32 {
    ((value ^ value >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}

/// Parses an IPv4 header. Also returns where the packet says that it ends.
fn ipv4(head: &[u8], at: usize) -> Option<(Ip, usize)> {
    const MORE_FRAGMENTS: u16 = 0x2000;
    const FRAGMENT_OFFSET: u16 = 0x1fff;
    let header: [u8; IPV4_BYTES] = array(head, at)?;
    let len = usize::from(header[0] & 0xf) * 4;
    let fragment = word(&header, 6)?;
    let ip = Ip {
        source: Ipv4Address::from(array::<4>(&header, 12)?).into(),
        destination: Ipv4Address::from(array::<4>(&header, 16)?).into(),
        is_fragment: fragment & (MORE_FRAGMENTS | FRAGMENT_OFFSET) != 0,
        payload: match fragment & FRAGMENT_OFFSET {
            0 => Payload::Begins(header[9].into(), at + len),
            _ => Payload::Continues,
        },
    };
    (header[0] >> 4 == 4 && len >= IPV4_BYTES).then_some((ip, at + usize::from(word(&header, 2)?)))
}

fn ipv6(head: &[u8], at: usize) -> Option<(Ip, usize)> {
    const FRAGMENT_OFFSET: u16 = 0xfff8;
    let header: [u8; IPV6_BYTES] = array(head, at).filter(|header| header[0] >> 4 == 6)?;
    let end = at + IPV6_BYTES + usize::from(word(&header, 4)?);
    let mut next = header[6].into();
    let mut at = at + IPV6_BYTES;
    let mut is_fragment = false;
    let payload = loop {
        use IpProtocol::*;
        if !matches!(next, HopByHop | Ipv6Route | Ipv6Frag | Ipv6Opts | IpSecAh) {
            break Payload::Begins(next, at);
        }
        let Some([following, len, high, low]) = array(head, at) else { break Payload::Hidden };
        is_fragment |= next == Ipv6Frag;
        at += match next {
            Ipv6Frag if u16::from_be_bytes([high, low]) & FRAGMENT_OFFSET != 0 => {
                break Payload::Continues;
            }
            Ipv6Frag => 8,
            IpSecAh => (usize::from(len) + 2) * 4,
            _ => (usize::from(len) + 1) * 8,
        };
        next = following.into();
    };
    let ip = Ip {
        source: Ipv6Address::from(array::<16>(&header, 8)?).into(),
        destination: Ipv6Address::from(array::<16>(&header, 24)?).into(),
        is_fragment,
        payload,
    };
    Some((ip, end))
}
