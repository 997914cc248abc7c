//! Chooses the node of an object. If a machine is free to go to any node, the Kubernetes scheduler chooses.

use std::collections::BTreeSet;

use bulkhead_proto::{Kind, Phase, without_paths};
use kube::ResourceExt;

use super::obstacle::{Obstacle, pending};
use super::{NodeState, Round};
use crate::error::Error;
use crate::item::{Item, NODE, NodePlacement};

impl Round<'_> {
    pub(super) async fn place(
        &self,
        item: &Item,
    ) -> Result<(NodePlacement, Option<Obstacle>), Error> {
        let mut placement = item.placement.clone();
        let is_machine = item.key.kind == Kind::Machine;
        if item.has_home() {
            placement.node = placement.node.or_else(|| self.holder(item).map(String::from));
        }
        if is_machine && item.node().is_some() && !item.is_being_deleted() {
            placement.reserved = self.keep_room(item).await?;
        }
        if let Err(invalid) = &item.object {
            return Ok((placement, Some((Phase::Failed, "Invalid", without_paths(invalid)))));
        }
        if placement.node.is_some() || !item.has_home() || item.is_being_deleted() {
            return Ok((placement, None));
        }
        let found = match self.required_node(item) {
            Err(obstacle) => Err(obstacle),
            Ok(node) if is_machine => self.find_room(item, node.as_deref()).await?.and_then(|(node, size)| {
                // The machine waits until its volumes and shares are placed, since another machine
                // may draw them to a different node.
                if self.needs(item).iter().any(|need| need.node() != Some(&node)) {
                    return Err(pending("Placing", "what it needs is being placed"));
                }
                placement.reserved = Some(size);
                Ok(node)
            }),
            Ok(node) => node.or_else(|| self.users_node(item)).ok_or(pending(
                "NoMachine",
                format!("it goes to the node of its first machine, unless the operator names one in the annotation {NODE}"),
            )),
        };
        placement.node = found.clone().ok();
        Ok((placement, found.err()))
    }

    /// The items that this one refers to, directly or not, and that live on a single node.
    fn needs(&self, item: &Item) -> Vec<&Item> {
        let named = item
            .references
            .iter()
            .filter_map(|(_, key)| self.items.get(key))
            .filter(|need| need.has_home());
        named.flat_map(|need| [vec![&**need], self.needs(need)].concat()).collect()
    }

    /// The node whose inventory has the item. This restores a placement that the cluster's store
    /// has lost.
    fn holder(&self, item: &Item) -> Option<&str> {
        let has_it =
            |node: &NodeState| node.inventory.as_ref().is_some_and(|held| held.has(&item.key));
        self.nodes.iter().find(|(_, node)| has_it(node)).map(|(name, _)| name.as_str())
    }

    fn own_node<'a>(&'a self, item: &'a Item) -> Option<&'a str> {
        item.node().or(self.holder(item)).or(item.raw.annotations().get(NODE).map(String::as_str))
    }

    fn required_node(&self, item: &Item) -> Result<Option<String>, Obstacle> {
        if let Some((name, _)) =
            self.nodes.iter().find(|(_, node)| node.is_labelled && node.inventory.is_none())
        {
            return Err(pending(
                "NoInventory",
                format!("the agent of the node {name} has yet to say what that holds"),
            ));
        }
        // Every referenced object must exist. Snapshots and backups are not checked, since only the nodes know of them.
        let mut named = item
            .references
            .iter()
            .filter(|(_, key)| ![Kind::VolumeSnapshot, Kind::Backup].contains(&key.kind));
        if let Some((field, key)) =
            named.find(|(_, key)| self.items.get(key).is_none_or(|need| need.is_being_deleted()))
        {
            return Err(pending("Missing", format!("{field}: there is no {key}")));
        }
        let all = [vec![item], self.needs(item)].concat();
        let homes = BTreeSet::from_iter(all.iter().filter_map(|one| self.own_node(one)));
        match Vec::from_iter(homes)[..] {
            [] => Ok(None),
            [node] if self.nodes.contains_key(node) => Ok(Some(node.into())),
            [node] => Err(pending(
                "NoNode",
                format!("it belongs on the node {node}, and there is no such node"),
            )),
            ref nodes => Err(pending(
                "Scattered",
                format!("what it needs is on several nodes: {}", nodes.join(", ")),
            )),
        }
    }

    fn users_node(&self, item: &Item) -> Option<String> {
        let users = self.users(&item.key).iter().filter(|user| !user.is_being_deleted());
        users
            .filter_map(|user| {
                user.node()
                    .map(String::from)
                    .or_else(|| self.scheduled_node(user))
                    .or_else(|| self.users_node(user))
            })
            .next()
    }
}
