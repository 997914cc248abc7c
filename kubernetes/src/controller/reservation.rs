//! The pods that stand for machines, so that the scheduler and the quotas count them. They run nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_proto::{API_VERSION, Key, Kind, MachineSpec, quantity};
use kube::ResourceExt;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Preconditions};
use kube::runtime::reflector::ObjectRef;
use serde_json::{Value, json};

use super::Round;
use super::placement::{Obstacle, pending};
use crate::Error;
use crate::cluster::{resource, unless_stale};
use crate::item::{Item, NODE, size};

/// It has the machine's name.
pub const LABEL: &str = "bulkhead.dev/machine";

const RETRY: Duration = Duration::from_secs(5);

/// By name, the pods that the cluster would not make just now, with the reason.
pub type Refusals = RefCell<HashMap<String, (Instant, String)>>;

pub fn pods() -> ApiResource {
    resource("", "Pod", "pods")
}

/// A pod's requests cannot change, so each size has its own.
fn name(machine: &Item, size: &str) -> String {
    let identity = format!("{}{size}", machine.raw.uid().unwrap_or_default());
    format!("machine-{}-{:08x}", machine.key.name, crc32fast::hash(identity.as_bytes()))
}

/// Those that it wants, has been given room for, and runs with.
fn names(machine: &Item) -> Vec<String> {
    let status = machine.status();
    let running = status["memory"].as_str().map(|memory| MachineSpec {
        vcpus: status["vcpus"].as_u64().map(|vcpus| vcpus as u32),
        memory: memory.into(),
        ..MachineSpec::default()
    });
    let sizes = [machine.spec(), running].into_iter().flatten().map(|spec| size(&spec));
    sizes.chain(machine.placement.reserved.clone()).map(|size| name(machine, &size)).collect()
}

fn affinity(node: Option<&str>) -> Value {
    let term = node.map(|node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}));
    term.map_or(Value::Null, |term| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}))
}

/// It may have been resized.
fn has_room_for(pod: &DynamicObject, spec: &MachineSpec) -> bool {
    let requests = &pod.data["spec"]["containers"][0]["resources"]["requests"];
    let [cpu, memory] =
        ["cpu", "memory"].map(|name| quantity::bytes(requests[name].as_str().unwrap_or_default()));
    cpu >= spec.vcpus().into() && memory >= quantity::bytes(&spec.memory)
}

impl Round<'_> {
    fn pod(&self, machine: &Item, spec: &MachineSpec) -> Option<Arc<DynamicObject>> {
        self.pod_named(machine, &name(machine, &size(spec)))
    }

    fn pod_named(&self, machine: &Item, name: &str) -> Option<Arc<DynamicObject>> {
        self.pods.get(&ObjectRef::new_with(name, pods()).within(&machine.key.namespace))
    }

    pub(super) fn scheduled_node(&self, user: &Item) -> Option<String> {
        let spec = user.spec().filter(|_| user.key.kind.name == "Machine")?;
        self.pod(user, &spec).filter(|pod| has_room_for(pod, &spec))?.data["spec"]["nodeName"]
            .as_str()
            .map(String::from)
    }

    /// Returns the node on which there is room for the machine.
    pub(super) async fn reserve(
        &self,
        machine: &Item,
        spec: &MachineSpec,
        required: Option<&str>,
    ) -> Result<Result<String, Obstacle>, Error> {
        let waiting = pending("Scheduling", "the scheduler has yet to find room for it");
        let Some(pod) = self.pod(machine, spec) else {
            return Ok(Err(self.make_pod(machine, spec, required).await?.unwrap_or(waiting)));
        };
        let node = pod.data["spec"]["nodeName"].as_str();
        let is_astray = node.map_or(pod.data["spec"]["affinity"] != affinity(required), |node| {
            required.is_some_and(|required| required != node)
        });
        let has_ended =
            matches!(pod.data["status"]["phase"].as_str(), Some("Failed" | "Succeeded"));
        if is_astray || has_ended || !has_room_for(&pod, spec) {
            return self.delete_pod(&pod).await.map(|()| Err(waiting));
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
        spec: &MachineSpec,
        required: Option<&str>,
    ) -> Result<Option<Obstacle>, Error> {
        // Or else evicting a machine's pod would free its share of the quota for another.
        let is_uncounted = |other: &Item| {
            let is_running_on = other.placement.reserved.is_some()
                && other.object.is_ok()
                && !other.is_being_deleted();
            other.key.namespace == machine.key.namespace
                && is_running_on
                && names(other).iter().all(|name| self.pod_named(other, name).is_none())
        };
        if machine.placement.reserved.is_none()
            && let Some(other) = self.items.values().find(|other| is_uncounted(other))
        {
            return Ok(Some(pending(
                "Scheduling",
                format!("{} is to get its pod back first", other.key),
            )));
        }
        let pod = self.new_pod(machine, spec, required);
        self.refusals.borrow_mut().retain(|_, (at, _)| at.elapsed() < RETRY);
        if !self.refusals.borrow().contains_key(&pod.name_any()) {
            match self
                .cluster
                .api(&pods(), &machine.key.namespace)
                .create(&Default::default(), &pod)
                .await
            {
                // Over a quota, for one.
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

    fn new_pod(&self, machine: &Item, spec: &MachineSpec, required: Option<&str>) -> DynamicObject {
        let amounts = json!({"cpu": spec.vcpus().to_string(), "memory": spec.memory});
        // The machine stays whatever becomes of its node. One that is placed needs its pod there, cordoned or not.
        let tolerate = |taint| json!({"key": format!("node.kubernetes.io/{taint}"), "operator": "Exists", "effect": "NoExecute"});
        let tolerations = if machine.node().is_some() {
            json!([{"operator": "Exists"}])
        } else {
            json!(["not-ready", "unreachable"].map(tolerate))
        };
        let mut pod = DynamicObject::new(&name(machine, &size(spec)), &pods()).data(json!({"spec": {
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
                kind: "Machine".into(),
                name: machine.key.name.clone(),
                uid: machine.raw.uid().unwrap_or_default(),
                controller: Some(true),
                ..Default::default()
            },
        );
        pod
    }

    async fn delete_pod(&self, pod: &DynamicObject) -> Result<(), Error> {
        let how = DeleteParams::default()
            .grace_period(0)
            .preconditions(Preconditions { uid: pod.uid(), resource_version: None });
        let api = self.cluster.api(&pods(), &pod.namespace().unwrap_or_default());
        unless_stale(api.delete(&pod.name_any(), &how).await).map(drop)
    }

    /// A machine keeps the pod of its last size until it runs with the next.
    pub(super) async fn drop_stray_pods(&self) -> Result<(), Error> {
        for pod in self.pods.state() {
            let machine = Key::new(
                Kind::named("Machine"),
                &pod.namespace().unwrap_or_default(),
                pod.labels().get(LABEL).map_or("", String::as_str),
            );
            if self
                .items
                .get(&machine)
                .is_none_or(|machine| !names(machine).contains(&pod.name_any()))
            {
                self.delete_pod(&pod).await?;
            }
        }
        Ok(())
    }
}
