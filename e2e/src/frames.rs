//! Frames to send, and checks of those that arrive.

use std::net::IpAddr;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpAddress, IpProtocol, IpRepr, Ipv4Packet, Ipv4Repr, Ipv6Packet, TcpPacket, TcpSeqNumber,
    checksum,
};

use crate::nic::Header;

/// A MAC address.
pub type Mac = [u8; 6];

pub const BROADCAST: Mac = [0xff; 6];
/// The EtherType that IEEE reserves for experiments.
const EXPERIMENTAL: u16 = 0x88b5;
const TCP_BYTES: usize = 32;
pub const FIRST_SEQUENCE: i32 = i32::MAX - 3000;

pub fn mac(number: u32) -> Mac {
    let [a, b, c, d] = number.to_be_bytes();
    [2, 0, a, b, c, d]
}

pub fn ethernet(from: Mac, to: Mac, protocol: u16, payload: &[u8]) -> Vec<u8> {
    [&to[..], &from, &protocol.to_be_bytes(), payload].concat()
}

/// A frame whose payload is derived from `number`.
pub fn numbered(from: Mac, to: Mac, number: u64, len: usize) -> Vec<u8> {
    let mut payload = vec![0; len - 14];
    fastrand::Rng::with_seed(number).fill(&mut payload);
    payload[..8].copy_from_slice(&number.to_le_bytes());
    ethernet(from, to, EXPERIMENTAL, &payload)
}

#[track_caller]
pub fn number_of(frame: &[u8]) -> u64 {
    let number = u64::from_le_bytes(*frame[14..].first_chunk().unwrap());
    assert!(
        frame[12..] == numbered(BROADCAST, BROADCAST, number, frame.len())[12..],
        "frame {number} is damaged"
    );
    number
}

/// Builds a TCP frame and its offload header. The frame has TCP options and the flags PSH and FIN, and its checksum is
/// left to the device. With `size`, the header also asks for segments of that size.
pub fn tcp(
    macs: [Mac; 2],
    [from, to]: [IpAddr; 2],
    port: u16,
    payload: &[u8],
    size: Option<u16>,
) -> (Header, Vec<u8>) {
    let len = TCP_BYTES + payload.len();
    let ip = IpRepr::new(from.into(), to.into(), IpProtocol::Tcp, len, 64);
    let mut packet = vec![1; ip.buffer_len()];
    ip.emit(&mut packet[..], &ChecksumCapabilities::default());
    let mut segment = TcpPacket::new_unchecked(&mut packet[ip.header_len()..]);
    segment.set_src_port(port);
    segment.set_seq_number(TcpSeqNumber(FIRST_SEQUENCE));
    segment.set_header_len(TCP_BYTES as u8);
    segment.clear_flags();
    segment.set_psh(true);
    segment.set_fin(true);
    segment.payload_mut().copy_from_slice(payload);
    segment.set_checksum(checksum::pseudo_header(
        &from.into(),
        &to.into(),
        IpProtocol::Tcp,
        len as u32,
    ));

    let (protocol, gso_type) = if from.is_ipv4() { (0x0800, 1) } else { (0x86dd, 4) };
    let start = 14 + ip.header_len() as u16;
    let [headers, size_field] = size.map_or([0; 2], |size| [start + TCP_BYTES as u16, size]);
    let fields = [1 | size.map_or(0, |_| gso_type << 8), headers, size_field, start, 16];
    (zerocopy::transmute!(fields), ethernet(macs[0], macs[1], protocol, &packet))
}

/// Returns the frame's TCP segment, after asserting that the lengths and the checksums are right.
#[track_caller]
pub fn checked_segment(frame: &[u8]) -> TcpPacket<&[u8]> {
    let (from, to, len, payload): (IpAddress, IpAddress, _, _) = if frame[12..14] == [8, 0] {
        let packet = Ipv4Packet::new_checked(&frame[14..]).unwrap();
        let ip = Ipv4Repr::parse(&packet, &ChecksumCapabilities::default()).unwrap();
        (ip.src_addr.into(), ip.dst_addr.into(), packet.total_len().into(), packet.payload())
    } else {
        let packet = Ipv6Packet::new_checked(&frame[14..]).unwrap();
        (packet.src_addr().into(), packet.dst_addr().into(), packet.total_len(), packet.payload())
    };
    let segment = TcpPacket::new_checked(payload).unwrap();
    assert!(segment.verify_checksum(&from, &to) && len == frame.len() - 14);
    segment
}
