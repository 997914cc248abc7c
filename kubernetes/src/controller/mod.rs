//! Decides on which node each object lives, and writes the status of the objects that no agent reports on.
//!
//! Every write is conditional on the version of the object that was read, so it is safe to run two controllers.

mod addresses;
mod obstacle;
mod placement;
mod reservation;
mod storage;
mod tenants;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bulkhead_proto::{Key, Kind, Phase, duration};
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::runtime::reflector::Store;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::error::Error;
use crate::inventory::{self, Inventory};
use crate::item::{FINALIZER, Item, Items};
use crate::rounds::{ROUND, repeat};

/// After this long a round leaves the remaining objects to the next, so that decisions rest on
/// fresh data.
const ROUND_SHARE: Duration = Duration::from_secs(2);

/// The flags of `bulkhead-kube controller`.
#[derive(clap::Args)]
pub struct Options {
    /// Report a node's objects as lost once its agent has been silent for so long
    #[arg(long, value_name = "TIME", default_value = "40s", value_parser = duration::parse)]
    lost_after: Duration,
    /// The image of the pods that reserve machines' processors and memory
    #[arg(long, value_name = "IMAGE", default_value = "registry.k8s.io/pause:3.10")]
    pause_image: String,
}

struct NodeState {
    /// None until the node's agent has reported.
    inventory: Option<Inventory>,
    is_labelled: bool,
    is_lost: bool,
}

struct ClusterController {
    options: Options,
    cluster: Cluster,
    leases: Store<DynamicObject>,
    pods: Store<DynamicObject>,
    /// Each lease's version, and when this process first saw that version. The time in the lease is not used, since a
    /// node's clock may be wrong.
    renewals: HashMap<String, (Option<String>, Instant)>,
    last_contact: Instant,
    /// The object at which the last round left off.
    resume_at: Option<Key>,
    refusals: reservation::Refusals,
}

/// The view of the cluster on which one round of the controller bases its decisions.
struct Round<'a> {
    options: &'a Options,
    cluster: &'a Cluster,
    pods: &'a Store<DynamicObject>,
    refusals: &'a reservation::Refusals,
    items: Items,
    nodes: BTreeMap<String, NodeState>,
    /// For each object, the items that refer to it.
    users: BTreeMap<Key, Vec<Rc<Item>>>,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let cluster = Cluster::connect().await?;
    let mut controller = ClusterController {
        leases: cluster.watches.start(inventory::leases(), Some(inventory::NAMESPACE), "").await,
        pods: cluster.watches.start(reservation::pods(), None, reservation::LABEL).await,
        options,
        cluster,
        renewals: HashMap::new(),
        last_contact: Instant::now(),
        resume_at: None,
        refusals: RefCell::default(),
    };
    repeat(async || controller.round().await).await
}

impl ClusterController {
    async fn round(&mut self) -> Result<(), Error> {
        // Check that the API server answers. No agent could renew its lease while the server was away, so after an
        // outage every lease's timeout starts again.
        self.cluster
            .watches
            .probe(async { Ok(self.cluster.client.apiserver_version().await?) })
            .await?;
        if std::mem::replace(&mut self.last_contact, Instant::now()).elapsed() > ROUND * 10 {
            self.renewals.values_mut().for_each(|(_, since)| *since = Instant::now());
        }
        let items = self.cluster.items();
        let nodes = self.nodes();
        // Delete the leases of nodes that are gone, or they would count as nodes again after a
        // restart.
        for lease in
            self.leases.state().iter().filter(|lease| !nodes.contains_key(&lease.name_any()))
        {
            self.cluster.delete(&inventory::leases(), lease, lease.resource_version()).await?;
        }
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for item in items.values() {
            for (_, key) in &item.references {
                users.entry(key.clone()).or_default().push(Rc::clone(item));
            }
        }
        let round = Round {
            options: &self.options,
            cluster: &self.cluster,
            pods: &self.pods,
            refusals: &self.refusals,
            items,
            nodes,
            users,
        };
        let mut outcome = Ok(());
        let began = Instant::now();
        let first = self.resume_at.take();
        for (key, item) in round.items.iter().skip_while(|(key, _)| Some(*key) < first.as_ref()) {
            if began.elapsed() > ROUND_SHARE {
                self.resume_at = Some(key.clone());
                break;
            }
            outcome = outcome.and(round.reconcile(item).await);
        }
        outcome.and(round.divide_storage().await).and(round.drop_stray_pods().await)
    }

