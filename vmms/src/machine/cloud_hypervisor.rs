use std::path::Path;
use std::process::Command;

use super::interface::{Interface, RECEIVE_QUEUE_SIZE, queue_pairs};
use super::{
    Accelerator, Driver, FILE_QUEUE_SIZE, FIRMWARE, Host, INITRD, KERNEL, Launch, MachineError,
    Mount, SEED, VMM_SOCKET, find, from_jail, http, jail,
};

const PROGRAM: &str = "cloud-hypervisor";

pub struct CloudHypervisor;

impl Driver for CloudHypervisor {
    fn programs(&self) -> &'static [&'static str] {
        &[PROGRAM]
    }

    fn how_to_install(&self) -> &'static str {
        "get it from github.com/cloud-hypervisor/cloud-hypervisor"
    }

    fn max_vcpus(&self) -> u32 {
        254
    }

    fn accelerator(&self, host: &Host) -> Result<Accelerator, String> {
        host.require_kvm()
    }

    fn command(&self, launch: &Launch, _: &Path) -> Result<Command, MachineError> {
        let mut vmm = jail::command(&find(PROGRAM)?, launch)?;
        vmm.args(["--seccomp", "true", "--serial", "tty", "--console", "off"]);
        vmm.args([
            "--api-socket",
            &format!("path={VMM_SOCKET}"),
            "--cpus",
            &format!("boot={}", launch.vcpus),
        ]);
        vmm.args(["--memory", &format!("size={}M,shared=on", launch.mebibytes)]);
        match launch.kernel {
            Some(_) => vmm.args([
                "--kernel",
                KERNEL,
                &format!("--cmdline={}", launch.kernel_arguments("")),
            ]),
            None => vmm.args(["--firmware", FIRMWARE]),
        };
        vmm.args(launch.initrd.iter().flat_map(|_| ["--initramfs", INITRD]));
        vmm.args((!launch.disks.is_empty() || launch.has_seed).then_some("--disk"));
        vmm.args(launch.disk_paths().map(|path| format!("vhost_user=true,socket={path}")));
        vmm.args(launch.has_seed.then(|| format!("path={SEED},readonly=on,image_type=raw")));
        vmm.args((!launch.interfaces.is_empty()).then_some("--net"));
        let queues =
            format!("num_queues={},queue_size={RECEIVE_QUEUE_SIZE}", 2 * queue_pairs(launch.vcpus));
        vmm.args(launch.interfaces.iter().map(|Interface { mac, mtu, socket }| {
            format!("vhost_user=true,socket={},mac={mac},mtu={mtu},{queues}", from_jail(socket))
        }));
        vmm.args((!launch.mounts.is_empty()).then_some("--fs"));
        vmm.args(launch.mounts.iter().map(|Mount { tag, socket }| {
            format!("tag={tag},socket={},queue_size={FILE_QUEUE_SIZE}", from_jail(socket))
        }));
        Ok(vmm)
    }

    fn power_button(&self) -> String {
        http("PUT", "/api/v1/vm.power-button", "")
    }
}
