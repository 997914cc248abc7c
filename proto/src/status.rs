//! The phases, condition types and event types. The wire and the store carry them as strings. So a value that only
//! another release knows is preserved, and matches no variant here.

use std::time::SystemTime;

use crate::{CommonStatus, Condition, Object};

/// `status.phase`. A Component has its backend's state there instead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Phase {
    Pending,
    Ready,
    Degraded,
    Failed,
    Terminating,
    /// The only phase of a namespace.
    Active,
    // The next five are for machines.
    Running,
    Stopping,
    Stopped,
    BackOff,
    Succeeded,
    /// On Kubernetes: the object's node does not report, or no longer has the object.
    Lost,
}

/// The `type` of a [`Condition`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum ConditionType {
    Ready,
    /// The backend runs with the present spec.
    UpToDate,
    /// The uplink of a network, or of each of a machine's networks, works.
    Uplinked,
    /// The guests of a network with NAT are told of a resolver.
    HasResolvers,
    /// A volume that was made from a backup has all of it.
    Restored,
    /// A clone that was to be flattened no longer needs its source.
    Flattened,
    /// A repository has freed the chunks of deleted backups.
    Collected,
    /// The backend has a standby.
    Protected,
    /// On Kubernetes: the node's daemon has accepted the present spec.
    Accepted,
}

/// The `type` of an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Severity {
    Normal,
    Warning,
}

impl Condition {
    pub fn is(&self, wanted: ConditionType) -> bool {
        self.r#type.parse() == Ok(wanted)
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

impl Object {
    /// None before the first status, and for a phase that this release does not know.
    pub fn phase(&self) -> Option<Phase> {
        self.status::<CommonStatus>().phase.parse().ok()
    }

    /// The condition as it was last reported, which may have been for an earlier spec.
    pub fn condition(&self, wanted: ConditionType) -> Option<Condition> {
        self.status::<CommonStatus>().conditions.into_iter().find(|condition| condition.is(wanted))
    }

    /// Whether the condition holds for the present spec.
    pub fn has_condition(&self, wanted: ConditionType) -> bool {
        let status: CommonStatus = self.status();
        status.observed_generation == self.meta().generation
            && status.conditions.iter().any(|condition| condition.is(wanted) && condition.holds())
    }

    /// The `reason` of the last reported Ready condition. Empty if the object was ready, or has no such condition.
    pub fn unready_reason(&self) -> String {
        self.condition(ConditionType::Ready).map(|ready| ready.reason).unwrap_or_default()
    }
}

/// The present time, as metadata and conditions spell it.
pub fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::{Key, Kind};

    #[test]
    fn words_of_another_release_match_nothing_and_are_kept() {
        let condition =
            Condition { r#type: "Replicated".into(), status: "True".into(), ..Default::default() };
        let status = CommonStatus {
            phase: "Migrating".into(),
            conditions: vec![condition],
            observed_generation: 0,
        };
        let key = Key::new(Kind::Volume, "default", "data");
        let sent = Object { status: status.encode_to_vec(), ..Object::new(&key, &()) };
        let received = Object::from_resource(&sent.to_resource()).unwrap();
        assert_eq!(received.phase(), None);
        assert!(!received.has_condition(ConditionType::Ready));
        assert_eq!(received.status::<CommonStatus>(), status);
    }
}
