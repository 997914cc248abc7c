//! What an operator decides about a backend.

use std::io;
use std::net::Ipv4Addr;
use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_abi::blk::BootId;
pub use bulkhead_abi::blk::Format;
use bulkhead_abi::fs::ShareSettings;
use bulkhead_host::sandbox::confine::Confinement;
use bulkhead_host::sandbox::filesystem::{FsSandbox, SandboxMode};
use bulkhead_host::sched::placement::Placement;
use bulkhead_linux_abi::engine::Engine;
use bulkhead_recovery::rejuvenation;
use bulkhead_vmms::Isolation;
use bulkhead_vmms::machine::Vmm;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// All that a backend is started with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendConfig {
    /// The name in metrics and listings. It defaults to the control socket's path.
    pub name: Option<String>,
    pub logging: Logging,
    pub service: ServiceConfig,
    /// The ports that the backend starts with.
    pub ports: Vec<PortConfig>,
    pub control: PathBuf,
    /// A component image to run in place of the image that the binary embeds.
    pub component_image: Option<PathBuf>,
    /// For a Linux component. Without it the component is a sealed one.
    pub domain: Option<DomainConfig>,
    pub isolation: Isolation,
    pub confinement: Confinement,
    pub placement: Placement,
    pub policy: Policy,
}

impl BackendConfig {
    pub(crate) fn absolute(&self) -> io::Result<Self> {
        let mut config = self.clone();
        config.control = path::absolute(&self.control)?;
        config.ports = self.ports.iter().map(PortConfig::absolute).collect::<io::Result<_>>()?;
        if let ServiceConfig::Disk(disk) = &mut config.service {
            let backing = disk.backing.iter_mut().map(|file| &mut file.path);
            for path in backing.chain(&mut disk.key_file).chain(&mut disk.state_dir) {
                *path = path::absolute(&*path)?;
            }
        }
        match &mut config.service {
            ServiceConfig::Disk(DiskConfig { image: path, .. })
            | ServiceConfig::Share(ShareConfig { directory: path, .. })
            | ServiceConfig::Proxy(ProxyConfig { upstream: path, .. })
            | ServiceConfig::Virtiofsd(VirtiofsdConfig { source: path, .. }) => {
                *path = path::absolute(&*path)?
            }
            ServiceConfig::Net { .. } | ServiceConfig::Rng => {}
        }
        if let ServiceConfig::Share(share) = &mut config.service {
            for path in
                share.quota.iter_mut().map(|quota| &mut quota.file).chain(&mut share.headroom)
            {
                *path = path::absolute(&*path)?;
            }
        }
        Ok(config)
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = &PathBuf> {
        self.ports.iter().filter_map(PortConfig::socket)
    }
}

/// The format and the level of the supervisor's log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logging {
    pub is_json: bool,
    pub level: String,
}

/// What a backend serves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceConfig {
    Disk(DiskConfig),
    /// A switch. The MTU is for the ports that have none of their own.
    Net {
        mtu: u32,
    },
    Share(ShareConfig),
    Proxy(ProxyConfig),
    /// A share that virtiofsd serves.
    #[serde(rename = "Files")]
    Virtiofsd(VirtiofsdConfig),
    /// An entropy source.
    Rng,
}

impl ServiceConfig {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Disk(_) | Self::Proxy(_) => bulkhead_abi::blk::SERVICE,
            Self::Net { .. } => bulkhead_abi::net::SERVICE,
            Self::Share(_) | Self::Virtiofsd(_) => bulkhead_abi::fs::SERVICE,
            Self::Rng => bulkhead_abi::rng::SERVICE,
        }
    }

    pub(crate) fn disk(&self) -> Option<&DiskConfig> {
        if let Self::Disk(disk) = self { Some(disk) } else { None }
    }

    pub(crate) fn share(&self) -> Option<&ShareConfig> {
        if let Self::Share(share) = self { Some(share) } else { None }
    }

    pub(crate) fn virtiofsd(&self) -> Option<&VirtiofsdConfig> {
        if let Self::Virtiofsd(share) = self { Some(share) } else { None }
    }

    /// Whether the device is a disk. A disk has exactly one port, which never changes.
    pub(crate) fn is_disk(&self) -> bool {
        matches!(self, Self::Disk(_) | Self::Proxy(_))
    }

    pub(crate) fn is_switch(&self) -> bool {
        matches!(self, Self::Net { .. })
    }

    /// What is served, for the log.
    pub(crate) fn subject(&self) -> String {
        match self {
            Self::Disk(disk) => disk.image.display().to_string(),
            Self::Net { .. } => "a switch".into(),
            Self::Rng => "an entropy source".into(),
            Self::Share(share) => share.directory.display().to_string(),
            Self::Proxy(proxy) => proxy.upstream.display().to_string(),
            Self::Virtiofsd(share) => share.source.display().to_string(),
        }
    }
}

