//! The flags of a Linux component.

use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_backend_main::defaults::DOMAIN_DEADLINE;
use bulkhead_backends::config::{DomainConfig, Keep, VmConfig};
use bulkhead_linux_abi::engine::{DeviceKind, Engine};
use bulkhead_proto::quantity;
use bulkhead_vmms::Isolation;
use bulkhead_vmms::machine::Vmm;
use clap::Args;

use super::{HOUR, MILLISECOND};
use crate::cli::CliError;
use crate::cli::values::{duration_within, variant};
use bulkhead_linux_images::{cache_dir, usual_image};

// The flags that choose and set up an engine. Clap would show a doc comment as help.
#[derive(Args)]
#[group(id = "linux")]
pub struct DomainArgs {
    /// Serve with this stock daemon, in a Linux VM or with --isolation process on the host
    #[arg(long, value_parser = variant::<Engine>(), conflicts_with = "component_image")]
    pub engine: Option<Engine>,
    /// What runs the VM [default: qemu]
    #[arg(long, requires = "engine", value_parser = variant::<Vmm>())]
    vmm: Option<Vmm>,
    /// From `bulkhead image build` [default: where that puts it]
    #[arg(long, value_name = "DIR", requires = "engine")]
    domain_image: Option<PathBuf>,
    /// [default: 256Mi, or 512Mi for spdk]
    #[arg(long, value_name = "SIZE", requires = "engine", value_parser = mebibytes)]
    domain_memory: Option<u64>,
    /// Where the VM's snapshots are kept [default: ~/.cache/bulkhead/snapshots]
    #[arg(long, value_name = "DIR", requires = "engine")]
    snapshots: Option<PathBuf>,
    /// How far the next domain gets before it is needed [default: spare]
    #[arg(long, requires = "engine", value_parser = variant::<Keep>())]
    keep: Option<Keep>,
    /// How long the daemon may leave a request unanswered while it waits for no disk [default: 3s]
    #[arg(long, value_name = "TIME", requires = "engine", value_parser = duration_within(MILLISECOND * 100..=HOUR))]
    deadline: Option<Duration>,
}

fn mebibytes(typed: &str) -> Result<u64, &'static str> {
    let bytes = Some(quantity::bytes(typed))
        .filter(|bytes| bytes.is_multiple_of(2 << 20) && (128 << 20..=64 << 30).contains(bytes));
    bytes.map(|bytes| bytes >> 20).ok_or("must be an even number of mebibytes from 128Mi to 64Gi")
}

impl DomainArgs {
    pub fn config(
        &self,
        kind: DeviceKind,
        isolation: Isolation,
    ) -> Result<Option<DomainConfig>, CliError> {
        let Some(engine) = self.engine else { return Ok(None) };
        if engine.kind() != kind {
            return Err(CliError::Usage(
                "a disk's engine is qemu-storage-daemon or spdk, and a share's is virtiofsd",
            ));
        }
        let names_vm = self.vmm.is_some()
            || self.domain_image.is_some()
            || self.domain_memory.is_some()
            || self.snapshots.is_some();
        let vm = match isolation {
            Isolation::Process if names_vm => {
                return Err(CliError::Usage(
                    "with --isolation process there is no VM to have a VMM, an image, memory or snapshots",
                ));
            }
            Isolation::Process => None,
            Isolation::Microvm => Some(VmConfig {
                vmm: self.vmm.unwrap_or(Vmm::Qemu),
                mebibytes: self.domain_memory.unwrap_or(engine.usual_mebibytes()),
                image: path::absolute(
                    self.domain_image.clone().map_or_else(|| usual_image(engine), Ok)?,
                )?,
                snapshots: path::absolute(
                    self.snapshots
                        .clone()
                        .map_or_else(|| cache_dir().map(|cache| cache.join("snapshots")), Ok)?,
                )?,
            }),
        };
        let keep = self.keep.unwrap_or(Keep::Spare);
        let deadline = self.deadline.unwrap_or(DOMAIN_DEADLINE);
        Ok(Some(DomainConfig { engine: Some(engine), vm, keep, deadline }))
    }
}
