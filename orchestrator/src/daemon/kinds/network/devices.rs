//! The devices that make an uplink fail closed.
//!
//! The tap is a port of the *sink*, a bridge that stays down, so the kernel drops all that guests send. The sink's
//! other port is the *far* device, one end of a veth pair. Only the network's own nftables rules carry frames between
//! the tap and the far device, so removing those rules cuts the uplink. The other end of the veth pair is the gateway,
//! or a port of the operator's bridge. Under an [overlay](super::overlay) that end is unused.

use std::io;

use bulkhead_host::program::run;
use serde::{Deserialize, Serialize};

/// The `group_fwd_mask` of the sink's ports. Without it, a bridge passes link-local multicast frames up to the host
/// even while it is down. The one bit that cannot be set is for pause frames, which the bridge drops.
const FORWARD_ALL_GROUPS: u16 = 0xfffd;

/// The names of the bridge and the veth pair that go with an uplink's tap.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct UplinkDevices {
    /// The bridge that stays down.
    pub sink: String,
    pub far: String,
    /// The other end of `far`, on which the host sees the guests.
    pub host_end: String,
}

impl UplinkDevices {
    pub fn of(tap: &str) -> Self {
        Self { sink: format!("{tap}s"), far: format!("{tap}v"), host_end: format!("{tap}h") }
    }

    pub fn names(&self) -> [&String; 3] {
        [&self.sink, &self.far, &self.host_end]
    }

    /// Creates the devices, which start out down. They must exist before the rules that name them
    /// are loaded.
    pub fn make(&self, tap: &str) -> io::Result<()> {
        let Self { sink, far, host_end } = self;
        let mut commands = String::new();
        if !exists(sink) {
            commands += &format!("link add {sink} type bridge\n");
        }
        if !exists(far) {
            commands += &format!("link add {far} type veth peer name {host_end}\n");
        }
        commands += &format!("link set dev {sink} down\n");
        for port in [tap, far] {
            commands += &format!(
                "link set dev {port} master {sink}
                link set dev {port} type bridge_slave group_fwd_mask {FORWARD_ALL_GROUPS}
                address flush dev {port}\n"
            );
        }
        run("ip", &["-batch", "-"], &commands).map(drop)
    }

    /// Removes the veth pair and then the sink. A port that outlived the sink would pass its frames to the host.
    pub fn remove(&self) -> io::Result<()> {
        remove(&self.host_end).and_then(|()| remove(&self.sink))
    }
}

pub fn exists(device: &str) -> bool {
    run("ip", &["link", "show", "dev", device], "").is_ok()
}

pub fn remove(device: &str) -> io::Result<()> {
    match run("ip", &["link", "delete", "dev", device], "") {
        Err(error) if exists(device) => Err(error),
        _ => Ok(()),
    }
}
