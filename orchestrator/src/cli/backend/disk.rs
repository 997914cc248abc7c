//! `bulkhead backend disk`.

use bulkhead_backends::config::{
    BackingFile, Cache, DiskConfig, Format, Limits, OnFull, ServiceConfig,
};
use bulkhead_linux_abi::engine::DeviceKind;
use bulkhead_proto::quantity;
use clap::Args;

use super::{Common, domain};
use crate::cli::CliError;
use crate::cli::values::{self, one_of};

/// The arguments of `bulkhead backend disk`.
#[derive(Args)]
pub struct DiskArgs {
    /// An image file or a block device
    image: String,
    /// Where the VMM connects
    #[arg(long, value_name = "PATH")]
    socket: String,
    /// It is never guessed [default: raw; an image that looks like anything else when it is first served is refused]
    #[arg(long, value_parser = values::variant::<Format>())]
    format: Option<Format>,
    /// A file beneath a qcow2 image; give each, the nearest first. No other is opened
    #[arg(long, value_name = "FORMAT:FILE", value_parser = backing_file)]
    backing: Vec<BackingFile>,
    /// Every byte of it is the passphrase of an encrypted image
    #[arg(long, value_name = "FILE")]
    key_file: Option<String>,
    /// Grow the disk to this size first
    #[arg(long, value_parser = quantity::parse)]
    size: Option<u64>,

    /// Refuse writes, and share the image with other readers
    #[arg(long)]
    read_only: bool,
    /// Let other backends with this flag open the image too, so that the tenant can migrate to one of them
    #[arg(long, conflicts_with = "engine")]
    migratable: bool,
    /// Go through the host's page cache, or use O_DIRECT
    #[arg(long, default_value = "cached", value_parser = one_of([("cached", Cache::Cached), ("direct", Cache::Direct)]))]
    cache: Cache,
    /// What a write does when the host disk is full
    #[arg(long, default_value = "hold", value_parser = one_of([("hold", OnFull::Hold), ("error", OnFull::Error)]))]
    on_full: OnFull,
    /// Requests a second; 0 is unlimited
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    iops_limit: u64,
    /// Bytes a second, such as 100Mi; 0 is unlimited
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = quantity::parse)]
    bandwidth_limit: u64,
    /// The serial number that the tenant sees
    #[arg(long, value_parser = values::serial)]
    serial: Option<String>,
    /// The logical block size [default: a block device's own, else 512]
    #[arg(long, value_name = "BYTES", value_parser = one_of([("512", 512u32), ("1024", 1024), ("2048", 2048), ("4096", 4096)]))]
    block_size: Option<u32>,
    /// Where to remember lost writes and the format, for an image that cannot carry them [default: as for serve]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<std::path::PathBuf>,
    /// Take the disk for full a little early, so that the last of its filesystem stays free
    #[arg(long)]
    keep_headroom: bool,
    #[command(flatten, next_help_heading = "Linux component")]
    domain: domain::DomainArgs,
    #[command(flatten)]
    common: Common,
}

fn backing_file(typed: &str) -> Result<BackingFile, &'static str> {
    let parts =
        typed.split_once(':').and_then(|(format, path)| Some((format.parse().ok()?, path.into())));
    parts
        .map(|(format, path)| BackingFile { format, path })
        .ok_or("write raw:FILE, qcow2:FILE or luks:FILE")
}

impl DiskArgs {
    pub fn run(mut self) -> Result<(), CliError> {
        self.common.domain =
            self.domain.config(DeviceKind::Blk, self.common.containment.isolation)?;
        let config = DiskConfig {
            image: self.image.into(),
            format: self.format,
            backing: self.backing,
            key_file: self.key_file.map(Into::into),
            bytes: self.size,
            may_be_larger: false,
            limits: Limits { requests: self.iops_limit, bytes: self.bandwidth_limit },
            read_only: self.read_only,
            cache: self.cache,
            on_full: self.on_full,
            serial: self.serial.unwrap_or_default(),
            block_bytes: self.block_size,
            keeps_headroom: self.keep_headroom,
            state_dir: Some(
                self.state_dir.unwrap_or_else(bulkhead_client::state_dir::default_state_dir),
            ),
            change_map: None,
            restore: None,
            is_flat: false,
            is_migratable: self.migratable,
        };
        Err(CliError::Usage(match config.format() {
            Format::Raw if config.key_file.is_some() => {
                "--key-file needs --format luks or --format qcow2"
            }
            Format::Raw | Format::Luks if !config.backing.is_empty() => {
                "--backing needs --format qcow2"
            }
            Format::Qcow2 | Format::Luks if self.common.domain.is_some() => {
                "an engine serves only --format raw"
            }
            _ => {
                return self.common.serve(
                    ServiceConfig::Disk(config),
                    self.common.sockets(&[self.socket]),
                    false,
                );
            }
        }))
    }
}
