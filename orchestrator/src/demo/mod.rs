//! A real Linux guest verifies its disk, its files and its traffic with a second guest, while the
//! microVMs that serve them keep dying. All of it goes through a daemon's API.

pub mod guest;
mod stage;
mod summary;

use std::io::{self, Write};
use std::path::Path;

use bulkhead_backends::control::{Fault, Recovery};
use bulkhead_proto::{
    ImageSpec, Interface, Key, MachineSpec, MachineStatus, Mount, NetworkSpec, Object, ShareSpec,
    VolumeSpec,
};
use bulkhead_vmms::Isolation;
use clap::{Args, value_parser};
use tokio::signal::unix::{SignalKind, signal};

use self::guest::Report;
use self::stage::{Stage, key, peer};
pub use self::summary::percentile;
use crate::cli::values::millis;
use crate::client::ClientError;
use crate::linux::{Kernel, LinuxError};

const REQUESTS_BETWEEN_FAULTS: u64 = 100;
const CIDR: &str = "10.77.0.0/24";
const PEER_ADDRESS: &str = "10.77.0.100";
/// Each with the kind of its object.
const SERVICES: [(&str, &str); 3] =
    [("disk", "Volume"), ("network", "Network"), ("files", "Share")];
const FAULTS: [Fault; 6] =
    [Fault::Crash, Fault::Hang, Fault::Crash, Fault::DropRequest, Fault::Crash, Fault::KillTender];

#[derive(Args)]
pub struct Options {
    /// How many faults to inject into each service
    #[arg(long, value_name = "COUNT", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    faults: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum DemoError {
    #[error("the guest noticed")]
    Noticed,
    #[error("the guest's I/O has stopped")]
    Stalled,
    #[error("the guest did not say {0:?}; its console:\n{1}")]
    Silent(String, String),
    #[error("the daemon failed: {0}")]
    Daemon(String),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Linux(#[from] LinuxError),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<tonic::Status> for DemoError {
    fn from(status: tonic::Status) -> Self {
        Self::Client(status.into())
    }
}

pub fn run(options: &Options) -> Result<(), DemoError> {
    let kernel = Kernel::get(|package| {
        _ = writeln!(io::stdout(), "Downloading {package}, once, into the cache.")
    })?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // Caught, so that the guest, the backend and their files are cleaned up.
        let [mut interrupted, mut terminated, mut hung_up] = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ];
        let (dir, program) =
            (tempfile::Builder::new().prefix("bulkhead-demo").tempdir()?, std::env::current_exe()?);
        let initramfs = dir.path().join("initramfs");
        guest::write_initramfs(&initramfs, &kernel, &program)?;
        let mut stage = Stage::open(&program, dir.path()).await?;
        let result = tokio::select! {
            result = perform(options, &mut stage, &kernel, &initramfs) => result,
            _ = interrupted.recv() => Err(DemoError::Interrupted),
            _ = terminated.recv() => Err(DemoError::Interrupted),
            _ = hung_up.recv() => Err(DemoError::Interrupted),
        };
        let closed = stage.close().await;
        result.and(closed)
    })
}

fn manifests(kernel: &Kernel, initramfs: &Path, isolation: Isolation) -> [Object; 6] {
    let (kernel, initrd) = (kernel.image.display().to_string(), initramfs.display().to_string());
    let [image, volume, network, share] = ["Image", "Volume", "Network", "Share"].map(key);
    let machine = |volumes: &[&Key], address: &str| MachineSpec {
        image: image.name.clone(),
        volumes: volumes.iter().map(|volume| volume.name.clone()).collect(),
        interfaces: vec![Interface { network: network.name.clone(), address: address.into() }],
        restart_policy: "Never".into(),
        stop_timeout: "0s".into(),
        ..MachineSpec::default()
    };
    let (cmdline, isolation) =
        (format!("quiet {}", guest::KERNEL_ARGUMENTS), || isolation.to_string());
    [
        Object::new(&image, &ImageSpec { kernel, initrd, cmdline }),
        Object::new(
            &volume,
            &VolumeSpec { size: "64Mi".into(), isolation: isolation(), ..Default::default() },
        ),
        Object::new(
            &network,
            &NetworkSpec { cidr: CIDR.into(), isolation: isolation(), ..Default::default() },
        ),
        Object::new(&share, &ShareSpec { isolation: isolation(), ..Default::default() }),
        Object::new(
            &key("Machine"),
            &MachineSpec {
                mounts: vec![Mount { share: share.name.clone(), tag: String::new() }],
                ..machine(&[&volume], "")
            },
        ),
        Object::new(&peer(), &machine(&[], PEER_ADDRESS)),
    ]
}

async fn perform(
    options: &Options,
    stage: &mut Stage,
    kernel: &Kernel,
    initramfs: &Path,
) -> Result<(), DemoError> {
    let mut out = io::stdout();
    let isolation = match bulkhead_vmms::check_kvm() {
        Ok(()) => Isolation::Microvm,
        Err(error) => {
            writeln!(
                out,
                "No usable /dev/kvm ({error}), so the demo falls back to process isolation."
            )?;
            Isolation::Process
        }
    };
    writeln!(
        out,
        "Started a daemon. Applying a volume, a network and a share under {isolation} isolation, and two machines."
    )?;
    let machine = stage.apply(&manifests(kernel, initramfs, isolation)).await?;
    writeln!(out, "Booting Linux under QEMU ({}).", machine.status::<MachineStatus>().accelerator)?;
    stage.expect(guest::READY).await?;
    stage.type_line(&format!("talk {PEER_ADDRESS}")).await?;
    stage.expect(guest::TALKING).await?;
    stage.type_line(&format!("churn {}", key("Share").name)).await?;
    stage.expect(guest::CHURNING).await?;

    writeln!(
        out,
        "One guest writes and verifies blocks, and creates, renames, appends to and unlinks files.\nIt pings the other every 10 ms, and streams to it over TCP.\n"
    )?;
    writeln!(
        out,
        "FAULT  SERVICE  INJECTED      NOTICED AS        GENERATION     DETECT    RESTORE  REPLAYED"
    )?;
    let mut recoveries = SERVICES.map(|(service, _)| (service, Vec::new()));
    for (number, &fault) in (1..=options.faults).zip(FAULTS.iter().cycle()) {
        for ((service, kind), (_, recoveries)) in SERVICES.iter().zip(&mut recoveries) {
            stage.await_progress(kind, REQUESTS_BETWEEN_FAULTS).await?;
            for recovery in stage.inject(kind, fault).await?.recoveries {
                let Recovery { cause, generation, requests_replayed, .. } = &recovery;
                let (detect, restore) =
                    (millis(recovery.detect_micros), millis(recovery.restore_micros));
                writeln!(
                    out,
                    "{number:>5}  {service:<7}  {fault:<12}  {cause:<16}  {generation:>10}  {detect:>9}  {restore:>9}  {requests_replayed:>8}"
                )?;
                recoveries.push(recovery);
            }
        }
    }
    stage.await_progress("Volume", REQUESTS_BETWEEN_FAULTS).await?;
    stage.type_line("").await?;
    let report: Report =
        serde_json::from_str(&stage.expect(guest::REPORT).await?).map_err(io::Error::from)?;
    summary::print(&recoveries, &report)?;
    if report.is_clean() { Ok(()) } else { Err(DemoError::Noticed) }
}
