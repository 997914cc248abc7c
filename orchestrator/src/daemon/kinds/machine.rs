//! A machine is a runner, which the daemon starts once the machine's volumes, networks and shares are ready.

mod devices;
mod users;

use std::path::PathBuf;
use std::time::Duration;

use bulkhead_backends::control::Request;
use bulkhead_host::describe;
use bulkhead_host::process::Process;
use bulkhead_proto::{
    CommonStatus, ConditionType, ImageSpec, Invalid, Key, Kind, MachineSpec, MachineStatus, Member,
    Object, Phase, Severity, VolumeStatus, quantity,
};
use bulkhead_vmms::machine::{
    Ending, Interface, LAUNCH_FILE, Launch, RUNNER_ARGS, Runner, SEED, Vmm, jailed_processes,
};
use prost::Message;
use sha2::{Digest, Sha256};

use self::devices::MachineDevices;
pub use self::users::{VmmUsers, account};
use super::{Admission, Controller, QuotaUsage, backend, cloud_init, network, share, volume};
use crate::daemon::reconcile::{Next, Pass, ReconcileError, Unmet};
use crate::daemon::run_dir::{LOG, RunDir};
use crate::daemon::steps;
use crate::daemon::store::StoreState;

const HEARTBEAT: Duration = Duration::from_secs(1);
const SOON: Duration = Duration::from_millis(20);
/// Those of its volumes, as its VMM last heard of them.
const SIZES: &str = "sizes.json";
const MEBIBYTE: u64 = 1 << 20;

pub struct Machines;

pub fn check_cmdline(cmdline: &str) -> Result<(), Invalid> {
    if cmdline.is_ascii() { Ok(()) } else { Err(Invalid::new("spec.cmdline", "must be ASCII")) }
}

fn image_spec(state: &StoreState, spec: &MachineSpec) -> Option<ImageSpec> {
    state.get(&Key::new(Kind::Image, "", &spec.image)).map(|image| image.spec())
}

fn check_boot(state: &StoreState, spec: &MachineSpec) -> Result<(), Invalid> {
    let ImageSpec { kernel, firmware, .. } = image_spec(state, spec).unwrap_or_default();
    let (field, problem) = match vmm(spec) {
        _ if !kernel.is_empty() => return Ok(()),
        _ if !spec.image.is_empty() && firmware.is_empty() => (
            "spec.image",
            "has only a disk; make that the source of the first volume, and leave this out",
        ),
        _ if spec.volumes.is_empty() => {
            ("spec.image", "is required, with a kernel, unless there is a volume to boot from")
        }
        Vmm::Firecracker => ("spec.image", "must have a kernel, since Firecracker has no firmware"),
        Vmm::CloudHypervisor if firmware.is_empty() => {
            ("spec.image", "must have a kernel or a firmware for Cloud Hypervisor")
        }
        _ if !spec.cmdline.is_empty() => ("spec.cmdline", "needs an image with a kernel"),
        Vmm::Qemu | Vmm::CloudHypervisor => return Ok(()),
    };
    Err(Invalid::new(field, problem))
}

fn vmm(spec: &MachineSpec) -> Vmm {
    spec.vmm.parse().unwrap_or(Vmm::Qemu)
}

fn volume_keys<'a>(machine: &'a Key, spec: &'a MachineSpec) -> impl Iterator<Item = Key> + 'a {
    spec.volumes.iter().map(|name| Key::new(Kind::Volume, &machine.namespace, name))
}

impl Controller for Machines {
    fn admit(
        &self,
        admission @ Admission { daemon, state, key, new, by_tenant, .. }: &Admission,
    ) -> Result<(), Invalid> {
        let spec: MachineSpec = new.spec();
        let vmm = vmm(&spec);
        if spec.vcpus() > vmm.max_vcpus() {
            return Err(Invalid::new(
                "spec.vcpus",
                format!("{vmm} runs at most {}", vmm.max_vcpus()),
            ));
        }
        if !quantity::bytes(&spec.memory).is_multiple_of(MEBIBYTE) {
            return Err(Invalid::new(
                "spec.memory",
                "must be whole mebibytes; use the unit Mi or Gi",
            ));
        }
        check_cmdline(&spec.cmdline)?;
        check_boot(state, &spec)?;
        for (index, volume) in volume_keys(key, &spec).enumerate() {
            volume::check_free(state, &volume, key)
                .map_err(|problem| Invalid::new("spec.volumes", problem))?;
            if spec.volumes[..index].contains(&volume.name) {
                return Err(Invalid::new("spec.volumes", format!("{volume} is listed twice")));
            }
        }
        network::check_interfaces(admission)?;
        share::check_mounts(admission)?;
        if *by_tenant && spec.running() && !daemon.host.is_root {
            return Err(Invalid::new(
                "spec.running",
                "this daemon is not root, so it cannot keep a tenant's VMM apart from itself",
            ));
        }
        // Stopping a machine must work on a host that can no longer run it.
        let cannot_run = vmm.accelerator(&daemon.host).err().filter(|_| spec.running());
        cannot_run.map_or(Ok(()), |reason| {
            Err(Invalid::new("spec.vmm", format!("this host cannot run {vmm}: {reason}")))
        })
    }

