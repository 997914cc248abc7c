//! The gRPC API and the resource types, and all that follows from their definitions alone.

mod backend;
pub mod duration;
mod kind;
pub mod manifest;
mod object;
pub mod quantity;
mod record;
mod redaction;
pub mod rules;
pub mod selector;
mod status;

#[allow(clippy::large_enum_variant, reason = "generated")]
mod generated {
    tonic::include_proto!("bulkhead.v1alpha1");
    tonic::include_proto!("server/bulkhead.v1alpha1");
}

pub use generated::*;
pub use kind::{Kind, comment, rule_of};
pub use object::Key;
pub use redaction::without_paths;
pub use status::{ConditionType, Phase, Severity, timestamp};

pub const API_VERSION: &str = "bulkhead.dev/v1alpha1";
pub const DEFAULT_NAMESPACE: &str = "default";
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// In an error's metadata: the position, in the request, of the resource that was refused.
pub const INDEX_METADATA: &str = "bulkhead-resource-index";

/// A [`ListResponse`] as the server sends it, with items that are already encoded. Decoding an item would take some
/// twenty allocations, which are slow in the fragmented heap of a large store.
#[derive(Clone, prost::Message)]
pub struct EncodedPage {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    pub items: Vec<prost::bytes::Bytes>,
    #[prost(string, tag = 2)]
    pub next_page_token: String,
    #[prost(uint64, tag = 3)]
    pub resource_version: u64,
}

/// What is wrong with one field.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into() }
    }
}

/// Quotes what a user typed, cut short and with control characters escaped.
pub fn quoted(typed: &str) -> String {
    const SHOWN: usize = 80;
    let cut = if typed.chars().nth(SHOWN).is_some() { "..." } else { "" };
    format!("{:?}{cut}", typed.chars().take(SHOWN).collect::<String>())
}

/// Returns `; did you mean "X"?`, where X is the choice that is nearest to what was typed. Empty if there are no
/// choices.
pub fn nearest<S: AsRef<str>>(typed: &str, choices: impl IntoIterator<Item = S>) -> String {
    let typed: String = typed.chars().take(100).collect::<String>().to_lowercase();
    let likeness =
        |choice: &S| (strsim::jaro_winkler(&typed, &choice.as_ref().to_lowercase()) * -1e6) as i64;
    choices
        .into_iter()
        .min_by_key(likeness)
        .map_or_else(String::new, |choice| format!("; did you mean {:?}?", choice.as_ref()))
}
