//! Converting a [`BackendStatus`] from and to the JSON that backends speak on their control sockets.

use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor, SerializeOptions};

use crate::kind::POOL;
use crate::{BackendReport, BackendStatus};

impl BackendStatus {
    pub fn descriptor() -> MessageDescriptor {
        POOL.get_message_by_name("bulkhead.v1alpha1.BackendStatus").expect("the schema has it")
    }

    /// Converts from a backend's JSON. Fields that the message does not have are dropped.
    pub fn from_json(json: &serde_json::Value) -> serde_json::Result<Self> {
        let options = DeserializeOptions::new().deny_unknown_fields(false);
        let message = DynamicMessage::deserialize_with_options(Self::descriptor(), json, &options)?;
        Ok(message.transcode_to().expect("the descriptor is this type's own"))
    }

    /// Converts to a backend's JSON. Optional fields that are unset are left out.
    pub fn to_json(&self) -> serde_json::Result<serde_json::Value> {
        let options =
            SerializeOptions::new().skip_default_fields(false).stringify_64_bit_integers(false);
        self.dynamic().serialize_with_options(serde_json::value::Serializer, &options)
    }

    pub(crate) fn dynamic(&self) -> DynamicMessage {
        let mut message = DynamicMessage::new(Self::descriptor());
        message.transcode_from(self).expect("the descriptor is this type's own");
        message
    }
}

impl BackendReport {
    /// The typed status as JSON, or the JSON text of a daemon that sends no typed status.
    pub fn to_json(&self) -> serde_json::Result<serde_json::Value> {
        match &self.status {
            Some(status) => status.to_json(),
            None => serde_json::from_str(&self.status_json),
        }
    }
}
