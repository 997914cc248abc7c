//! A custom resource, and what the controller and the agents write into its status.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bulkhead_proto::{
    API_VERSION, BackupScheduleSpec, ConditionType, Key, Kind, NetworkSpec, Object, Phase,
    manifest, rules, timestamp,
};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::size::Size;

pub const GROUP: &str = "bulkhead.dev";
/// The kinds that have a custom resource. Each refers only to kinds before it.
pub const KINDS: [Kind; 8] = [
    Kind::Namespace,
    Kind::Repository,
    Kind::Image,
    Kind::Network,
    Kind::Volume,
    Kind::Share,
    Kind::Machine,
    Kind::BackupSchedule,
];
pub const FINALIZER: &str = "bulkhead.dev/node";
/// As a label, marks a node that has an agent. As an annotation, names the node that the operator
/// wants an object on.
pub const NODE: &str = "bulkhead.dev/node";

/// Every custom resource, by key.
pub type Items = BTreeMap<Key, Rc<Item>>;

/// The controller's part of a status.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePlacement {
    /// Once set, the node never changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The size that a machine's pod reserves. The machine may run with any size up to this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vni: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<NetworkMember>,
}

/// An interface on a network.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkMember {
    pub machine: String,
    pub interface: usize,
    pub node: String,
    /// Empty on a network without a range.
    pub address: String,
}

/// One of Bulkhead's custom resources, with its spec and its placement parsed.
pub struct Item {
    pub key: Key,
    pub raw: Arc<DynamicObject>,
    /// The object as a daemon would store it, or why a daemon would refuse it.
    pub object: Result<Object, String>,
    /// The objects that this one refers to, each with the field that names it.
    pub references: Vec<(String, Key)>,
    pub placement: NodePlacement,
}

/// What a schedule backs up, and so goes to the node of.
fn subject(object: &Object) -> Option<(String, Key)> {
    let spec =
        (object.kind() == Kind::BackupSchedule).then(|| object.spec::<BackupScheduleSpec>())?;
    let namespace = &object.meta().namespace;
    Some(match spec.machine.as_str() {
        "" => ("spec.volume".into(), Key::new(Kind::Volume, namespace, &spec.volume)),
        machine => ("spec.machine".into(), Key::new(Kind::Machine, namespace, machine)),
    })
}

impl Item {
    pub fn new(kind: Kind, raw: Arc<DynamicObject>) -> Self {
        let key = Key::new(kind, &raw.namespace().unwrap_or_default(), &raw.name_any());
        let spec = raw.data.get("spec").cloned().unwrap_or(json!({}));
        let metadata = json!({"name": key.name, "namespace": key.namespace});
        let document = json!({"apiVersion": API_VERSION, "kind": kind.name(), "metadata": metadata, "spec": spec});
        let read = manifest::read_object(document);
        // An item whose new spec is invalid may still be running, so its references still count.
        let references = read
            .iter()
            .flat_map(|it| rules::references(it).into_iter().chain(subject(it)))
            .collect();
        let object = read.and_then(|mut object| rules::admit(&mut object).map(|()| object));
        let placement =
            NodePlacement::deserialize(&raw.data["status"]["placement"]).unwrap_or_default();
        Self {
            key,
            object: object.map_err(|invalid| invalid.to_string()),
            references,
            placement,
            raw,
        }
    }

    pub fn spec<T: prost::Message + Default>(&self) -> Option<T> {
        self.object.as_ref().ok().map(Object::spec)
    }

    pub fn status(&self) -> &Value {
        &self.raw.data["status"]
    }

    pub fn node(&self) -> Option<&str> {
        self.placement.node.as_deref()
    }

    pub fn is_being_deleted(&self) -> bool {
        self.raw.metadata.deletion_timestamp.is_some()
    }

    /// Whether the item lives on one node. Any other item is copied to each node that needs it.
    pub fn has_home(&self) -> bool {
        match self.key.kind {
            Kind::Namespace | Kind::Repository | Kind::Image => false,
            Kind::Network => self.raw.data["spec"]["uplink"]["mode"] == "nat",
            _ => true,
        }
    }

    /// Whether the item's node has ever reported having it.
    pub fn was_made(&self) -> bool {
        self.status()["made"] == true
    }

    /// The network's VXLAN number, or None if an older network has the same number. That can happen if both were
    /// numbered at the same time.
    pub fn own_vni(&self, items: &Items) -> Option<u32> {
        let is_older = |other: &Self| {
            (other.raw.creation_timestamp(), &other.key)
                < (self.raw.creation_timestamp(), &self.key)
        };
        self.placement.vni.filter(|&vni| {
            !items.values().any(|other| other.placement.vni == Some(vni) && is_older(other))
        })
    }

    pub fn is_overlaid(&self) -> bool {
        self.key.kind == Kind::Network
            && self.spec::<NetworkSpec>().is_some_and(|spec| spec.uplink.is_none())
    }

    /// Builds a condition. If its status has not changed, it keeps its transition time.
    pub fn condition(&self, name: impl ToString, state: Result<(), (&str, &str)>) -> Value {
        let name = name.to_string();
        let status = if state.is_ok() { "True" } else { "False" };
        let mut before = self.status()["conditions"].as_array().into_iter().flatten();
        let unchanged = before.find(|before| before["type"] == name && before["status"] == status);
        let time = unchanged
            .map_or_else(|| timestamp().into(), |before| before["lastTransitionTime"].clone());
        let (reason, message) = state.err().unwrap_or_default();
        json!({"type": name, "status": status, "reason": reason, "message": message, "lastTransitionTime": time})
    }

    /// The item's status with another phase and Ready condition, for the present spec.
    pub fn status_with(&self, phase: Phase, ready: Result<(), (&str, &str)>) -> Value {
        let mut status = self.status().clone();
        status["phase"] = phase.to_string().into();
        status["conditions"] = json!([self.condition(ConditionType::Ready, ready)]);
        status["observedGeneration"] = json!(self.raw.metadata.generation);
        status
    }
}
