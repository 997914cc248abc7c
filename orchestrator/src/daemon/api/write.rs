//! Apply and delete. Each is one transaction, checked in the state that it would leave.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use bulkhead_proto::apply_response::{self, Change};
use bulkhead_proto::{
    ApplyRequest, ApplyResponse, BackupStatus, DeleteRequest, DeleteResponse, INDEX_METADATA,
    Invalid, Key, Kind, Metadata, Object, Phase, Reference, Resource, rules, timestamp,
};
use prost::Message;
use tonic::{Code, Status};

use super::caller::{AccessMode, Caller};
use super::error::invalid;
use super::read::{find, suggestion};
use crate::daemon::context::Daemon;
use crate::daemon::kinds::controller::Admission;
use crate::daemon::kinds::{self, namespace};
use crate::daemon::store::{StoreState, Transaction, dependencies};
use crate::daemon::usage::QuotaUsage;

const MAX_APPLIED: usize = 1000;
/// Enough to delete everything that a namespace can hold.
const MAX_DELETED: usize = 30_000;
/// How long `cancel_deletion` waits for a pass that is removing the object.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

fn check_batch(len: usize, most: usize) -> Result<(), Status> {
    if len > most {
        Err(Status::invalid_argument(format!("a request can name at most {most} objects")))
    } else {
        Ok(())
    }
}

fn refusal(code: Code, Invalid { field, problem }: Invalid) -> Status {
    Status::new(code, format!("{field}: {problem}"))
}

/// Says which of the request's objects an error is about.
fn about(index: usize, key: Option<&Key>) -> impl Fn(Status) -> Status {
    move |error| {
        let name = key.map_or_else(
            || format!("object {}", index + 1),
            |key| format!("{:.80}", key.to_string()),
        );
        let mut error = Status::new(error.code(), format!("{name}: {}", error.message()));
        error.metadata_mut().insert(INDEX_METADATA, index.into());
        error
    }
}

/// Runs the checks that need no other object, and drops the fields that a user may not set.
fn prepare(caller: &Caller, given: Object) -> Result<Object, Status> {
    let Metadata { name, namespace, labels, annotations, resource_version, .. } =
        given.meta().clone();
    let key = caller
        .key(Some(&Reference { kind: given.kind.clone(), namespace, name }), AccessMode::Write)?;
    if key.kind.rule().derived {
        return Err(invalid(Invalid::new(
            "kind",
            format!("{} are made by the daemon, and cannot be applied", key.kind.rule().plural),
        )));
    }
    let mut object = Object { spec: given.spec, ..Object::new(&key, &()) };
    object.metadata =
        Some(Metadata { labels, annotations, resource_version, ..object.meta().clone() });
    if !caller.is_operator() {
        rules::check_open_to_tenants(&object)
            .map_err(|problem| refusal(Code::PermissionDenied, problem))?;
    }
    rules::admit(&mut object).map_err(invalid)?;
    Ok(object)
}

struct Applied {
    key: Key,
    old: Option<Arc<Object>>,
    new: Arc<Object>,
}

impl Applied {
    /// Whether the change makes the store larger. A few bytes of growth are ignored, so that a tenant can still stop a
    /// machine when the disk is full.
    fn takes_room(&self) -> bool {
        const FEW_BYTES: usize = 16;
        self.old.as_ref().is_none_or(|old| self.new.encoded_len() > old.encoded_len() + FEW_BYTES)
    }
}

pub fn apply(
    daemon: &Daemon,
    caller: &Caller,
    request: ApplyRequest,
) -> Result<ApplyResponse, Status> {
    apply_with(daemon, caller, request, |_, _| Ok(()))
}