    fn nodes(&mut self) -> BTreeMap<String, NodeState> {
        let leases = HashMap::<_, _>::from_iter(
            self.leases.state().into_iter().map(|lease| (lease.name_any(), lease)),
        );
        let registered = self.cluster.nodes();
        // Start from the leases, so that a node whose Node object was deleted still counts while its agent reports.
        let mut nodes = BTreeMap::from_iter(leases.keys().map(|name| (name.clone(), false)));
        nodes
            .extend(registered.iter().map(|(name, (is_labelled, _))| (name.clone(), *is_labelled)));
        self.renewals.retain(|name, _| nodes.contains_key(name));
        let examine = |(name, is_labelled): (String, _)| {
            let lease = leases.get(&name);
            let version = lease.and_then(|lease| lease.resource_version());
            let renewal =
                self.renewals.entry(name.clone()).or_insert((version.clone(), Instant::now()));
            if renewal.0 != version {
                *renewal = (version, Instant::now());
            }
            let inventory = lease.and_then(|lease| Inventory::of_lease(lease));
            (
                name,
                NodeState {
                    inventory,
                    is_labelled,
                    is_lost: renewal.1.elapsed() > self.options.lost_after,
                },
            )
        };
        nodes
            .into_iter()
            .map(examine)
            .filter(|(name, node)| registered.contains_key(name) || !node.is_lost)
            .collect()
    }
}

impl Round<'_> {
    fn users(&self, key: &Key) -> &[Rc<Item>] {
        self.users.get(key).map_or(&[], Vec::as_slice)
    }

    fn is_lost(&self, node: &str) -> bool {
        self.nodes.get(node).is_none_or(|node| node.is_lost)
    }

    /// Takes one step for one item. The write makes a new version, on which a later round takes the
    /// next step.
    async fn reconcile(&self, item: &Item) -> Result<(), Error> {
        let cluster = self.cluster;
        if item.key.kind == Kind::Namespace {
            return self.provide_namespace(item).await;
        }
        if item.is_being_deleted() {
            // While the item's node exists, its agent finishes the deletion. If the operator has deleted the node, that
            // says that the node runs nothing any more, and the controller removes the finalizer.
            let has_holder = item.node().is_some_and(|node| self.nodes.contains_key(node));
            match self.users(&item.key).first() {
                _ if has_holder => {}
                None => return cluster.set_finalizer(item, false).await,
                Some(user) => {
                    let message = format!("it is in use by {}", user.key);
                    return cluster
                        .set_status(
                            item,
                            item.status_with(Phase::Terminating, Err(("InUse", &message))),
                        )
                        .await;
                }
            }
        } else if !item.raw.finalizers().iter().any(|finalizer| finalizer == FINALIZER) {
            return cluster.set_finalizer(item, true).await;
        }

        let (mut placement, obstacle) = self.place(item).await?;
        if item.key.kind == Kind::Network {
            self.give_addresses(item, &mut placement);
        }
        let mut status = match (placement.node.as_deref(), obstacle) {
            (Some(node), _) if self.is_lost(node) => {
                let message = format!(
                    "the node {node} does not report; what it ran may still be running, and is started nowhere else"
                );
                item.status_with(Phase::Lost, Err(("NodeLost", &message)))
            }
            // Once the item is placed, its node's agent writes the rest of the status.
            (Some(_), _) if item.node().is_some() => item.status().clone(),
            (Some(node), _) => item.status_with(
                Phase::Pending,
                Err(("Placed", &format!("the node {node} is to start it"))),
            ),
            (None, Some((phase, reason, message))) => {
                item.status_with(phase, Err((reason, &message)))
            }
            (None, None) => self.summary(item),
        };
        status["placement"] = json!(placement);
        cluster.set_status(item, status).await
    }

    /// Sums up the nodes' entries in the status of an item that is copied to several nodes.
    fn summary(&self, item: &Item) -> Value {
        let copies = item.status()["nodes"].as_object().into_iter().flatten();
        let mut troubles =
            copies.filter(|(node, _)| self.nodes.contains_key(*node)).filter_map(|(node, copy)| {
                let trouble = if self.is_lost(node) {
                    Some("it does not report")
                } else {
                    copy["trouble"].as_str()
                };
                Some(format!("on the node {node}: {}", trouble?))
            });
        match troubles.next() {
            Some(trouble) => item.status_with(Phase::Degraded, Err(("NodeNotReady", &trouble))),
            None => item.status_with(Phase::Ready, Ok(())),
        }
    }
}
