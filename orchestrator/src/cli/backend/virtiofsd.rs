//! The flags of virtiofsd that `backend fs` has no use for, spells otherwise, or cannot honour.

use clap::Args;

use crate::cli::CliError;

/// The flags that `backend fs` hides. Most ask for what is so anyway.
#[derive(Args)]
pub struct Legacy {
    /// Options as the first virtiofsd took them, such as source=DIR,cache=auto
    #[arg(short = 'o', value_name = "OPTIONS", value_delimiter = ',')]
    pub options: Vec<String>,
    #[arg(long, hide = true)]
    pub xattr: bool,
    #[arg(long, hide = true)]
    announce_submounts: bool,
    #[arg(long, hide = true)]
    allow_mmap: bool,
    /// Ignored: set-id bits are cleared whether or not this flag is given.
    #[arg(long, hide = true, alias = "no-killpriv-v2")]
    killpriv_v2: bool,
    /// The filter is enforced whatever this says. Kata passes `none`.
    #[arg(long, hide = true, value_parser = ["kill", "log", "trap", "none"])]
    seccomp: Option<String>,
    #[arg(long, hide = true, value_parser = ["never", "fallback", "prefer", "mandatory"])]
    pub inode_file_handles: Option<String>,
    #[arg(long, hide = true, value_parser = ["find-paths"])]
    migration_mode: Option<String>,
    #[arg(long, hide = true, value_parser = ["abort"])]
    migration_on_error: Option<String>,
    #[arg(long, hide = true)]
    migration_verify_handles: bool,
    #[arg(long, hide = true)]
    migration_confirm_paths: bool,
    #[arg(short = 'f', hide = true)]
    foreground: bool,
    #[arg(short = 'd', hide = true)]
    pub debug: bool,
}

macro_rules! unhonoured {
    ($($flag:ident: $reason:literal,)*) => {
        #[derive(Args)]
        pub struct Unhonoured {
            $(#[arg(long, hide = true, num_args = 0..=1, default_missing_value = "")] $flag: Option<String>,)*
        }

        impl Unhonoured {
            /// Fails if any of these flags is given. The value `never` is accepted, since it turns a feature off.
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

    security_label: "a guest's labels are not stored",
    xattrmap: "attributes keep their names",
    modcaps: "see --allow-privileged and --no-privileged",
}
