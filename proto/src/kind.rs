//! The kinds, as the descriptors tell of them.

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

static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let resource =
        POOL.get_message_by_name("bulkhead.v1alpha1.Resource").expect("the schema has Resource");
    let kind = |field: FieldDescriptor| {
        let message = field.kind().as_message()?.clone();
        Some(Kind {
            name: message.name().into(),
            tag: field.number(),
            rule: option(&message.options(), "kind_rule"),
            message,
        })
    };
    resource.fields().filter_map(kind).collect()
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

#[derive(Debug)]
pub struct Kind {
    pub name: String,
    /// Its field in `Resource`.
    pub tag: u32,
    pub rule: KindRule,
    pub message: MessageDescriptor,
}

impl Kind {
    pub fn all() -> &'static [Self] {
        &KINDS
    }

    /// By its name in any case, its plural or its short name.
    pub fn find(typed: &str) -> Result<&'static Self, Invalid> {
        let is_it = |kind: &&Self| {
            [&kind.name, &kind.rule.plural, &kind.rule.short_name]
                .iter()
                .any(|name| name.eq_ignore_ascii_case(typed))
        };
        let names = || nearest(typed, KINDS.iter().map(|kind| &kind.name));
        KINDS.iter().find(is_it).ok_or_else(|| {
            Invalid::new("kind", format!("there is no kind {}{}", quoted(typed), names()))
        })
    }

    /// For names that the program itself spells.
    pub fn named(name: &str) -> &'static Self {
        Self::find(name).expect("the schema has the kind")
    }

    pub fn lower(&self) -> String {
        self.name.to_lowercase()
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.tag == other.tag
    }
}

impl Eq for Kind {}

impl Ord for Kind {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.tag.cmp(&other.tag)
    }
}

impl PartialOrd for Kind {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(message: &MessageDescriptor) -> Vec<(u32, String)> {
        message.fields().map(|field| (field.number(), field.name().to_owned())).collect()
    }

    #[test]
    fn every_kind_has_the_shape_that_generic_code_assumes() {
        let shape = |name: &str| {
            numbered(&POOL.get_message_by_name(&format!("bulkhead.v1alpha1.{name}")).unwrap())
        };
        for kind in Kind::all() {
            assert_eq!(numbered(&kind.message), shape("Object"), "{}", kind.name);
            let status = kind.message.get_field_by_name("status").unwrap().kind();
            assert_eq!(
                numbered(status.as_message().unwrap())[..3],
                shape("CommonStatus"),
                "{}",
                kind.name
            );
            assert_eq!(Kind::find(&kind.rule.short_name), Ok(kind));
            for column in &kind.rule.columns {
                column.path.split('.').fold(
                    prost_reflect::Kind::Message(kind.message.clone()),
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
