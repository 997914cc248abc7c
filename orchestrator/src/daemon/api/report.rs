//! A backend's status as the API returns it: a message, and the same as JSON text for older clients.

use bulkhead_backends::control::Status;
use bulkhead_proto::{BackendReport, BackendStatus};

/// The report for the operator.
pub fn whole(status: &Status) -> serde_json::Result<BackendReport> {
    Ok(BackendReport { status_json: serde_json::to_string(status)?, status: Some(typed(status)?) })
}

/// The report for a tenant. Its text is made from the redacted message, so it can show no more.
pub fn redacted(status: &Status) -> serde_json::Result<BackendReport> {
    whole(&serde_json::from_value(typed(status)?.redacted().to_json()?)?)
}

fn typed(status: &Status) -> serde_json::Result<BackendStatus> {
    BackendStatus::from_json(&serde_json::to_value(status)?)
}

#[cfg(test)]
mod tests {
    use prost_reflect::MessageDescriptor;
    use serde_json::{Value, json};

    use super::*;

    /// A status in which every field is set, and every list has an item.
    fn sample() -> Status {
        serde_json::from_str(include_str!("sample_status.json")).unwrap()
    }

    fn assert_has_every_field(json: &Value, message: &MessageDescriptor) {
        for field in message.fields() {
            let value = &json[field.json_name()];
            let value = if field.is_list() { &value[0] } else { value };
            assert!(!value.is_null(), "Status or its sample lacks {}", field.full_name());
            if let Some(inner) = field.kind().as_message().filter(|_| !field.is_map()) {
                assert_has_every_field(value, inner);
            }
        }
    }

    #[test]
    fn the_message_and_the_text_have_the_same_fields() {
        let report = whole(&sample()).unwrap();
        let text: Value = serde_json::from_str(&report.status_json).unwrap();
        assert_has_every_field(&text, &BackendStatus::descriptor());
        assert_eq!(report.to_json().unwrap(), text, "backend.proto lacks a field of Status");
    }

    #[test]
    fn a_client_prints_the_same_bytes_from_either() {
        for report in [whole(&sample()).unwrap(), redacted(&sample()).unwrap()] {
            let text_only = BackendReport { status: None, ..report.clone() };
            for received in [&report, &text_only] {
                let status: Status = serde_json::from_value(received.to_json().unwrap()).unwrap();
                assert_eq!(serde_json::to_string(&status).unwrap(), report.status_json);
            }
        }
    }

    #[test]
    fn a_tenant_sees_all_but_the_hosts_paths_and_processes() {
        let mut expected = json!(sample());
        for (replacement, fields) in [
            (json!(""), "/socket /disk/image /share/directory"),
            (json!(0), "/supervisorPid"),
            (json!([]), "/disk/backing"),
            (Value::Null, "/deputyPid /tenderPid /standbyPid /componentPid"),
            (Value::Null, "/ports/0/socket /ports/0/tap /domain/volume /domain/sparePid"),
            (json!("no <host path>"), "/startError /recoveries/0/message"),
            (json!("no <host path>"), "/domain/snapshotError /domain/startError /domain/waitsFor"),
        ] {
            for field in fields.split(' ') {
                *expected.pointer_mut(field).unwrap() = replacement.clone();
            }
        }
        assert_eq!(redacted(&sample()).unwrap().status_json, expected.to_string());
    }
}
