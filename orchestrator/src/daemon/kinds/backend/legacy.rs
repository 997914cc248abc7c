//! Recognising the backends of releases that started them with flags, such as commit 7baa5f3.
//!
//! The fingerprint of such a backend is its flags as JSON. These functions give the fingerprint that
//! the old release would have recorded for a spec, so that an unchanged spec causes no restart.
//! Nothing is ever started with these flags, and their order and spelling must not change.

use std::path::Path;

use bulkhead_backends::config::DiskConfig;
use bulkhead_client::state_dir::CONTROL;
use bulkhead_linux_images::usual_image;
use bulkhead_proto::{Domain, Scheduling, ShareSpec, VolumeSpec};
use serde_json::{Value, json};

use super::engine::EngineSpec;
use super::settings::CommonSettings;
use crate::daemon::pass::Pass;

/// Whether a recorded fingerprint is in the old format.
pub fn is_legacy(fingerprint: &[u8]) -> bool {
    fingerprint.starts_with(b"[")
}

/// The old fingerprint of a volume. `fixed_size` is its size, if it cannot grow while it is served.
pub fn volume(
    pass: &Pass,
    common: &CommonSettings,
    disk: &DiskConfig,
    socket: &Path,
    fixed_size: Option<u64>,
) -> Value {
    let spec: VolumeSpec = pass.object.spec();
    let mut flags = vec![
        "backend".into(),
        "disk".into(),
        disk.image.display().to_string(),
        format!("--socket={}", socket.display()),
        format!("--serial={}", disk.serial),
        format!("--cache={}", spec.cache),
        format!("--on-full={}", spec.on_full),
    ];
    flags.extend(common_flags(pass, common));
    flags.extend(engine_flags(pass, &EngineSpec::from(&spec)));
    if let Some(socket) = &spec.socket {
        flags.push(format!("--socket-owner={}", socket.owner));
        flags.push(format!("--socket-mode={}", socket.mode));
    }
    for file in &disk.backing {
        flags.push(format!("--backing={}:{}", file.format, file.path.display()));
    }
    flags.extend(spec.encryption.map(|key| format!("--key-file={}", key.key_file)));
    flags.extend(disk.format.map(|format| format!("--format={format}")));
    flags.extend(spec.read_only.then(|| "--read-only".into()));
    json!([flags, fixed_size])
}

pub fn network(pass: &Pass, common: &CommonSettings) -> Value {
    json!([vec!["backend".into(), "net".into()], common_flags(pass, common)].concat())
}

/// The old fingerprint of a share. `source` is the share's directory, or the port of its volume.
pub fn share(pass: &Pass, common: &CommonSettings, source: &Path) -> Value {
    let spec: ShareSpec = pass.object.spec();
    let source_flag = if spec.volume.is_empty() { "shared-dir" } else { "volume" };
    let mut flags = vec![
        "backend".into(),
        "fs".into(),
        format!("--{source_flag}={}", source.display()),
        format!("--cache={}", spec.cache),
    ];
    flags.extend(spec.translate_uids.iter().map(|rule| format!("--translate-uid={rule}")));
    flags.extend(spec.translate_gids.iter().map(|rule| format!("--translate-gid={rule}")));
    flags.extend(spec.read_only.then(|| "--readonly".into()));
    flags.extend(spec.allow_privileged.then(|| "--allow-privileged".into()));
    flags.extend(common_flags(pass, common));
    flags.extend(engine_flags(pass, &EngineSpec::from(&spec)));
    json!(flags)
}

fn common_flags(pass: &Pass, common: &CommonSettings) -> Vec<String> {
    let policy = common.component.recovery.clone().unwrap_or_default();
    let control = pass.daemon.layout.run_dir(&pass.key).path(CONTROL);
    let mut flags = vec![
        format!("--control-socket={}", control.display()),
        format!("--isolation={}", common.component.isolation),
        format!("--hang-budget={}", policy.hang_budget),
        format!("--stuck-after={}", policy.stuck_after),
        format!("--rejuvenate-after={}", policy.rejuvenate_after),
        format!("--rejuvenate-requests={}", policy.rejuvenate_requests),
        format!("--rejuvenate-heap={}", policy.rejuvenate_heap_percent()),
    ];
    flags.extend(policy.allow_chaos.then(|| "--allow-chaos".into()));
    let Scheduling { cgroup, cpus, poll_limit } = &common.scheduling;
    flags.extend(unless_empty(&[("cgroup", cgroup), ("cpus", cpus), ("poll-limit", poll_limit)]));
    flags
}

fn engine_flags(pass: &Pass, spec: &EngineSpec) -> Vec<String> {
    let Some(engine) = spec.engine() else { return Vec::new() };
    let Domain { mut image, memory, keep, deadline } = spec.domain.cloned().unwrap_or_default();
    let mut snapshots = String::new();
    if spec.has_vm() {
        snapshots = pass.daemon.layout.root.join("snapshots").display().to_string();
        if image.is_empty() {
            image = usual_image(engine).unwrap_or_default().display().to_string();
        }
    }
    unless_empty(&[
        ("engine", spec.name),
        ("vmm", spec.vmm),
        ("domain-image", &image),
        ("domain-memory", &memory),
        ("snapshots", &snapshots),
        ("keep", &keep),
        ("deadline", &deadline),
    ])
}

fn unless_empty(values: &[(&str, &str)]) -> Vec<String> {
    let given = values.iter().filter(|(_, value)| !value.is_empty());
    given.map(|(flag, value)| format!("--{flag}={value}")).collect()
}