    /// A VMM that was started under a larger spec counts until it has gone.
    fn usage(&self, machine: &Object) -> QuotaUsage {
        let (spec, status) = (machine.spec::<MachineSpec>(), machine.status::<MachineStatus>());
        let memory = quantity::bytes(&spec.memory).max(quantity::bytes(&status.memory));
        QuotaUsage {
            machines: 1,
            vcpus: spec.vcpus().max(status.vcpus).into(),
            memory,
            ..QuotaUsage::default()
        }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let mut machine = MachinePass::of(pass);
        if machine.is_alive() { machine.watch() } else { machine.consider_starting() }
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let mut machine = MachinePass::of(pass);
        if machine.is_alive() {
            return machine.stop(Phase::Terminating);
        }
        machine.run_dir.remove()?;
        machine.pass.daemon.vmm_users.release(&machine.pass.key);
        Ok(None)
    }
}

struct MachinePass<'a, 'b> {
    pass: &'a mut Pass<'b>,
    spec: MachineSpec,
    /// The last one, but for the fields that every kind has.
    status: MachineStatus,
    phase: Option<Phase>,
    run_dir: RunDir,
}

impl<'a, 'b> MachinePass<'a, 'b> {
    fn of(pass: &'a mut Pass<'b>) -> Self {
        let status = MachineStatus {
            phase: String::new(),
            conditions: Vec::new(),
            observed_generation: 0,
            ..pass.object.status()
        };
        let phase = pass.object.phase();
        Self {
            spec: pass.object.spec(),
            status,
            phase,
            run_dir: pass.daemon.layout.run_dir(&pass.key),
            pass,
        }
    }

    /// Of the parts of the spec that a running VMM cannot follow.
    fn fingerprint(&self) -> String {
        let launched = MachineSpec {
            restart_policy: String::new(),
            stop_timeout: String::new(),
            ..self.spec.clone()
        };
        format!("{:x}", Sha256::digest(launched.encode_to_vec()))
    }

    fn is_up_to_date(&self) -> bool {
        // A store that was lost and filled again may have given the machine other addresses.
        let has_its_macs = |launch: &Launch| {
            let mut pairs = self.members().zip(&launch.interfaces);
            pairs.all(|((_, given), running)| {
                given.is_none_or(|(_, given)| given.mac == running.mac)
            })
        };
        Launch::read(&self.run_dir.dir)
            .is_ok_and(|launch| launch.fingerprint == self.fingerprint() && has_its_macs(&launch))
    }

    /// Each interface's network, and what that has given it.
    fn members(&self) -> impl Iterator<Item = (Key, Option<(Member, Interface)>)> {
        let Pass { daemon, key, .. } = &*self.pass;
        self.spec.interfaces.iter().enumerate().map(move |(index, interface)| {
            let network = Key::new(Kind::Network, &key.namespace, &interface.network);
            let member = network::member(daemon, &network, &key.name, index);
            (network, member)
        })
    }

    fn stop_timeout(&self) -> Duration {
        bulkhead_proto::duration::parse(&self.spec.stop_timeout).unwrap_or_default()
    }

    /// A VMM can outlive its runner. Only a VMM that was started needs to be looked for.
    fn is_alive(&self) -> bool {
        self.run_dir.has_processes()
            || (self.status.vcpus > 0 || self.phase.is_none())
                && self.has_its_last_user()
                && !jailed_processes(&self.run_dir.dir).is_empty()
    }

    /// If another machine has taken it, as may happen at the host's boot, its processes are that one's.
    fn has_its_last_user(&self) -> bool {
        let last = Launch::read(&self.run_dir.dir).ok().and_then(|launch| launch.account);
        last.is_none_or(|last| {
            !users::reserve(self.pass.daemon, &self.pass.object).is_ok_and(|now| now != last)
        })
    }

