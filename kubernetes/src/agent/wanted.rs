//! Turns a cluster's object into the object that this node's daemon should store.

use std::collections::BTreeSet;

use bulkhead_proto::{
    BackupStatus, Key, Kind, MachineSpec, NetworkSpec, Object, Uplink, VolumeSpec, quantity, rules,
};
use prost::Message;

use super::{Agent, Held, is_open_to_tenants, labelled, stands_for};
use crate::error::Error;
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
                // Any node that has the repository has the backup.
                Kind::Backup => true,
                _ => held
                    .get(key)
                    .zip(items.get(key))
                    .is_some_and(|(own, named)| stands_for(own, named)),
            };
            if !is_allowed {
                return Err(format!("{field}: {key} is not on the node {}", self.node));
            }
        }
        if item.key.kind == Kind::BackupSchedule && !self.is_sent_by_operator(item) {
            rules::check_tenants_schedule(&object).map_err(|invalid| invalid.to_string())?;
        }
        if item.key.kind == Kind::Machine {
            object.spec = self.machine(item, object.spec(), items)?.encode_to_vec();
        } else if item.is_overlaid() {
            object.spec = NetworkSpec { uplink: Some(self.overlay(item, items)?), ..object.spec() }
                .encode_to_vec();
        }
        Ok(object)
    }

    /// Gives a volume that is restored from a backup its size, which the quota must have room for. The inner error is
    /// why it cannot be restored.
    pub(super) async fn complete_restore(
        &mut self,
        item: &Item,
        object: &mut Object,
        held: &Held,
    ) -> Result<Result<(), String>, Error> {
        let Some((field, key)) = item.references.iter().find(|(_, key)| key.kind == Kind::Backup)
        else {
            return Ok(Ok(()));
        };
        let mut spec: VolumeSpec = object.spec();
        let size = if let Some(own) = held.get(&item.key) {
            own.spec::<VolumeSpec>().size
        } else {
            let status = self.daemon.get(key).await?.map(|backup| backup.status::<BackupStatus>());
            let source = spec.source.clone().unwrap_or_default();
            let Some(stored) =
                status.as_ref().and_then(|it| it.volume_for(&source, &item.key.name))
            else {
                return Ok(Err(format!(
                    "{field}: the node {} has found no {key} with this volume",
                    self.node
                )));
            };
            if stored.operators && is_open_to_tenants(object) && !self.is_sent_by_operator(item) {
                return Ok(Err(format!("{field}: only the operator may restore {key}")));
            }
            quantity::format(stored.least_size())
        };
        if spec.size.is_empty() {
            spec.size = size;
            object.spec = spec.encode_to_vec();
        }
        Ok(Ok(()))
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
