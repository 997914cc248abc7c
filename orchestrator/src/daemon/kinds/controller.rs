//! What each kind of object implements.

use bulkhead_proto::{Invalid, Key, Object};

use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::store::StoreState;

/// An object that is about to be stored, in a state that has all of its request's changes.
pub struct Admission<'a> {
    pub daemon: &'a Daemon,
    pub state: &'a StoreState,
    pub key: &'a Key,
    pub new: &'a Object,
    pub old: Option<&'a Object>,
    pub by_tenant: bool,
}

/// The checks and the reconciler of one kind.
pub trait Controller: Sync {
    /// Fills in what a manifest may leave out, and what the schema has no default for. Called for every object that is
    /// applied, before it is stored.
    fn complete(
        &self,
        _: &Daemon,
        _: &StoreState,
        _new: &mut Object,
        _old: Option<&Object>,
    ) -> Result<(), Invalid> {
        Ok(())
    }

    /// The checks that the schema's rules cannot express. Called only for a spec that is new or has
    /// changed.
    fn admit(&self, _: &Admission) -> Result<(), Invalid> {
        Ok(())
    }

    /// Refuses a deletion for reasons other than dependents. This may wait for a process, so it is
    /// called outside the store's lock.
    fn check_deletion(&self, _: &Daemon, _: &Key) -> Result<(), String> {
        Ok(())
    }

    fn reconcile(&self, _: &mut Pass) -> Next {
        Ok(None)
    }

    /// Removes the processes and files of a deleted object. If this asks for no further pass, the
    /// object is removed.
    fn finalize(&self, _: &mut Pass) -> Next {
        Ok(None)
    }
}

/// Refuses a path that is not a file of the wanted sort.
pub fn check_file(
    field: &str,
    path: &str,
    is_wanted: fn(std::fs::FileType) -> bool,
    sort: &str,
) -> Result<(), Invalid> {
    match std::fs::metadata(path) {
        Ok(file) if is_wanted(file.file_type()) => Ok(()),
        Ok(_) => Err(Invalid::new(field, format!("{path} is not {sort}"))),
        Err(error) => Err(Invalid::new(field, format!("{path}: {error}"))),
    }
}
