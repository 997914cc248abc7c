//! `bulkhead backend fs`, whose flags are those of virtiofsd.

use std::io::{self, Write};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use bulkhead_abi::fs::{AclMode, CacheMode, IdRules, ShareSettings};
use bulkhead_backend_main::defaults::{self, VirtiofsdOptions};
use bulkhead_backends::config::{Attachment, ServiceConfig, ShareConfig, VirtiofsdConfig};
use bulkhead_host::process;
use bulkhead_host::sandbox::filesystem::SandboxMode;
use bulkhead_host::sandbox::user_namespace::{IdMapping, UserNamespace};
use bulkhead_linux_abi::engine::DeviceKind;
use clap::{Args, Parser, value_parser};
use rustix::process::geteuid;
use tracing::level_filters::LevelFilter;

use super::Common;
use super::domain::DomainArgs;
use super::virtiofsd::{Legacy, Unhonoured};
use crate::cli::CliError;
use crate::cli::values::{self, one_of};
use crate::settings::id_rules;

const CACHE_MODES: [(&str, CacheMode); 7] = [
    ("never", CacheMode::Never),
    ("none", CacheMode::Never),
    ("shared", CacheMode::Shared),
    ("adaptive", CacheMode::Adaptive),
    ("auto", CacheMode::Auto),
    ("metadata", CacheMode::Metadata),
    ("always", CacheMode::Always),
];
const ACL_MODES: [(&str, AclMode); 3] =
    [("never", AclMode::Never), ("auto", AclMode::Auto), ("always", AclMode::Always)];
