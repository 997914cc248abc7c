//! The inventory: the objects that a node holds, which its agent publishes in its lease.
//!
//! If the cluster's store is emptied, every placement is forgotten. The inventories let manifests that are applied
//! again find their volumes and their running machines, instead of making new ones on other nodes.

use std::collections::BTreeMap;

use bulkhead_proto::{Key, Kind, MachineSpec, NetworkSpec, Object};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::resources::resource;
use crate::storage::StorageUsage;

pub const NAMESPACE: &str = "bulkhead-system";
const ANNOTATION: &str = "bulkhead.dev/inventory";
/// The largest inventory. Kubernetes allows 256 KiB for all annotations of an object.
const MAX_BYTES: usize = 250 << 10;
/// The longest that a namespace's entry can be.
const NAMESPACE_BYTES: usize = 256;

pub fn leases() -> ApiResource {
    resource("coordination.k8s.io", "Lease", "leases")
}

/// The objects that a node's daemon has, with their addresses and their use of storage.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inventory(BTreeMap<String, Claims>);

/// One entry of an inventory: the addresses, the VXLAN number or the storage that no other object may be given.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Claims {
    /// The network and the address of each of a machine's interfaces.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    addresses: Vec<[String; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vni: Option<u32>,
    /// Only in the entry of a namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    storage: Option<StorageUsage>,
}

fn entry(key: &Key) -> String {
    format!("{}/{key}", key.namespace)
}

fn namespace_entry(name: &str) -> String {
    entry(&Key::of_namespace(name))
}

impl Inventory {
    pub fn of<'a>(objects: impl Iterator<Item = &'a Object>) -> Self {
        let describe = |object: &Object| {
            let key = object.key();
            let machine = (key.kind == Kind::Machine).then(|| object.spec::<MachineSpec>());
            let interfaces = machine.unwrap_or_default().interfaces.into_iter();
            let addresses = interfaces.map(|interface| [interface.network, interface.address]);
            let uplink = (key.kind == Kind::Network).then(|| object.spec::<NetworkSpec>().uplink);
            let vni = uplink.flatten().map(|uplink| uplink.vni).filter(|&vni| vni != 0);
            (!key.kind.rule().host_wide).then(|| {
                (entry(&key), Claims { addresses: addresses.collect(), vni, storage: None })
            })
        };
        Self(objects.filter_map(describe).collect())
    }

    /// Adds each namespace's use of storage. A namespace gets no entry if it has no objects here and its usage is
    /// empty.
    pub fn with_storage(mut self, usages: BTreeMap<String, StorageUsage>) -> Self {
        for (namespace, usage) in usages {
            if usage != StorageUsage::default() || self.has_any_in(&namespace) {
                let claims = Claims { storage: Some(usage), ..Claims::default() };
                self.0.insert(namespace_entry(&namespace), claims);
            }
        }
        self
    }

    pub fn storage(&self, namespace: &str) -> Option<&StorageUsage> {
        self.0.get(&namespace_entry(namespace))?.storage.as_ref()
    }

    pub fn has_any_in(&self, namespace: &str) -> bool {
        let prefix = format!("{namespace}/");
        self.0.range(prefix.clone()..).next().is_some_and(|(entry, _)| entry.starts_with(&prefix))
    }

    /// Whether the inventory fits in a lease, with room left for the entries that `with_storage` adds for `namespaces`
    /// namespaces.
    pub fn fits_a_lease(&self, namespaces: usize) -> bool {
        json!(self).to_string().len() + namespaces * NAMESPACE_BYTES <= MAX_BYTES
    }

    pub fn has(&self, key: &Key) -> bool {
        self.0.contains_key(&entry(key))
    }

    pub fn vni(&self, network: &Key) -> Option<u32> {
        self.0.get(&entry(network))?.vni
    }

    pub fn vnis(&self) -> impl Iterator<Item = u32> {
        self.0.values().filter_map(|claims| claims.vni)
    }

    /// The machines that are on the network, each with an address that it has there.
    pub fn addresses(&self, network: &Key) -> Vec<(&str, &str)> {
        let prefix = format!("{}/machine/", network.namespace);
        let mut found = Vec::new();
        for (entry, claims) in &self.0 {
            let on_it = claims.addresses.iter().filter(|[name, _]| *name == network.name);
            found.extend(
                on_it.filter_map(|[_, address]| {
                    Some((entry.strip_prefix(&prefix)?, address.as_str()))
                }),
            );
        }
        found
    }

    pub fn of_lease(lease: &DynamicObject) -> Option<Self> {
        serde_json::from_str(lease.annotations().get(ANNOTATION)?).ok()
    }

    pub fn to_lease(&self, node: &str) -> Value {
        let now = humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string();
        json!({
            "metadata": {"name": node, "namespace": NAMESPACE, "annotations": {ANNOTATION: json!(self).to_string()}},
            "spec": {"holderIdentity": node, "renewTime": now},
        })
    }
}
