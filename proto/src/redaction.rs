//! What tenants may see of objects and of backends' statuses.

use std::collections::HashSet;
use std::sync::LazyLock;

use prost_reflect::{DynamicMessage, FieldDescriptor, Value};

use crate::field_rule::Format;
use crate::rules::walk;
use crate::{BackendStatus, Object, rule_of};

/// The fields that every kind has.
const ENVELOPE: &str = "api_version kind metadata spec status";

/// Each message, and those of its fields that a tenant may see. Any other field is hidden, so a new field cannot leak
/// by oversight. A test demands that every field is either listed here or marked `operator_only`.
const VISIBLE: &[(&str, &str)] = &[
    ("CommonStatus", "phase conditions observed_generation"),
    (
        "Metadata",
        "name namespace labels annotations resource_version created_version generation \
         creation_timestamp deletion_timestamp owner",
    ),
    ("Condition", "type status reason message last_transition_time"),
    ("Namespace", ENVELOPE),
    ("NamespaceSpec", "quota"),
    ("Quota", "volumes storage machines vcpus memory networks shares backups"),
    ("NamespaceStatus", "phase conditions observed_generation used"),
    ("Image", ENVELOPE),
    ("ImageSpec", "cmdline format"),
    ("ImageStatus", "phase conditions observed_generation size format progress"),
    ("Volume", ENVELOPE),
    ("VolumeSpec", "size read_only cache on_full format source"),
    ("Source", "image snapshot backup volume"),
    ("VolumeLayout", "id format source"),
    ("Repository", ENVELOPE),
    ("RepositoryStatus", "phase conditions observed_generation"),
    ("Backup", ENVELOPE),
    ("BackupSpec", "repository volume machine schedule"),
    (
        "BackupStatus",
        "phase conditions observed_generation stored time size added progress read_bytes \
         planned_bytes volumes found failures",
    ),
    ("StoredVolume", "name bytes encrypted operators"),
    ("BackupSchedule", ENVELOPE),
    ("BackupScheduleSpec", "repository volume machine every offset keep suspend"),
    ("Retention", "last daily weekly monthly"),
    (
        "BackupScheduleStatus",
        "phase conditions observed_generation last_backup last_time next_time backups",
    ),
    ("VolumeSnapshot", ENVELOPE),
    ("VolumeSnapshotStatus", "phase conditions observed_generation held declared"),
    ("VolumeSnapshotSpec", "volume size format source temporary"),
    (
        "VolumeStatus",
        "phase conditions observed_generation size machine attached format held writes_lost \
         layout progress",
    ),
    ("Network", ENVELOPE),
    ("NetworkSpec", "cidr gateway resolvers mtu source_protection rate_limit"),
    (
        "NetworkStatus",
        "phase conditions observed_generation members ports uplink gateway mac_prefix",
    ),
    ("Member", "machine interface mac address attached number ready created_version generation"),
    ("Share", ENVELOPE),
    ("ShareSpec", "read_only cache size locks"),
    ("ShareStatus", "phase conditions observed_generation members machines held"),
    ("Mounter", "machine attached ready created_version"),
    ("Machine", ENVELOPE),
    (
        "MachineSpec",
        "vmm image vcpus memory volumes cmdline restart_policy running stop_timeout interfaces \
         mounts cloud_init",
    ),
    ("CloudInit", "ssh_authorized_keys user_data network_config"),
    ("Mount", "share tag"),
    ("Interface", "network address guest_offloads"),
    (
        "MachineStatus",
        "phase conditions observed_generation restarts accelerator vcpus memory addresses",
    ),
    ("Component", ENVELOPE),
    ("ComponentSpec", "service"),
    (
        "ComponentStatus",
        "phase conditions observed_generation generation recoveries last_cause version \
         image_sha256",
    ),
    ("Event", ENVELOPE),
    ("EventSpec", "type reason message count last_time"),
    ("Credential", ENVELOPE),
    ("CredentialSpec", "namespace sha256 expires"),
    (
        "BackendStatus",
        "name service state generation isolation start_error connected driven connections ports \
         last_port_error disk share domain release heap_used_bytes requests_in_flight \
         oldest_request_micros heartbeat_age_micros requests_held requests_completed \
         requests_replayed requests_malformed requests_poisoned fault_pending recovery_count \
         recoveries",
    ),
    (
        "BackendPort",
        "name number connected connections learned_addresses lease frames_sent bytes_sent \
         frames_received bytes_received discarded dropped",
    ),
    (
        "BackendDisk",
        "bytes block_bytes read_only cache full flush_failed host_errors format encrypted \
         limits busy image_error set_aside_bytes flatten flattened_bytes active handover_error",
    ),
    ("BackendLimits", "requests bytes"),
    (
        "BackendShare",
        "read_only cache handles max_handles open_files max_open_files lock_waits held_bytes \
         counting moved guest_locks",
    ),
    ("BackendDomain", "engine vmm keep started_from snapshot_error start_error waits_for"),
    ("BackendRelease", "revision version image_sha256 on_probation on_previous_image"),
    (
        "BackendRecovery",
        "generation time cause step detect_micros restore_micros requests_replayed message \
         requests",
    ),
    ("BackendRequest", "port queue descriptor readable_bytes writable_bytes at_component header"),
];

