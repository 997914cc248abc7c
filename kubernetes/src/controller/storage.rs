//! Divides each namespace's quota of storage among the nodes.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::api::{DynamicObject, Patch};
use serde_json::json;

use super::Round;
use crate::cluster::unless_stale;
use crate::error::Error;
use crate::storage::{self, QuotaPart, QuotaParts, StorageUsage};

/// A node's part is left as it is while it differs from its target by at most 1/`TOLERANCE` of the node's spare room.
/// Otherwise every write to a share would change the parts.
const TOLERANCE: u64 = 8;

impl Round<'_> {
    pub(super) async fn divide_storage(&self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for quota in self.cluster.quotas() {
            outcome = outcome.and(self.divide_quota(&quota).await);
        }
        outcome
    }

    async fn divide_quota(&self, quota: &DynamicObject) -> Result<(), Error> {
        let namespace = quota.namespace().unwrap_or_default();
        let version = quota.resource_version().unwrap_or_default();
        let before = storage::parts(quota);
        let after = match storage::whole(quota) {
            Some(whole) => divide(whole, &before, &self.usages(&namespace), &version),
            None => QuotaParts::new(),
        };
        if after != before {
            let annotations = json!({storage::PARTS: json!(after).to_string()});
            let patch =
                json!({"metadata": {"annotations": annotations, "resourceVersion": version}});
            let api = self.cluster.api(&storage::quotas(), &namespace);
            unless_stale(
                api.patch(storage::NAME, &Default::default(), &Patch::Merge(patch)).await,
            )?;
        }
        Ok(())
    }

    fn usages(&self, namespace: &str) -> BTreeMap<String, StorageUsage> {
        let unknown = StorageUsage { ceiling: u64::MAX, fixed: true, ..StorageUsage::default() };
        let mut usages = BTreeMap::new();
        for (name, node) in &self.nodes {
            let mut usage = match &node.inventory {
                Some(inventory) => match inventory.storage(namespace) {
                    Some(usage) => usage.clone(),
                    // The node has objects here and reports no usage, so its agent is of an earlier release. Such an
                    // agent gives its daemon the whole quota.
                    None if inventory.has_any_in(namespace) => unknown.clone(),
                    None => StorageUsage::default(),
                },
                None if node.is_labelled => unknown.clone(),
                None => StorageUsage::default(),
            };
            usage.fixed |= node.is_lost;
            usages.insert(name.clone(), usage);
        }
        usages
    }
}

/// What one node counts against the whole quota.
struct NodeBudget<'a> {
    node: &'a str,
    usage: &'a StorageUsage,
    part: u64,
    /// The most bytes that the node can hold, whether its previous part or its newest part is in force.
    charged: u64,
    is_confirmed: bool,
    /// What the node uses, plus what it wants if there is room for that.
    needed: u64,
}

impl<'a> NodeBudget<'a> {
    fn new(node: &'a str, usage: &'a StorageUsage, part: Option<&QuotaPart>) -> Self {
        let unconfirmed = part.filter(|part| part.version != usage.confirmed);
        let part = part.map_or(0, |part| part.bytes);
        let charged = usage.ceiling.max(part).max(unconfirmed.map_or(0, |part| part.previous));
        let needed = if usage.fixed { charged } else { usage.used };
        Self { node, usage, part, charged, is_confirmed: unconfirmed.is_none(), needed }
    }

    fn gets_spare_room(&self) -> bool {
        !self.usage.fixed && (self.needed > 0 || self.usage.grows)
    }
}

fn sum(amounts: impl Iterator<Item = u64>) -> u64 {
    amounts.fold(0, u64::saturating_add)
}

