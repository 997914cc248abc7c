//! A custom resource, and what the controller and the agents write into its status.

use std::sync::Arc;

use bulkhead_proto::{
    API_VERSION, ConditionType, Key, Kind, NetworkSpec, Object, Phase, manifest, rules, timestamp,
};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::Items;
use crate::size::Size;

pub const GROUP: &str = "bulkhead.dev";
/// Each names only those before it.
pub const KINDS: [Kind; 6] =
    [Kind::Namespace, Kind::Image, Kind::Network, Kind::Volume, Kind::Share, Kind::Machine];
pub const FINALIZER: &str = "bulkhead.dev/node";
/// As a node's label, it has an agent. As an annotation, the operator wants the object on that node.
pub const NODE: &str = "bulkhead.dev/node";

/// The controller's part of a status.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePlacement {
    /// It never changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// What a machine's pod holds for it. It may run with any size that this covers.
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

pub struct Item {
    pub key: Key,
    pub raw: Arc<DynamicObject>,
    /// As a daemon would store it, or why it would not.
    pub object: Result<Object, String>,
    /// The fields that name them, and the objects that it needs.
    pub references: Vec<(String, Key)>,
    pub placement: NodePlacement,
}

impl Item {
    pub fn new(kind: Kind, raw: Arc<DynamicObject>) -> Self {
        let key = Key::new(kind, &raw.namespace().unwrap_or_default(), &raw.name_any());
        let spec = raw.data.get("spec").cloned().unwrap_or(json!({}));
        let metadata = json!({"name": key.name, "namespace": key.namespace});
        let document = json!({"apiVersion": API_VERSION, "kind": kind.name(), "metadata": metadata, "spec": spec});
        let read = manifest::read_object(document);
        // One whose spec has gone wrong may still be running as it was, on what it names.
        let references = read.iter().flat_map(rules::references).collect();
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

    /// Whether it lives on one node. Any other is copied to each node that needs it.
    pub fn has_home(&self) -> bool {
        match self.key.kind {
            Kind::Namespace | Kind::Image => false,
            Kind::Network => self.raw.data["spec"]["uplink"]["mode"] == "nat",
            _ => true,
        }
    }

    /// Whether its node has ever reported having it.
    pub fn was_made(&self) -> bool {
        self.status()["made"] == true
    }

    /// Two networks may have been given one number before either saw the other's. The older keeps it.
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

    /// A condition that has not changed keeps its time.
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

    /// Its status with another phase and readiness, for the present spec.
    pub fn status_with(&self, phase: Phase, ready: Result<(), (&str, &str)>) -> Value {
        let mut status = self.status().clone();
        status["phase"] = phase.to_string().into();
        status["conditions"] = json!([self.condition(ConditionType::Ready, ready)]);
        status["observedGeneration"] = json!(self.raw.metadata.generation);
        status
    }
}
