//! Hands a node's objects to its daemon, and reports back.
//!
//! It acts only on what the cluster says, and never on what that leaves out. A volume, a share or a
//! machine is deleted when its object says that it is being deleted. One whose object is missing stays.

mod daemon;
mod report;
mod storage;
mod wanted;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bulkhead_proto::{Key, Kind, NetworkSpec, Object, rules, without_paths};
use kube::ResourceExt;

use self::daemon::DaemonClient;
use crate::cluster::{Cluster, Items, plural, resource};
use crate::inventory::{self, Inventory};
use crate::item::{GROUP, Item, KINDS, NODE};
use crate::{Error, repeat};

/// Marks the daemon's objects that are the cluster's. The agent touches no other.
/// It has the uid of the cluster's object.
const LABEL: &str = "bulkhead.dev/cluster";
const RENEWAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// This node's name in the cluster
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: String,
    /// That of the node's `bulkhead serve`
    #[arg(long, value_name = "DIR", default_value = "/var/lib/bulkhead")]
    state_dir: PathBuf,
}

type Held = BTreeMap<Key, Object>;

struct Agent {
    node: String,
    cluster: Cluster,
    daemon: DaemonClient,
    state_dir: PathBuf,
    /// By namespace, the least room for which an object waited in the last round.
    wanted_storage: BTreeMap<String, u64>,
    published: Option<(Inventory, Instant)>,
    /// The version of each of the daemon's events that the cluster has.
    forwarded: HashMap<String, u64>,
}

pub async fn run(Options { node, state_dir }: Options) -> Result<(), Error> {
    let (daemon, cluster) = (DaemonClient::at(&state_dir)?, Cluster::connect().await?);
    let mut agent = Agent {
        node,
        cluster,
        daemon,
        state_dir,
        wanted_storage: BTreeMap::new(),
        published: None,
        forwarded: HashMap::new(),
    };
    repeat(async || agent.round().await).await
}

fn is_ours(object: &Object) -> bool {
    object.meta().labels.contains_key(LABEL)
}

/// A store that was restored from a backup may be deleting an earlier object of the same name.
fn stands_for(object: &Object, item: &Item) -> bool {
    object.meta().labels.get(LABEL).is_some_and(|uid| Some(uid) == item.raw.uid().as_ref())
}

fn labelled(mut object: Object, item: &Item) -> Object {
    object.meta_mut().labels.insert(LABEL.into(), item.raw.uid().unwrap_or_default());
    object
}

/// But for the overlay, which the agent adds.
fn is_open_to_tenants(object: &Object) -> bool {
    let key = object.key();
    if key.kind != Kind::Network {
        return rules::check_open_to_tenants(object).is_ok();
    }
    let mut spec: NetworkSpec = object.spec();
    spec.uplink.take_if(|uplink| uplink.mode == "vxlan");
    rules::check_open_to_tenants(&Object::new(&key, &spec)).is_ok()
}

fn ours(held: &Held) -> impl Iterator<Item = &Object> {
    held.values().filter(|object| is_ours(object))
}

impl Agent {
    async fn round(&mut self) -> Result<(), Error> {
        let (items, mut held) = (self.cluster.items(), self.daemon.list().await?);
        self.publish(&held).await?;
        self.follow_parts(&items, &mut held).await?;
        self.wanted_storage.clear();
        let mut refusals = BTreeMap::new();
        for item in self.assigned(&items, &held) {
            let refusal = match self.hand_over(item, &items, &mut held).await? {
                Ok(()) => continue,
                Err(refusal) => without_paths(&refusal),
            };
            refusals.insert(item.key.clone(), refusal);
        }
        self.drop_unused_copies(&items, &held).await?;
        // Before any finalizer goes, so that no new object of the same name is sent here for nothing.
        self.publish(&held).await?;
        let mut outcome = Ok(());
        for item in items.values().filter(|item| item.key.kind != Kind::Namespace) {
            outcome = outcome.and(self.report(item, &held, refusals.get(&item.key)).await);
        }
        outcome.and(self.forward_events(&items, &held).await)
    }

    fn lives_here(&self, item: &Item) -> bool {
        item.node() == Some(&self.node)
    }

    fn is_sent_by_operator(&self, item: &Item) -> bool {
        item.raw.annotations().get(NODE) == Some(&self.node)
    }

