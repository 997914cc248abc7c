//! Storing events.

use bulkhead_proto::{EventSpec, Key, Kind, Object, Severity, timestamp};

use super::store::Transaction;

/// Stores an event. Repeats for one object and reason are counted in one event, so the number of
/// events is bounded.
pub fn put_event(
    transaction: &mut Transaction,
    about: &Key,
    severity: Severity,
    reason: &str,
    message: &str,
    times: u64,
) {
    let namespace = if about.kind == Kind::Namespace { &about.name } else { &about.namespace };
    let key = Key::new(
        Kind::Event,
        namespace,
        &format!("{}.{}.{}", about.kind.lower(), about.name, reason.to_lowercase()),
    );
    if transaction.get(about).is_some() {
        let count =
            transaction.get(&key).map_or(0, |event| event.spec::<EventSpec>().count) + times;
        let spec = EventSpec {
            r#type: severity.to_string(),
            reason: reason.into(),
            message: message.into(),
            count,
            last_time: timestamp(),
        };
        let mut event = Object::new(&key, &spec);
        event.meta_mut().owner = about.to_string();
        transaction.put(event);
    }
}
