//! What a port may not send.

use bulkhead_abi::net::{Discard, PortSettings};
use smoltcp::wire::{
    DHCP_CLIENT_PORT, DHCP_SERVER_PORT, EthernetProtocol, Icmpv6Message, IpAddress, IpProtocol,
};

use crate::frame::{ETHERNET_BYTES, Frame, Ip, Mac, Payload};
use crate::offload::Offload;

/// The prefix of the link-local multicast addresses, whose last byte is below 16: pause frames, LACP and the like.
const LINK_GROUPS: [u8; 5] = [0x01, 0x80, 0xc2, 0, 0];
const SPANNING_TREE: u8 = 0;
/// How an ARP packet for IPv4 over Ethernet begins: the two address types, and their lengths.
const ARP_KIND: [u8; 6] = [0, 1, 8, 0, 6, 4];
const DHCP6_CLIENT_PORT: u16 = 546;
const DHCP6_SERVER_PORT: u16 = 547;

pub fn check(port: &PortSettings, frame: &Frame, offload: &Offload) -> Result<(), Discard> {
    let [group @ .., member] = frame.destination;
    // Drop link-local multicast, except spanning tree from an unguarded port. The bridges around the switch need those
    // frames to detect loops.
    if group == LINK_GROUPS && member < 16 && (member != SPANNING_TREE || port.is_guarded != 0) {
        return Err(Discard::Reserved);
    }
    let is_honest = || {
        frame.source == port.mac
            && (port.address == [0; 4] || has_own_addresses(port, frame, offload) == Some(true))
    };
    if port.is_guarded == 0 || is_honest() { Ok(()) } else { Err(Discard::Forged) }
}

/// Whether the frame comes from the port's own addresses. None if that cannot be seen: VLAN tags
/// and other protocols could hide an IP packet.
fn has_own_addresses(port: &PortSettings, frame: &Frame, offload: &Offload) -> Option<bool> {
    let at = Some(frame.network).filter(|&at| at == ETHERNET_BYTES)?;
    if frame.protocol == EthernetProtocol::Arp {
        // An ARP probe has no sender address, so check its target instead. A probe for another port's address would
        // make that port give the address up as a duplicate.
        let claimed = frame.array(at + 14).filter(|&sender| sender != [0; 4]);
        let is_own = claimed.or(frame.array(at + 24))? == port.address;
        let is_plain = frame.array(at)? == ARP_KIND && !offload.is_pending();
        return Some(is_plain && frame.array(at + 8)? == port.mac && is_own);
    }
    let Ip { source, payload, .. } = frame.ip?;
    let ports = match frame.transport(IpProtocol::Udp) {
        Some(_) => Some(frame.udp_ports()?),
        None => None,
    };
    let is_from_server =
        |server, client| ports.is_some_and(|(from, to)| from == server || to == client);
    if payload == Payload::Hidden {
        return None;
    }
    Some(match source {
        IpAddress::Ipv4(source) if source.is_unspecified() => {
            ports == Some((DHCP_CLIENT_PORT, DHCP_SERVER_PORT))
        }
        IpAddress::Ipv4(source) => {
            source.octets() == port.address && !is_from_server(DHCP_SERVER_PORT, DHCP_CLIENT_PORT)
        }
        IpAddress::Ipv6(source) => {
            let icmp = frame.transport(IpProtocol::Icmpv6);
            let is_harmless_icmp = |at| {
                !offload.is_pending()
                    && is_harmless(port.mac, frame, at, source.is_unspecified()) == Some(true)
            };
            (is_own(port.mac, source.octets()) || (source.is_unspecified() && icmp.is_some()))
                && !is_from_server(DHCP6_SERVER_PORT, DHCP6_CLIENT_PORT)
                && icmp.is_none_or(is_harmless_icmp)
        }
    })
}

/// Whether the IPv6 address belongs to the port, that is, is derived from its MAC address (RFC 4291, appendix A).
fn is_own([a, b, c, d, e, f]: Mac, address: [u8; 16]) -> bool {
    address[8..] == [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
}

fn is_harmless(mac: Mac, frame: &Frame, at: usize, is_anonymous: bool) -> Option<bool> {
    const OLDER_MLD_REPORT: Icmpv6Message = Icmpv6Message::Unknown(131);
    Some(match Icmpv6Message::from(*frame.head.get(at)?) {
        Icmpv6Message::RouterAdvert | Icmpv6Message::Redirect => false,
        Icmpv6Message::NeighborAdvert => is_own(mac, frame.array(at + 8)?),
        // This is duplicate address detection. Allow it only for the port's own address, or it could make another port
        // give up an address.
        Icmpv6Message::NeighborSolicit if is_anonymous => is_own(mac, frame.array(at + 8)?),
        Icmpv6Message::RouterSolicit | Icmpv6Message::MldReport | OLDER_MLD_REPORT => true,
        _ => !is_anonymous,
    })
}
