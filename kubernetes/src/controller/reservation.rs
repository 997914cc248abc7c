//! Reservation pods. Each runs nothing and requests one machine's processors and memory, so that the scheduler and the
//! quotas count the machine.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_proto::{API_VERSION, Key, Kind, quantity};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::reflector::ObjectRef;
use serde_json::{Value, json};

use super::Round;
use super::obstacle::{Obstacle, pending};
use crate::cluster::unless_stale;
use crate::error::Error;
use crate::item::{Item, NODE};
use crate::resources::resource;
use crate::size::Size;

/// The label of a reservation pod. Its value is the machine's name.
pub const LABEL: &str = "bulkhead.dev/machine";

const RETRY: Duration = Duration::from_secs(5);

/// The pods that the cluster recently refused to create, by name, with the time and the reason.
pub type Refusals = RefCell<HashMap<String, (Instant, String)>>;

pub fn pods() -> ApiResource {
    resource("", "Pod", "pods")
}

/// The name of a machine's pod. A pod's requests cannot change, so each size has its own pod.
fn name(machine: &Item, Size { vcpus, bytes }: Size) -> String {
    let identity = format!("{} {vcpus} {bytes}", machine.raw.uid().unwrap_or_default());
    format!("machine-{}-{:08x}", machine.key.name, crc32fast::hash(identity.as_bytes()))
}

/// The size of the machine's VMM, as its status reports. Until the node has accepted the present spec, this assumes
/// that the VMM uses all that is reserved.
fn in_use(machine: &Item) -> Size {
    let status = machine.status();
    if status["observedGeneration"].as_i64() != machine.raw.metadata.generation
        || machine.object.is_err()
    {
        return machine.placement.reserved.unwrap_or_default();
    }
    let bytes = quantity::bytes(status["memory"].as_str().unwrap_or_default());
    Size { vcpus: status["vcpus"].as_u64().unwrap_or_default(), bytes }
}

fn needed(machine: &Item) -> Size {
    in_use(machine).join(machine.spec().as_ref().map(Size::of).unwrap_or_default())
}

fn affinity(node: Option<&str>) -> Value {
    let term = node.map(|node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}));
    term.map_or(Value::Null, |term| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}))
}

/// Whether the pod reserves at least `size`. This reads the pod's actual requests, since someone may have resized it.
fn has_room_for(pod: &DynamicObject, size: Size) -> bool {
    let requests = &pod.data["spec"]["containers"][0]["resources"]["requests"];
    let [vcpus, bytes] =
        ["cpu", "memory"].map(|name| quantity::bytes(requests[name].as_str().unwrap_or_default()));
    Size { vcpus, bytes }.covers(size)
}

