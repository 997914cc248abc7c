//! What a backup has, and the JSON in which a repository keeps its [`BackupRecord`].

use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor};

use crate::kind::POOL;
use crate::{BackupRecord, BackupStatus, Source, StoredVolume};

impl BackupStatus {
    /// What the volume of this name gets if it is restored from `source`.
    pub fn volume_for(&self, source: &Source, name: &str) -> Option<&StoredVolume> {
        match (&self.volumes[..], source.volume.as_str()) {
            ([only], "") => Some(only),
            (all, "") => all.iter().find(|stored| stored.name == name),
            (all, named) => all.iter().find(|stored| stored.name == named),
        }
    }
}

impl StoredVolume {
    /// The size of the least volume that holds it.
    pub fn least_size(&self) -> u64 {
        self.bytes.max(1 << 20)
    }
}

fn descriptor() -> MessageDescriptor {
    POOL.get_message_by_name("bulkhead.v1alpha1.BackupRecord").expect("the schema has it")
}

impl BackupRecord {
    /// Fields that a later release has added are dropped.
    pub fn from_json(json: &[u8]) -> serde_json::Result<Self> {
        let options = DeserializeOptions::new().deny_unknown_fields(false);
        let json = &mut serde_json::Deserializer::from_slice(json);
        let message = DynamicMessage::deserialize_with_options(descriptor(), json, &options)?;
        Ok(message.transcode_to().expect("the descriptor is this type's own"))
    }

    /// The record on one line.
    pub fn to_json(&self) -> String {
        let mut message = DynamicMessage::new(descriptor());
        message.transcode_from(self).expect("the descriptor is this type's own");
        serde_json::to_string(&message).expect("every message has a JSON form")
    }
}