/// One port: where a frontend or a tap attaches, and what it may send.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortConfig {
    pub name: String,
    pub attachment: Attachment,
    pub policy: PortPolicy,
}

impl PortConfig {
    /// A port that is named after its socket or its device, and may send anything.
    pub fn open(attachment: Attachment) -> io::Result<Self> {
        let name = match &attachment {
            // Resolve the directory, so that every spelling of the path gives the same name. If the
            // directory is missing, binding the socket reports that later.
            Attachment::Socket(socket) => {
                let path = path::absolute(&socket.path)?;
                let resolved = path
                    .parent()
                    .and_then(|dir| Some(dir.canonicalize().ok()?.join(path.file_name()?)));
                resolved.unwrap_or(path).display().to_string()
            }
            Attachment::Tap { name, .. } | Attachment::Inherited { name, .. } => name.clone(),
        };
        Ok(Self { name, attachment, policy: PortPolicy::default() })
    }

    pub fn absolute(&self) -> io::Result<Self> {
        let mut config = self.clone();
        if let Attachment::Socket(socket) = &mut config.attachment {
            socket.path = path::absolute(&socket.path)?;
        }
        Ok(config)
    }

    pub fn socket(&self) -> Option<&PathBuf> {
        match &self.attachment {
            Attachment::Socket(socket) => Some(&socket.path),
            Attachment::Tap { .. } | Attachment::Inherited { .. } => None,
        }
    }
}

/// The socket or the device of a port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attachment {
    Socket(SocketConfig),
    /// A tap device. It is in the backend's own network namespace, unless `namespace` names the
    /// file of another.
    Tap {
        name: String,
        namespace: Option<PathBuf>,
    },
    /// A listening socket that the backend inherited. The backend neither creates nor removes its file.
    Inherited {
        name: String,
        descriptor: i32,
    },
}

/// The rules for a port of a switch. They can change while a tenant is connected.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortPolicy {
    pub mac: Option<[u8; 6]>,
    /// The port may send only from its MAC address, and from its lease's address if it has one.
    pub guarded: bool,
    pub lease: Option<Lease>,
    /// Zero is unlimited.
    pub bytes_per_second: u64,
    pub mtu: Option<u32>,
}

/// What DHCP tells a port's tenant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub address: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    pub resolvers: Vec<Ipv4Addr>,
    pub server: Ipv4Addr,
    pub server_mac: [u8; 6],
    /// No port has the server's address, so the switch answers ARP for it.
    pub answers_arp: bool,
}

/// The path, mode and owner of a socket's file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketConfig {
    pub path: PathBuf,
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl SocketConfig {
    pub fn private(path: PathBuf) -> Self {
        Self { path, mode: 0o600, uid: None, gid: None }
    }
}

/// An image, and how it is served.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskConfig {
    pub image: PathBuf,
    /// With no format, the image is raw, and is refused if it looks like anything else when first served.
    pub format: Option<Format>,
    /// The backing files, nearest first. No other file is opened, whatever a header names.
    pub backing: Vec<BackingFile>,
    pub key_file: Option<PathBuf>,
    /// The size to which the disk is grown when the backend starts.
    pub bytes: Option<u64>,
    /// If an image that is not raw is already larger than `bytes`, serve it as it is.
    pub may_be_larger: bool,
    pub limits: Limits,
    pub read_only: bool,
    pub cache: Cache,
    pub on_full: OnFull,
    pub serial: String,
    pub block_bytes: Option<u32>,
    /// Writes stop short of the filesystem's headroom.
    pub keeps_headroom: bool,
    /// Where to keep the marks, such as that of lost writes, if the image cannot carry them itself.
    pub state_dir: Option<PathBuf>,
    /// The file that records which chunks of the image change. Without one, every backup reads them all.
    pub change_map: Option<PathBuf>,
    pub restore: Option<RestoreConfig>,
    /// The image has been flattened, so a backing file that its header still names is forgotten.
    pub is_flat: bool,
    /// Other backends may have the image open too. The one whose tenant runs writes to it.
    pub is_migratable: bool,
}

/// For an image whose files are being filled in from a backup.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestoreConfig {
    /// The directory of the [`crate::Arrivals`].
    pub dir: PathBuf,
    /// The boot in which the backup was made, and in which its pending entries count.
    pub boot: BootId,
}

