//! The daemon's statuses and events, as a tenant may see them, in the cluster's objects.

use bulkhead_proto::{
    API_VERSION, CommonStatus, ComponentStatus, ConditionType, EventSpec, Key, Kind, Object, Phase,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Agent, Held, is_ours, stands_for};
use crate::error::Error;
use crate::item::{Item, Items};
use crate::resources::resource;

fn recoveries(key: &Key, held: &Held) -> Option<u64> {
    let first = Key::new(Kind::Component, &key.namespace, &key.name);
    let near = held.range(first..).take_while(|(other, _)| other.name.starts_with(&key.name));
    let mut own = near.filter(|(other, object)| {
        other.kind == Kind::Component
            && other.namespace == key.namespace
            && object.meta().owner == key.to_string()
    });
    own.next().map(|(_, component)| component.status::<ComponentStatus>().recoveries)
}

fn trouble(object: &Object) -> Option<String> {
    let status: CommonStatus = object.redacted().status();
    let unmet = status.conditions.into_iter().find(|condition| {
        !condition.holds()
            && !condition.is(ConditionType::UpToDate)
            && !condition.is(ConditionType::Collected)
    });
    unmet
        .map(|condition| condition.message)
        .or_else(|| (!object.has_condition(ConditionType::Ready)).then(|| "it is starting".into()))
}

impl Agent {
    pub(super) async fn report(
        &self,
        item: &Item,
        held: &Held,
        refusal: Option<&String>,
    ) -> Result<(), Error> {
        let own = held.get(&item.key).filter(|own| stands_for(own, item));
        let status = match (own, refusal) {
            _ if !item.has_home() => self.status_of_copy(item, own, refusal, held),
            _ if !self.lives_here(item) => return Ok(()),
            _ if item.is_being_deleted()
                && (own.is_none() || self.is_being_uninstalled(item).await?) =>
            {
                return self.cluster.set_finalizer(item, false).await;
            }
            (None, refusal) => {
                let (phase, reason) = if item.was_made() {
                    (Phase::Lost, "Missing")
                } else {
                    (Phase::Pending, "NotStarted")
                };
                item.status_with(phase, Err((reason, refusal.map_or("", String::as_str))))
            }
            (Some(own), refusal) => {
                let local: CommonStatus = own.redacted().status();
                if local.observed_generation != own.meta().generation {
                    return Ok(());
                }
                let mut status = own.redacted().to_json(false)["status"].take();
                let copied = local.conditions.iter().map(|condition| {
                    let unmet = (condition.reason.as_str(), condition.message.as_str());
                    item.condition(
                        &condition.r#type,
                        (condition.holds()).then_some(()).ok_or(unmet),
                    )
                });
                let mut accepted = item.condition(
                    ConditionType::Accepted,
                    refusal.map_or(Ok(()), |refusal| Err(("Refused", refusal))),
                );
                accepted["observedGeneration"] = json!(item.raw.metadata.generation);
                status["conditions"] = copied.chain([accepted]).collect();
                // While the present spec is refused, the rest of the status describes an earlier
                // generation.
                let generation = item
                    .raw
                    .metadata
                    .generation
                    .map(|generation| generation - i64::from(refusal.is_some()));
                status["observedGeneration"] = json!(generation);
                status["placement"] = json!(item.placement);
                status["made"] = true.into();
                if let Some(count) = recoveries(&item.key, held) {
                    status["recoveries"] = count.into();
                }
                status
            }
        };
        self.cluster.set_status(item, status).await
    }

    /// The status of an item that is copied to several nodes. Each node has an entry, and the
    /// controller sums them up.
    fn status_of_copy(
        &self,
        item: &Item,
        own: Option<&Object>,
        refusal: Option<&String>,
        held: &Held,
    ) -> Value {
        let mut status = item.status().clone();
        if own.is_none() && refusal.is_none() {
            if let Some(nodes) = status.pointer_mut("/nodes").and_then(Value::as_object_mut) {
                nodes.remove(&self.node);
            }
            return status;
        }
        let trouble =
            refusal.cloned().or(own.and_then(trouble)).map(|trouble| ("trouble", json!(trouble)));
        let recoveries = recoveries(&item.key, held).map(|count| ("recoveries", json!(count)));
        status["nodes"][&self.node] = trouble.into_iter().chain(recoveries).collect();
        status
    }

    pub(super) async fn forward_events(&mut self, items: &Items, held: &Held) -> Result<(), Error> {
        let mut forwarded = std::collections::HashMap::new();
        let mut outcome = Ok(());
        for (key, event) in held.iter().filter(|(key, _)| key.kind == Kind::Event) {
            let owner = event.owner();
            let is_about_ours =
                |owner: &Key| !owner.kind.rule().host_wide && held.get(owner).is_some_and(is_ours);
            let Some(item) = owner.filter(is_about_ours).and_then(|owner| items.get(&owner)) else {
                continue;
            };
            let identity =
                format!("{} {} {}", self.node, key.name, item.raw.uid().unwrap_or_default());
            let version = event.meta().resource_version;
            if self.forwarded.get(&identity) != Some(&version) {
                let spec: EventSpec = event.redacted().spec();
                let Key { kind, namespace, name } = &item.key;
                let event = json!({
                    "metadata": {"name": format!("{name}.{:08x}", crc32fast::hash(identity.as_bytes())), "namespace": namespace},
                    "involvedObject": {"apiVersion": API_VERSION, "kind": kind.name(), "namespace": namespace, "name": name, "uid": item.raw.uid()},
                    "source": {"component": "bulkhead", "host": self.node},
                    "type": spec.r#type,
                    "reason": spec.reason,
                    "message": spec.message,
                    "count": spec.count.min(i32::MAX as u64),
                    "firstTimestamp": event.meta().creation_timestamp,
                    "lastTimestamp": spec.last_time,
                });
                if let Err(error) =
                    self.cluster.apply(&resource("", "Event", "events"), event).await
                {
                    outcome = Err(error);
                    continue;
                }
            }
            forwarded.insert(identity, version);
        }
        self.forwarded = forwarded;
        outcome
    }
}
