//! A namespace reports what its objects use, and its quota limits them.

use bulkhead_proto::{
    ConditionType, DEFAULT_NAMESPACE, Invalid, Key, NamespaceSpec, NamespaceStatus, Object, Phase,
    Quota, quantity,
};

use super::controller::Controller;
use super::share;
use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::usage::QuotaUsage;

/// The most objects of each kind in a namespace, whatever its quota.
const MAX_OBJECTS: u64 = 10_000;

/// The controller of namespaces.
pub struct Namespaces;

impl Controller for Namespaces {
    fn check_deletion(&self, _: &Daemon, namespace: &Key) -> Result<(), String> {
        if namespace.name == DEFAULT_NAMESPACE { Err("it always exists".into()) } else { Ok(()) }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let usage = pass.daemon.store.read(|state| state.usage(&pass.key.name));
        let used = Quota {
            volumes: Some(usage.volumes as u32),
            storage: quantity::format(usage.storage),
            networks: Some(usage.networks as u32),
            shares: Some(usage.shares as u32),
            machines: Some(usage.machines as u32),
            vcpus: Some(usage.vcpus as u32),
            memory: quantity::format(usage.memory),
            backups: Some(usage.backups as u32),
        };
        pass.report(
            &pass.common(Phase::Active, &[(ConditionType::Ready, Ok(()))]),
            &NamespaceStatus { used: Some(used), ..Default::default() },
        )?;
        // Update the limits of the namespace's shares. Every change to an object wakes its namespace, so the limits
        // follow at once.
        share::quota::write_limits(pass.daemon, &pass.key.name, None)?;
        Ok(None)
    }
}

/// Refuses a change that raises a count above its limit. A namespace that is over a lowered quota
/// may still shrink, and change what it has.
pub fn check_quota(
    namespace: &Object,
    before: QuotaUsage,
    after: QuotaUsage,
) -> Result<(), Invalid> {
    let quota = namespace.spec::<NamespaceSpec>().quota.unwrap_or_default();
    let objects =
        |limit: Option<u32>| Some(limit.map_or(MAX_OBJECTS, |limit| MAX_OBJECTS.min(limit.into())));
    let bytes = |limit: &str| quantity::parse(limit).ok();
    let count: fn(u64) -> String = |count| count.to_string();
    for (field, what, before, after, limit, show) in [
        ("kind", "volumes", before.volumes, after.volumes, objects(quota.volumes), count),
        (
            "spec.size",
            "storage",
            before.storage,
            after.storage,
            bytes(&quota.storage),
            quantity::format,
        ),
        ("kind", "networks", before.networks, after.networks, objects(quota.networks), count),
        ("kind", "shares", before.shares, after.shares, objects(quota.shares), count),
        ("kind", "machines", before.machines, after.machines, objects(quota.machines), count),
        ("kind", "backups", before.backups, after.backups, objects(quota.backups), count),
        ("spec.vcpus", "vcpus", before.vcpus, after.vcpus, quota.vcpus.map(u64::from), count),
        (
            "spec.memory",
            "memory",
            before.memory,
            after.memory,
            bytes(&quota.memory),
            quantity::format,
        ),
    ] {
        if let Some(limit) = limit.filter(|&limit| after > before && after > limit) {
            let name = &namespace.meta().name;
            return Err(Invalid::new(
                field,
                format!(
                    "the quota of {name} for {what} is {}, and this makes {}",
                    show(limit),
                    show(after)
                ),
            ));
        }
    }
    Ok(())
}
