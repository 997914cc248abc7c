//! Turns a cluster's object into the object that this node's daemon should store.

use std::collections::BTreeSet;

use bulkhead_proto::{Key, Kind, MachineSpec, NetworkSpec, Object, Uplink};
use prost::Message;

use super::{Agent, Held, labelled, stands_for};
use crate::item::{Item, Items};
use crate::size::Size;

impl Agent {
    /// The object that the daemon should have for the item, or why it cannot have one yet.
    pub(super) fn wanted(&self, item: &Item, items: &Items, held: &Held) -> Result<Object, String> {
        let mut object = labelled(item.object.clone()?, item);
        for (field, key) in &item.references {
            // A tenant must not reach what the node's operator has made by hand.
            let is_allowed = match key.kind {
                Kind::VolumeSnapshot => self.is_sent_by_operator(item),
                _ => held
                    .get(key)
                    .zip(items.get(key))
                    .is_some_and(|(own, named)| stands_for(own, named)),
            };
            if !is_allowed {
                return Err(format!("{field}: {key} is not on the node {}", self.node));
            }
        }
        if item.key.kind == Kind::Machine {
            object.spec = self.machine(item, object.spec(), items)?.encode_to_vec();
        } else if item.is_overlaid() {
            object.spec = NetworkSpec { uplink: Some(self.overlay(item, items)?), ..object.spec() }
                .encode_to_vec();
        }
        Ok(object)
    }

    fn machine(
        &self,
        item: &Item,
        mut spec: MachineSpec,
        items: &Items,
    ) -> Result<MachineSpec, String> {
        if spec.running()
            && !item.placement.reserved.is_some_and(|room| room.covers(Size::of(&spec)))
        {
            return Err(
                "no room has been found for this size, on the node or in the namespace's quota"
                    .into(),
            );
        }
        for (index, interface) in spec.interfaces.iter_mut().enumerate() {
            let key = Key::new(Kind::Network, &item.key.namespace, &interface.network);
            let mut members =
                items.get(&key).into_iter().flat_map(|network| &network.placement.members);
            let member = members.find(|member| {
                member.machine == item.key.name
                    && member.interface == index
                    && member.node == self.node
            });
            let given = member.filter(|member| {
                interface.address.is_empty() || interface.address == member.address
            });
            interface.address = given
                .ok_or(format!(
                    "spec.interfaces: {key} has not given it an address, which may be taken"
                ))?
                .address
                .clone();
        }
        Ok(spec)
    }

    fn overlay(&self, network: &Item, items: &Items) -> Result<Uplink, String> {
        let nodes = self.cluster.nodes();
        let address = |node: &String| nodes.get(node)?.1.clone();
        let own = address(&self.node)
            .ok_or(format!("the node {} has no InternalIP of IPv4", self.node))?;
        let others = network.placement.members.iter().filter_map(|member| address(&member.node));
        Ok(Uplink {
            mode: "vxlan".into(),
            vni: network.own_vni(items).ok_or("it has yet to get its number")?,
            hosts: BTreeSet::from_iter(others.chain([own])).into_iter().collect(),
            ..Uplink::default()
        })
    }
}
