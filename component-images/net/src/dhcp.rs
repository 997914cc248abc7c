//! The DHCP server of a managed network (RFC 2131). Each port is leased the address of its
//! settings.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use bulkhead_abi::net::{Discard, Forward, LEASE_RECORD, NetPage, PortSettings, RecordKey};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpFlags,
    DhcpMessageType, DhcpOption, DhcpPacket, DhcpRepr, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr, IPV4_HEADER_LEN, IpProtocol, Ipv4Address, Ipv4Packet, Ipv4Repr,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use crate::frame::{ETHERNET_BYTES, Frame};
use crate::scratch::Output;

/// The length of a lease. Clients renew at half of it, so a new gateway or resolver reaches every guest within half an
/// hour.
const LEASE_SECONDS: u32 = 3600;
const MTU_OPTION: u8 = 26;
const ADDRESS_OPTION: u8 = 50;
const TYPE_OPTION: u8 = 53;
const SERVER_OPTION: u8 = 54;
const CLIENT_OPTION: u8 = 61;
const MAGIC: u32 = 0x6382_5363;
/// Replies are padded to this length, since older clients ignore shorter ones.
const MIN_MESSAGE_BYTES: usize = 300;
const NO_ADDRESS: Ipv4Address = Ipv4Address::UNSPECIFIED;

/// A client's DHCP message. It is not parsed with `DhcpRepr`, which would refuse some legal client identifiers.
struct Question<'a> {
    packet: &'a DhcpPacket<&'a [u8]>,
    message_type: DhcpMessageType,
}

impl<'a> Question<'a> {
    fn read(packet: &'a DhcpPacket<&'a [u8]>) -> Option<Self> {
        let kind = packet.options().find(|option| option.kind == TYPE_OPTION)?;
        let message_type = DhcpMessageType::from(*kind.data.first()?);
        (packet.magic_number() == MAGIC).then_some(Self { packet, message_type })
    }

    fn option(&self, kind: u8) -> Option<&'a [u8]> {
        self.packet.options().find(|option| option.kind == kind).map(|option| option.data)
    }

    fn address(&self, kind: u8) -> Option<Ipv4Address> {
        <[u8; 4]>::try_from(self.option(kind)?).ok().map(Into::into)
    }
}

pub fn is_for_server(port: &PortSettings, frame: &Frame) -> bool {
    if port.address == [0; 4] || frame.source != port.mac || frame.network != ETHERNET_BYTES {
        return false;
    }
    match frame.protocol {
        EthernetProtocol::Ipv4 => frame.udp_ports().is_some_and(|(_, to)| to == DHCP_SERVER_PORT),
        // A client renews its lease by unicast, so it has to resolve the server's address first.
        EthernetProtocol::Arp => {
            port.answers_arp != 0 && frame.array(ETHERNET_BYTES + 24) == Some(port.server)
        }
        _ => false,
    }
}

/// Answers a DHCP message, or an ARP request for the server's address. `frame.head` must hold the whole frame.
pub fn serve(
    page: &NetPage,
    number: u16,
    port: &PortSettings,
    frame: &Frame,
    forward: &mut Forward,
    output: &mut Output,
) -> Result<(), Discard> {
    use DhcpMessageType::*;
    let malformed = |_| Discard::Malformed;
    if frame.protocol == EthernetProtocol::Arp {
        return answer_arp(port, &frame.head[ETHERNET_BYTES..], output).map_err(malformed);
    }
    let message =
        frame.transport(IpProtocol::Udp).and_then(|at| frame.head.get(at + UDP_HEADER_LEN..));
    let packet = DhcpPacket::new_checked(message.unwrap_or_default()).map_err(malformed)?;
    let asked = Question::read(&packet).ok_or(Discard::Malformed)?;
    if packet.client_hardware_address().0 != port.mac {
        return Err(Discard::Forged);
    }
    let address = Ipv4Address::from(port.address);
    let server = Ipv4Address::from(port.server);
    let mut record_lease = |value| {
        forward.written = RecordKey { port: number, index: LEASE_RECORD as u16 };
        (forward.records, forward.value) = (1, value);
    };
    let answer = match asked.message_type {
        _ if asked.address(SERVER_OPTION).is_some_and(|chosen| chosen != server) => return Ok(()),
        Discover => Offer,
        Request if asked.address(ADDRESS_OPTION).unwrap_or(packet.client_ip()) == address => {
            let end = page.seconds.load(Relaxed).saturating_add(LEASE_SECONDS);
            record_lease(u64::from(end) << 32 | u64::from(address.to_bits()));
            Ack
        }
        Request => Nak,
        Inform => Ack,
        Release | Decline => {
            record_lease(0);
            return Ok(());
        }
        _ => return Err(Discard::Malformed),
    };
    reply(port, &asked, answer, output);
    Ok(())
}