    /// The runner reads it when it is told to stop.
    fn pass_on_stop_timeout(&self) -> std::io::Result<()> {
        match Launch::read(&self.run_dir.dir) {
            Ok(launch) if launch.stop_timeout != self.stop_timeout() => self.run_dir.write(
                LAUNCH_FILE,
                &serde_json::to_vec(&Launch { stop_timeout: self.stop_timeout(), ..launch })?,
            ),
            _ => Ok(()),
        }
    }

    fn watch(&mut self) -> Next {
        if !self.is_up_to_date() {
            return self.stop(Phase::Stopping);
        }
        self.pass_on_stop_timeout()?;
        if self.pass.daemon.host.is_root {
            // A VMM that an earlier daemon started keeps its user between its restarts too.
            let _ = users::reserve(self.pass.daemon, &self.pass.object);
        }
        let Some(runner) = Runner::find(&self.run_dir.dir) else {
            return if self.run_dir.has_processes() {
                Ok(Some(SOON))
            } else {
                self.stop(Phase::Stopping)
            };
        };
        // A VMM that refuses its arguments is gone in a moment, and should never show as running.
        if self.pass.timers.since_start().is_some_and(|age| age < SOON * 10) {
            // Its guest may ask for an address before that.
            for (network, _) in self.members().filter(|_| vmm(&self.spec).uses_taps()) {
                self.pass.daemon.store.queue.add(network, Duration::ZERO);
            }
            return Ok(Some(SOON));
        }
        self.pass.timers.seen_running();
        self.run_dir.trim_log()?;
        self.announce_sizes(&runner)?;
        if std::mem::replace(&mut self.status.pid, runner.vmm_pid) != runner.vmm_pid {
            self.pass.note(
                "Started",
                &format!("running under {} with {}", self.spec.vmm, self.status.accelerator),
            )?;
        }
        self.report_running(&runner)?;
        Ok(Some(HEARTBEAT))
    }

    /// A device that does not work leaves the machine running: only its owner may interrupt the guest.
    fn report_running(&mut self, runner: &Runner) -> Result<(), ReconcileError> {
        let launch = &Launch::read(&self.run_dir.dir).map_err(std::io::Error::other)?;
        let (daemon, machine) = (self.pass.daemon, &self.pass.key);
        let devices = MachineDevices { daemon, machine, spec: &self.spec, launch, runner };
        let mut conditions = vec![(ConditionType::Ready, devices.check())];
        conditions
            .extend(devices.check_uplinks().map(|uplinked| (ConditionType::Uplinked, uplinked)));

        let before = self.pass.object.status::<CommonStatus>().conditions;
        for (name, now) in &conditions {
            let failed = before.iter().find(|before| {
                self.phase == Some(Phase::Running) && before.is(*name) && !before.holds()
            });
            match (now, failed) {
                (Err((reason, message)), _) if failed.is_none_or(|it| it.message != *message) => {
                    self.pass.derive_event(Severity::Warning, reason, message.clone(), 1);
                }
                (Ok(()), Some(failed)) => {
                    let message = format!("{} has cleared", failed.reason);
                    self.pass.derive_event(Severity::Normal, "Recovered", message, 1);
                }
                _ => {}
            }
        }
        self.report_conditions(Phase::Running, &conditions).map(drop)
    }

    /// For a VMM that does not hear of them from the backends.
    fn announce_sizes(&self, runner: &Runner) -> std::io::Result<()> {
        let told = (vmm(&self.spec) == Vmm::Firecracker)
            .then(|| std::fs::read(self.run_dir.path(SIZES)).ok());
        let mut told: Vec<String> =
            told.flatten().and_then(|told| serde_json::from_slice(&told).ok()).unwrap_or_default();
        let volumes = volume_keys(&self.pass.key, &self.spec).zip(self.sizes());
        for (index, (volume, size)) in volumes.take(told.len()).enumerate() {
            let is_driven = || {
                backend::control(self.pass.daemon, &volume)
                    .ask(&Request::Ping)
                    .is_ok_and(|status| status.driven)
            };
            if told[index] != size
                && is_driven()
                && runner.refresh_disk(&self.run_dir.dir, index).is_ok()
            {
                told[index] = size;
                self.run_dir.write(SIZES, &serde_json::to_vec(&told)?)?;
            }
        }
        Ok(())
    }