const SANDBOX_MODES: [(&str, SandboxMode); 3] = [
    ("namespace", SandboxMode::Namespace),
    ("chroot", SandboxMode::Chroot),
    ("none", SandboxMode::None),
];
pub const LOG_LEVELS: [(&str, LevelFilter); 7] = [
    ("off", LevelFilter::OFF),
    ("error", LevelFilter::ERROR),
    ("err", LevelFilter::ERROR),
    ("warn", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
    ("trace", LevelFilter::TRACE),
];

/// The answer to `--print-capabilities`, from which libvirt learns how to spell the flags.
const CAPABILITIES: &str = r#"{"type": "fs", "features": ["migrate-precopy", "separate-options"]}"#;
const MAX_SOCKET_PATH_BYTES: usize = 107;

/// Serves a directory as `bulkhead backend fs` does, until its VMM disconnects
///
/// The defaults are virtiofsd's: extended attributes need --xattr, access control lists need --posix-acl, locks are the
/// guest's own, and a guest may leave privileged files.
#[derive(Parser)]
#[command(name = "bulkhead-virtiofsd", version, args_override_self = true)]
pub struct Virtiofsd {
    #[command(flatten)]
    fs: FsArgs,
}

impl Virtiofsd {
    pub fn run(self) -> Result<(), CliError> {
        let mut fs = self.fs;
        fs.no_xattr = !fs.legacy.xattr;
        fs.no_posix_lock = true;
        fs.no_flock = true;
        fs.posix_acl.get_or_insert(AclMode::Never);
        // A user namespace would confine a guest's privileges to the mapped ids. Root's maps have none.
        let is_mapped_by_root = fs.has_id_maps() && geteuid().is_root();
        fs.allow_privileged |= !(fs.no_privileged || is_mapped_by_root);
        fs.run(true)
    }
}

/// The arguments of `bulkhead backend fs`.
#[derive(Args)]
#[command(args_override_self = true)]
pub struct FsArgs {
    /// The directory to share
    #[arg(long, value_name = "DIR", required_unless_present_any = ["options", "print_capabilities", "volume"])]
    shared_dir: Vec<String>,
    /// In place of a directory: the socket of a disk, whose ext4 filesystem the engine's VM mounts; a blank disk gets one
    #[arg(long, value_name = "SOCKET", requires = "engine", conflicts_with = "shared_dir")]
    volume: Option<String>,
    /// Where a VMM connects; give it once for each tenant
    #[arg(long, alias = "socket", value_name = "PATH", required_unless_present_any = ["fd", "control_socket", "print_capabilities"])]
    socket_path: Vec<String>,
    /// A listening socket that this process is started with, in place of a path
    #[arg(long, value_name = "NUMBER", conflicts_with = "socket_path", value_parser = value_parser!(i32).range(0..))]
    fd: Option<i32>,
    /// A group that may connect too
    #[arg(long, value_name = "GROUP", conflicts_with_all = ["fd", "socket_owner", "socket_mode"], value_parser = |name: &str| values::owner(&format!(":{name}")))]
    socket_group: Option<values::Owner>,
    /// The name that the guest mounts, for a VMM that asks the backend for it
    #[arg(long, value_parser = values::tag)]
    tag: Option<String>,
    /// Refuse every change
    #[arg(long, alias = "read-only")]
    readonly: bool,
    /// Let Cloud Hypervisor save and migrate the mount, as QEMU always can. Before version 54 it then cannot resume a VM that it has saved
    #[arg(long, conflicts_with = "engine")]
    migratable: bool,
    /// What a guest may keep [default: auto, or shared unless there is exactly one socket]
    #[arg(long, value_parser = one_of(CACHE_MODES))]
    cache: Option<CacheMode>,
    /// Let a guest leave device nodes, set-id programs and file capabilities, which work on the host too
    #[arg(long, overrides_with = "no_privileged")]
    allow_privileged: bool,
    /// Let it leave none of those [default, but not as virtiofsd]
    #[arg(long)]
    no_privileged: bool,
    /// map:GUEST:HOST:COUNT, or a one-way rule: guest, host, squash-guest, squash-host or forbid-guest
    #[arg(long, value_name = "RULE")]
    translate_uid: Vec<String>,
    /// The same for groups
    #[arg(long, value_name = "RULE")]
    translate_gid: Vec<String>,
    /// :GUEST:HOST:COUNT: for each range of users that the share has; without root it makes a user namespace
    #[arg(long, value_name = "RANGE", value_parser = id_rules::mapping, conflicts_with_all = ["engine", "user"])]
    uid_map: Vec<IdMapping>,
    /// The same for groups
    #[arg(long, value_name = "RANGE", value_parser = id_rules::mapping, conflicts_with_all = ["engine", "user"])]
    gid_map: Vec<IdMapping>,
    /// Which guests enforce the host's access control lists: those that can, or with always only those can mount [default: auto]
    #[arg(long, value_name = "WHEN", value_parser = one_of(ACL_MODES), num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    posix_acl: Option<AclMode>,
    /// Have no extended attributes, and so no access control lists
    #[arg(long, overrides_with = "xattr")]
    no_xattr: bool,
    /// Leave each guest's fcntl locks to itself
    #[arg(long)]
    no_posix_lock: bool,
    /// Leave each guest's flock locks to itself
    #[arg(long)]
    no_flock: bool,
    /// List directories without attributes
    #[arg(long)]
    no_readdirplus: bool,
    /// Show mounts beneath the directory as plain directories
    #[arg(long, overrides_with = "announce_submounts")]
    no_announce_submounts: bool,
    /// The most host calls at once; 0 is 256
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = value_parser!(u32).range(..=1024))]
    thread_pool_size: u32,
    /// The most files that the guests may have open [default: this process's hard limit]
    #[arg(long, value_name = "COUNT")]
    rlimit_nofile: Option<u32>,
    /// What confines the tender, besides Landlock and seccomp [default: namespace under root or with a map of ids, else none]
    #[arg(long, value_parser = one_of(SANDBOX_MODES))]
    sandbox: Option<SandboxMode>,
    /// Log to /dev/log, if the host has one
    #[arg(long)]
    syslog: bool,
    /// Print what a vhost-user backend tells libvirt, and exit
    #[arg(long)]
    print_capabilities: bool,
    #[command(flatten)]
    legacy: Legacy,
    #[command(flatten)]
    unhonoured: Unhonoured,
    #[command(flatten, next_help_heading = "Linux component")]
    domain: DomainArgs,
    #[command(flatten)]
    common: Common,
}

impl FsArgs {
    pub fn run(mut self, ends_with_frontend: bool) -> Result<(), CliError> {
        if self.print_capabilities {
            return Ok(writeln!(io::stdout(), "{CAPABILITIES}")?);
        }
        self.unhonoured.refuse()?;
        self.apply_legacy_options()?;
        self.common.domain =
            self.domain.config(DeviceKind::Fs, self.common.containment.isolation)?;
        let service = match &self.common.domain {
            Some(domain) => ServiceConfig::Virtiofsd(self.virtiofsd_config(domain.vm.is_some())?),
            None => ServiceConfig::Share(self.config()?),
        };
        if self.has_user_namespace() {
            if self.socket_group.or(self.common.access.socket_owner).is_some() {
                return Err(CliError::Usage(
                    "a socket cannot be given away from a user namespace; make it first, and pass --fd",
                ));
            }
            self.common.user_namespace =
                Some(UserNamespace { uids: self.uid_map.clone(), gids: self.gid_map.clone() });
        }
        if let Some(group) = self.socket_group {
            self.common.access.socket_owner = Some(group);
            self.common.access.socket_mode = 0o660;
        }
        let mut attachments = self.common.sockets(&self.socket_path);
        if let Some(descriptor) = self.fd {
            let name = name_of_listener(descriptor)?;
            if self.common.control_socket.is_none() {
                self.common.control_socket = Some(control_socket_for(&name)?);
            }
            attachments.push(Attachment::Inherited {
                name: name.unwrap_or(format!("descriptor {descriptor}")),
                descriptor,
            });
        }
        if self.syslog {
            // The backend's processes inherit this standard error.
            let _ = UnixDatagram::unbound().and_then(|log| {
                log.connect("/dev/log")?;
                Ok(rustix::stdio::dup2_stderr(log)?)
            });
        }
        self.common.serve(service, attachments, ends_with_frontend)
    }

