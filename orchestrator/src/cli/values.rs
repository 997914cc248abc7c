//! The values of flags, as typed and as shown.

use bulkhead_abi::blk::SERIAL_BYTES;

pub use bulkhead_client::values::{duration_within, millis, one_of, variant};
use bulkhead_host::sandbox::confine::Account;
use nix::unistd::{Uid, User};

pub use crate::settings::{Owner, mode, owner, tag};

pub fn device(typed: &str) -> Result<String, &'static str> {
    bulkhead_host::tap::check_name(typed).map(|()| typed.into())
}

pub fn serial(typed: &str) -> Result<String, &'static str> {
    let fits = typed.len() <= SERIAL_BYTES
        && typed.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
    fits.then(|| typed.into()).ok_or("must be at most 20 printable ASCII characters")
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
