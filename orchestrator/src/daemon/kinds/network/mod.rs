//! A network is a `net` backend, with a port for each interface of its machines.

mod admission;
mod devices;
mod firewall;
pub mod nat_checks;
mod overlay;
mod plan;
pub mod uplink;

use std::io;
use std::sync::Arc;

use bulkhead_abi::net::SERVICE;
use bulkhead_backend_main::defaults;
use bulkhead_backends::config::{
    Attachment, BackendConfig, PortConfig, PortPolicy, ServiceConfig, SocketConfig,
};
use bulkhead_backends::control::Status;
use bulkhead_proto::{
    ConditionType, Invalid, Key, MachineSpec, Member, NetworkSpec, NetworkStatus, Object, Phase,
    quantity,
};
use bulkhead_vmms::machine::{Interface, Runner, Vmm, switch_tap};

pub use self::admission::check_interfaces;
use self::plan::AddressPlan;
use self::uplink::Uplink;
use super::backend::admission::{check_isolation, check_scheduling};
use super::backend::handle::BackendHandle;
use super::backend::legacy;
use super::backend::reconciler::{self, BackendOwner, Conditions, NextPass};
use super::backend::settings::{CommonSettings, ConfigError};
use super::controller::{Admission, Controller};
use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::timers::HEARTBEAT;

/// The controller of networks.
pub struct Networks;

impl Controller for Networks {
    fn reconcile(&self, pass: &mut Pass) -> Next {
        reconciler::reconcile(&mut NetworkPass::of(pass))
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        reconciler::finalize(&mut NetworkPass::of(pass))
    }

    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        admission::check(admission)?;
        let spec: NetworkSpec = admission.new.spec();
        check_scheduling(spec.scheduling.as_ref())?;
        check_isolation(admission.daemon, &spec.isolation)
    }
}

/// The addresses and the port that the network has assigned to one of a machine's interfaces.
pub fn member(
    daemon: &Daemon,
    network: &Key,
    machine: &str,
    index: usize,
) -> Option<(Member, Interface)> {
    let object = daemon.store.get(network)?;
    let members = object.status::<NetworkStatus>().members;
    let member = members
        .into_iter()
        .find(|member| member.machine == machine && member.interface as usize == index)?;
    let interface = Interface {
        mac: member.mac.clone(),
        mtu: object.spec::<NetworkSpec>().mtu(),
        socket: format!("{}/{}", daemon.layout.run_dir(network).id, socket_name(&member)),
        no_guest_offloads: false,
    };
    Some((member, interface))
}

fn socket_name(member: &Member) -> String {
    format!("port-{}", member.number)
}

fn port_name(member: &Member) -> String {
    format!("{}/{}", member.machine, member.interface)
}

/// One pass over a network.
struct NetworkPass<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: NetworkSpec,
    plan: AddressPlan,
    /// The interfaces on the network, each with its machine.
    members: Vec<(Member, Arc<Object>)>,
    settings: CommonSettings,
    backend: BackendHandle,
    /// Set when the ports are chosen.
    uplink: Option<Uplink>,
    /// The state of the uplink, once this pass has checked it.
    uplinked: Option<Result<(), Unmet>>,
}

impl<'a, 'b> NetworkPass<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let spec: NetworkSpec = pass.object.spec();
        let plan = AddressPlan::new(pass.daemon, &pass.object);
        let machines: Vec<_> = pass.daemon.store.read(|state| {
            state.dependents(&pass.key).filter_map(|machine| state.get(machine).cloned()).collect()
        });
        let before = pass.object.status::<NetworkStatus>().members;
        Self {
            members: plan.assign(&pass.key.name, &machines, &before),
            settings: CommonSettings::new(
                &pass.key,
                SERVICE,
                &spec.isolation,
                &spec.recovery,
                &spec.scheduling,
            ),
            backend: BackendHandle::of(pass.daemon, &pass.key),
            uplink: None,
            uplinked: None,
            plan,
            spec,
            pass,
        }
    }

    fn member_ports(&self) -> impl Iterator<Item = PortConfig> {
        let resolvers = self.plan.resolvers(&self.spec);
        self.members.iter().filter_map(move |(member, machine)| {
            let policy = PortPolicy {
                mac: Some(self.plan.mac(member.number)),
                guarded: self.spec.source_protection(),
                lease: self.plan.lease(member.number, &resolvers),
                bytes_per_second: quantity::bytes(&self.spec.rate_limit),
                mtu: Some(self.spec.mtu()),
            };
            Some(PortConfig {
                name: port_name(member),
                attachment: self.attachment(member, machine)?,
                policy,
            })
        })
    }

    /// The socket or the tap of a member's port. A tap is in its VMM's network namespace, so for a VMM that uses taps
    /// this is None unless the VMM runs.
    fn attachment(&self, member: &Member, machine: &Object) -> Option<Attachment> {
        let daemon = self.pass.daemon;
        if !uses_taps(machine) {
            let uid = daemon.port_owner(machine);
            let socket = SocketConfig::private(self.backend.run_dir.path(&socket_name(member)));
            return Some(Attachment::Socket(SocketConfig { uid, ..socket }));
        }
        let dir = daemon.layout.run_dir(&machine.key()).dir;
        let index = member.interface as usize;
        // The running VMM may have been started from an earlier spec, so check that it has this interface.
        let launch = bulkhead_vmms::machine::Launch::read(&dir)
            .ok()
            .filter(|launch| launch.vmm.uses_taps())?;
        launch.interfaces.get(index).filter(|interface| interface.mac == member.mac)?;
        Some(Attachment::Tap {
            name: switch_tap(index),
            namespace: Some(Runner::find(&dir)?.network_namespace()?),
        })
    }
}