fn is_visible(field: &FieldDescriptor) -> bool {
    static NAMES: LazyLock<HashSet<String>> = LazyLock::new(|| visible_names().collect());
    NAMES.contains(field.full_name())
}

fn visible_names() -> impl Iterator<Item = String> {
    VISIBLE.iter().flat_map(|(message, fields)| {
        fields.split(' ').map(move |field| format!("bulkhead.v1alpha1.{message}.{field}"))
    })
}

/// Clears each field that is not listed, and takes the host's paths out of prose.
fn redact(message: &mut DynamicMessage) {
    let _ = walk(message, "", &mut |_, field, message| {
        if !is_visible(field) {
            message.clear_field(field);
        } else if rule_of(field).format() == Format::Message
            && message.has_field(field)
            && let Value::String(text) = message.get_field_mut(field)
        {
            *text = without_paths(text);
        }
        Ok(())
    });
}

impl Object {
    /// The object as a tenant may see it.
    pub fn redacted(&self) -> Self {
        let mut message = self.dynamic();
        redact(&mut message);
        let mut redacted = Self::new(&self.key(), &());
        redacted.set_dynamic(&message);
        redacted
    }
}

impl BackendStatus {
    /// The status as a tenant may see it.
    pub fn redacted(&self) -> Self {
        let mut message = self.dynamic();
        redact(&mut message);
        message.transcode_to().unwrap_or_default()
    }
}

/// Replaces each absolute path in a message with `<host path>`. A path may contain spaces, so it is taken to extend to
/// the last word of its clause that contains a slash or a dot.
pub fn without_paths(text: &str) -> String {
    let begins_path = |word: &str| {
        word.trim_start_matches(['"', '\'', '(']).starts_with('/') || word.contains("=/")
    };
    let ends_clause = |word: &&str| word.ends_with([':', ';', ',']);
    let is_name = |word: &&str| word.trim_end_matches('.').contains(['/', '.']);
    let mut kept = Vec::new();
    for clause in Vec::from_iter(text.split(' ')).split_inclusive(ends_clause) {
        match clause.iter().position(|word| begins_path(word)).zip(clause.iter().rposition(is_name))
        {
            Some((first, last)) => {
                kept.extend([&clause[..first], &["<host path>"], &clause[last + 1..]].concat())
            }
            None => kept.extend(clause),
        }
    }
    kept.join(" ")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use prost_reflect::MessageDescriptor;

    use super::*;
    use crate::Kind;

    /// Collects the fields that a tenant could reach and that are not marked `operator_only`.
    fn collect_unmarked(message: &MessageDescriptor, names: &mut BTreeSet<String>) {
        for field in message.fields().filter(|field| !rule_of(field).operator_only) {
            names.insert(field.full_name().into());
            if let Some(inner) = field.kind().as_message().filter(|_| !field.is_map()) {
                collect_unmarked(inner, names);
            }
        }
    }

    #[test]
    fn every_field_is_either_listed_or_operator_only() {
        let mut unmarked = BTreeSet::new();
        collect_unmarked(&BackendStatus::descriptor(), &mut unmarked);
        for kind in Kind::ALL {
            collect_unmarked(kind.message(), &mut unmarked);
        }
        let listed = BTreeSet::from_iter(visible_names());
        let undecided = Vec::from_iter(unmarked.difference(&listed));
        assert!(undecided.is_empty(), "list in VISIBLE, or mark operator_only: {undecided:?}");
        let stale = Vec::from_iter(listed.difference(&unmarked));
        assert!(stale.is_empty(), "listed, but gone or operator_only: {stale:?}");
    }

    #[test]
    fn a_path_is_hidden_with_its_spaces() {
        for (text, shown) in [
            ("cannot serve /srv/a.img: I/O error", "cannot serve <host path> I/O error"),
            ("/srv/big disks/of acme.img is not a file", "<host path> is not a file"),
            ("volume/data is full", "volume/data is full"),
        ] {
            assert_eq!(without_paths(text), shown);
        }
    }
}