    fn has_id_maps(&self) -> bool {
        !(self.uid_map.is_empty() && self.gid_map.is_empty())
    }

    /// Whether the backend runs in a user namespace, where an ordinary user gets the rights that the flags call for.
    fn has_user_namespace(&self) -> bool {
        !geteuid().is_root() && (self.has_id_maps() || self.sandbox == Some(SandboxMode::Namespace))
    }

    /// The rules of a `--translate-` flag and of a `-map` flag, which are named by `id`: `uid` or `gid`.
    fn id_rules(&self, id: &str, typed: &[String], map: &[IdMapping]) -> Result<IdRules, CliError> {
        // A user namespace applies the map by itself, after the rules.
        let (flag, rules) = match (map.is_empty() || self.has_user_namespace(), typed) {
            (true, _) => (format!("--translate-{id}"), id_rules::parse(typed)),
            (false, []) => (format!("--{id}-map"), id_rules::of_map(map)),
            (false, _) => (
                format!("--{id}-map"),
                Err(format!("under root, does not go with --translate-{id}")),
            ),
        };
        rules.map_err(|problem| CliError::File(flag, problem))
    }

    fn virtiofsd_config(&self, has_vm: bool) -> Result<VirtiofsdConfig, CliError> {
        let source = match (&self.volume, &self.shared_dir[..]) {
            (Some(volume), _) if has_vm => volume,
            (None, [directory]) if !has_vm => directory,
            _ => {
                return Err(CliError::Usage(
                    "virtiofsd serves a --volume in a VM, or one --shared-dir with --isolation process",
                ));
            }
        };
        if self.sandbox.is_some() || self.rlimit_nofile.is_some() || self.thread_pool_size > 0 {
            return Err(CliError::Usage(
                "--sandbox, --rlimit-nofile and --thread-pool-size do not go with --engine",
            ));
        }
        if self.posix_acl.is_some_and(|acls| acls != AclMode::Never) {
            return Err(CliError::Usage("--posix-acl does not go with --engine"));
        }
        let options = VirtiofsdOptions {
            cache: self.cache,
            uid_rules: &self.translate_uid,
            gid_rules: &self.translate_gid,
            xattrs: !self.no_xattr,
            read_only: self.readonly,
            runs_in_vm: has_vm,
        };
        Ok(VirtiofsdConfig {
            source: source.into(),
            read_only: self.readonly,
            allows_privilege: self.allow_privileged,
            impersonates: geteuid().is_root() && self.common.containment.user.is_none(),
            tag: self.tag.clone(),
            flags: options.flags(),
        })
    }

    fn config(&self) -> Result<ShareConfig, CliError> {
        let acls =
            self.posix_acl.unwrap_or(if self.no_xattr { AclMode::Never } else { AclMode::Auto });
        let has_one_tenant = self.socket_path.len() == 1 || self.fd.is_some();
        let settings = ShareSettings {
            read_only: self.readonly,
            cache: self.cache.unwrap_or(if has_one_tenant {
                CacheMode::Auto
            } else {
                CacheMode::Shared
            }),
            allows_privilege: self.allow_privileged,
            xattrs: !self.no_xattr || acls != AclMode::Never,
            acls,
            posix_locks: !self.no_posix_lock,
            flocks: !self.no_flock,
            readdirplus: !self.no_readdirplus,
            submounts: !self.no_announce_submounts,
            uids: self.id_rules("uid", &self.translate_uid, &self.uid_map)?,
            gids: self.id_rules("gid", &self.translate_gid, &self.gid_map)?,
        };
        // Refuse a second --shared-dir, which would let anyone who can append arguments choose another directory.
        let [directory] = &self.shared_dir[..] else {
            return Err(CliError::Usage("give --shared-dir once"));
        };
        let usual = defaults::share(Path::new(directory));
        let is_privileged = geteuid().is_root() || self.has_user_namespace();
        let sandbox_mode = self.sandbox.unwrap_or(if is_privileged {
            SandboxMode::Namespace
        } else {
            SandboxMode::None
        });
        if sandbox_mode == SandboxMode::Chroot && !is_privileged {
            return Err(CliError::Unhonoured(
                "--sandbox chroot".into(),
                "it needs root; try namespace",
            ));
        }
        Ok(ShareConfig {
            settings,
            impersonates: self.has_id_maps()
                || (geteuid().is_root() && self.common.containment.user.is_none()),
            sandbox_mode,
            tag: self.tag.clone(),
            workers: Some(self.thread_pool_size).filter(|&size| size > 0),
            max_open_files: self.rlimit_nofile.filter(|&limit| limit > 0),
            is_migratable: self.migratable,
            ..usual
        })
    }
}