    /// What lives here, and the copies that this or anything else here needs. Each comes after what it names.
    fn assigned<'a>(&self, items: &'a Items, held: &Held) -> Vec<&'a Item> {
        let mut assigned = BTreeMap::new();
        for item in items.values().filter(|item| self.lives_here(item)) {
            let named = item
                .references
                .iter()
                .filter_map(|(_, key)| items.get(key))
                .filter(|named| !named.has_home());
            assigned.extend(named.chain([item]).map(|item| (&item.key, &**item)));
        }
        let copies = items.values().filter(|item| {
            matches!(item.key.kind, Kind::Image | Kind::Network) && !item.has_home()
        });
        assigned.extend(
            copies.filter(|copy| is_used(&copy.key, held)).map(|copy| (&copy.key, &**copy)),
        );
        let mut assigned = Vec::from_iter(assigned.into_values());
        assigned.sort_by_key(|item| KINDS.iter().position(|kind| *kind == item.key.kind));
        assigned
    }

    /// The inner error is for the object's status.
    async fn hand_over(
        &mut self,
        item: &Item,
        items: &Items,
        held: &mut Held,
    ) -> Result<Result<(), String>, Error> {
        let own = held.get(&item.key);
        if item.is_being_deleted() && item.has_home() {
            return match own.filter(|own| stands_for(own, item) && !own.is_being_deleted()) {
                Some(_) if !self.is_being_uninstalled(item).await? => {
                    self.daemon.delete(&item.key).await
                }
                _ => Ok(Ok(())),
            };
        }
        if own.is_some_and(|own| !is_ours(own)) {
            return Ok(Err(format!("the node has a {} of its own", item.key)));
        }
        // Another would hide the loss of the data, or run beside the first.
        if own.is_none() && item.was_made() && item.key.kind != Kind::Network {
            return Ok(Err(format!(
                "the node {} no longer has it; delete it to start afresh",
                self.node
            )));
        }
        // It was declared again, as after the loss of the store. It is the same, even if the new spec is refused.
        if let Some(own) = own.filter(|own| !stands_for(own, item)) {
            let may_be_tenants = item.object.as_ref().ok().is_none_or(is_open_to_tenants)
                && !self.is_sent_by_operator(item);
            if may_be_tenants && !is_open_to_tenants(own) {
                return Ok(Err(format!(
                    "the node has a {} that only the operator may change",
                    item.key
                )));
            }
            if let Err(refusal) = self.store(&labelled(own.clone(), item), held).await? {
                return Ok(Err(refusal));
            }
        }
        let object = match self.wanted(item, items, held) {
            Ok(object) => object,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        for object in self.namespace(&item.key.namespace, items, held).into_iter().chain([object]) {
            if held.get(&object.key()).is_none_or(|own| own.spec != object.spec || !is_ours(own))
                && let Err(refusal) = self.store_within_part(&object, held).await?
            {
                return Ok(Err(refusal));
            }
        }
        Ok(Ok(()))
    }

    async fn store(
        &mut self,
        object: &Object,
        held: &mut Held,
    ) -> Result<Result<(), String>, Error> {
        let namespaces = held.keys().filter(|key| key.kind == Kind::Namespace).count();
        if !Inventory::of(ours(held).chain([object])).fits_a_lease(namespaces) {
            return Ok(Err(format!(
                "the node {} has as many objects as its lease can list",
                self.node
            )));
        }
        Ok(self.daemon.apply(object).await?.map(|stored| _ = held.insert(stored.key(), stored)))
    }

    /// Deleting a definition deletes every object of its kind, which is no wish to lose their data.
    async fn is_being_uninstalled(&self, item: &Item) -> Result<bool, Error> {
        let definitions = resource(
            "apiextensions.k8s.io",
            "CustomResourceDefinition",
            "customresourcedefinitions",
        );
        let name = format!("{}.{GROUP}", plural(item.key.kind));
        let definition = self.cluster.api(&definitions, "").get_metadata_opt(&name).await?;
        Ok(definition.is_none_or(|definition| {
            // It may have been installed again since the item was seen.
            definition.metadata.deletion_timestamp.is_some()
                || definition.creation_timestamp() > item.raw.creation_timestamp()
        }))
    }

    /// A copy has no data of its own.
    async fn drop_unused_copies(&mut self, items: &Items, held: &Held) -> Result<(), Error> {
        let assigned = Vec::from_iter(self.assigned(items, held).into_iter().map(|item| &item.key));
        let is_copy = |key: &Key| matches!(key.kind, Kind::Image | Kind::Network);
        for (key, object) in held.iter().filter(|(key, object)| is_copy(key) && is_ours(object)) {
            if !object.is_being_deleted() && !assigned.contains(&key) && !is_used(key, held) {
                let _ = self.daemon.delete(key).await?;
            }
        }
        Ok(())
    }

    async fn publish(&mut self, held: &Held) -> Result<(), Error> {
        let inventory = Inventory::of(ours(held)).with_storage(self.usages(held));
        if self
            .published
            .as_ref()
            .is_none_or(|(last, at)| *last != inventory || at.elapsed() >= RENEWAL)
        {
            self.cluster
                .watches
                .probe(self.cluster.apply(&inventory::leases(), inventory.to_lease(&self.node)))
                .await?;
            self.published = Some((inventory, Instant::now()));
        }
        Ok(())
    }
}

fn is_used(key: &Key, held: &Held) -> bool {
    let may_use = |user: &Key| {
        matches!(user.kind, Kind::Machine | Kind::Volume)
            && (key.namespace.is_empty() || user.namespace == key.namespace)
    };
    let mut users = held.iter().filter(|(user, _)| may_use(user));
    users.any(|(_, user)| rules::references(user).iter().any(|(_, named)| named == key))
}
