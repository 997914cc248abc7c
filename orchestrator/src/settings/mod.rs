//! Parsers for the settings that both a flag and a manifest can give.

pub mod id_rules;

use bulkhead_backends::config::MAX_TAG_BYTES;
use nix::unistd::{Group, User};

pub fn mode(typed: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(typed, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("must be octal, up to 777")
}

/// A share's tag. Only plain characters are allowed, since it goes into a VMM's options.
pub fn tag(typed: &str) -> Result<String, &'static str> {
    let is_plain = typed.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let fits = is_plain && (1..=MAX_TAG_BYTES).contains(&typed.len());
    fits.then(|| typed.into())
        .ok_or("must be 1 to 36 letters, digits, dots, hyphens and underscores")
}

/// `USER`, `USER:GROUP` or `:GROUP`, by name or number, as `chown` takes them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Owner {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

pub fn owner(typed: &str) -> Result<Owner, String> {
    let (user, group) = typed.split_once(':').unwrap_or((typed, ""));
    let uid = id(user, "user", |name| Some(User::from_name(name).ok()??.uid.as_raw()))?;
    let gid = id(group, "group", |name| Some(Group::from_name(name).ok()??.gid.as_raw()))?;
    Ok(Owner { uid, gid })
}

fn id(
    name: &str,
    kind: &str,
    look_up: impl Fn(&str) -> Option<u32>,
) -> Result<Option<u32>, String> {
    if name.is_empty() {
        return Ok(None);
    }
    // Refuse `u32::MAX`, which `chown` takes to mean "leave the id unchanged".
    let id = name.parse().ok().or_else(|| look_up(name)).filter(|&id| id != u32::MAX);
    id.map(Some).ok_or_else(|| format!("there is no {kind} {name}"))
}
