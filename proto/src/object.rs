//! Handling an object of any kind.

use std::fmt;
use std::sync::LazyLock;

use prost::Message;
use prost::encoding::{decode_key, message};
use prost_reflect::{DynamicMessage, SerializeOptions};

use crate::{API_VERSION, Invalid, Kind, Metadata, Object, Reference, Resource};

/// What names an object. Keys sort by kind, then namespace, then name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Key {
    /// The namespace is dropped for a kind that has none.
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: if kind.rule().host_wide { "" } else { namespace }.into(),
            name: name.into(),
        }
    }

    /// The key of the Namespace object of this name.
    pub fn of_namespace(name: &str) -> Self {
        Self::new(Kind::Namespace, "", name)
    }

    pub fn reference(&self) -> Reference {
        Reference {
            kind: self.kind.to_string(),
            namespace: self.namespace.clone(),
            name: self.name.clone(),
        }
    }
}

/// As on the command line: `volume/data`.
impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.kind.lower(), self.name.escape_debug())
    }
}

/// Except for `from_resource`, these methods assume that the object's kind is valid, and may panic if it is not.
impl Object {
    pub fn new(key: &Key, spec: &impl Message) -> Self {
        let metadata = Metadata {
            name: key.name.clone(),
            namespace: key.namespace.clone(),
            ..Metadata::default()
        };
        let api_version = API_VERSION.into();
        let kind = key.kind.to_string();
        Self {
            api_version,
            kind,
            metadata: Some(metadata),
            spec: spec.encode_to_vec(),
            status: Vec::new(),
        }
    }

    /// Converts a resource, and checks its kind. `apiVersion` and `kind` may be empty, since the field of `Resource`
    /// that is set already gives the kind.
    pub fn from_resource(resource: &Resource) -> Result<Self, Invalid> {
        let bytes = resource.encode_to_vec();
        let mut rest = bytes.as_slice();
        let kind = decode_key(&mut rest)
            .ok()
            .and_then(|(tag, _)| Kind::ALL.into_iter().find(|kind| kind.tag() == tag));
        let (kind, object) = kind
            .zip(Self::decode_length_delimited(rest).ok())
            .ok_or_else(|| Invalid::new("kind", "is missing"))?;
        for (field, given, expected) in
            [("apiVersion", &object.api_version, API_VERSION), ("kind", &object.kind, kind.name())]
        {
            if !given.is_empty() && given != expected {
                return Err(Invalid::new(field, format!("must be {expected}")));
            }
        }
        Ok(Self { api_version: API_VERSION.into(), kind: kind.to_string(), ..object })
    }

    pub fn encode_as_resource(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        message::encode(self.kind().tag(), self, &mut bytes);
        bytes
    }

    pub fn to_resource(&self) -> Resource {
        Resource::decode(self.encode_as_resource().as_slice()).unwrap_or_default()
    }

    pub fn kind(&self) -> Kind {
        Kind::find(&self.kind).expect("the kind was checked when the object was read")
    }

    /// The object that this one is derived from, if any.
    pub fn owner(&self) -> Option<Key> {
        let (kind, name) = self.meta().owner.split_once('/')?;
        Some(Key::new(Kind::find(kind).ok()?, &self.meta().namespace, name))
    }

    pub fn key(&self) -> Key {
        Key::new(self.kind(), &self.meta().namespace, &self.meta().name)
    }

    pub fn meta(&self) -> &Metadata {
        static EMPTY: LazyLock<Metadata> = LazyLock::new(Metadata::default);
        self.metadata.as_ref().unwrap_or(&EMPTY)
    }

    pub fn meta_mut(&mut self) -> &mut Metadata {
        self.metadata.get_or_insert_default()
    }

    pub fn is_being_deleted(&self) -> bool {
        !self.meta().deletion_timestamp.is_empty()
    }

    pub fn spec<T: Message + Default>(&self) -> T {
        T::decode(self.spec.as_slice()).unwrap_or_default()
    }

    pub fn status<T: Message + Default>(&self) -> T {
        T::decode(self.status.as_slice()).unwrap_or_default()
    }

    pub fn dynamic(&self) -> DynamicMessage {
        let message = self.kind().message();
        DynamicMessage::decode(message.clone(), self.encode_to_vec().as_slice())
            .unwrap_or_else(|_| DynamicMessage::new(message.clone()))
    }

    /// Replaces the object with `message`. It goes through the kind's generated type, which sorts
    /// map entries.
    pub fn set_dynamic(&mut self, message: &DynamicMessage) {
        if let Ok(changed) = message
            .transcode_to::<Self>()
            .map_err(drop)
            .and_then(|changed| Self::from_resource(&changed.to_resource()).map_err(drop))
        {
            *self = changed;
        }
    }

    /// The object as in a manifest. `complete` includes the fields that are zero or empty.
    pub fn to_json(&self, complete: bool) -> serde_json::Value {
        let options =
            SerializeOptions::new().skip_default_fields(!complete).stringify_64_bit_integers(false);
        let mut json = self
            .dynamic()
            .serialize_with_options(serde_json::value::Serializer, &options)
            .unwrap_or_default();
        for map in ["/metadata/labels", "/metadata/annotations"] {
            if let Some(entries) = json.pointer_mut(map) {
                entries.sort_all_objects();
            }
        }
        json
    }
}
