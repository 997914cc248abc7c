//! Gives the daemon this node's part of each namespace's storage quota, and reports how much of it is used.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, io};

use bulkhead_proto::{
    Key, Kind, NamespaceSpec, NamespaceStatus, Object, Quota, ShareSpec, ShareStatus,
    VolumeSnapshotSpec, VolumeSnapshotStatus, VolumeSpec, VolumeStatus, quantity,
};
use kube::ResourceExt;

use super::{Agent, Held, LABEL, is_ours};
use crate::error::Error;
use crate::item::Items;
use crate::storage::{self, QuotaPart, StorageUsage};

/// The text by which the daemon's refusal is known to be about the quota of storage.
const OVER_QUOTA: &str = " for storage is ";

fn limit(namespace: &Object) -> Option<u64> {
    quantity::parse(&namespace.spec::<NamespaceSpec>().quota?.storage).ok()
}

fn is_fixed(namespace: &Object) -> bool {
    !is_ours(namespace) && !namespace.spec.is_empty()
}

fn within<'a>(held: &'a Held, namespace: &'a str) -> impl Iterator<Item = (&'a Key, &'a Object)> {
    [Kind::Volume, Kind::VolumeSnapshot, Kind::Share].into_iter().flat_map(move |kind| {
        let from = held.range(Key::new(kind, namespace, "")..);
        from.take_while(move |(key, _)| key.kind == kind && key.namespace == namespace)
    })
}

/// The bytes that the daemon counts against the quota for an object.
fn counted(object: &Object) -> u64 {
    let sizes = match object.key().kind {
        Kind::Volume if object.spec::<VolumeSpec>().host_path.is_empty() => {
            let status: VolumeStatus = object.status();
            vec![object.spec::<VolumeSpec>().size, status.size, status.held]
        }
        Kind::VolumeSnapshot => vec![
            object.spec::<VolumeSnapshotSpec>().size,
            object.status::<VolumeSnapshotStatus>().held,
        ],
        Kind::Share => vec![object.spec::<ShareSpec>().size, object.status::<ShareStatus>().held],
        _ => Vec::new(),
    };
    sizes.iter().map(|size| quantity::bytes(size)).max().unwrap_or(0)
}

/// Whether the object is a share without a size, which may take all that the quota has left.
fn grows(object: &Object) -> bool {
    object.key().kind == Kind::Share && {
        let spec: ShareSpec = object.spec();
        spec.size.is_empty() && spec.host_path.is_empty() && spec.volume.is_empty()
    }
}

/// What a namespace's shares hold together, and the limit that their backends enforce.
#[derive(Default)]
struct ShareTotals {
    used: u64,
    limit: u64,
}

impl ShareTotals {
    /// Reads the daemon's file of quotas, whose layout never changes: the complement of the limit,
    /// and then an id, a size and the bytes held for each share.
    fn parse(file: &[u8]) -> Self {
        let words = file.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let words = Vec::from_iter(words);
        let Some((header, records)) = words.split_first() else { return Self::default() };
        let sizes = records.as_chunks().0.iter().map(|&[_id, size, held]| size.max(held));
        Self { used: sizes.fold(0, u64::saturating_add), limit: !header }
    }
}

impl Agent {
    fn part(&self, namespace: &str) -> Option<QuotaPart> {
        storage::parts(&*self.cluster.quota(namespace)?).remove(&self.node)
    }

    /// The Namespace object that the daemon should have, or None to leave the daemon's alone. Its
    /// quota has only storage and backups, since the cluster enforces the rest.
    pub(super) fn namespace(&self, name: &str, items: &Items, held: &Held) -> Option<Object> {
        let key = Key::of_namespace(name);
        let own = held.get(&key);
        if name.is_empty() || own.is_some_and(is_fixed) {
            return None;
        }
        let tenant = items.get(&key).and_then(|tenant| tenant.spec::<NamespaceSpec>());
        let backups = tenant.as_ref().and_then(|tenant| tenant.quota.as_ref()?.backups);
        let is_limited = match (tenant, self.cluster.quota(name)) {
            (Some(tenant), _) => tenant.quota.is_some_and(|quota| !quota.storage.is_empty()),
            // The Namespace object is gone, deleted or lost with the cluster's store. Its `ResourceQuota` still
            // applies.
            (None, Some(quota)) => storage::whole(&quota).is_some(),
            (None, None) if own.is_some() => return None,
            (None, None) => false,
        };
        let bytes = match self.part(name) {
            _ if !is_limited => None,
            Some(part) => Some(part.bytes),
            // Leave the daemon's limit alone until the node's first part arrives. A limit of zero would fail the writes
            // to a share without a size.
            None if within(held, name).any(|(_, object)| grows(object)) => return None,
            None => Some(0),
        };
        let storage = bytes.map(quantity::format).unwrap_or_default();
        let quota = Some(Quota { storage, backups, ..Quota::default() })
            .filter(|it| *it != Quota::default());
        let mut namespace = Object::new(&key, &NamespaceSpec { quota });
        namespace.meta_mut().labels.insert(LABEL.into(), "true".into());
        Some(namespace)
    }

