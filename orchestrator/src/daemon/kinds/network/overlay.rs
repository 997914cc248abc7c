//! The VXLAN device of an uplink that joins one network on several hosts.

use std::io;
use std::net::Ipv4Addr;

use bulkhead_host::program::run;
use serde::{Deserialize, Serialize};

use super::devices;
use super::firewall::{self, VXLAN_PORT};
use super::plan::host_addresses;

/// In a forwarding table, this address lists the hosts that get frames for unknown destinations.
const ANYONE: &str = "00:00:00:00:00:00";

/// A VXLAN device, with this host's address and those of its peers.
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

    pub fn rules(&self, table: &str, tap: &str, far: &str) -> String {
        firewall::overlaid(table, [tap, far, &self.device], self.vni, &self.peers)
    }

    pub fn has_device_of(&self, other: &Self) -> bool {
        (self.vni, self.own) == (other.vni, other.own)
    }

    /// Creates the device, which starts out down. It must exist before the rules that name it are
    /// loaded.
    pub fn make_device(&self) -> io::Result<()> {
        let Self { device, vni, own, .. } = self;
        let command =
            format!("link add {device} type vxlan id {vni} local {own} dstport {VXLAN_PORT}\n");
        if devices::exists(device) {
            Ok(())
        } else {
            run("ip", &["-batch", "-"], &command).map(drop)
        }
    }

    /// Redirects all that the device receives to `far`, where only the rules let it out. The device
    /// cannot be a port of the sink itself, since a bridge's port refuses to fragment a long frame.
    pub fn redirect_to(&self, far: &str) -> io::Result<()> {
        let device = &self.device;
        let commands = format!(
            "qdisc replace dev {device} ingress
            filter replace dev {device} ingress prio 1 handle 800::800 protocol all \
                u32 match u32 0 0 action mirred ingress redirect dev {far}\n"
        );
        run("tc", &["-batch", "-"], &commands).map(drop)
    }

    pub fn show_redirection(&self) -> io::Result<String> {
        run("tc", &["filter", "show", "dev", &self.device, "ingress"], "")
    }

    /// Replaces the list of peers. Learned addresses stay, so traffic goes on meanwhile.
    pub fn list_peers(&self) -> io::Result<()> {
        let device = &self.device;
        let _ = run("bridge", &["fdb", "del", ANYONE, "dev", device], "");
        let add = |peer| format!("fdb append {ANYONE} dev {device} dst {peer}\n");
        run("bridge", &["-batch", "-"], &String::from_iter(self.peers.iter().map(add))).map(drop)
    }

    pub fn remove(&self) -> io::Result<()> {
        devices::remove(&self.device)
    }
}
