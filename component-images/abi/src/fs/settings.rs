//! The policy of a share.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

/// Each way, for users and for groups.
pub const MAX_ID_RULES: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareSettings {
    pub read_only: bool,
    pub cache: CacheMode,
    pub xattrs: bool,
    /// Without these, a tenant keeps such locks to itself.
    pub posix_locks: bool,
    pub flocks: bool,
    pub readdirplus: bool,
    pub submounts: bool,
    pub uids: IdRules,
    pub gids: IdRules,
}

/// What a tenant may keep.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CacheMode {
    Never,
    /// Nothing either. But a tenant that could then map no file keeps its bytes, and asks before each
    /// read whether the file has changed.
    Shared,
    /// Names and attributes for a second, and a file's bytes until it changes or is opened again.
    Auto,
    /// Names and attributes for a day, and no bytes.
    Metadata,
    Always,
}

/// An id that no range covers stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRules {
    pub to_host: Vec<IdRange>,
    pub to_guest: Vec<IdRange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    pub first: u32,
    pub last: u32,
    /// What the first becomes. Without one, these ids can own nothing.
    pub becomes: Option<u32>,
    /// The others become the same.
    pub squashes: bool,
}

impl IdRules {
    pub fn on_host(&self, id: u32) -> Option<u32> {
        translate(&self.to_host, id)
    }

    pub fn in_guest(&self, id: u32) -> u32 {
        translate(&self.to_guest, id).unwrap_or(id)
    }
}

fn translate(ranges: &[IdRange], id: u32) -> Option<u32> {
    match ranges.iter().find(|range| (range.first..=range.last).contains(&id)) {
        None => Some(id),
        Some(range) if range.squashes => range.becomes,
        Some(range) => range.becomes?.checked_add(id - range.first),
    }
}
