//! The values of flags, as typed and as shown.

use bulkhead_abi::blk::SERIAL_BYTES;
use bulkhead_backends::config::MAX_TAG_BYTES;
pub use bulkhead_client::values::{duration_within, millis, one_of, variant};
use bulkhead_host::sandbox::confine::Account;
use nix::unistd::{Group, Uid, User};

pub fn mode(typed: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(typed, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("must be octal, up to 777")
}

pub fn device(typed: &str) -> Result<String, &'static str> {
    bulkhead_host::tap::check_name(typed).map(|()| typed.into())
}

pub fn serial(typed: &str) -> Result<String, &'static str> {
    let fits = typed.len() <= SERIAL_BYTES
        && typed.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
    fits.then(|| typed.into()).ok_or("must be at most 20 printable ASCII characters")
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
    // To the kernel, the highest number means "leave it as it is".
    let id = name.parse().ok().or_else(|| look_up(name)).filter(|&id| id != u32::MAX);
    id.map(Some).ok_or_else(|| format!("there is no {kind} {name}"))
}

/// Parses `USER[:GROUP]`. The default group is the user's primary one.
pub fn account(typed: &str) -> Result<Account, String> {
    let Owner { uid, gid } = owner(typed)?;
    let uid = uid.ok_or("must name a user")?;
    let own_group =
        || User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid, |user| user.gid.as_raw());
    Ok(Account { uid, gid: gid.unwrap_or_else(own_group) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_are_read_as_chown_reads_them() {
        assert_eq!(owner("root:7"), Ok(Owner { uid: Some(0), gid: Some(7) }));
        assert_eq!(owner(":root"), Ok(Owner { uid: None, gid: Some(0) }));
        assert_eq!(account("123456"), Ok(Account { uid: 123456, gid: 123456 }));
        assert_eq!(owner("no-such-user"), Err("there is no user no-such-user".into()));
        assert!(account("4294967295").is_err());
    }
}
