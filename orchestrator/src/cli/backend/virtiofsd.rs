//! The flags of virtiofsd that `backend fs` has no use for, spells otherwise, or cannot honour.

use clap::{Args, Parser};
use tracing::level_filters::LevelFilter;

use super::fs::{CACHE_MODES, FsArgs, LOG_LEVELS, SANDBOX_MODES};
use crate::cli::CliError;

/// Serves a directory as `bulkhead backend fs` does, until its VMM disconnects.
#[derive(Parser)]
#[command(name = "bulkhead-virtiofsd", version, args_override_self = true)]
pub struct Virtiofsd {
    #[command(flatten)]
    fs: FsArgs,
}

impl Virtiofsd {
    pub fn run(self) -> Result<(), CliError> {
        self.fs.run(true)
    }
}

/// All but `-o` ask for what is so anyway.
#[derive(Args)]
pub struct Legacy {
    /// Options as the first virtiofsd took them, such as source=DIR,cache=auto
    #[arg(short = 'o', value_name = "OPTIONS", value_delimiter = ',')]
    options: Vec<String>,
    #[arg(long, hide = true)]
    xattr: bool,
    #[arg(long, hide = true)]
    announce_submounts: bool,
    #[arg(long, hide = true)]
    allow_mmap: bool,
    /// Set-id bits are cleared with it or without it.
    #[arg(long, hide = true, alias = "no-killpriv-v2")]
    killpriv_v2: bool,
    /// The filter is enforced whatever this says. Kata passes `none`.
    #[arg(long, hide = true, value_parser = ["kill", "log", "trap", "none"])]
    seccomp: Option<String>,
    #[arg(long, hide = true, value_parser = ["never", "fallback", "prefer", "mandatory"])]
    inode_file_handles: Option<String>,
    #[arg(short = 'f', hide = true)]
    foreground: bool,
    #[arg(short = 'd', hide = true)]
    debug: bool,
}

macro_rules! unhonoured {
    ($($flag:ident: $reason:literal,)*) => {
        #[derive(Args)]
        pub struct Unhonoured {
            $(#[arg(long, hide = true, num_args = 0..=1, default_missing_value = "")] $flag: Option<String>,)*
        }

        impl Unhonoured {
            /// `never` is how virtiofsd turns some of them off.
            pub fn refuse(&self) -> Result<(), CliError> {
                $(if self.$flag.as_ref().is_some_and(|value| value != "never") {
                    return Err(CliError::Unhonoured(format!("--{}", stringify!($flag).replace('_', "-")), $reason));
                })*
                Ok(())
            }
        }
    };
}

unhonoured! {
    writeback: "a guest's writes always go straight to the host",
    allow_direct_io: "files go through the host's page cache",
    preserve_noatime: "the host's mount decides about access times",
    posix_acl: "access control lists are not served",
    security_label: "only user.* attributes and file capabilities can be set",
    xattrmap: "attributes keep their names",
    modcaps: "see --allow-privileged",
    uid_map: "see --translate-uid",
    gid_map: "see --translate-gid",
    migration_mode: "a tenant cannot migrate",
    migration_on_error: "a tenant cannot migrate",
    migration_verify_handles: "a tenant cannot migrate",
    migration_confirm_paths: "a tenant cannot migrate",
}

impl FsArgs {
    pub fn apply_legacy_options(&mut self) -> Result<(), CliError> {
        if self.legacy.inode_file_handles.as_deref() == Some("mandatory") {
            return Err(CliError::Unhonoured(
                "--inode-file-handles=mandatory".into(),
                "files are held by descriptors",
            ));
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
            ("killpriv_v2", _) => {}
            ("writeback" | "allow_direct_io" | "posix_acl" | "security_label", _) if is_off => {}
            _ => return None,
        }
        Some(())
    }
}