    /// The namespaces that the cluster has used on this node, or in which the node has a part.
    fn namespaces(&self, held: &Held) -> BTreeSet<String> {
        let used = held.iter().filter(|(_, object)| is_ours(object)).map(|(key, _)| {
            if key.kind == Kind::Namespace { key.name.clone() } else { key.namespace.clone() }
        });
        let quotas = self.cluster.quotas();
        let given = quotas.filter(|quota| storage::parts(quota).contains_key(&self.node));
        let names = used.chain(given.filter_map(|quota| quota.namespace()));
        names.filter(|name| !name.is_empty()).collect()
    }

    /// Applies the node's part of each storage quota to the daemon's namespace. This runs in every round, and not only
    /// when an object is handed over, since another node may be waiting for room that this node gives up.
    pub(super) async fn follow_parts(
        &mut self,
        items: &Items,
        held: &mut Held,
    ) -> Result<(), Error> {
        for name in self.namespaces(held) {
            if let Some(namespace) = self.namespace(&name, items, held)
                && held.get(&namespace.key()).is_none_or(|own| own.spec != namespace.spec)
                && let Ok(stored) = self.daemon.apply(&namespace).await?
            {
                held.insert(stored.key(), stored);
            }
        }
        Ok(())
    }

    /// Stores an object in the daemon. If the node's part of the storage quota has no room for it, the next lease asks
    /// the controller for more.
    pub(super) async fn store_within_part(
        &mut self,
        object: &Object,
        held: &mut Held,
    ) -> Result<Result<(), String>, Error> {
        let key = object.key();
        let namespace = held.get(&Key::of_namespace(&key.namespace));
        let Some(limit) = namespace.filter(|namespace| !is_fixed(namespace)).and_then(limit) else {
            return self.store(object, held).await;
        };
        let more = counted(object).saturating_sub(held.get(&key).map_or(0, counted));
        // A new share waits for the node's part, or else its guest's first write would fail.
        let is_early = grows(object) && !held.contains_key(&key) && limit == 0;
        if !is_early {
            match self.store(object, held).await? {
                Err(refusal) if refusal.contains(OVER_QUOTA) => {}
                other => return Ok(other),
            }
        }
        let least = self.wanted_storage.entry(key.namespace.clone()).or_insert(u64::MAX);
        *least = more.clamp(1, *least);
        let amount =
            if more == 0 { "it".into() } else { format!("{} more", quantity::format(more)) };
        Ok(Err(format!(
            "no room has been found for {amount} in the quota of {} for storage, which all nodes share",
            key.namespace
        )))
    }

    /// What each namespace uses on this node.
    pub(super) fn usages(&self, held: &Held) -> BTreeMap<String, StorageUsage> {
        let of = |name: String| {
            let usage = self.usage(&name, held.get(&Key::of_namespace(&name))?, held);
            Some((name, usage))
        };
        self.namespaces(held).into_iter().filter_map(of).collect()
    }

    fn usage(&self, name: &str, namespace: &Object, held: &Held) -> StorageUsage {
        let status: NamespaceStatus = namespace.status();
        let mut in_shares = 0;
        let mut in_volumes = 0;
        for (key, object) in within(held, name) {
            let total = if key.kind == Kind::Share { &mut in_shares } else { &mut in_volumes };
            *total = counted(object).saturating_add(*total);
        }
        // An import that is under way has no object yet, so take its bytes from the namespace's status.
        let reported = quantity::bytes(&status.used.unwrap_or_default().storage);
        let in_volumes = in_volumes.max(reported.saturating_sub(in_shares));
        // A share's status lags behind its guest's writes, so also read the quota file, which is current.
        let shares = self.shares(name);
        let used = in_volumes.saturating_add(in_shares.max(shares.used));
        let grows = within(held, name).any(|(_, object)| grows(object));
        let limit = limit(namespace);
        let fixed = is_fixed(namespace);
        let mut ceiling = used.max(limit.unwrap_or(if fixed { u64::MAX } else { 0 }));
        if grows {
            ceiling = ceiling.max(in_volumes.saturating_add(shares.limit));
        }
        let is_current = status.observed_generation == namespace.meta().generation;
        let in_force = self.part(name).filter(|part| is_current && limit == Some(part.bytes));
        StorageUsage {
            confirmed: in_force.map(|part| part.version).unwrap_or_default(),
            used,
            ceiling,
            wanted: self.wanted_storage.get(name).copied().unwrap_or(0),
            grows,
            fixed,
        }
    }

    fn shares(&self, namespace: &str) -> ShareTotals {
        let path = self.state_dir.join("shares").join(namespace).join(".quota");
        match fs::read(&path) {
            Ok(file) => ShareTotals::parse(&file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => ShareTotals::default(),
            Err(error) => {
                tracing::warn!("cannot read {}: {error}", path.display());
                ShareTotals { used: 0, limit: u64::MAX }
            }
        }
    }
}
