//! Bulkhead's `Namespace`, as a namespace of the cluster's with a quota.

use bulkhead_proto::NamespaceSpec;
use serde_json::{Value, json};

use super::Round;
use crate::Error;
use crate::cluster::resource;
use crate::item::{GROUP, Item};

impl Round<'_> {
    /// Neither goes when the object does: deleting a namespace deletes its volumes.
    pub(super) async fn provide_namespace(&self, tenant: &Item) -> Result<(), Error> {
        let quota = match &tenant.object {
            Ok(object) => object.spec::<NamespaceSpec>().quota.unwrap_or_default(),
            Err(invalid) => {
                return self
                    .cluster
                    .set_status(tenant, tenant.status_with("Failed", Err(("Invalid", invalid))))
                    .await;
            }
        };
        let status = tenant.status_with("Active", Ok(()));
        if *tenant.status() == status {
            return Ok(());
        }
        let name = &tenant.key.name;
        self.cluster
            .apply(&resource("", "Namespace", "namespaces"), json!({"metadata": {"name": name}}))
            .await?;
        let counts = [
            ("volumes", quota.volumes),
            ("machines", quota.machines),
            ("networks", quota.networks),
            ("shares", quota.shares),
        ];
        let counts = counts.map(|(plural, most)| {
            (format!("count/{plural}.{GROUP}"), most.map(|most| most.to_string()))
        });
        let sizes = [
            ("requests.cpu".into(), quota.vcpus.map(|most| most.to_string())),
            ("requests.memory".into(), Some(quota.memory).filter(|most| !most.is_empty())),
        ];
        let hard = Value::from_iter(
            counts.into_iter().chain(sizes).filter_map(|(what, most)| Some((what, most?))),
        );
        let quota =
            json!({"metadata": {"name": "bulkhead", "namespace": name}, "spec": {"hard": hard}});
        self.cluster.apply(&resource("", "ResourceQuota", "resourcequotas"), quota).await?;
        self.cluster.set_status(tenant, status).await
    }
}