    fn sizes(&self) -> Vec<String> {
        let size =
            |volume| Some(self.pass.daemon.store.get(&volume)?.status::<VolumeStatus>().size);
        volume_keys(&self.pass.key, &self.spec)
            .map(|volume| size(volume).unwrap_or_default())
            .collect()
    }

    fn stop(&mut self, phase: Phase) -> Next {
        let (is_first, waited) = (!self.pass.timers.is_stopping(), self.pass.timers.stopping_for());
        self.pass_on_stop_timeout()?;
        Runner::find(&self.run_dir.dir).iter().for_each(|runner| _ = runner.request_stop());
        // With no runner there is nobody to press the button.
        if waited >= self.stop_timeout() || !self.run_dir.has_processes() {
            self.run_dir.kill_processes();
            jailed_processes(&self.run_dir.dir).iter().for_each(Process::kill);
        }
        if is_first {
            steps::done();
            self.pass.note(
                "Stopping",
                &format!("the guest has {} to shut down", self.spec.stop_timeout),
            )?;
        }
        self.report(phase, Err(("Stopping", "the guest is shutting down".into())))?;
        Ok(Some((waited / 4).clamp(SOON, HEARTBEAT / 4)))
    }

    fn consider_starting(&mut self) -> Next {
        let has_just_ended = self.status.vcpus > 0;
        (self.status.pid, self.status.vcpus, self.status.memory) = Default::default();
        if !self.spec.running() {
            // So that it starts afresh, whatever its restart policy.
            if let Ok(launch) = Launch::read(&self.run_dir.dir)
                .map(|launch| Launch { fingerprint: String::new(), ..launch })
            {
                self.run_dir.write(
                    LAUNCH_FILE,
                    &serde_json::to_vec(&launch).map_err(std::io::Error::from)?,
                )?;
            }
            self.report(Phase::Stopped, Err(("Stopped", "spec.running is false".into())))?;
            return Ok(None);
        }
        let is_same_spec = self.is_up_to_date();
        let ending =
            Ending::read(&self.run_dir.dir).filter(|ending| is_same_spec && !ending.requested);
        let failure = ending.as_ref().and_then(|ending| self.explain(ending));
        let message = failure.clone().unwrap_or("the guest has shut down".into());
        if has_just_ended && ending.is_some() {
            self.pass.daemon.record_event(
                &self.pass.key,
                if failure.is_some() { Severity::Warning } else { Severity::Normal },
                "Exited",
                &message,
                1,
            )?;
        }
        // The phase remembers an ending from before the host's last boot.
        let outcome = match (&ending, &failure) {
            (None, _) => self
                .phase
                .filter(|phase| is_same_spec && matches!(phase, Phase::Succeeded | Phase::Failed)),
            (Some(_), None) => Some(Phase::Succeeded),
            (Some(_), Some(_)) => Some(Phase::Failed),
        };
        if let Some(outcome) = outcome.filter(|outcome| {
            self.spec.restart_policy == "Never"
                || (self.spec.restart_policy == "OnFailure" && *outcome == Phase::Succeeded)
        }) {
            if ending.is_some() {
                self.report(outcome, Err(("Exited", message)))?;
            }
            return Ok(None);
        }
        let wait = self.pass.timers.backoff(self.pass.object.meta().generation);
        if !wait.is_zero() {
            self.report(Phase::BackOff, Err(("Exited", message)))?;
            return Ok(Some(wait));
        }
        match self.launch() {
            Ok(launch) => self.start(&launch, is_same_spec),
            Err(unmet) => self.report(Phase::Pending, Err(unmet)).map(|_| Some(HEARTBEAT)),
        }
    }

    fn explain(&self, ending: &Ending) -> Option<String> {
        let failure = ending.failure.as_ref()?;
        Some(
            self.run_dir.last_log_line().map_or_else(
                || failure.clone(),
                |line| format!("{failure}; its last message: {line}"),
            ),
        )
    }

