//! Giving each confined process a user that nothing else on the host has.
//!
//! Processes of one user can kill each other, and share the kernel's limits. A user is reserved by a
//! lock on one byte of an empty file, so a reservation needs no room on any disk and ends with its
//! last holder. A process can outlive the holder of its reservation, so a user that still has a
//! process is taken too.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::unistd::{self, Gid, setgroups, setresgid, setresuid};
use rustix::io::Errno;
use rustix::process::{Uid, getpriority_user};
use serde::{Deserialize, Serialize};

use crate::ipc::Fd;
use crate::lock;

/// The file whose byte locks are the reservations. Only root can open it, since another user's lock would keep
/// backends from starting.
const LOCK_FILE: &str = "/run/bulkhead-users.lock";

/// A user id and a group id to run as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
}

/// Bulkhead takes two ranges of ids, one for tenders and one for VMMs, which distributions and systemd leave
/// unused. Two different numbers can map to the same id, so an id is used only with a [`Reservation`].
impl Account {
    const RANGE: u64 = 1 << 26;

    pub fn for_tender(number: u64) -> Self {
        Self::numbered(0x7000_0000, number)
    }

    pub fn for_vmm(number: u64) -> Self {
        Self::numbered(0x7400_0000, number)
    }

    /// The following id of the same range. Each range starts at a multiple of its length.
    fn next(self) -> Self {
        Self::numbered(self.uid - self.uid % Self::RANGE as u32, u64::from(self.uid) + 1)
    }

    fn numbered(first: u32, number: u64) -> Self {
        let id = first + (number % Self::RANGE) as u32;
        Self { uid: id, gid: id }
    }

    pub(super) fn assume(self, group: Option<u32>) -> nix::Result<()> {
        let (uid, gid) = (unistd::Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        setgroups(group.map(Gid::from_raw).as_slice())?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)
    }
}

/// Why no user could be reserved.
#[derive(Debug, thiserror::Error)]
pub enum ReserveError {
    #[error("cannot reserve a user in {LOCK_FILE}")]
    Lock(#[from] io::Error),
    #[error("every user of Bulkhead's range is taken")]
    Exhausted,
}

/// The exclusive use of a user id, which lasts while any copy of this value exists. A confined process must never
/// get a copy, since the descriptor would let it lock every other user id.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reservation {
    pub account: Account,
    lock: Fd,
}

impl Reservation {
    /// Reserves `preferred`, or else the next free user of its range.
    pub fn first_free(preferred: Account) -> Result<Self, ReserveError> {
        let mut account = preferred;
        for _ in 0..Account::RANGE {
            if let Some(reserved) = Self::resume(account)?.filter(|_| !has_process(account)) {
                return Ok(reserved);
            }
            account = account.next();
        }
        Err(ReserveError::Exhausted)
    }

    /// Reserves a user that the caller's own processes may already have. None if another has reserved it.
    pub fn resume(account: Account) -> Result<Option<Self>, ReserveError> {
        fs::create_dir_all(Path::new(LOCK_FILE).with_file_name(""))?;
        let file = File::options().append(true).create(true).mode(0o600).open(LOCK_FILE)?;
        let is_ours = lock::description::own(&file, account.uid.into())?;
        Ok(is_ours.then(|| Self { account, lock: file.into() }))
    }
}

/// Whether any process runs as this user. `getpriority` has the kernel search, which spares a walk through `/proc`.
fn has_process(account: Account) -> bool {
    getpriority_user(Uid::from_raw(account.uid)) != Err(Errno::SRCH)
}
