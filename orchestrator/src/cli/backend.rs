use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_abi::HEAP_BYTES;
use bulkhead_backends::config::{BackendConfig, Cache, DiskConfig, OnFull, Policy, SocketConfig};
use bulkhead_backends::supervisor;
use bulkhead_host::confine::{Account, Confinement};
use bulkhead_recovery::rejuvenation::Limits;
use bulkhead_vmms::Isolation;
use clap::{Args, Subcommand, value_parser};

use super::CliError;
use super::values::{self, Owner, duration_within, one_of};

const MILLISECOND: Duration = Duration::from_millis(1);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Subcommand)]
pub enum Backend {
    /// Serve a raw image or a block device as a vhost-user-blk disk
    Disk(Box<Disk>),
}

#[derive(Args)]
pub struct Disk {
    /// A raw image file or a block device
    image: String,
    /// Where the VMM connects
    #[arg(long, value_name = "PATH")]
    socket: String,
    /// Refuse writes, and share the image with other readers
    #[arg(long)]
    read_only: bool,
    /// Go through the host's page cache, or use O_DIRECT
    #[arg(long, default_value = "cached", value_parser = one_of([("cached", Cache::Cached), ("direct", Cache::Direct)]))]
    cache: Cache,
    /// What a write does when the host disk is full
    #[arg(long, default_value = "hold", value_parser = one_of([("hold", OnFull::Hold), ("error", OnFull::Error)]))]
    on_full: OnFull,
    /// The serial number that the tenant sees
    #[arg(long, value_parser = values::serial)]
    serial: Option<String>,
    /// The logical block size [default: a block device's own, else 512]
    #[arg(long, value_name = "BYTES", value_parser = one_of([("512", 512u32), ("1024", 1024), ("2048", 2048), ("4096", 4096)]))]
    block_size: Option<u32>,
    /// Serve the bytes as they are, even if they look like qcow2
    #[arg(long, value_parser = ["raw"])]
    format: Option<String>,
    #[command(flatten, next_help_heading = "Access")]
    access: Access,
    #[command(flatten, next_help_heading = "Containment")]
    containment: Containment,
    #[command(flatten, next_help_heading = "Recovery")]
    recovery: Recovery,
}

#[derive(Args)]
struct Access {
    /// Who owns the socket, for a VMM that runs as another user
    #[arg(long, value_name = "USER[:GROUP]", value_parser = values::owner)]
    socket_owner: Option<Owner>,
    /// The socket's permissions
    #[arg(long, value_name = "OCTAL", default_value = "600", value_parser = values::mode)]
    socket_mode: u32,
    /// Where the control socket goes, outside any jail [default: the socket's path plus .ctl]
    #[arg(long, value_name = "PATH")]
    control_socket: Option<String>,
}

#[derive(Args)]
struct Containment {
    /// Where the component runs
    #[arg(long, default_value = "microvm", value_parser = one_of([("microvm", Isolation::Microvm), ("process", Isolation::Process)]))]
    isolation: Isolation,
    /// Who the tender becomes when started by root [default: an id of its own, from the socket's path]
    #[arg(long, value_name = "USER[:GROUP]", value_parser = values::account)]
    user: Option<Account>,
    /// Run on a kernel without Landlock
    #[arg(long)]
    no_landlock: bool,
    /// A sealed image to run in place of the built-in one
    #[arg(long, value_name = "FILE")]
    component_image: Option<String>,
}

#[derive(Args)]
struct Recovery {
    /// Processor time that the component may use without answering
    #[arg(long, value_name = "TIME", default_value = "25ms", value_parser = duration_within(MILLISECOND..=HOUR))]
    hang_budget: Duration,
    /// How long the tender may go without a heartbeat
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration_within(MILLISECOND * 100..=HOUR))]
    stuck_after: Duration,
    /// The longest that either side polls for more work; 0 never polls
    #[arg(long, value_name = "TIME", default_value = "200us", value_parser = duration_within(Duration::ZERO..=MILLISECOND))]
    poll_limit: Duration,
    /// Restore the component at this age; 0 never does
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = bulkhead_proto::duration::parse)]
    rejuvenate_after: Duration,
    /// Restore the component after this many requests; 0 never does
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    rejuvenate_requests: u64,
    /// Restore the component when this much of its heap is in use; 0 never does
    #[arg(long, value_name = "PERCENT", default_value_t = 50, value_parser = value_parser!(u32).range(..=100))]
    rejuvenate_heap: u32,
    /// Accept the injected faults that can damage data
    #[arg(long)]
    allow_chaos: bool,
}

impl Backend {
    pub fn run(self) -> Result<(), CliError> {
        let Self::Disk(disk) = self;
        let Disk { access, containment, recovery, .. } = *disk;
        let control =
            PathBuf::from(access.control_socket.unwrap_or_else(|| format!("{}.ctl", disk.socket)));
        let Owner { uid, gid } = access.socket_owner.unwrap_or_default();
        let confinement = containment.confinement(&disk.socket)?;
        let config = BackendConfig {
            port: SocketConfig { path: disk.socket.into(), mode: access.socket_mode, uid, gid },
            control,
            disk: DiskConfig {
                image: disk.image.into(),
                declared_raw: disk.format.is_some(),
                read_only: disk.read_only,
                cache: disk.cache,
                on_full: disk.on_full,
                serial: disk.serial.unwrap_or_default(),
                block_bytes: disk.block_size,
            },
            component_image: containment.component_image.as_ref().map(PathBuf::from),
            isolation: containment.isolation,
            confinement,
            policy: recovery.policy(),
        };
        if config.control == config.port.path {
            return Err(CliError::Usage("--control-socket and --socket must differ"));
        }
        Ok(supervisor::serve(&config)?)
    }
}

impl Containment {
    fn confinement(&self, socket: &str) -> Result<Confinement, CliError> {
        let account = match (rustix::process::geteuid().is_root(), self.user) {
            // Processes of one user can kill each other, and share the kernel's limits.
            (true, None) => Some(Account::for_tender(
                crc32fast::hash(path::absolute(socket)?.as_os_str().as_bytes()).into(),
            )),
            (false, Some(_)) => return Err(CliError::Usage("only root can use --user")),
            (_, named) => named,
        };
        Ok(Confinement { account, landlock: !self.no_landlock })
    }
}

impl Recovery {
    fn policy(&self) -> Policy {
        Policy {
            hang_budget: self.hang_budget,
            stuck_after: self.stuck_after,
            poll_limit: self.poll_limit,
            rejuvenation: Limits {
                age: Some(self.rejuvenate_after).filter(|age| !age.is_zero()),
                requests: Some(self.rejuvenate_requests).filter(|&count| count > 0),
                heap_bytes: Some(HEAP_BYTES as u32 / 100 * self.rejuvenate_heap)
                    .filter(|&bytes| bytes > 0),
            },
            allow_chaos: self.allow_chaos,
        }
    }
}
