//! The VXLAN device of an uplink that joins one network on several hosts.

use std::io;
use std::net::Ipv4Addr;

use bulkhead_host::program::run;
use serde::{Deserialize, Serialize};

use super::admission::host_addresses;
use super::firewall::{self, VXLAN_PORT};

/// In a forwarding table, it lists the hosts that get what is for no known address.
const ANYONE: &str = "00:00:00:00:00:00";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    pub device: String,
    vni: u32,
    own: Ipv4Addr,
    peers: Vec<Ipv4Addr>,
}

impl Overlay {
    pub fn new(device: String, uplink: &bulkhead_proto::Uplink) -> Self {
        let addresses = Vec::from_iter(host_addresses());
        let hosts = uplink.hosts.iter().filter_map(|host| host.parse().ok());
        let (own, peers): (Vec<_>, _) = hosts.partition(|host| addresses.contains(host));
        let own = own.first().copied().unwrap_or(Ipv4Addr::UNSPECIFIED);
        Self { device, vni: uplink.vni, own, peers }
    }

    pub fn rules(&self, table: &str, tap: &str) -> String {
        firewall::overlaid(table, [tap, &self.device], self.vni, &self.peers)
    }

    pub fn has_device_of(&self, other: &Self) -> bool {
        (self.vni, self.own) == (other.vni, other.own)
    }

    fn exists(&self) -> bool {
        run("ip", &["link", "show", "dev", &self.device], "").is_ok()
    }

    /// It is down. The rules name it, so it comes first.
    pub fn make_device(&self) -> io::Result<()> {
        let Self { device, vni, own, .. } = self;
        let command =
            format!("link add {device} type vxlan id {vni} local {own} dstport {VXLAN_PORT}\n");
        if self.exists() { Ok(()) } else { run("ip", &["-batch", "-"], &command).map(drop) }
    }

    /// What the device has learned stays, so traffic goes on meanwhile.
    pub fn list_peers(&self) -> io::Result<()> {
        let device = &self.device;
        let _ = run("bridge", &["fdb", "del", ANYONE, "dev", device], "");
        let add = |peer| format!("fdb append {ANYONE} dev {device} dst {peer}\n");
        run("bridge", &["-batch", "-"], &String::from_iter(self.peers.iter().map(add))).map(drop)
    }

    pub fn remove(&self, table: &str) -> io::Result<()> {
        if self.exists() {
            run("ip", &["link", "delete", "dev", &self.device], "")?;
        }
        run("nft", &["-f", "-"], &firewall::removal_from("netdev", table)).map(drop)
    }
}
