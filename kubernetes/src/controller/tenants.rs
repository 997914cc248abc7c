//! Provides each of Bulkhead's `Namespace` objects as a Kubernetes namespace with a `ResourceQuota`.

use bulkhead_proto::{NamespaceSpec, Phase};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Round;
use crate::error::Error;
use crate::item::{GROUP, Item};
use crate::resources::resource;
use crate::storage;

impl Round<'_> {
    /// Creates the cluster's namespace and its quota. Neither is deleted with the object, since
    /// deleting a namespace would delete its volumes.
    pub(super) async fn provide_namespace(&self, tenant: &Item) -> Result<(), Error> {
        let quota = match &tenant.object {
            Ok(object) => object.spec::<NamespaceSpec>().quota.unwrap_or_default(),
            Err(invalid) => {
                return self
                    .cluster
                    .set_status(
                        tenant,
                        tenant.status_with(Phase::Failed, Err(("Invalid", invalid))),
                    )
                    .await;
            }
        };
        let status = tenant.status_with(Phase::Active, Ok(()));
        let name = &tenant.key.name;
        let is_new = *tenant.status() != status;
        let has_quota = self
            .cluster
            .quota(name)
            .is_some_and(|made| made.annotations().get(storage::WHOLE) == Some(&quota.storage));
        if is_new {
            let namespace = json!({"metadata": {"name": name}});
            self.cluster.apply(&resource("", "Namespace", "namespaces"), namespace).await?;
        } else if has_quota {
            return Ok(());
        }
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
        let metadata = json!({
            "name": storage::NAME,
            "namespace": name,
            "labels": {storage::LABEL: "true"},
            "annotations": {storage::WHOLE: quota.storage},
        });
        let quota = json!({"metadata": metadata, "spec": {"hard": hard}});
        match self.cluster.apply(&storage::quotas(), quota).await {
            // The Kubernetes namespace has been deleted, so ignore the error. If the namespace is made again, a later
            // round gives it its quota back.
            Err(Error::Cluster(error))
                if !is_new
                    && matches!(&*error, kube::Error::Api(status) if matches!(status.code, 403 | 404)) =>
                {}
            other => other?,
        }
        self.cluster.set_status(tenant, status).await
    }
}