impl Round<'_> {
    fn pod(&self, machine: &Item, size: Size) -> Option<Arc<DynamicObject>> {
        self.pods
            .get(&ObjectRef::new_with(&name(machine, size), pods()).within(&machine.key.namespace))
    }

    pub(super) fn scheduled_node(&self, user: &Item) -> Option<String> {
        let pod = (user.key.kind == Kind::Machine).then(|| self.pod(user, needed(user)))??;
        pod.data["spec"]["nodeName"].as_str().map(String::from)
    }

    /// Reserves room for a machine that has no node yet. Returns the node and the size.
    pub(super) async fn find_room(
        &self,
        machine: &Item,
        required: Option<&str>,
    ) -> Result<Result<(String, Size), Obstacle>, Error> {
        let size = needed(machine);
        Ok(self.reserve(machine, size, required).await?.map(|node| (node, size)))
    }

    /// Maintains the reservation pod of a machine that has a node. Returns the size that is reserved from now on.
    pub(super) async fn keep_room(&self, machine: &Item) -> Result<Option<Size>, Error> {
        let reserved = machine.placement.reserved;
        let needed = needed(machine);
        // Create the pod again if it was evicted.
        if let Some(size) = reserved {
            let _ = self.reserve(machine, size, machine.node()).await?;
        }
        if reserved.unwrap_or_default() == needed {
            return Ok(reserved);
        }
        // The size has changed. Keep the old pod until the new pod is scheduled, or some other pod could take the room.
        // Give up the old pod early only if there is no room for both.
        Ok(match self.reserve(machine, needed, machine.node()).await? {
            Ok(_) => Some(needed),
            Err((_, "Scheduling", _)) => reserved,
            Err(_) if reserved.is_some_and(|size| size.covers(needed)) => Some(needed),
            Err(_) => reserved.filter(|_| in_use(machine) != Size::default()),
        })
    }

    async fn reserve(
        &self,
        machine: &Item,
        size: Size,
        required: Option<&str>,
    ) -> Result<Result<String, Obstacle>, Error> {
        let waiting = pending("Scheduling", "the scheduler has yet to find room for it");
        let Some(pod) = self.pod(machine, size) else {
            return Ok(Err(self.make_pod(machine, size, required).await?.unwrap_or(waiting)));
        };
        let node = pod.data["spec"]["nodeName"].as_str();
        let is_astray = node.map_or(pod.data["spec"]["affinity"] != affinity(required), |node| {
            required.is_some_and(|required| required != node)
        });
        let has_ended =
            matches!(pod.data["status"]["phase"].as_str(), Some("Failed" | "Succeeded"));
        if is_astray || has_ended || !has_room_for(&pod, size) {
            return self.cluster.delete(&pods(), &pod, None).await.map(|()| Err(waiting));
        }
        let mut conditions = pod.data["status"]["conditions"].as_array().into_iter().flatten();
        let refusal = conditions
            .find(|condition| condition["reason"] == "Unschedulable")
            .and_then(|condition| condition["message"].as_str());
        Ok(node
            .map(String::from)
            .ok_or(refusal.map_or(waiting, |message| pending("Unschedulable", message))))
    }

    async fn make_pod(
        &self,
        machine: &Item,
        size: Size,
        required: Option<&str>,
    ) -> Result<Option<Obstacle>, Error> {
        // Evicted pods are recreated first. Otherwise evicting one machine's pod would free its
        // quota for another machine.
        let is_uncounted = |other: &Item| {
            other.key.namespace == machine.key.namespace
                && other.key != machine.key
                && !other.is_being_deleted()
                && other.placement.reserved.is_some_and(|size| self.pod(other, size).is_none())
        };
        if machine.placement.reserved != Some(size)
            && let Some(other) = self.items.values().find(|other| is_uncounted(other))
        {
            return Ok(Some(pending(
                "Scheduling",
                format!("{} is to get its pod back first", other.key),
            )));
        }
        let pod = self.new_pod(machine, size, required);
        self.refusals.borrow_mut().retain(|_, (at, _)| at.elapsed() < RETRY);
        if !self.refusals.borrow().contains_key(&pod.name_any()) {
            match self
                .cluster
                .api(&pods(), &machine.key.namespace)
                .create(&Default::default(), &pod)
                .await
            {
                // For example, the pod would exceed a quota.
                Err(kube::Error::Api(refusal)) if refusal.code == 403 => {
                    self.refusals
                        .borrow_mut()
                        .insert(pod.name_any(), (Instant::now(), refusal.message));
                }
                other => drop(unless_stale(other)?),
            }
        }
        Ok(self
            .refusals
            .borrow()
            .get(&pod.name_any())
            .map(|(_, message)| pending("Refused", message)))
    }

    fn new_pod(&self, machine: &Item, size: Size, required: Option<&str>) -> DynamicObject {
        let amounts =
            json!({"cpu": size.vcpus.to_string(), "memory": format!("{}Mi", size.bytes >> 20)});
        // A machine stays on its node even if that node fails, so its pod must not be evicted either. Once the machine
        // is placed, its pod tolerates every taint, so that it can be recreated on a cordoned node.
        let tolerate = |taint| json!({"key": format!("node.kubernetes.io/{taint}"), "operator": "Exists", "effect": "NoExecute"});
        let tolerations = if machine.node().is_some() {
            json!([{"operator": "Exists"}])
        } else {
            json!(["not-ready", "unreachable"].map(tolerate))
        };
        let mut pod = DynamicObject::new(&name(machine, size), &pods()).data(json!({"spec": {
            "nodeSelector": {NODE: "true"},
            "affinity": affinity(required),
            "tolerations": tolerations,
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "reservation",
                "image": self.options.pause_image,
                "resources": {"requests": amounts, "limits": amounts},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        }}));
        pod.labels_mut().insert(LABEL.into(), machine.key.name.clone());
        pod.owner_references_mut().push(
            k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference {
                api_version: API_VERSION.into(),
                kind: Kind::Machine.to_string(),
                name: machine.key.name.clone(),
                uid: machine.raw.uid().unwrap_or_default(),
                controller: Some(true),
                ..Default::default()
            },
        );
        pod
    }

    pub(super) async fn drop_stray_pods(&self) -> Result<(), Error> {
        for pod in self.pods.state() {
            let machine = Key::new(
                Kind::Machine,
                &pod.namespace().unwrap_or_default(),
                pod.labels().get(LABEL).map_or("", String::as_str),
            );
            let is_wanted = self.items.get(&machine).is_some_and(|machine| {
                let mut sizes = machine.placement.reserved.into_iter().chain([needed(machine)]);
                sizes.any(|size| name(machine, size) == pod.name_any())
            });
            if !is_wanted {
                self.cluster.delete(&pods(), &pod, None).await?;
            }
        }
        Ok(())
    }
}
