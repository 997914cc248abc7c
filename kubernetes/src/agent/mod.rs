//! Hands a node's objects to its daemon, and reports back.
//!
//! The agent acts only on what the cluster says, and never on what the cluster leaves out. A
//! volume, a share or a machine is deleted when its cluster object is being deleted. If that object
//! is merely missing, the daemon keeps its own.

mod daemon;
mod report;
mod storage;
mod wanted;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bulkhead_proto::{Key, Kind, NetworkSpec, Object, rules, without_paths};
use kube::ResourceExt;

use self::daemon::DaemonClient;
use crate::cluster::Cluster;
use crate::error::Error;
use crate::inventory::{self, Inventory};
use crate::item::{GROUP, Item, Items, KINDS, NODE};
use crate::resources::{plural, resource};
use crate::rounds::repeat;

/// The label that marks a daemon's object as managed by the cluster. The agent touches no object without it. The
/// label's value is the uid of the cluster's object.
const LABEL: &str = "bulkhead.dev/cluster";
const RENEWAL: Duration = Duration::from_secs(2);

/// The flags of `bulkhead-kube agent`.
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
    /// For each namespace, the smallest amount of storage that an object waited for in the last
    /// round.
    wanted_storage: BTreeMap<String, u64>,
    published: Option<(Inventory, Instant)>,
    /// For each of the daemon's events, the version that has been copied to the cluster.
    forwarded: HashMap<String, u64>,
}

pub async fn run(Options { node, state_dir }: Options) -> Result<(), Error> {
    let daemon = DaemonClient::at(&state_dir)?;
    let cluster = Cluster::connect().await?;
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

/// Whether the daemon's object belongs to this very item. The uid decides, because a cluster that
/// was restored from a backup may be deleting an earlier object of the same name.
fn stands_for(object: &Object, item: &Item) -> bool {
    object.meta().labels.get(LABEL).is_some_and(|uid| Some(uid) == item.raw.uid().as_ref())
}

fn labelled(mut object: Object, item: &Item) -> Object {
    object.meta_mut().labels.insert(LABEL.into(), item.raw.uid().unwrap_or_default());
    object
}

/// Whether a tenant could have written the spec. A VXLAN uplink is ignored, since the agent adds
/// it.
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
        let items = self.cluster.items();
        let mut held = self.daemon.list().await?;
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
        // Publish before any finalizer is removed. Otherwise a stale inventory could draw a new
        // object of the same name to this node.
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

    /// The items that live on this node, every repository, and the images and networks that anything here needs a
    /// copy of. Each item comes after those that it refers to.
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
        let copies = items.values().filter(|item| is_copy(&item.key) && !item.has_home());
        let is_needed = |copy: &&Rc<Item>| {
            copy.key.kind == Kind::Repository && !copy.is_being_deleted()
                || is_used(&copy.key, held)
        };
        assigned.extend(copies.filter(is_needed).map(|copy| (&copy.key, &**copy)));
        let mut assigned = Vec::from_iter(assigned.into_values());
        assigned.sort_by_key(|item| KINDS.iter().position(|kind| *kind == item.key.kind));
        assigned
    }

    /// Applies or deletes the item on the daemon. The inner error is a refusal, for the item's
    /// status.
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
        // The daemon once had the object, and has lost it. Refuse to make it again: that would hide the loss of its
        // data, or run a second machine beside the first.
        if own.is_none() && item.was_made() && item.key.kind != Kind::Network {
            return Ok(Err(format!(
                "the node {} no longer has it; delete it to start afresh",
                self.node
            )));
        }
        // The item was declared again, as after the loss of the cluster's store. Relabel the
        // daemon's object first, so that it belongs to the item even if the new spec is refused.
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
        let mut object = match self.wanted(item, items, held) {
            Ok(object) => object,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        // A daemon lists the backups of only those namespaces that it has, so that goes first.
        let restorable = self.complete_restore(item, &mut object, held).await?;
        let namespace = self.namespace(&item.key.namespace, items, held);
        for object in namespace.into_iter().chain(restorable.is_ok().then_some(object)) {
            if held.get(&object.key()).is_none_or(|own| own.spec != object.spec || !is_ours(own))
                && let Err(refusal) = self.store_within_part(&object, held).await?
            {
                return Ok(Err(refusal));
            }
        }
        Ok(restorable)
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

    /// Whether the item's custom resource definition is being deleted. That deletes every object of
    /// the kind, but does not mean that the operator wants their data gone.
    async fn is_being_uninstalled(&self, item: &Item) -> Result<bool, Error> {
        let definitions = resource(
            "apiextensions.k8s.io",
            "CustomResourceDefinition",
            "customresourcedefinitions",
        );
        let name = format!("{}.{GROUP}", plural(item.key.kind));
        let definition = self.cluster.api(&definitions, "").get_metadata_opt(&name).await?;
        Ok(definition.is_none_or(|definition| {
            // A definition that is newer than the item was deleted and installed again, so that counts too.
            definition.metadata.deletion_timestamp.is_some()
                || definition.creation_timestamp() > item.raw.creation_timestamp()
        }))
    }

    /// Deletes the images, networks and repositories that nothing here uses. That is safe, since they hold no
    /// data of their own.
    async fn drop_unused_copies(&mut self, items: &Items, held: &Held) -> Result<(), Error> {
        let assigned = Vec::from_iter(self.assigned(items, held).into_iter().map(|item| &item.key));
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

fn is_copy(key: &Key) -> bool {
    matches!(key.kind, Kind::Image | Kind::Network | Kind::Repository)
}

fn is_used(key: &Key, held: &Held) -> bool {
    let may_use = |user: &Key| {
        matches!(user.kind, Kind::Machine | Kind::Volume | Kind::BackupSchedule)
            && (key.namespace.is_empty() || user.namespace == key.namespace)
    };
    let mut users = held.iter().filter(|(user, _)| may_use(user));
    users.any(|(_, user)| rules::references(user).iter().any(|(_, named)| named == key))
}
