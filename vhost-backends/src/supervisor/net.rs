//! The supervisor's part of a switch: its tap devices and the counters of its ports.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use bulkhead_abi::net::{Discard, LEARNED_RECORDS, LEASE_RECORD};
use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlotReader;
use bulkhead_host::{clock, tap};
use nix::sched::{CloneFlags, setns};
use strum::VariantArray;
use zerocopy::transmute;

use super::error::BackendError;
use super::thread::on_own_thread;
use crate::services::net::{SharedSwitch, SwitchPortHandles, SwitchPortState};
use crate::shared::config::PortPolicy;
use crate::shared::control::PortStatus;
use crate::shared::port_table::{PortEntry, SocketHandles};
use crate::shared::state::{PortState, Word};

/// A switch's shared state, as the supervisor reads it.
pub struct SupervisedSwitch(SharedSwitch);

impl SupervisedSwitch {
    pub fn open(state: Fd) -> io::Result<Self> {
        SharedSwitch::open(state).map(Self)
    }

    /// The port's counters, once a tender has taken the port up.
    pub fn port(&self, entry: &PortEntry) -> Option<&SwitchPortState> {
        let state = &self.0.ports[usize::from(entry.number)];
        (state.id.get() == entry.id).then_some(state)
    }
}

/// Encodes a port's policy for the port table.
pub fn port_settings(policy: &PortPolicy, mtu: u32) -> [u64; 8] {
    transmute!(policy.settings(mtu))
}

/// The descriptors of a switch's port that is a vhost-user socket.
pub fn socket_port(socket: SocketHandles) -> Result<FdSlotReader, BackendError> {
    Ok(FdSlotReader::new(&SwitchPortHandles::for_socket(socket)?)?)
}

/// Opens a tap device, in the network namespace of that file if one is given.
pub fn tap_port(name: &str, namespace: Option<&Path>) -> Result<FdSlotReader, BackendError> {
    let device = on_own_thread(|| {
        if let Some(namespace) = namespace {
            setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
        }
        tap::open(name)
    });
    let device = device.map_err(|error| BackendError::Tap(name.into(), explain(error)))?;
    Ok(FdSlotReader::new(&SwitchPortHandles::for_tap(device)?)?)
}

fn explain(error: io::Error) -> io::Error {
    io::Error::other(match error.raw_os_error() {
        Some(libc::EPERM) => {
            "only root can make one; `ip tuntap add mode tap user` makes one for you"
        }
        Some(libc::EBUSY) => "it is in use",
        Some(libc::EINVAL) => "a device that is not a single-queue tap has that name",
        _ => return error,
    })
}

/// A port's status, with its counters. `switch` is `None` for another service's port, whose switch counters are
/// then zero.
pub fn port_status(port: &PortState, switch: Option<&SwitchPortState>) -> PortStatus {
    let count = |word: fn(&SwitchPortState) -> &Word| switch.map_or(0, |switch| word(switch).get());
    let discarded = |&reason: &Discard| {
        let by_component = switch.map_or(0, |switch| switch.discarded(reason).get());
        let by_tender = if reason == Discard::Malformed { port.malformed.get() } else { 0 };
        (<&str>::from(reason).into(), by_component.saturating_add(by_tender))
    };
    let dropped = [
        ("noRoom", count(|port| &port.no_room)),
        ("unfit", count(|port| &port.unfit)),
        ("down", count(|port| &port.down)),
    ];
    let lease = count(|port| &port.journal[LEASE_RECORD]);
    let learned = switch.iter().flat_map(|switch| &switch.journal[..LEARNED_RECORDS]);
    PortStatus {
        connected: port.connected.is_set(),
        connections: port.accepted.get(),
        learned_addresses: learned.filter(|record| record.is_set()).count(),
        lease: (lease >> 32 > clock::now().as_secs()).then(|| Ipv4Addr::from_bits(lease as u32)),
        frames_sent: count(|port| &port.sent.frames),
        bytes_sent: count(|port| &port.sent.bytes),
        frames_received: count(|port| &port.received.frames),
        bytes_received: count(|port| &port.received.bytes),
        discarded: Discard::VARIANTS.iter().map(discarded).collect(),
        dropped: dropped.map(|(reason, count)| (reason.into(), count)).into(),
        ..PortStatus::default()
    }
}