impl<'d> BackendOwner<'d> for NetworkPass<'_, 'd> {
    type Status = NetworkStatus;

    /// Networks are polled, since the backend does not report changes to taps and firewall rules.
    const IS_WATCHED: bool = false;

    fn pass(&mut self) -> &mut Pass<'d> {
        self.pass
    }

    fn settings(&self) -> &CommonSettings {
        &self.settings
    }

    /// A network has no such settings. The rest of its spec goes into the ports' policies, which can change while the
    /// backend runs.
    fn fixed_settings(&self) -> Vec<u8> {
        Vec::new()
    }

    fn legacy_fingerprint(&self) -> serde_json::Value {
        legacy::network(self.pass, &self.settings)
    }

    fn config(&self) -> Result<BackendConfig, ConfigError> {
        self.settings.config(self.pass, ServiceConfig::Net { mtu: defaults::MTU }, None)
    }

    fn ports(&mut self) -> Option<Vec<PortConfig>> {
        let members = self.members.iter().map(|(member, _)| member);
        self.uplink = Uplink::of(&self.spec, &self.plan, members);
        Some(self.member_ports().chain(self.uplink.as_ref().map(Uplink::port)).collect())
    }

    fn can_restart(&self, status: &Status) -> bool {
        !status.ports.iter().any(|port| port.connected && !uplink::is_port(port))
    }

    /// Never fails. A broken uplink shows in the condition `Uplinked` and in the phase, and `Ready` stays true.
    fn maintain(
        &mut self,
        status: &Status,
        refusal: Option<&str>,
    ) -> io::Result<Result<(), Unmet>> {
        self.uplinked =
            uplink::reconcile(self.uplink.as_ref(), self.pass, &self.backend, status, refusal);
        Ok(Ok(()))
    }

    fn phase(&self, ready: &Result<(), Unmet>) -> Phase {
        let is_well = ready.is_ok() && self.uplinked.as_ref().is_none_or(Result::is_ok);
        if is_well { Phase::Ready } else { Phase::Degraded }
    }

    fn status(&mut self, backend: Option<&Status>, conditions: &mut Conditions) -> NetworkStatus {
        let ports = backend.map_or(&[][..], |backend| &backend.ports);
        let member = |(member, machine): &(Member, Arc<Object>)| {
            let port = ports.iter().find(|port| port.name == port_name(member));
            let has_socket = port.is_some_and(|port| port.socket.is_some());
            Member {
                ready: has_socket || (backend.is_some() && uses_taps(machine)),
                attached: port.is_some_and(|port| port.connected),
                ..member.clone()
            }
        };
        // The error names the host's devices, so it moves to a field that tenants cannot see.
        let mut uplink_error = String::new();
        let mut uplinked = self.uplinked.take();
        if let Some(Err((uplink::FAILED, message))) = &mut uplinked {
            let public = "it could not be set up; the operator can see why in status.uplinkError";
            uplink_error = std::mem::replace(message, public.into());
        }
        conditions.others.extend(uplinked.map(|state| (ConditionType::Uplinked, state)));
        let has_resolvers = plan::is_nat(&self.spec).then(|| {
            let has_any = !self.plan.resolvers(&self.spec).is_empty();
            has_any.then_some(()).ok_or(("NoResolver", nat_checks::NO_RESOLVER.into()))
        });
        conditions.others.extend(has_resolvers.map(|state| (ConditionType::HasResolvers, state)));
        NetworkStatus {
            uplink_error,
            mac_prefix: plan::mac_text(self.plan.mac_prefix),
            members: self.members.iter().map(member).collect(),
            ports: ports.len() as u32,
            uplink: self.spec.uplink.as_ref().map(|uplink| uplink.mode.clone()).unwrap_or_default(),
            gateway: self.plan.gateway.map(|gateway| gateway.to_string()).unwrap_or_default(),
            ..Default::default()
        }
    }

    fn next_pass(&self, _: &Status) -> NextPass {
        NextPass::After(HEARTBEAT)
    }

    fn clean_up_host(&mut self) -> io::Result<()> {
        uplink::withdraw_rules(&self.backend.run_dir)
    }
}

fn uses_taps(machine: &Object) -> bool {
    machine.spec::<MachineSpec>().vmm.parse().is_ok_and(Vmm::uses_taps)
}
