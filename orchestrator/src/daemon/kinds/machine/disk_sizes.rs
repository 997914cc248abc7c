//! Telling Firecracker that a volume has grown. The other VMMs hear of that from the backend.

use std::{fs, io};

use bulkhead_backends::control::Request;
use bulkhead_proto::{MachineSpec, VolumeStatus};
use bulkhead_vmms::machine::{Runner, Vmm};

use super::spec::{vmm, volume_keys};
use crate::daemon::kinds::backend::handle;
use crate::daemon::pass::Pass;
use crate::daemon::run_dir::RunDir;

/// The file in the run directory that has the volumes' sizes, as the VMM last heard them.
const SIZES: &str = "sizes.json";

/// Records the sizes that a VMM is about to start with.
pub fn record(pass: &Pass, spec: &MachineSpec, run_dir: &RunDir) -> io::Result<()> {
    if vmm(spec) == Vmm::Firecracker {
        run_dir.write(SIZES, &serde_json::to_vec(&current(pass, spec))?)?;
    }
    Ok(())
}

/// Tells the VMM of each volume whose size has changed, once the guest's driver uses that volume.
pub fn announce(
    pass: &Pass,
    spec: &MachineSpec,
    run_dir: &RunDir,
    runner: &Runner,
) -> io::Result<()> {
    if vmm(spec) != Vmm::Firecracker {
        return Ok(());
    }
    let recorded = fs::read(run_dir.path(SIZES)).unwrap_or_default();
    let mut told: Vec<String> = serde_json::from_slice(&recorded).unwrap_or_default();
    let volumes = volume_keys(&pass.key, spec).zip(current(pass, spec));
    for (index, (volume, size)) in volumes.take(told.len()).enumerate() {
        let is_driven = || {
            handle::control(pass.daemon, &volume)
                .ask(&Request::Ping)
                .is_ok_and(|status| status.driven)
        };
        if told[index] != size && is_driven() && runner.refresh_disk(&run_dir.dir, index).is_ok() {
            told[index] = size;
            run_dir.write(SIZES, &serde_json::to_vec(&told)?)?;
        }
    }
    Ok(())
}

fn current(pass: &Pass, spec: &MachineSpec) -> Vec<String> {
    let size = |volume| Some(pass.daemon.store.get(&volume)?.status::<VolumeStatus>().size);
    volume_keys(&pass.key, spec).map(|volume| size(volume).unwrap_or_default()).collect()
}
