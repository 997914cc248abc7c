//! Where an object has to go. The scheduler chooses for a machine that is free to go anywhere.

use std::collections::BTreeSet;

use bulkhead_proto::MachineSpec;
use kube::ResourceExt;

use super::Round;
use crate::Error;
use crate::item::{Item, NODE, Placement, size};

/// A phase, a reason and a message.
pub type Obstacle = (&'static str, &'static str, String);

pub fn pending(reason: &'static str, message: impl Into<String>) -> Obstacle {
    ("Pending", reason, message.into())
}

impl Round<'_> {
    pub(super) async fn place(&self, item: &Item) -> Result<(Placement, Option<Obstacle>), Error> {
        let mut placement = item.placement.clone();
        let machine = item.spec::<MachineSpec>().filter(|_| item.key.kind.name == "Machine");
        let found = match (machine, self.required_node(item)) {
            _ if !item.has_home() => return Ok((placement, None)),
            (_, Err(obstacle)) => Err(obstacle),
            (None, Ok(node)) => node
                .or_else(|| self.users_node(item))
                .ok_or(pending("NoMachine", format!("it goes to the node of its first machine, unless the operator names one in the annotation {NODE}"))),
            (Some(spec), Ok(node)) => {
                let found = self.reserve(item, &spec, node.as_deref()).await?;
                // What it needs settles first. Another machine may be drawing that elsewhere.
                let is_settled =
                    |node: &String| self.needs(item).iter().all(|need| need.node() == Some(node));
                let found = found.and_then(|node| {
                    (item.node().is_some() || is_settled(&node))
                        .then_some(node)
                        .ok_or(pending("Placing", "what it needs is being placed"))
                });
                placement.reserved =
                    found.as_ref().map_or(placement.reserved, |_| Some(size(&spec)));
                found
            }
        };
        placement.node = placement.node.or(found.clone().ok());
        Ok((placement, found.err()))
    }

    /// Those with a home that it names, and that they name.
    fn needs(&self, item: &Item) -> Vec<&Item> {
        let named = item
            .references
            .iter()
            .filter_map(|(_, key)| self.items.get(key))
            .filter(|need| need.has_home());
        named.flat_map(|need| [vec![&**need], self.needs(need)].concat()).collect()
    }

    /// Where it is, or was before the control plane forgot, or where the operator wants it.
    fn own_node<'a>(&'a self, item: &'a Item) -> Option<&'a str> {
        let mut holders = self
            .nodes
            .iter()
            .filter(|(_, node)| node.inventory.as_ref().is_some_and(|held| held.has(&item.key)));
        item.node().or(holders.next().map(|(name, _)| name.as_str())).or(item
            .raw
            .annotations()
            .get(NODE)
            .map(String::as_str))
    }

    fn required_node(&self, item: &Item) -> Result<Option<String>, Obstacle> {
        if let Some(node) = item.node() {
            return Ok(Some(node.into()));
        }
        if let Some((name, _)) =
            self.nodes.iter().find(|(_, node)| node.is_labelled && node.inventory.is_none())
        {
            return Err(pending(
                "NoInventory",
                format!("the agent of the node {name} has yet to say what that holds"),
            ));
        }
        // Snapshots are known only to their nodes.
        let mut named = item.references.iter().filter(|(_, key)| key.kind.name != "VolumeSnapshot");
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
