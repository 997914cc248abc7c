//! The kinds of object, and the options that the protobuf schema gives them and their fields.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, FileDescriptor, MessageDescriptor,
};

use crate::{DESCRIPTORS, FieldRule, Invalid, KindRule, nearest, quoted};

pub(crate) static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(DESCRIPTORS).expect("the build made sound descriptors")
});

/// In the order of [`Kind::ALL`].
static SCHEMAS: LazyLock<[KindSchema; Kind::ALL.len()]> = LazyLock::new(|| {
    let resource =
        POOL.get_message_by_name("bulkhead.v1alpha1.Resource").expect("the schema has Resource");
    Kind::ALL.map(|kind| {
        let field = resource.get_field(kind.tag()).expect("Resource has a field for each kind");
        let message = field.kind().as_message().expect("each kind is a message").clone();
        KindSchema { rule: option(&message.options(), "kind_rule"), message }
    })
});

static RULES: LazyLock<HashMap<String, FieldRule>> = LazyLock::new(|| {
    let fields = POOL.all_messages().flat_map(|message| message.fields().collect::<Vec<_>>());
    fields.map(|field| (field.full_name().into(), option(&field.options(), "rule"))).collect()
});

fn option<T: Message + Default>(options: &DynamicMessage, name: &str) -> T {
    let extension = POOL
        .get_extension_by_name(&format!("bulkhead.v1alpha1.{name}"))
        .expect("the schema has the option");
    options
        .get_extension(&extension)
        .as_message()
        .and_then(|value| value.transcode_to().ok())
        .unwrap_or_default()
}

pub fn rule_of(field: &FieldDescriptor) -> &'static FieldRule {
    &RULES[field.full_name()]
}

/// The comment above a message or a field, on one line.
pub fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let mut locations =
        file.file_descriptor_proto().source_code_info.iter().flat_map(|info| &info.location);
    let text = locations
        .find(|location| location.path == path)
        .map_or("", |location| location.leading_comments());
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// What the protobuf descriptors say of one kind.
struct KindSchema {
    rule: KindRule,
    message: MessageDescriptor,
}

/// The kinds of object. Each discriminant is the kind's field number in `Resource`. The wire and
/// the store carry a kind as its name.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::IntoStaticStr,
)]
pub enum Kind {
    Namespace = 1,
    Image,
    Volume,
    Machine,
    Component,
    Event,
    Credential,
    Network,
    Share,
    VolumeSnapshot,
    Repository,
    Backup,
    BackupSchedule,
}

impl Kind {
    /// In the order of their field numbers.
    pub const ALL: [Self; 13] = [
        Self::Namespace,
        Self::Image,
        Self::Volume,
        Self::Machine,
        Self::Component,
        Self::Event,
        Self::Credential,
        Self::Network,
        Self::Share,
        Self::VolumeSnapshot,
        Self::Repository,
        Self::Backup,
        Self::BackupSchedule,
    ];

    /// Finds a kind by its name in any case, its plural or its short name.
    pub fn find(typed: &str) -> Result<Self, Invalid> {
        let is_it = |kind: &Self| {
            [kind.name(), &kind.rule().plural, &kind.rule().short_name]
                .iter()
                .any(|name| name.eq_ignore_ascii_case(typed))
                || typed.strip_suffix('s').is_some_and(|one| one.eq_ignore_ascii_case(kind.name()))
        };
        Self::ALL.into_iter().find(is_it).ok_or_else(|| {
            let suggestion = nearest(typed, Self::ALL.map(Self::name));
            Invalid::new("kind", format!("there is no kind {}{suggestion}", quoted(typed)))
        })
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn lower(self) -> String {
        self.name().to_lowercase()
    }

    /// The kind's field number in `Resource`.
    pub fn tag(self) -> u32 {
        self as u32
    }

    pub fn rule(self) -> &'static KindRule {
        &self.schema().rule
    }

    pub fn message(self) -> &'static MessageDescriptor {
        &self.schema().message
    }

    /// Whether each object of this kind is served by a backend of its own.
    pub fn has_backend(self) -> bool {
        matches!(self, Self::Volume | Self::Network | Self::Share)
    }

    fn schema(self) -> &'static KindSchema {
        &SCHEMAS[self as usize - 1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(message: &MessageDescriptor) -> Vec<(u32, String)> {
        message.fields().map(|field| (field.number(), field.name().to_owned())).collect()
    }

    #[test]
    fn the_enum_has_exactly_the_kinds_of_the_schema() {
        let resource = POOL.get_message_by_name("bulkhead.v1alpha1.Resource").unwrap();
        let declared = resource
            .fields()
            .map(|field| (field.number(), field.kind().as_message().unwrap().name().to_owned()));
        assert_eq!(Vec::from_iter(declared), Kind::ALL.map(|kind| (kind.tag(), kind.to_string())));
    }

    #[test]
    fn every_kind_has_the_shape_that_generic_code_assumes() {
        let shape = |name: &str| {
            numbered(&POOL.get_message_by_name(&format!("bulkhead.v1alpha1.{name}")).unwrap())
        };
        for kind in Kind::ALL {
            assert_eq!(numbered(kind.message()), shape("Object"), "{}", kind.name());
            let status = kind.message().get_field_by_name("status").unwrap().kind();
            assert_eq!(
                numbered(status.as_message().unwrap())[..3],
                shape("CommonStatus"),
                "{}",
                kind.name()
            );
            assert_eq!(Kind::find(&kind.rule().short_name), Ok(kind));
            for column in &kind.rule().columns {
                column.path.split('.').fold(
                    prost_reflect::Kind::Message(kind.message().clone()),
                    |parent, name| {
                        parent
                            .as_message()
                            .unwrap()
                            .get_field_by_json_name(name)
                            .expect(&column.path)
                            .kind()
                    },
                );
            }
        }
    }
}