impl FsArgs {
    fn apply_legacy_options(&mut self) -> Result<(), CliError> {
        if self.legacy.inode_file_handles.as_deref() == Some("mandatory") {
            return Err(CliError::Unhonoured(
                "--inode-file-handles=mandatory".into(),
                "files are held by descriptors",
            ));
        }
        if self.legacy.debug {
            self.common.observing.log_level = LevelFilter::DEBUG;
        }
        for option in std::mem::take(&mut self.legacy.options) {
            self.apply_legacy_option(&option)
                .ok_or_else(|| CliError::Unhonoured(format!("-o {option}"), "see --help"))?;
        }
        Ok(())
    }

    fn apply_legacy_option(&mut self, option: &str) -> Option<()> {
        fn named<T: Copy>(choices: &[(&str, T)], typed: &str) -> Option<T> {
            choices.iter().find(|(name, _)| *name == typed).map(|&(_, value)| value)
        }
        let (name, is_off) =
            option.strip_prefix("no_").map_or((option, false), |name| (name, true));
        match (name, option.split_once('=')) {
            (_, Some(("source", directory))) => self.shared_dir.push(directory.into()),
            (_, Some(("cache", mode))) => self.cache = Some(named(&CACHE_MODES, mode)?),
            (_, Some(("sandbox", sandbox_mode))) => {
                self.sandbox = Some(named(&SANDBOX_MODES, sandbox_mode)?)
            }
            (_, Some(("log_level" | "loglevel", level))) => {
                self.common.observing.log_level = named(&LOG_LEVELS, level)?
            }
            ("debug", _) => self.common.observing.log_level = LevelFilter::DEBUG,
            ("xattr", _) => self.no_xattr = is_off,
            ("posix_lock", _) => self.no_posix_lock = is_off,
            ("flock", _) => self.no_flock = is_off,
            ("readdirplus", _) => self.no_readdirplus = is_off,
            ("announce_submounts", _) => self.no_announce_submounts = is_off,
            ("posix_acl", _) => {
                self.posix_acl = Some(if is_off { AclMode::Never } else { AclMode::Always })
            }
            ("killpriv_v2", _) => {}
            ("writeback" | "allow_direct_io" | "security_label", _) if is_off => {}
            _ => return None,
        }
        Some(())
    }
}

/// The listener's path, if it is absolute and exists in this mount namespace.
fn name_of_listener(descriptor: i32) -> Result<Option<String>, CliError> {
    let listener = process::inherited(descriptor).map(UnixListener::from).ok();
    let listener =
        listener.filter(|listener| rustix::net::sockopt::socket_acceptconn(listener) == Ok(true));
    let address = listener.and_then(|listener| listener.local_addr().ok());
    let address =
        address.ok_or(CliError::Usage("--fd must be the number of a listening Unix socket"))?;
    Ok(address
        .as_pathname()
        .filter(|path| path.is_absolute() && path.exists())
        .and_then(Path::to_str)
        .map(Into::into))
}

/// The default control socket under `--fd`. It lies beside the VMM's socket if that has a short enough path. Otherwise
/// it lies in the runtime directory, and is named after this process's pid.
fn control_socket_for(listener: &Option<String>) -> io::Result<String> {
    if let Some(beside) = listener
        .as_ref()
        .map(|path| format!("{path}.ctl"))
        .filter(|path| path.len() <= MAX_SOCKET_PATH_BYTES)
    {
        return Ok(beside);
    }
    let runtime =
        std::env::var_os("XDG_RUNTIME_DIR").map_or("/run".into(), PathBuf::from).join("bulkhead");
    std::fs::create_dir_all(&runtime)?;
    Ok(format!("{}/virtiofsd-{}.ctl", runtime.display(), std::process::id()))
}