    fn launch(&self) -> Result<Launch, Unmet> {
        let (daemon, key, vmm) = (self.pass.daemon, &self.pass.key, vmm(&self.spec));
        let (image, boots) = daemon
            .store
            .read(|state| (image_spec(state, &self.spec), check_boot(state, &self.spec)));
        let image = boots
            .map(|()| image.unwrap_or_default())
            .map_err(|problem| ("NoImage", problem.to_string()))?;
        let [kernel, initrd, firmware] = [image.kernel, image.initrd, image.firmware]
            .map(|path| Some(PathBuf::from(path)).filter(|path| path != ""));
        let disk = |volume: Key| {
            // By naming this machine, the volume says that its port is open to it.
            let is_mine = |status: VolumeStatus| status.machine == key.name && !status.attached;
            let is_ready = |found: &Object| {
                found.has_condition(ConditionType::Ready)
                    && found.has_condition(ConditionType::UpToDate)
                    && is_mine(found.status())
            };
            match daemon.store.get(&volume).is_some_and(|found| is_ready(&found)) {
                true => Ok(format!("{}/{}", daemon.layout.run_dir(&volume).id, volume::PORT)),
                false => Err(("WaitingForVolume", format!("{volume} is not ready for it"))),
            }
        };
        let interface = |(network, given): (Key, Option<(Member, Interface)>)| {
            let metadata = self.pass.object.meta();
            let is_for_it = |member: &Member| {
                (member.created_version, member.generation)
                    == (metadata.created_version, metadata.generation)
            };
            let given = given.filter(|(member, _)| member.ready && is_for_it(member));
            given
                .map(|(_, interface)| interface)
                .ok_or(("WaitingForNetwork", format!("{network} is not ready for it")))
        };
        Ok(Launch {
            fingerprint: self.fingerprint(),
            vmm,
            accelerator: vmm.accelerator(&daemon.host).map_err(|reason| ("Unsupported", reason))?,
            kernel,
            initrd,
            firmware,
            has_seed: self.spec.cloud_init.is_some(),
            cmdline: if self.spec.cmdline.is_empty() {
                image.cmdline
            } else {
                self.spec.cmdline.clone()
            },
            vcpus: self.spec.vcpus(),
            mebibytes: quantity::bytes(&self.spec.memory) / MEBIBYTE,
            disks: volume_keys(key, &self.spec).map(disk).collect::<Result<_, _>>()?,
            interfaces: self.members().map(interface).collect::<Result<_, _>>()?,
            mounts: self
                .spec
                .mounts
                .iter()
                .map(|mount| share::device(daemon, &self.pass.object, mount))
                .collect::<Result<_, _>>()?,
            account: (daemon.host.is_root.then(|| users::reserve(daemon, &self.pass.object)))
                .transpose()
                .map_err(|error| ("NoUser", describe(&error)))?,
            kvm_group: daemon.host.linux_kvm.clone().unwrap_or_default(),
            stop_timeout: self.stop_timeout(),
        })
    }

    fn start(&mut self, launch: &Launch, is_restart: bool) -> Next {
        self.status.restarts += u32::from(is_restart);
        (self.status.vcpus, self.status.memory) = (launch.vcpus, self.spec.memory.clone());
        self.status.accelerator = launch.accelerator.to_string();
        // Stored first, so that the quota knows of the VMM before it exists.
        if self.report(Phase::Pending, Err(("Starting", "the VMM is starting".into())))? {
            self.pass.timers.start(self.pass.object.meta().generation);
            Ending::forget(&self.run_dir.dir);
            self.run_dir
                .write(LAUNCH_FILE, &serde_json::to_vec(launch).map_err(std::io::Error::from)?)?;
            for settings in self.spec.cloud_init.iter() {
                self.run_dir.write(SEED, &cloud_init::seed(self.pass.object.meta(), settings)?)?;
            }
            if launch.vmm == Vmm::Firecracker {
                self.run_dir
                    .write(SIZES, serde_json::json!(self.sizes()).to_string().as_bytes())?;
            }
            self.run_dir.write(LOG, &[])?;
            self.run_dir.spawn(&[
                RUNNER_ARGS[0].into(),
                RUNNER_ARGS[1].into(),
                format!("{}/{}", self.pass.key.namespace, self.pass.key.name),
            ])?;
        }
        Ok(Some(SOON))
    }

    fn report(&mut self, phase: Phase, ready: Result<(), Unmet>) -> Result<bool, ReconcileError> {
        self.report_conditions(phase, &[(ConditionType::Ready, ready)])
    }

    fn report_conditions(
        &mut self,
        phase: Phase,
        conditions: &[(ConditionType, Result<(), Unmet>)],
    ) -> Result<bool, ReconcileError> {
        let address = |(network, given): (Key, Option<(Member, Interface)>)| {
            let Member { address, mac, .. } = given?.0;
            Some(format!("{}:{}", network.name, if address.is_empty() { mac } else { address }))
        };
        self.status.addresses = self.members().filter_map(address).collect();
        Ok(self.pass.report(&self.pass.common(phase, conditions), &self.status)?)
    }
}