fn reply(port: &PortSettings, asked: &Question, answer: DhcpMessageType, output: &mut Output) {
    let is_welcome = answer != DhcpMessageType::Nak;
    let is_lease = is_welcome && asked.message_type != DhcpMessageType::Inform;
    let given = |address: [u8; 4]| Some(address.into()).filter(|_| is_welcome && address != [0; 4]);
    let mtu = (port.mtu as u16).to_be_bytes();
    // RFC 6842 has the client's identifier sent back.
    let options = [
        (MTU_OPTION, is_welcome.then_some(&mtu[..])),
        (CLIENT_OPTION, asked.option(CLIENT_OPTION)),
    ];
    let options: Vec<_> = options
        .into_iter()
        .filter_map(|(kind, data)| Some(DhcpOption { kind, data: data? }))
        .collect();
    let broadcast = asked.packet.flags().contains(DhcpFlags::BROADCAST);
    let message = DhcpRepr {
        message_type: answer,
        secs: 0,
        client_ip: if is_welcome { asked.packet.client_ip() } else { NO_ADDRESS },
        your_ip: if is_lease { port.address.into() } else { NO_ADDRESS },
        server_ip: NO_ADDRESS,
        router: given(port.gateway),
        subnet_mask: given(port.netmask),
        requested_ip: None,
        server_identifier: Some(port.server.into()),
        parameter_request_list: None,
        dns_servers: given(port.resolvers[0])
            .map(|_| port.resolvers.into_iter().filter_map(given).collect()),
        max_size: None,
        lease_duration: is_lease.then_some(LEASE_SECONDS),
        renew_duration: None,
        rebind_duration: None,
        additional_options: &options,
        transaction_id: asked.packet.transaction_id(),
        client_hardware_address: EthernetAddress(port.mac),
        client_identifier: None,
        relay_agent_ip: NO_ADDRESS,
        broadcast,
    };
    let (to_mac, to_address) = match broadcast || !is_welcome {
        true => (EthernetAddress::BROADCAST, Ipv4Address::BROADCAST),
        false => (EthernetAddress(port.mac), port.address.into()),
    };
    let len = message.buffer_len().max(MIN_MESSAGE_BYTES);
    let ip = Ipv4Repr {
        src_addr: port.server.into(),
        dst_addr: to_address,
        next_header: IpProtocol::Udp,
        payload_len: UDP_HEADER_LEN + len,
        hop_limit: 64,
    };
    send(port, to_mac, EthernetProtocol::Ipv4, IPV4_HEADER_LEN + ip.payload_len, output, |bytes| {
        let mut packet = Ipv4Packet::new_unchecked(bytes);
        let checksums = ChecksumCapabilities::default();
        ip.emit(&mut packet, &checksums);
        UdpRepr { src_port: DHCP_SERVER_PORT, dst_port: DHCP_CLIENT_PORT }.emit(
            &mut UdpPacket::new_unchecked(packet.payload_mut()),
            &ip.src_addr.into(),
            &ip.dst_addr.into(),
            len,
            |bytes| message.emit(&mut DhcpPacket::new_unchecked(bytes)).expect("it was measured"),
            &checksums,
        );
    });
}

fn answer_arp(
    port: &PortSettings,
    packet: &[u8],
    output: &mut Output,
) -> smoltcp::wire::Result<()> {
    if let ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request, source_protocol_addr, ..
    } = ArpRepr::parse(&ArpPacket::new_checked(packet)?)?
    {
        let answer = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: EthernetAddress(port.server_mac),
            source_protocol_addr: port.server.into(),
            target_hardware_addr: EthernetAddress(port.mac),
            target_protocol_addr: source_protocol_addr,
        };
        send(
            port,
            EthernetAddress(port.mac),
            EthernetProtocol::Arp,
            answer.buffer_len(),
            output,
            |bytes| {
                answer.emit(&mut ArpPacket::new_unchecked(bytes));
            },
        );
    }
    Ok(())
}

fn send(
    port: &PortSettings,
    dst_addr: EthernetAddress,
    ethertype: EthernetProtocol,
    len: usize,
    output: &mut Output,
    fill: impl FnOnce(&mut [u8]),
) {
    output.push(ETHERNET_BYTES + len, |bytes| {
        bytes.fill(0);
        let mut frame = EthernetFrame::new_unchecked(bytes);
        EthernetRepr { src_addr: EthernetAddress(port.server_mac), dst_addr, ethertype }
            .emit(&mut frame);
        fill(frame.payload_mut());
    });
}