/// Applies the request in one transaction. The hook `last` is called with the newly created objects, after all objects
/// have been admitted and before the transaction is committed.
pub fn apply_with(
    daemon: &Daemon,
    caller: &Caller,
    request: ApplyRequest,
    last: impl FnOnce(&mut Transaction, &[Arc<Object>]) -> Result<(), Status>,
) -> Result<ApplyResponse, Status> {
    check_batch(request.resources.len(), MAX_APPLIED)?;
    let mut seen = BTreeSet::new();
    let read = |(index, resource): (usize, &Resource)| {
        let given = Object::from_resource(resource).map_err(invalid).map_err(about(index, None))?;
        let key = given.key();
        let object = prepare(caller, given).map_err(about(index, Some(&key)))?;
        if seen.insert(object.key()) {
            Ok(object)
        } else {
            Err(about(index, Some(&key))(invalid(Invalid::new(
                "metadata.name",
                "the object is given twice",
            ))))
        }
    };
    let objects = request.resources.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;

    // Admission stats these paths under the store's lock. Stat them here first, so that a stalled
    // filesystem blocks only this call.
    for path in objects.iter().flat_map(rules::paths) {
        let _ = std::fs::metadata(path);
    }
    let may_add = caller.is_operator() || daemon.layout.has_room();
    let applied = daemon.store.transact(|transaction| {
        let namespaces = objects.iter().map(|object| &object.meta().namespace);
        let usage_before: BTreeMap<_, _> =
            namespaces.map(|name| (name.clone(), transaction.usage(name))).collect();
        let mut applied = Vec::new();
        for (index, object) in objects.into_iter().enumerate() {
            let key = object.key();
            applied
                .push(put(daemon, transaction, caller, object).map_err(about(index, Some(&key)))?);
        }
        for (index, one) in applied.iter().enumerate() {
            check(daemon, transaction, caller, one, usage_before[&one.key.namespace])
                .map_err(about(index, Some(&one.key)))?;
        }
        if !may_add && applied.iter().any(Applied::takes_room) {
            return Err(Status::resource_exhausted("the host's disk is full"));
        }
        let created = applied.iter().filter(|one| one.old.is_none());
        last(transaction, &created.map(|one| Arc::clone(&one.new)).collect::<Vec<_>>())?;
        if request.dry_run {
            transaction.roll_back();
        }
        Ok::<_, Status>(applied)
    })?;
    let result = |Applied { old, new, .. }: Applied| {
        let change = old.map_or(Change::Created, |old| {
            if old == new { Change::Unchanged } else { Change::Configured }
        });
        apply_response::Result { change: change.into(), resource: Some(caller.show(&new)) }
    };
    Ok(ApplyResponse { results: applied.into_iter().map(result).collect() })
}

/// Refuses a tenant's change to an object with operator-only settings. The tenant cannot see those settings, so the
/// change would drop them.
pub fn check_may_change(caller: &Caller, object: &Object) -> Result<(), Status> {
    let has_their_volume = object.kind() == Kind::Backup
        && object.status::<BackupStatus>().volumes.iter().any(|volume| volume.operators);
    match rules::check_open_to_tenants(object) {
        Ok(()) if !has_their_volume => Ok(()),
        _ => caller
            .require_operator(&format!("change {}, which has settings of theirs", object.key())),
    }
}

fn put(
    daemon: &Daemon,
    transaction: &mut Transaction,
    caller: &Caller,
    mut object: Object,
) -> Result<Applied, Status> {
    let key = object.key();
    let old = transaction.get(&key).cloned();
    let expected = object.meta().resource_version;
    if expected != 0 && old.as_ref().is_none_or(|old| old.meta().resource_version != expected) {
        return Err(refusal(
            Code::Aborted,
            Invalid::new("metadata.resourceVersion", "the object has changed since; get it again"),
        ));
    }
    if let Some(old) = &old {
        if old.is_being_deleted() {
            return Err(Status::failed_precondition("it is being deleted"));
        }
        check_may_change(caller, old)?;
        object.status = old.status.clone();
    }
    let controller = kinds::controller(key.kind);
    controller.complete(daemon, transaction, &mut object, old.as_deref()).map_err(invalid)?;
    Ok(Applied { new: transaction.put(object), key, old })
}

fn check(
    daemon: &Daemon,
    state: &StoreState,
    caller: &Caller,
    Applied { key, old, new }: &Applied,
    usage_before: QuotaUsage,
) -> Result<(), Status> {
    if old.as_ref().is_some_and(|old| old.spec == new.spec) {
        return Ok(());
    }
    let namespace = (!key.kind.rule().host_wide).then(|| Key::of_namespace(&key.namespace));
    for (field, target) in namespace
        .iter()
        .map(|key| ("metadata.namespace".into(), key.clone()))
        .chain(rules::references(new))
    {
        let problem = match state.get(&target) {
            None => format!(
                "there is no {:.80}{}",
                target.to_string(),
                suggestion(state, caller, &target)
            ),
            Some(found) if found.is_being_deleted() => format!("{target} is being deleted"),
            Some(_) => continue,
        };
        return Err(invalid(Invalid::new(field, problem)));
    }
    kinds::controller(key.kind)
        .admit(&Admission {
            daemon,
            state,
            key,
            new,
            old: old.as_deref(),
            by_tenant: !caller.is_operator(),
        })
        .map_err(invalid)?;
    // Check the quota against only what this object adds, so that it is not refused for what the request's other
    // objects add.
    let now = state.usage(&key.namespace);
    let own_before = old.as_deref().map(QuotaUsage::of).unwrap_or_default();
    let without_it = now
        .combine(QuotaUsage::of(new).combine(own_before, u64::saturating_sub), u64::saturating_sub);
    let namespace = namespace.and_then(|key| state.get(&key));
    let within_quota = namespace.map_or(Ok(()), |namespace| {
        namespace::check_quota(namespace, usage_before.combine(without_it, u64::max), now)
    });
    within_quota
        .and_then(|()| {
            kinds::share::quota::check_unreported(daemon, state, key, new, old.as_deref())
        })
        .map_err(|problem| refusal(Code::ResourceExhausted, problem))
}

