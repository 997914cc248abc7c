//! A network is a `bulkhead backend net`, with a port for each interface of its machines.

mod admission;
mod devices;
mod firewall;
mod overlay;
mod plan;
pub mod uplink;

use std::sync::Arc;

use bulkhead_abi::net::SERVICE;
use bulkhead_backends::config::{Attachment, PortConfig, PortPolicy, SocketConfig};
use bulkhead_backends::control::Status;
use bulkhead_proto::{
    ConditionType, Invalid, Key, MachineSpec, Member, NetworkSpec, NetworkStatus, Object, Phase,
    quantity,
};
use bulkhead_vmms::machine::{Interface, Runner, Vmm, switch_tap};

pub use self::admission::check_interfaces;
use self::plan::AddressPlan;
use self::uplink::Uplink;
use super::backend::{self, BackendHandle, HEARTBEAT, NO_ANSWER, SOON};
use super::{Admission, Controller, QuotaUsage, component, machine};
use crate::daemon::Daemon;
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};

pub struct Networks;

impl Controller for Networks {
    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        admission::check(admission)?;
        let spec: NetworkSpec = admission.new.spec();
        backend::check_scheduling(spec.scheduling.as_ref())?;
        backend::check_isolation(admission.daemon, &spec.isolation)
    }

    fn usage(&self, _: &Object) -> QuotaUsage {
        QuotaUsage { networks: 1, ..QuotaUsage::default() }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut network = NetworkPass::of(pass);
        if network.backend.is_running() { network.watch() } else { network.start() }
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let network = NetworkPass::of(pass);
        if network.backend.is_running() {
            return network.backend.stop(network.pass);
        }
        uplink::withdraw_rules(&network.backend.run_dir)?;
        network.backend.run_dir.remove()?;
        Ok(None)
    }
}

/// What the network has given one of a machine's interfaces.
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
    };
    Some((member, interface))
}

fn socket_name(member: &Member) -> String {
    format!("port-{}", member.number)
}

fn port_name(member: &Member) -> String {
    format!("{}/{}", member.machine, member.interface)
}

struct NetworkPass<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: NetworkSpec,
    plan: AddressPlan,
    /// Each with its machine.
    members: Vec<(Member, Arc<Object>)>,
    backend: BackendHandle,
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
            backend: BackendHandle::of(
                pass,
                SERVICE,
                &spec.isolation,
                spec.recovery.clone(),
                spec.scheduling.clone(),
            ),
            plan,
            spec,
            pass,
        }
    }

    /// All else is in the ports' policies, which change while it runs.
    fn arguments(&self) -> Vec<String> {
        [vec!["backend".into(), "net".into()], self.backend.flags()].concat()
    }

    fn fingerprint(&self) -> Vec<u8> {
        serde_json::json!(self.arguments()).to_string().into()
    }

    fn start(&mut self) -> Next {
        if let Some((wait, failure)) = self.backend.backoff(self.pass)? {
            self.report(Phase::Failed, Err(failure), None, None)?;
            return Ok(Some(wait));
        }
        let (arguments, fingerprint) = (self.arguments(), self.fingerprint());
        if let Some(starting) = self.backend.start(self.pass, &arguments, &fingerprint)? {
            self.report(Phase::Pending, Err(starting), None, None)?;
        }
        Ok(Some(SOON))
    }

    fn watch(&mut self) -> Next {
        if self.pass.timers.is_stopping() {
            return self.backend.stop(self.pass);
        }
        let members = self.members.iter().map(|(member, _)| member);
        let uplink = Uplink::of(&self.spec, &self.plan, members);
        let ports = self.ports().chain(uplink.iter().map(Uplink::port)).collect();
        let Some((status, refusal)) = self.backend.set_ports(ports) else {
            if let Some(wait) = self.backend.grace(self.pass) {
                return Ok(Some(wait));
            }
            self.report(Phase::Degraded, Err(("NoAnswer", NO_ANSWER.into())), None, None)?;
            return Ok(Some(HEARTBEAT));
        };
        self.pass.timers.seen_running();
        let is_attached = status.ports.iter().any(|port| port.connected && !uplink::is_port(port));
        if !is_attached && !self.backend.was_started_with(&self.fingerprint()) {
            return self.backend.stop(self.pass);
        }
        self.backend.run_dir.trim_log()?;
        let uplinked = uplink::reconcile(
            uplink.as_ref(),
            self.pass,
            &self.backend,
            &status,
            refusal.as_deref(),
        );
        let ready = component::readiness(&status)
            .and(refusal.map_or(Ok(()), |reason| Err(("PortFailed", reason))));
        let is_well = ready.is_ok() && uplinked.as_ref().is_none_or(Result::is_ok);
        self.report(
            if is_well { Phase::Ready } else { Phase::Degraded },
            ready,
            Some(&status),
            uplinked,
        )?;
        Ok(Some(HEARTBEAT))
    }

    fn ports(&self) -> impl Iterator<Item = PortConfig> {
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

    /// A tap is in its VMM's network namespace, so it is there only while the VMM runs.
    fn attachment(&self, member: &Member, machine: &Object) -> Option<Attachment> {
        let daemon = self.pass.daemon;
        if !uses_taps(machine) {
            let uid = daemon.host.is_root.then(|| machine::account(daemon, machine).uid);
            let socket = SocketConfig::private(self.backend.run_dir.path(&socket_name(member)));
            return Some(Attachment::Socket(SocketConfig { uid, ..socket }));
        }
        let (dir, index) = (daemon.layout.run_dir(&machine.key()).dir, member.interface as usize);
        // The VMM may still be that of an earlier spec.
        let launch = bulkhead_vmms::machine::Launch::read(&dir)
            .ok()
            .filter(|launch| launch.vmm.uses_taps())?;
        launch.interfaces.get(index).filter(|interface| interface.mac == member.mac)?;
        Some(Attachment::Tap {
            name: switch_tap(index),
            namespace: Some(Runner::find(&dir)?.network_namespace()?),
        })
    }

    fn report(
        &mut self,
        phase: Phase,
        ready: Result<(), Unmet>,
        backend: Option<&Status>,
        uplinked: Option<Result<(), Unmet>>,
    ) -> Result<(), ReconcileError> {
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
        // It names things of the host's, which a tenant may not see.
        let mut uplink_error = String::new();
        let uplinked = uplinked.map(|uplinked| {
            uplinked.map_err(|(reason, message)| match reason {
                uplink::FAILED => {
                    uplink_error = message;
                    (
                        reason,
                        "it could not be set up; the operator can see why in status.uplinkError"
                            .into(),
                    )
                }
                _ => (reason, message),
            })
        });
        let status = NetworkStatus {
            uplink_error,
            mac_prefix: plan::mac_text(self.plan.mac_prefix),
            members: self.members.iter().map(member).collect(),
            ports: ports.len() as u32,
            uplink: self.spec.uplink.as_ref().map(|uplink| uplink.mode.clone()).unwrap_or_default(),
            gateway: self.plan.gateway.map(|gateway| gateway.to_string()).unwrap_or_default(),
            ..Default::default()
        };
        let mut conditions =
            self.backend.report(self.pass, phase, ready, backend, &self.fingerprint()).to_vec();
        conditions.extend(uplinked.map(|uplinked| (ConditionType::Uplinked, uplinked)));
        self.pass.report(&self.pass.common(phase, &conditions), &status)?;
        Ok(())
    }
}

fn uses_taps(machine: &Object) -> bool {
    machine.spec::<MachineSpec>().vmm.parse().is_ok_and(Vmm::uses_taps)
}
