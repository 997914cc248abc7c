//! The users that machines' VMMs run as. A machine's ports are given to its user before it starts,
//! so the daemon holds the reservation for as long as the machine is declared.

use std::collections::BTreeMap;
use std::sync::Mutex;

use bulkhead_host::locked;
use bulkhead_host::sandbox::confine::{Account, Reservation, ReserveError};
use bulkhead_proto::{DEFAULT_NAMESPACE, Key, Object};
use bulkhead_vmms::machine::Launch;

use super::layout::StateLayout;
use super::store::Store;

/// The user that is reserved for each machine.
#[derive(Default)]
pub struct VmmUsers(Mutex<BTreeMap<Key, Reservation>>);

impl VmmUsers {
    /// Reserves and returns the user of a machine's VMM. A machine keeps the user that it last ran as, even if the
    /// store has lost the machine and it is declared again. It gets a new user only if another machine has taken the
    /// old user.
    pub fn reserve(
        &self,
        layout: &StateLayout,
        store: &Store,
        machine: &Object,
    ) -> Result<Account, ReserveError> {
        let key = machine.key();
        if let Some(reserved) = locked(&self.0).get(&key) {
            return Ok(reserved.account);
        }
        let run_dir = layout.run_dir(&key);
        let last = Launch::read(&run_dir.dir).ok().and_then(|launch| launch.account);
        let is_running = run_dir.has_processes();
        let preferred = preferred(layout, store, machine);

        let mut users = locked(&self.0);
        if let Some(reserved) = users.get(&key) {
            return Ok(reserved.account);
        }
        let resumed = last.map(Reservation::resume).transpose().map(Option::flatten);
        let reserved = match (resumed, last) {
            (Ok(Some(reserved)), _) => reserved,
            // A running VMM cannot change its user.
            (_, Some(last)) if is_running => return Ok(last),
            (resumed, _) => resumed.and_then(|_| Reservation::first_free(preferred))?,
        };
        let account = reserved.account;
        // Keep no reservation for a machine that is being deleted. Its last pass may be over, and
        // nothing would release it.
        if !machine.is_being_deleted() {
            users.insert(key, reserved);
        }
        Ok(account)
    }

    pub fn release(&self, machine: &Key) {
        locked(&self.0).remove(machine);
    }
}

/// The user that a new machine tries first. The id starts from an offset that differs for each store, since a host may
/// have several stores, or replace a lost store with a new one.
fn preferred(layout: &StateLayout, store: &Store, machine: &Object) -> Account {
    let first = store.get(&Key::of_namespace(DEFAULT_NAMESPACE));
    let store = format!(
        "{}{}",
        layout.root.display(),
        first.as_ref().map_or("", |first| &first.meta().creation_timestamp)
    );
    Account::for_vmm(u64::from(crc32fast::hash(store.as_bytes())) + machine.meta().created_version)
}
