//! A cache of the cluster's objects, and writes that fail if an object has changed since it was
//! cached.

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::{Key, Kind};
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, Preconditions};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use kube::{Api, Client, Config, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio_stream::StreamExt;

use crate::error::Error;
use crate::item::{FINALIZER, GROUP, Item, Items, KINDS, NODE};
use crate::resources::{plural, resource};
use crate::storage;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const WATCH_RETRY: Duration = Duration::from_secs(1);
/// The timeout of one watch request. If the server vanishes, the watch notices a little after this time.
const WATCH_SECONDS: u32 = 50;

/// Turns "not found" and "conflict" into None: the cache was stale, and the next round will try
/// again.
pub fn unless_stale<T>(result: kube::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// A connection to the cluster, with caches of its nodes, its quotas and Bulkhead's objects.
pub struct Cluster {
    pub client: Client,
    pub watches: Watches,
    kinds: Vec<(Kind, Store<DynamicObject>)>,
    nodes: Store<DynamicObject>,
    quotas: Store<DynamicObject>,
    /// The parsed objects. They are kept between rounds, since parsing a spec is slow.
    items: Items,
}

impl Cluster {
    /// Returns once every watch has its first list.
    pub async fn connect() -> Result<Self, Error> {
        let mut config = Config::infer().await?;
        config.read_timeout = Some(Duration::from_secs((WATCH_SECONDS + 10).into()));
        config.connect_timeout = Some(Duration::from_secs(5));
        let client = Client::try_from(config)?;
        let watches = Watches { client: client.clone(), trouble: Arc::default() };
        let nodes = watches.start(resource("", "Node", "nodes"), None, "").await;
        let quotas = watches.start(storage::quotas(), None, storage::LABEL).await;
        let mut kinds = Vec::new();
        for kind in KINDS {
            kinds.push((
                kind,
                watches.start(resource(GROUP, kind.name(), plural(kind)), None, "").await,
            ));
        }
        Ok(Self { client, watches, kinds, nodes, quotas, items: Items::new() })
    }

    pub fn items(&mut self) -> Items {
        let stored = self
            .kinds
            .iter()
            .flat_map(|(kind, store)| store.state().into_iter().map(|raw| (*kind, raw)));
        let read = |(kind, raw): (_, Arc<DynamicObject>)| {
            let key = Key::new(kind, &raw.namespace().unwrap_or_default(), &raw.name_any());
            let known = self.items.get(&key).filter(|item| Arc::ptr_eq(&item.raw, &raw)).cloned();
            (key, known.unwrap_or_else(|| Rc::new(Item::new(kind, raw))))
        };
        self.items = stored.map(read).collect();
        self.items.clone()
    }

    /// For each node: whether it is labelled to have an agent, and its IPv4 address.
    pub fn nodes(&self) -> BTreeMap<String, (bool, Option<String>)> {
        let read = |node: Arc<DynamicObject>| {
            let addresses = node.data["status"]["addresses"].as_array().into_iter().flatten();
            let internal = addresses.filter(|address| address["type"] == "InternalIP");
            let address = internal
                .filter_map(|address| address["address"].as_str())
                .find(|text| !text.contains(':'));
            (
                node.name_any(),
                (
                    node.labels().get(NODE).is_some_and(|value| value == "true"),
                    address.map(String::from),
                ),
            )
        };
        self.nodes.state().into_iter().map(read).collect()
    }

    /// The `ResourceQuota` that the controller has made in a namespace.
    pub fn quota(&self, namespace: &str) -> Option<Arc<DynamicObject>> {
        self.quotas.get(&ObjectRef::new_with(storage::NAME, storage::quotas()).within(namespace))
    }

    pub fn quotas(&self) -> impl Iterator<Item = Arc<DynamicObject>> + use<> {
        self.quotas.state().into_iter().filter(|quota| quota.name_any() == storage::NAME)
    }

    pub fn api(&self, resource: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        api(&self.client, resource, Some(namespace).filter(|namespace| !namespace.is_empty()))
    }

    fn api_of(&self, Key { kind, namespace, .. }: &Key) -> Api<DynamicObject> {
        self.api(&resource(GROUP, kind.name(), plural(*kind)), namespace)
    }

    pub async fn set_status(&self, item: &Item, status: Value) -> Result<(), Error> {
        if *item.status() != status {
            let mut changed = DynamicObject::clone(&item.raw);
            changed.data["status"] = status;
            unless_stale(
                self.api_of(&item.key)
                    .replace_status(&item.key.name, &Default::default(), &changed)
                    .await,
            )?;
        }
        Ok(())
    }

    pub async fn set_finalizer(&self, item: &Item, is_wanted: bool) -> Result<(), Error> {
        let mut finalizers = Vec::from_iter(item.raw.finalizers().iter().map(String::as_str));
        if finalizers.contains(&FINALIZER) != is_wanted {
            finalizers.retain(|&finalizer| finalizer != FINALIZER);
            finalizers.extend(is_wanted.then_some(FINALIZER));
            let patch = json!({"metadata": {"finalizers": finalizers, "resourceVersion": item.raw.resource_version()}});
            unless_stale(
                self.api_of(&item.key)
                    .patch(&item.key.name, &Default::default(), &Patch::Merge(patch))
                    .await,
            )?;
        }
        Ok(())
    }

    /// Deletes the object with no grace period, unless its uid or the given version no longer
    /// matches.
    pub async fn delete(
        &self,
        resource: &ApiResource,
        object: &DynamicObject,
        resource_version: Option<String>,
    ) -> Result<(), Error> {
        let how = DeleteParams::default()
            .grace_period(0)
            .preconditions(Preconditions { uid: object.uid(), resource_version });
        let api = self.api(resource, &object.namespace().unwrap_or_default());
        unless_stale(api.delete(&object.name_any(), &how).await).map(drop)
    }

    /// Makes or updates an object of which Bulkhead is the only author.
    pub async fn apply(&self, resource: &ApiResource, mut object: Value) -> Result<(), Error> {
        object["apiVersion"] = resource.api_version.clone().into();
        object["kind"] = resource.kind.clone().into();
        let [namespace, name] = ["namespace", "name"]
            .map(|field| object["metadata"][field].as_str().unwrap_or_default());
        let api = self.api(resource, namespace);
        let how = PatchParams::apply("bulkhead").force();
        Ok(api.patch(name, &how, &Patch::Apply(&object)).await.map(drop)?)
    }
}

fn api(client: &Client, resource: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
        None => Api::all_with(client.clone(), resource),
    }
}

/// Starts watches, and restarts them all when a probe fails. A restarted watch lists every object again. If it merely
/// resumed, it would miss that the cluster's store was restored or emptied, which lowers the versions.
#[derive(Clone)]
pub struct Watches {
    client: Client,
    trouble: Arc<Notify>,
}

impl Watches {
    /// Returns once the cache has the first list. The cache keeps the last list while the cluster
    /// is unreachable.
    pub async fn start(
        &self,
        resource: ApiResource,
        namespace: Option<&str>,
        labels: &str,
    ) -> Store<DynamicObject> {
        let api = api(&self.client, &resource, namespace);
        let mut writer = Writer::new(resource.clone());
        let store = writer.as_reader();
        let trouble = Arc::clone(&self.trouble);
        let config = watcher::Config::default().labels(labels).timeout(WATCH_SECONDS);
        tokio::spawn(async move {
            let mut last_error = None;
            loop {
                let follow = async {
                    let mut events = pin!(watcher(api.clone(), config.clone()));
                    loop {
                        match events.next().await? {
                            Ok(event) => writer.apply_watcher_event(&event),
                            Err(error) => return Some(error.to_string()),
                        }
                    }
                };
                let error =
                    tokio::select! { error = follow => error, () = trouble.notified() => None };
                if let Some(error) = error.filter(|error| last_error.as_ref() != Some(error)) {
                    tracing::warn!(
                        "cannot watch {}: {}",
                        resource.plural,
                        last_error.insert(error)
                    );
                }
                tokio::time::sleep(WATCH_RETRY).await;
            }
        });
        let _ = store.wait_until_ready().await;
        store
    }

    /// Runs a round's first call with a short timeout, and restarts the watches if it fails. On its
    /// own, a watch takes a minute to notice a partition.
    pub async fn probe<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let answer =
            tokio::time::timeout(PROBE_TIMEOUT, call).await.unwrap_or_else(|late| Err(late.into()));
        answer.inspect_err(|_| self.trouble.notify_waiters())
    }
}
