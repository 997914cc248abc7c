//! How the cluster's API names resources.

use bulkhead_proto::Kind;
use kube::api::{ApiResource, GroupVersionKind};

use crate::item::GROUP;

/// The kind's plural in the cluster. Kubernetes reserves paths below `namespaces`, so that kind is
/// `tenants`.
pub fn plural(kind: Kind) -> &'static str {
    if kind == Kind::Namespace { "tenants" } else { &kind.rule().plural }
}

pub fn resource(group: &str, kind: &str, plural: &str) -> ApiResource {
    let version = if group == GROUP { "v1alpha1" } else { "v1" };
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}
