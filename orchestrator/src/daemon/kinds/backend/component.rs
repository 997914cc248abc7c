//! The Component object, which mirrors the status of its owner's backend.

use bulkhead_backends::control::{Recovery, State, Status};
use bulkhead_proto::{
    ComponentSpec, ComponentStatus, ConditionType, Key, Kind, Object, Severity, without_paths,
};
use prost::Message;

use crate::daemon::conditions::{Unmet, common};
use crate::daemon::pass::Pass;

pub fn key(owner: &Key, service: &str) -> Key {
    Key::new(Kind::Component, &owner.namespace, &format!("{}-{service}", owner.name))
}

/// Whether the backend counts as ready. A backend in the middle of a recovery is ready, since tenants do not notice.
pub fn readiness(backend: &Status) -> Result<(), Unmet> {
    match backend.state {
_ if backend.disk.as_ref().is_some_and(|disk| disk.flush_failed) => Err((
    "WritesLost",
    "the host has lost writes to it, so flushes fail until the operator runs `bulkhead volume acknowledge`".into(),
)),
State::FileMissing => Err((
    "FileMissing",
    "its file has been removed, renamed or replaced, and writes are held; put it back, or save the data with a snapshot".into(),
)),
State::Serving | State::Fencing | State::Isolating | State::Fetching => Ok(()),
        State::AwaitingImage => Err(("AwaitingImage", "another backend has its image".into())),
        State::Restoring if backend.generation > 0 => Ok(()),
        State::Restoring => Err(("Starting", "the domain is attaching its data".into())),
        State::Down => Err((
            "Down",
            format!("{}, and requests are held", without_paths(&backend.why_down())),
        )),
        State::DiskFull => Err(("DiskFull", "the host disk is full, and writes are held".into())),
        State::Starting if backend.generation > 0 && backend.start_error.is_none() => Ok(()),
        State::Starting => Err((
            "NoTender",
            backend.start_error.clone().unwrap_or("the backend is starting".into()),
        )),
        State::Stopping | State::Stopped => Err(("Stopping", "the backend is stopping".into())),
    }
}

/// Queues the update of the Component, and events for new recoveries. `backend` is None if the backend did not answer.
/// `recent` fetches the list of recoveries, and is called only if there are new ones.
pub fn report(
    pass: &mut Pass,
    spec: &ComponentSpec,
    backend: Option<&Status>,
    recent: impl FnOnce() -> Option<Status>,
) {
    let key = key(&pass.key, &spec.service);
    let mut component = Object::new(&key, spec);
    component.meta_mut().owner = pass.key.to_string();
    component.meta_mut().labels = pass.object.meta().labels.clone();
    component.status =
        pass.daemon.store.get(&key).map(|old| old.status.clone()).unwrap_or_default();
    let before: ComponentStatus = component.status();

    let mut phase = "unknown".to_owned();
    let mut ready = Err(("NoAnswer", String::new()));
    let mut protected = Err(("NoAnswer", String::new()));
    let mut status = ComponentStatus {
        last_cause: before.last_cause,
        recoveries: before.recoveries,
        ..Default::default()
    };
    if let Some(backend) = backend {
        (phase, ready) = (backend.state.to_string(), readiness(backend));
        let why = || backend.start_error.clone().or(backend.domain.as_ref()?.start_error.clone());
        protected = backend
            .is_protected()
            .then_some(())
            .ok_or_else(|| ("NoStandby", why().unwrap_or_default()));
        (status.generation, status.recoveries) = (backend.generation, backend.recovery_count);
        (status.version, status.image_sha256) =
            (backend.release.version.clone(), backend.release.image_sha256.clone());
        (status.tender_pid, status.standby_pid) =
            (backend.tender_pid.unwrap_or(0), backend.standby_pid.unwrap_or(0));
    }
    let news = status.recoveries.saturating_sub(before.recoveries);
    let recent =
        (news > 0).then(recent).flatten().map(|backend| backend.recoveries).unwrap_or_default();
    let recent: Vec<_> = recent
        .iter()
        .rev()
        .skip_while(|recovery| recovery.generation > status.generation)
        .take(news as usize)
        .collect();
    status.last_cause = recent.first().map_or(status.last_cause, |last| last.cause.to_string());

    pass.derive(move |transaction| {
        let old = transaction.get(&key);
        component.meta_mut().generation =
            old.map_or(1, |old| old.meta().generation + u32::from(old.spec != component.spec));
        let common = common(
            &component,
            &phase,
            &[(ConditionType::Ready, ready), (ConditionType::Protected, protected)],
        );
        transaction.put(Object {
            status: [common.encode_to_vec(), status.encode_to_vec()].concat(),
            ..component
        });
    });
    let (faults, planned): (Vec<&Recovery>, Vec<_>) =
        recent.iter().partition(|recovery| recovery.cause.is_fault());
    // Recoveries that the backend no longer lists count as faults, since only faults come that
    // fast.
    let counts = [news - planned.len() as u64, planned.len() as u64];
    for ((group, times), (severity, reason)) in [faults, planned]
        .iter()
        .zip(counts)
        .zip([(Severity::Warning, "Recovered"), (Severity::Normal, "Replaced")])
    {
        if let Some(Recovery { generation, cause, requests_replayed, .. }) = group.first() {
            let message = format!(
                "generation {generation} began after {cause}, and replayed {requests_replayed} requests"
            );
            pass.derive_event(severity, reason, message, times);
        }
    }
}
