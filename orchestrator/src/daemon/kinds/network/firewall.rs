//! The nftables rules of an uplink. Each network has a table of its own, which is replaced whole.
//!
//! Every value here is a number, or a name that has been checked. In nftables a drop is final, so no
//! other table can let a tenant through; one can still hold back more.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

use super::plan::server;

const LINK_LOCAL: &str = "ip daddr 169.254.0.0/16";
const LINK_LOCAL6: &str = "ip6 daddr fe80::/10";
const NEIGHBOURS: &str = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }";

pub struct Published {
    pub protocol: &'static str,
    pub on_host: SocketAddrV4,
    pub on_machine: SocketAddrV4,
}

/// Declaring a table first makes deleting it succeed whether or not it was there.
pub fn removal(table: &str) -> String {
    ["inet", "bridge"]
        .map(|family| format!("table {family} {table}\ndelete table {family} {table}\n"))
        .concat()
}

/// Keeps what `from_tenant` matches off the host, but for replies and what is `allowed`. It comes
/// before any table's DNAT, which would turn a service of the host's into a packet to forward.
fn host_guard(from_tenant: &str, first: &str, allowed: &str) -> String {
    format!(
        "chain to_host {{
            ct direction reply accept
            {allowed} accept
            counter drop
        }}
        chain arriving {{
            type filter hook prerouting priority -150
            {first}
            {from_tenant} fib daddr type local goto to_host
            {from_tenant} {LINK_LOCAL} counter drop
        }}
        chain input {{
            type filter hook input priority -150
            {from_tenant} goto to_host
        }}"
    )
}

pub fn nat(table: &str, tap: &str, cidr: Ipv4Net, published: &[Published]) -> String {
    let (from_tap, to_tap) = (format!("iifname \"{tap}\""), format!("oifname \"{tap}\""));
    let guard = host_guard(
        &from_tap,
        &format!("{from_tap} meta nfproto ipv6 drop\n{from_tap} ip saddr != {cidr} counter drop"),
        &format!("ip daddr {} icmp type echo-request", server(cidr)),
    );
    let mut forwards = String::new();
    for Published { protocol, on_host, on_machine } in published {
        let to = match *on_host.ip() {
            Ipv4Addr::UNSPECIFIED => "meta nfproto ipv4 fib daddr type local".into(),
            address => format!("ip daddr {address}"),
        };
        let _ =
            writeln!(forwards, "{to} {protocol} dport {} dnat ip to {on_machine}", on_host.port());
    }
    format!(
        "{}table inet {table} {{
            {guard}
            chain forward {{
                type filter hook forward priority 0
                {to_tap} ct state established,related accept
                {to_tap} ct status dnat accept
                {to_tap} counter drop
                {from_tap} ct state invalid counter drop
            }}
            chain published {{
                {forwards}
            }}
            chain from_outside {{
                type nat hook prerouting priority -100
                ip daddr != 127.0.0.0/8 jump published
            }}
            chain from_host {{
                type nat hook output priority -100
                jump published
            }}
            chain leaving {{
                type nat hook postrouting priority 100
                {from_tap} masquerade
                {to_tap} ip saddr 127.0.0.0/8 masquerade
            }}
        }}\n",
        removal(table)
    )
}

/// Above a bridge the host no longer sees the port, so it knows a tenant by the network's MAC
/// addresses, and no other source is let up to it.
pub fn bridged(table: &str, tap: &str, [lowest, highest]: &[String; 2]) -> String {
    let from_tap = format!("iifname \"{tap}\"");
    let guard = host_guard(&format!("ether saddr {lowest}-{highest}"), "", NEIGHBOURS);
    format!(
        "{}table inet {table} {{
            {guard}
        }}
        table bridge {table} {{
            chain arriving {{
                type filter hook prerouting priority -300
                {from_tap} ether type {{ 0x8100, 0x88a8 }} counter drop
                {from_tap} {LINK_LOCAL} counter drop
                {from_tap} {NEIGHBOURS} accept
                {from_tap} {LINK_LOCAL6} counter drop
            }}
            chain input {{
                type filter hook input priority -200
                {from_tap} ether saddr != {lowest}-{highest} counter drop
            }}
        }}\n",
        removal(table)
    )
}
