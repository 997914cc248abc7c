//! Metrics of repositories, backups and schedules. Each scrape reads them from the store.

use std::collections::BTreeMap;

use bulkhead_proto::{BackupScheduleStatus, BackupSpec, ConditionType, Key, Kind, Object, Phase};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::kinds::schedule::{LATE, parse_time};
use super::store::StoreState;

type Labels = Vec<(&'static str, String)>;

pub fn register(state: &StoreState, registry: &mut Registry) {
    let mut gauge = |name: &str, help: &str, values: Vec<(Labels, u64)>| {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value as i64);
        }
        registry.register(format!("bulkhead_{name}"), help, family);
    };
    let of_each = |kind: Kind, label: &'static str, value: &dyn Fn(&Object) -> Option<u64>| {
        let labels = |key: &Key| match key.namespace.as_str() {
            "" => vec![(label, key.name.clone())],
            namespace => vec![(label, format!("{namespace}/{}", key.name))],
        };
        let objects = state.range(kind, None, None);
        objects.filter_map(|(key, object)| Some((labels(key), value(object)?))).collect()
    };
    gauge(
        "repository_up",
        "Whether the repository's last listing has succeeded",
        of_each(Kind::Repository, "repository", &|it| Some((it.phase()? == Phase::Ready).into())),
    );
    let of_schedules =
        |value: &dyn Fn(&Object) -> Option<u64>| of_each(Kind::BackupSchedule, "schedule", value);
    gauge(
        "backup_schedule_last_success_timestamp_seconds",
        "When the schedule's newest whole backup began",
        of_schedules(&|it| parse_time(&it.status::<BackupScheduleStatus>().last_time)),
    );
    gauge(
        "backup_schedule_late",
        "Whether a backup is overdue, though none has failed",
        of_schedules(&|it| Some((it.unready_reason() == LATE).into())),
    );
    gauge(
        "backup_schedule_failing",
        "Whether the schedule's last backup has failed, or was refused",
        of_schedules(&|it| {
            Some((it.phase()? == Phase::Degraded && it.unready_reason() != LATE).into())
        }),
    );
    gauge(
        "volume_restore_stalled",
        "Whether a volume that is being restored cannot get a chunk",
        of_each(Kind::Volume, "volume", &|it| {
            let restored = it.condition(ConditionType::Restored).filter(|it| !it.holds())?;
            Some((!["Fetching", "Flattening"].contains(&restored.reason.as_str())).into())
        }),
    );
    let mut counts = BTreeMap::new();
    for (_, backup) in state.range(Kind::Backup, None, None) {
        let repository = backup.spec::<BackupSpec>().repository;
        let phase = backup.phase().unwrap_or(Phase::Pending).to_string();
        *counts.entry(vec![("repository", repository), ("phase", phase)]).or_default() += 1;
    }
    gauge("backups", "Backups, by their repository and their phase", counts.into_iter().collect());
}
