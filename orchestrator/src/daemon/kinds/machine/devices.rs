//! Whether a running machine's disks, interfaces and mounts work.
//!
//! A device fails with its volume, network or share. It can also stay dead after that object has
//! recovered from a total loss, since not every VMM connects again and no mount survives.

use std::path::Path;
use std::time::Duration;

use bulkhead_proto::{
    CommonStatus, ConditionType, Key, Kind, MachineSpec, NetworkStatus, Object, ShareSpec,
    ShareStatus, VolumeStatus,
};
use bulkhead_vmms::machine::{Launch, Runner, Vmm};

use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;

/// How long after its start a VMM is sure to have connected to its ports, however busy the host is.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const RESTART: &str = "restart the machine";

/// Checks the devices of one running machine.
pub struct MachineDevices<'a> {
    pub daemon: &'a Daemon,
    pub machine: &'a Key,
    pub spec: &'a MachineSpec,
    pub launch: &'a Launch,
    pub runner: &'a Runner,
}

impl MachineDevices<'_> {
    /// Fails with the reason of the first device that does not work, and the messages of all.
    pub fn check(&self) -> Result<(), Unmet> {
        let Self { spec, launch, .. } = self;
        let disks =
            spec.volumes.iter().zip(&launch.disks).map(|(name, socket)| self.disk(name, socket));
        let interfaces = (0..).zip(spec.interfaces.iter().zip(&launch.interfaces)).map(
            |(index, (interface, given))| self.interface(&interface.network, index, &given.socket),
        );
        let mounts = (spec.mounts.iter().zip(&launch.mounts))
            .map(|(mount, given)| self.mount(&mount.share, &given.socket));
        join(disks.chain(interfaces).chain(mounts))
    }

    /// The condition `Uplinked`, for a machine on a network that has an uplink.
    pub fn check_uplinks(&self) -> Option<Result<(), Unmet>> {
        let uplink = |network: &str| {
            let network = self.daemon.store.get(&self.key(Kind::Network, network))?;
            let conditions = network.status::<CommonStatus>().conditions;
            let uplinked =
                conditions.iter().find(|condition| condition.is(ConditionType::Uplinked))?;
            // A port forward to a missing machine does not affect the other machines.
            Some(if uplinked.holds() || uplinked.reason == "NoMachine" {
                Ok(())
            } else {
                Err(("UplinkDown", format!("{}: {}", network.key(), uplinked.message)))
            })
        };
        let networks = self.spec.interfaces.iter().map(|interface| interface.network.as_str());
        let uplinks: Vec<_> = networks.filter_map(uplink).collect();
        (!uplinks.is_empty()).then(|| join(uplinks.into_iter()))
    }

    fn disk(&self, name: &str, socket: &str) -> Result<(), Unmet> {
        let volume = self.ready(Kind::Volume, name, "VolumeNotReady")?;
        if volume.status::<VolumeStatus>().attached || !self.has_had_to_reconnect(socket) {
            return Ok(());
        }
        Err(("DiskLost", self.disconnection(&volume)))
    }

    fn interface(&self, name: &str, index: u32, socket: &str) -> Result<(), Unmet> {
        let network = self.ready(Kind::Network, name, "NetworkNotReady")?;
        let is_attached = network.status::<NetworkStatus>().members.iter().any(|member| {
            member.machine == self.machine.name && member.interface == index && member.attached
        });
        if is_attached || !self.has_had_to_reconnect(socket) {
            return Ok(());
        }
        let message = if self.launch.vmm.uses_taps() {
            format!("{} has no port for the machine's tap", network.key())
        } else {
            self.disconnection(&network)
        };
        Err(("InterfaceLost", message))
    }

    fn mount(&self, name: &str, socket: &str) -> Result<(), Unmet> {
        let share = self.ready(Kind::Share, name, "ShareNotReady")?;
        let volume = share.spec::<ShareSpec>().volume;
        if !volume.is_empty() {
            self.ready(Kind::Volume, &volume, "VolumeNotReady")?;
        }
        let members = share.status::<ShareStatus>().members;
        let is_attached =
            members.iter().any(|member| member.machine == self.machine.name && member.attached);
        let is_lost = match self.launch.vmm {
            // Cloud Hypervisor connects again, but the guest's file handles died with the previous
            // backend.
            Vmm::CloudHypervisor => self.is_newer_than_vmm(socket),
            Vmm::Qemu | Vmm::Firecracker => !is_attached && self.has_had_to_reconnect(socket),
        };
        if is_lost {
            let share = share.key();
            return Err((
                "MountLost",
                format!("the mount of {share} has lost its backend; {RESTART}"),
            ));
        }
        Ok(())
    }

    fn key(&self, kind: Kind, name: &str) -> Key {
        Key::new(kind, &self.machine.namespace, name)
    }

    /// Returns the object if its last status was Ready, even if its spec has changed since, as when
    /// a volume is told to grow.
    fn ready(
        &self,
        kind: Kind,
        name: &str,
        reason: &'static str,
    ) -> Result<std::sync::Arc<Object>, Unmet> {
        let key = self.key(kind, name);
        let object =
            self.daemon.store.get(&key).ok_or((reason, format!("{key} is not declared")))?;
        let conditions = object.status::<CommonStatus>().conditions;
        match conditions.iter().find(|condition| condition.is(ConditionType::Ready)) {
            Some(ready) if ready.holds() => Ok(object),
            Some(ready) => Err((reason, format!("{key} is not ready: {}", ready.message))),
            None => Err((reason, format!("{key} is not ready"))),
        }
    }

    /// Whether the socket was made after the VMM started. If so, the VMM's first connection was to
    /// an earlier backend.
    fn is_newer_than_vmm(&self, socket: &str) -> bool {
        let machine = self.daemon.layout.run_dir(self.machine).dir;
        let made =
            machine.with_file_name(Path::new(socket)).metadata().and_then(|it| it.modified());
        made.is_ok_and(|made| made > self.runner.started)
    }

    /// Whether a port without a connection has lost its VMM. False if the VMM is new, and may not have connected yet.
    fn has_had_to_reconnect(&self, socket: &str) -> bool {
        // No timeout applies to Cloud Hypervisor, which disconnects for a moment whenever its guest reboots.
        let is_overdue = self.launch.vmm != Vmm::CloudHypervisor
            && !self.runner.started.elapsed().is_ok_and(|age| age < CONNECT_TIMEOUT);
        is_overdue || self.is_newer_than_vmm(socket)
    }

    fn disconnection(&self, from: &Object) -> String {
        let outlook = match self.launch.vmm {
            Vmm::Qemu => "has not connected again yet".into(),
            Vmm::CloudHypervisor => format!("tries to connect for a minute; after that, {RESTART}"),
            Vmm::Firecracker => format!("never connects again; {RESTART}"),
        };
        format!("the VMM has lost the backend of {}, and {outlook}", from.key())
    }
}

fn join(checks: impl Iterator<Item = Result<(), Unmet>>) -> Result<(), Unmet> {
    let failures = checks.filter_map(Result::err);
    let joined = failures.reduce(|(reason, first), (_, next)| (reason, format!("{first}; {next}")));
    joined.map_or(Ok(()), Err)
}
