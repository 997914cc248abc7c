//! What a node holds, as its agent's lease says.
//!
//! A control plane that has been emptied knows of no placement. Manifests that are applied to it
//! again must find their volumes and their running machines, and not make new ones elsewhere.

use std::collections::BTreeMap;

use bulkhead_proto::{Key, MachineSpec, Object};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::resource;

pub const NAMESPACE: &str = "bulkhead-system";
const ANNOTATION: &str = "bulkhead.dev/inventory";
/// An object's annotations may have 256 KiB in all.
const MAX_BYTES: usize = 250 << 10;

pub fn leases() -> ApiResource {
    resource("coordination.k8s.io", "Lease", "leases")
}

/// By object. A machine has the network and the address of each interface.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inventory(BTreeMap<String, Vec<[String; 2]>>);

fn entry(key: &Key) -> String {
    format!("{}/{key}", key.namespace)
}

impl Inventory {
    pub fn of<'a>(objects: impl Iterator<Item = &'a Object>) -> Self {
        let describe = |object: &Object| {
            let key = object.key();
            let machine = (key.kind.name == "Machine").then(|| object.spec::<MachineSpec>());
            let interfaces = machine.unwrap_or_default().interfaces.into_iter();
            let addresses = interfaces.map(|interface| [interface.network, interface.address]);
            (!key.kind.rule.host_wide).then(|| (entry(&key), addresses.collect()))
        };
        Self(objects.filter_map(describe).collect())
    }

    pub fn fits_a_lease(&self) -> bool {
        json!(self).to_string().len() <= MAX_BYTES
    }

    pub fn has(&self, key: &Key) -> bool {
        self.0.contains_key(&entry(key))
    }

    /// The machines that are on the network, each with an address that it has there.
    pub fn addresses(&self, network: &Key) -> Vec<(&str, &str)> {
        let (prefix, mut found) = (format!("{}/machine/", network.namespace), Vec::new());
        for (entry, interfaces) in &self.0 {
            let on_it = interfaces.iter().filter(|[name, _]| *name == network.name);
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