impl DiskConfig {
    pub fn new(image: PathBuf, format: Option<Format>) -> Self {
        Self {
            image,
            format,
            backing: Vec::new(),
            key_file: None,
            bytes: None,
            may_be_larger: false,
            limits: Limits::default(),
            read_only: false,
            cache: Cache::Cached,
            on_full: OnFull::Hold,
            serial: String::new(),
            block_bytes: None,
            keeps_headroom: false,
            state_dir: None,
            change_map: None,
            restore: None,
            is_flat: false,
            is_migratable: false,
        }
    }

    /// Whether the right to write the image passes between backends. Readers need no such right.
    pub fn is_handed_over(&self) -> bool {
        self.is_migratable && !self.read_only
    }

    pub fn format(&self) -> Format {
        self.format.unwrap_or(Format::Raw)
    }

    /// How many files a format is read from: the image and its backing files. Zero for a raw image.
    pub(crate) fn layers(&self) -> u8 {
        if self.format() == Format::Raw { 0 } else { 1 + self.backing.len() as u8 }
    }
}

/// A read-only file below a qcow2 image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackingFile {
    pub format: Format,
    pub path: PathBuf,
}

/// A disk's rate limits, for each second. Zero is unlimited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub requests: u64,
    pub bytes: u64,
}

/// Whether a disk's I/O goes through the host's page cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Cache {
    Cached,
    Direct,
}

/// What becomes of a write when the host's disk is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnFull {
    Hold,
    Error,
}

pub const MAX_TAG_BYTES: usize = 36;

/// A directory that the sealed component serves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareConfig {
    pub directory: PathBuf,
    pub settings: ShareSettings,
    /// Files belong to the users that tenants name, and not to the tender's.
    pub impersonates: bool,
    pub sandbox_mode: SandboxMode,
    /// The mount tag, for a VMM that asks the backend for it.
    pub tag: Option<String>,
    pub workers: Option<u32>,
    pub max_open_files: Option<u32>,
    /// With no quota, what the share holds is neither counted nor limited.
    pub quota: Option<QuotaConfig>,
    /// Tenants stop short of the headroom of the filesystem that this path is on.
    pub headroom: Option<PathBuf>,
    /// Every frontend may save and load a tenant's session. QEMU may in any case.
    pub is_migratable: bool,
}

/// A share's record in a file of [`crate::Quotas`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuotaConfig {
    pub file: PathBuf,
    pub id: u64,
}

impl ShareConfig {
    pub(crate) fn sandbox(&self) -> FsSandbox {
        let Self { sandbox_mode, impersonates, .. } = *self;
        FsSandbox {
            sandbox_mode,
            read_only: self.settings.read_only,
            impersonates,
            allows_devices: self.settings.allows_privilege,
        }
    }
}

/// A disk that another vhost-user-blk daemon serves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyConfig {
    /// The socket of a vhost-user-blk daemon that the operator runs.
    pub upstream: PathBuf,
    /// Completed writes survive the daemon's death, even if they were not flushed.
    pub keeps_writes: bool,
}

/// A share that virtiofsd serves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtiofsdConfig {
    /// What virtiofsd serves: a directory under process isolation, and in a VM the socket of a volume's port.
    pub source: PathBuf,
    pub read_only: bool,
    pub allows_privilege: bool,
    pub impersonates: bool,
    pub tag: Option<String>,
    /// Further command-line flags for virtiofsd.
    pub flags: Vec<String>,
}

/// How a Linux component runs. Its paths are absolute.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DomainConfig {
    /// None for a proxy.
    pub engine: Option<Engine>,
    /// None under process isolation.
    pub vm: Option<VmConfig>,
    pub keep: Keep,
    pub deadline: Duration,
}

/// The VM of a Linux component.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmConfig {
    pub vmm: Vmm,
    pub mebibytes: u64,
    pub image: PathBuf,
    pub snapshots: PathBuf,
}

/// How much of a domain's start is done in advance, and kept until a domain is needed.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Keep {
    Nothing,
    /// A snapshot of the booted kernel.
    Kernel,
    /// Also a snapshot with the engine ready.
    Daemon,
    /// Also a running domain, restored from the snapshot with the engine ready.
    Spare,
}

/// When faults are detected, when a component is rejuvenated, and when the backend stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub hang_budget: Duration,
    pub stuck_after: Duration,
    pub poll_limit: Duration,
    pub rejuvenation: rejuvenation::Limits,
    pub allow_chaos: bool,
    /// The backend stops once a frontend has connected and then disconnected.
    pub ends_with_frontend: bool,
}
