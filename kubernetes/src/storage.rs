//! How a namespace's storage quota is divided among the nodes.
//!
//! Each node gets a *part* of the quota, which its daemon enforces. The controller stores the parts on the namespace's
//! `ResourceQuota`, and each agent confirms in its lease which part is in force. Room that is taken from a node goes to
//! another node only after that confirmation, so the nodes together never exceed the quota.

use std::collections::BTreeMap;

use bulkhead_proto::quantity;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use serde::{Deserialize, Serialize};

use crate::resources::resource;

/// The name of the `ResourceQuota`.
pub const NAME: &str = "bulkhead";
pub const LABEL: &str = "bulkhead.dev/quota";
/// The annotation that has the whole quota. It is empty if there is none.
pub const WHOLE: &str = "bulkhead.dev/storage";
/// The annotation that has the parts.
pub const PARTS: &str = "bulkhead.dev/storage-parts";

pub fn quotas() -> ApiResource {
    resource("", "ResourceQuota", "resourcequotas")
}

/// The parts of one quota, by node.
pub type QuotaParts = BTreeMap<String, QuotaPart>;

/// One node's part of a namespace's quota of storage.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuotaPart {
    pub bytes: u64,
    /// The bytes that the node may still be allowing under its earlier limit, until it confirms this part.
    pub previous: u64,
    /// Tells this part from an earlier one of the same size.
    pub version: String,
}

/// What an agent says of one namespace on its node.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StorageUsage {
    /// The version of the part that is in force.
    pub confirmed: String,
    pub used: u64,
    /// The most that the node can come to hold without a new part.
    pub ceiling: u64,
    /// The fewest extra bytes that would let a waiting object be stored. Zero if no object waits.
    pub wanted: u64,
    /// The node has a share without a size, which needs spare room even while it is empty.
    pub grows: bool,
    /// The node's operator has given the namespace a quota, which the agent does not change.
    pub fixed: bool,
}

pub fn whole(quota: &DynamicObject) -> Option<u64> {
    quantity::parse(quota.annotations().get(WHOLE)?).ok()
}

pub fn parts(quota: &DynamicObject) -> QuotaParts {
    let text = quota.annotations().get(PARTS);
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}
