//! Assigns a network's addresses and its VXLAN number. All addresses of a network are recorded in that network's
//! status, so no address is given twice.

use std::collections::BTreeSet;

use bulkhead_proto::{Key, MachineSpec, NetworkSpec};
use ipnet::Ipv4Net;

use super::Round;
use crate::inventory::Inventory;
use crate::item::{Item, NetworkMember, NodePlacement};

const VNIS: u32 = (1 << 24) - 1;

/// An interface that needs an address. `address` is the one that its machine's spec names, or is empty.
type AddressRequest = NetworkMember;

impl Round<'_> {
    /// Chooses a free VXLAN number. It prefers the number that a node already uses for the network, as happens after
    /// the loss of the cluster's store.
    fn choose_vni(&self, network: &Key) -> Option<u32> {
        let mut taken =
            BTreeSet::from_iter(self.items.values().filter_map(|other| other.placement.vni));
        let inventories = || self.nodes.values().flat_map(|node| &node.inventory);
        let own =
            inventories().filter_map(|held| held.vni(network)).find(|vni| !taken.contains(vni));
        taken.extend(inventories().flat_map(Inventory::vnis));
        // Start from a hash of the name, so that networks which are declared together seldom choose
        // the same number.
        let first = crc32fast::hash(format!("{}/{}", network.namespace, network.name).as_bytes());
        own.or((0..VNIS)
            .map(|step| first.wrapping_add(step) % VNIS + 1)
            .find(|vni| !taken.contains(vni)))
    }

    pub(super) fn give_addresses(&self, network: &Item, placement: &mut NodePlacement) {
        let Some(spec) = network.spec::<NetworkSpec>() else { return };
        if network.is_overlaid() && network.own_vni(&self.items).is_none() {
            placement.vni = self.choose_vni(&network.key);
        }
        let mut requests = Vec::new();
        for machine in self.users(&network.key) {
            let interfaces = machine
                .spec::<MachineSpec>()
                .unwrap_or_default()
                .interfaces
                .into_iter()
                .enumerate();
            for (interface, named) in
                interfaces.filter(|(_, interface)| interface.network == network.key.name)
            {
                let request = machine.node().map(|node| AddressRequest {
                    machine: machine.key.name.clone(),
                    interface,
                    node: node.into(),
                    address: named.address,
                });
                requests.extend(request.filter(|request| !requests.contains(request)));
            }
        }
        let mut in_use = Vec::new();
        for (name, node) in &self.nodes {
            let addresses =
                node.inventory.iter().flat_map(|inventory| inventory.addresses(&network.key));
            in_use.extend(addresses.map(|(machine, address)| NetworkMember {
                machine: machine.into(),
                interface: usize::MAX,
                node: name.clone(),
                address: address.into(),
            }));
        }
        // A node that was given up for lost may come back and report addresses that other machines have been given
        // since. Ignore those claims.
        in_use.retain(|used| {
            let is_taken = |member: &NetworkMember| {
                member.address == used.address && member.machine != used.machine
            };
            used.address.is_empty() || !placement.members.iter().any(is_taken)
        });
        placement.members =
            assign(&spec, requests, &[placement.members.clone(), in_use.clone()].concat());
        // A machine that a node reports, and that got no address above, is listed as a member too. So its address stays
        // taken, even if the cluster does not know that interface.
        in_use
            .retain(|used| !placement.members.iter().any(|member| member.machine == used.machine));
        placement
            .members
            .extend(in_use.into_iter().map(|used| NetworkMember { interface: 0, ..used }));
    }
}

/// Gives each interface an address: the one that it names, or else one that its machine already has, or else the lowest
/// free one. An interface that can get no address is left out.
fn assign(
    spec: &NetworkSpec,
    mut requests: Vec<AddressRequest>,
    held: &[NetworkMember],
) -> Vec<NetworkMember> {
    let Ok(cidr) = spec.cidr.parse::<Ipv4Net>() else { return requests };
    let mut members: Vec<NetworkMember> = Vec::new();
    requests.sort_by_key(|request| request.address.is_empty());
    for request in requests {
        let is_free = |address: &String| {
            members.iter().all(|member| member.address != *address)
                && held
                    .iter()
                    .all(|other| other.address != *address || other.machine == request.machine)
        };
        let mut own = Vec::from_iter(held.iter().filter(|had| had.machine == request.machine));
        own.sort_by_key(|had| had.interface != request.interface);
        // The first address is the DHCP server's.
        let unused = cidr.hosts().skip(1).map(|address| address.to_string()).filter(|address| {
            *address != spec.gateway && held.iter().all(|other| other.address != *address)
        });
        let address = match request.address.as_str() {
            "" => own.into_iter().map(|had| had.address.clone()).chain(unused).find(is_free),
            named => Some(named.to_owned()).filter(is_free),
        };
        members.extend(address.map(|address| NetworkMember { address, ..request }));
    }
    members.sort_by(|one, other| {
        (&one.machine, one.interface).cmp(&(&other.machine, other.interface))
    });
    members
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_kept_and_never_given_twice() {
        let member = |(machine, address): (&str, &str)| NetworkMember {
            machine: machine.into(),
            address: address.into(),
            ..NetworkMember::default()
        };
        let spec = NetworkSpec {
            cidr: "10.0.0.0/29".into(),
            gateway: "10.0.0.3".into(),
            ..NetworkSpec::default()
        };
        let requests =
            [("a", ""), ("b", ""), ("c", "10.0.0.2"), ("d", "10.0.0.5"), ("e", "")].map(member);
        let held = [("b", "10.0.0.2"), ("forgotten", "10.0.0.4")].map(member);
        let expected = [("a", "10.0.0.6"), ("b", "10.0.0.2"), ("d", "10.0.0.5")].map(member);
        assert_eq!(assign(&spec, requests.into(), &held), expected);
    }
}
