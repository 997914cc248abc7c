//! A backend's settings where the operator gives none. The command line and the daemon both start from these.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};
use std::time::Duration;

use bulkhead_abi::HEAP_BYTES;
use bulkhead_abi::fs::{AclMode, CacheMode, IdRules, ShareSettings};
use bulkhead_backends::config::{Logging, Policy, ShareConfig};
use bulkhead_host::sandbox::confine::{Account, Confinement};
use bulkhead_host::sandbox::filesystem::SandboxMode;
use bulkhead_recovery::rejuvenation::Limits;
use rustix::process::geteuid;
use tracing::level_filters::LevelFilter;

pub const HANG_BUDGET: Duration = Duration::from_millis(25);
pub const STUCK_AFTER: Duration = Duration::from_secs(1);
pub const POLL_LIMIT: Duration = Duration::from_micros(200);
pub const REJUVENATE_AFTER: Duration = Duration::from_secs(24 * 3600);
pub const REJUVENATE_HEAP_PERCENT: u32 = 50;
/// How long an engine may leave a request unanswered.
pub const DOMAIN_DEADLINE: Duration = Duration::from_secs(3);
/// The MTU of a switch's ports that have none of their own.
pub const MTU: u32 = 9216;

pub fn logging(is_json: bool) -> Logging {
    Logging { is_json, level: LevelFilter::INFO.to_string() }
}

pub fn policy() -> Policy {
    Policy {
        hang_budget: HANG_BUDGET,
        stuck_after: STUCK_AFTER,
        poll_limit: POLL_LIMIT,
        rejuvenation: rejuvenation(REJUVENATE_AFTER, 0, REJUVENATE_HEAP_PERCENT),
        allow_chaos: false,
        ends_with_frontend: false,
    }
}

/// Converts limits as an operator writes them, where zero means never.
pub fn rejuvenation(age: Duration, requests: u64, heap_percent: u32) -> Limits {
    Limits {
        age: Some(age).filter(|age| !age.is_zero()),
        requests: Some(requests).filter(|&count| count > 0),
        heap_bytes: Some(HEAP_BYTES as u32 / 100 * heap_percent).filter(|&bytes| bytes > 0),
    }
}

/// The default confinement. `socket` is the backend's first port, or its control socket if it starts with no port.
///
/// Under root the tender's user is derived from that path. So the same backend asks for the same
/// user each time, and gets it unless it is taken.
pub fn confinement(socket: &Path) -> io::Result<Confinement> {
    let hash = crc32fast::hash(path::absolute(socket)?.as_os_str().as_bytes());
    let account = geteuid().is_root().then(|| Account::for_tender(hash.into()));
    Ok(Confinement { account, landlock: true })
}

/// A writable share for any number of tenants.
pub fn share(directory: &Path) -> ShareConfig {
    let is_root = geteuid().is_root();
    ShareConfig {
        directory: directory.into(),
        settings: ShareSettings {
            read_only: false,
            allows_privilege: false,
            cache: CacheMode::Shared,
            xattrs: true,
            acls: AclMode::Auto,
            posix_locks: true,
            flocks: true,
            readdirplus: true,
            submounts: true,
            uids: IdRules::default(),
            gids: IdRules::default(),
        },
        impersonates: is_root,
        sandbox_mode: if is_root { SandboxMode::Namespace } else { SandboxMode::None },
        tag: None,
        workers: None,
        max_open_files: None,
        quota: None,
        is_migratable: false,
        headroom: None,
    }
}

/// What decides the flags of the engine virtiofsd.
pub struct VirtiofsdOptions<'a> {
    pub cache: Option<CacheMode>,
    /// Rules as `--translate-uid` takes them.
    pub uid_rules: &'a [String],
    pub gid_rules: &'a [String],
    pub xattrs: bool,
    pub read_only: bool,
    pub runs_in_vm: bool,
}

impl VirtiofsdOptions<'_> {
    pub fn flags(&self) -> Vec<String> {
        // A share that virtiofsd serves has only one tenant, so `shared` and `adaptive` become `auto`.
        let cache = self
            .cache
            .filter(|cache| !matches!(cache, CacheMode::Shared | CacheMode::Adaptive))
            .unwrap_or(CacheMode::Auto);
        let mut flags = vec![format!("--cache={cache}")];
        flags.extend(self.uid_rules.iter().map(|rule| format!("--translate-uid={rule}")));
        flags.extend(self.gid_rules.iter().map(|rule| format!("--translate-gid={rule}")));
        let switches = [
            ("--xattr", self.xattrs),
            ("--readonly", self.read_only),
            ("--sandbox=none", self.runs_in_vm),
        ];
        flags.extend(switches.into_iter().filter(|&(_, on)| on).map(|(flag, _)| flag.into()));
        flags
    }
}