fn keys_of(caller: &Caller, request: &DeleteRequest) -> Result<Vec<Key>, Status> {
    check_batch(request.references.len(), MAX_DELETED)?;
    request
        .references
        .iter()
        .map(|reference| caller.key(Some(reference), AccessMode::Write))
        .collect()
}

fn find_changeable(
    state: &StoreState,
    caller: &Caller,
    keys: &[Key],
    request: &DeleteRequest,
) -> Result<Vec<Object>, Status> {
    let find = |key| {
        let object = find(state, caller, key)?;
        check_may_change(caller, &object).map(|()| Object::clone(&object))
    };
    keys.iter()
        .filter(|key| !request.ignore_not_found || state.get(key).is_some())
        .map(find)
        .collect()
}

pub fn delete(
    daemon: &Daemon,
    caller: &Caller,
    request: DeleteRequest,
) -> Result<DeleteResponse, Status> {
    let keys = keys_of(caller, &request)?;
    let refuse = |key: &Key, reason| {
        Status::failed_precondition(format!("{key} cannot be deleted: {reason}"))
    };
    for key in keys
        .iter()
        .filter(|key| daemon.store.get(key).is_some_and(|object| !object.is_being_deleted()))
    {
        kinds::controller(key.kind)
            .check_deletion(daemon, key)
            .map_err(|reason| refuse(key, reason))?;
    }
    let mark = |transaction: &mut Transaction| {
        let mut marked = Vec::new();
        for mut object in find_changeable(transaction, caller, &keys, &request)? {
            if !object.is_being_deleted() {
                object.meta_mut().deletion_timestamp = timestamp();
            }
            marked.push(transaction.put(object));
        }
        for object in &marked {
            check_deletion(transaction, object).map_err(|reason| refuse(&object.key(), reason))?;
        }
        Ok(DeleteResponse { resources: marked.iter().map(|object| caller.show(object)).collect() })
    };
    // A deletion is the way to make room, so it goes ahead even if the disk cannot store it.
    // Deleting a credential is the exception, since a revocation must never be forgotten.
    if keys.iter().any(|key| key.kind == Kind::Credential) {
        daemon.store.transact(mark)
    } else {
        daemon.store.record(mark)
    }
}

pub fn cancel_deletion(
    daemon: &Daemon,
    caller: &Caller,
    request: DeleteRequest,
) -> Result<DeleteResponse, Status> {
    let keys = keys_of(caller, &request)?;
    let deadline = Instant::now() + CANCEL_TIMEOUT;
    // While the lock on `deleting` is held, no pass can begin to remove an object's processes or files.
    let _deleting = loop {
        let deleting = locked(&daemon.deleting);
        match keys.iter().find(|key| deleting.contains(key)) {
            None => break deleting,
            Some(key) if Instant::now() > deadline => {
                return Err(Status::failed_precondition(format!("{key} is being removed already")));
            }
            Some(_) => drop(deleting),
        }
        std::thread::sleep(CANCEL_TIMEOUT / 100);
    };
    daemon.store.transact(|transaction| {
        let mut kept = Vec::new();
        for mut object in find_changeable(transaction, caller, &keys, &request)? {
            if !object.is_being_deleted() {
                continue;
            }
            // A share has this phase only after its deletion has removed every file that it could.
            let key = object.key();
            if key.kind == Kind::Share && object.phase() == Some(Phase::Terminating) {
                return Err(Status::failed_precondition(format!(
                    "the files of {key} have been deleted already"
                )));
            }
            object.meta_mut().deletion_timestamp.clear();
            kept.push(transaction.put(object));
        }
        for object in &kept {
            let is_going = |needed: &Key| {
                transaction.get(needed).is_some_and(|needed| needed.is_being_deleted())
            };
            if let Some(needed) = dependencies(object).into_iter().find(is_going) {
                return Err(Status::failed_precondition(format!(
                    "{} needs {needed}, which is being deleted; name both",
                    object.key()
                )));
            }
        }
        Ok(DeleteResponse { resources: kept.iter().map(|object| caller.show(object)).collect() })
    })
}

fn check_deletion(state: &StoreState, object: &Object) -> Result<(), String> {
    let key = object.key();
    if !object.meta().owner.is_empty() {
        return Err(format!("it goes with {}", object.meta().owner));
    }
    let stays = |dependent: &&Key| {
        state.get(dependent).is_some_and(|dependent| !dependent.is_being_deleted())
    };
    match state.dependents(&key).find(stays) {
        Some(user) if user.namespace.is_empty() || user.namespace == key.namespace => {
            Err(format!("it is in use by {user}"))
        }
        Some(user) => Err(format!("it is in use by {user} in the namespace {}", user.namespace)),
        None => Ok(()),
    }
}