/// Takes one step towards giving each node what it needs, and an equal share of the rest.
/// The rest is for what grows without asking: shares without a size, and snapshots.
fn divide(
    whole: u64,
    before: &QuotaParts,
    usages: &BTreeMap<String, StorageUsage>,
    version: &str,
) -> QuotaParts {
    let mut budgets = Vec::from_iter(
        usages.iter().map(|(node, usage)| NodeBudget::new(node, usage, before.get(node))),
    );
    // While any node's usage is unknown, the other nodes keep what they have and get no more.
    let is_unknown = |budget: &NodeBudget| budget.needed == u64::MAX;
    let known = budgets.iter().filter(|budget| !is_unknown(budget));
    let needed = sum(known.map(|budget| budget.needed));
    let mut spare = whole.saturating_sub(needed);
    let mut is_urgent = sum(budgets.iter().map(|budget| budget.part)) > whole;
    for budget in budgets.iter_mut().filter(|budget| !budget.usage.fixed) {
        if (1..=spare).contains(&budget.usage.wanted) {
            spare -= budget.usage.wanted;
            budget.needed += budget.usage.wanted;
            is_urgent = true;
        }
    }
    let takers = budgets.iter().filter(|budget| budget.gets_spare_room()).count();
    let share = spare / takers.max(1) as u64;
    let mut free = whole.saturating_sub(sum(budgets.iter().map(|budget| budget.charged)));
    let mut after = before.clone();
    after.retain(|node, _| usages.contains_key(node));
    for budget in budgets.iter().filter(|budget| budget.is_confirmed && !budget.usage.fixed) {
        // A namespace that is over its quota keeps its data, and may add none.
        let has_room = needed <= whole && budget.gets_spare_room();
        let target = if has_room { budget.needed + share } else { 0 };
        let bytes = target.min(budget.charged.saturating_add(free));
        let tolerance = if is_urgent || !has_room { 0 } else { share / TOLERANCE };
        // The node holds storage or has a limit, but has no part yet, as after an upgrade. Always give it a part.
        let is_unbound = !before.contains_key(budget.node) && budget.charged > 0;
        if bytes.abs_diff(budget.part) > tolerance || is_unbound {
            free -= bytes.saturating_sub(budget.charged);
            let part = QuotaPart { bytes, previous: budget.charged, version: version.into() };
            after.insert(budget.node.into(), part);
        }
    }
    after
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: u64 = 1000;

    /// What an agent and its daemon do in one round.
    fn follow(usage: &mut StorageUsage, part: Option<&QuotaPart>) {
        let limit = part.map_or(0, |part| part.bytes);
        if usage.used + usage.wanted <= limit {
            usage.used += std::mem::take(&mut usage.wanted);
        }
        usage.confirmed = part.map(|part| part.version.clone()).unwrap_or_default();
        usage.ceiling = limit.max(usage.used);
    }

    #[test]
    fn the_nodes_never_have_more_than_the_whole_however_late_their_news_is() {
        for seed in 0..300u32 {
            let mut nodes = BTreeMap::from(
                ["a", "b", "c"].map(|name| (name.to_owned(), StorageUsage::default())),
            );
            let mut leases = nodes.clone();
            let mut parts = QuotaParts::new();
            let mut seen = BTreeMap::<String, QuotaParts>::new();
            for step in 0..400 {
                let random = u64::from(crc32fast::hash(format!("{seed} {step}").as_bytes()));
                let name = ["a", "b", "c"][(random % 3) as usize].to_owned();
                let node = nodes.get_mut(&name).unwrap();
                let amount = random / 33 % 600;
                match random / 3 % 11 {
                    0 => node.wanted = amount,
                    1 => node.used = node.used.saturating_sub(amount),
                    2 => node.used = node.ceiling.min(node.used + amount),
                    3 | 4 => _ = seen.insert(name, parts.clone()),
                    5 | 6 => follow(node, seen.get(&name).and_then(|parts| parts.get(&name))),
                    7 | 8 => _ = leases.insert(name, node.clone()),
                    _ => parts = divide(WHOLE, &parts, &leases, &step.to_string()),
                }
                assert!(sum(nodes.values().map(|node| node.ceiling)) <= WHOLE, "{seed} {step}");
            }
            // Once leases and parts arrive promptly, no request that fits stays waiting.
            for step in 400..420 {
                parts = divide(WHOLE, &parts, &nodes, &step.to_string());
                nodes.iter_mut().for_each(|(name, node)| follow(node, parts.get(name)));
            }
            let spare = WHOLE - sum(nodes.values().map(|node| node.used));
            assert!(nodes.values().all(|node| node.wanted == 0 || node.wanted > spare), "{seed}");
            assert_eq!(divide(WHOLE, &parts, &nodes, "last"), parts, "{seed}");
        }
    }

    #[test]
    fn a_node_that_cannot_be_asked_keeps_its_room() {
        for (ceiling, left) in [(600, 400), (u64::MAX, 100)] {
            let lost = StorageUsage { ceiling, fixed: true, ..StorageUsage::default() };
            let live =
                StorageUsage { used: 50, ceiling: 100, wanted: 500, ..StorageUsage::default() };
            let nodes = BTreeMap::from([("lost".into(), lost), ("live".into(), live)]);
            assert_eq!(divide(WHOLE, &QuotaParts::new(), &nodes, "1")["live"].bytes, left);
        }
    }
}
