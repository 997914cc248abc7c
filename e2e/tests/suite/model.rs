//! Random operations on a daemon whose processes are killed and whose disk fills and fails, checked
//! against a model of its data, files, quota and statuses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::filesystem::Filesystem;
use bulkhead_e2e::tenant::Tenant;
use bulkhead_e2e::{TIMEOUT, seed};
use bulkhead_host::process::{self, Process};
use bulkhead_proto::quantity;
use serde_json::Value;
use virtio_bindings::virtio_blk::*;

use crate::identity::lose_store;
use crate::lost_writes::{BAD, attach, bad_block, flush};
use crate::objects::volume;

crate::tests! {
    the_daemon_agrees_with_a_model_through_kills_and_a_full_or_failing_disk [Kvm, Mounts],
}

const BLOCK: usize = 4096;
const MEBIBYTE: u64 = 1 << 20;
const QUOTA: u64 = 14 * MEBIBYTE;
/// What a qcow2 file can hold beyond its size here: its tables, and those that growth replaced.
const OVERHEAD: u64 = 2 * MEBIBYTE;
/// The tag of a block that the disk cannot write.
const BAD_TAG: u32 = u32::MAX;

pub fn duration() -> Duration {
    let typed = std::env::var("BULKHEAD_MODEL_TIME").unwrap_or("1m".into());
    bulkhead_proto::duration::parse(&typed).unwrap()
}

/// The bytes of a block: its tag, repeated. Tag zero gives a block of zeros.
fn content(tag: u32) -> Vec<u8> {
    if tag == BAD_TAG { bad_block() } else { tag.to_le_bytes().repeat(BLOCK / 4) }
}

/// The tags that one block of a disk may hold.
#[derive(Clone)]
struct Block {
    /// The tags that a read may return. Only a failed or a lost write leaves more than one.
    readable: Vec<u32>,
    /// Every tag that the block has had since the last good flush. The host's disk may have any of them.
    since_flush: Vec<u32>,
}

impl Block {
    fn of(tag: u32) -> Self {
        Self { readable: vec![tag], since_flush: vec![tag] }
    }
}

/// The expected state of a volume or a snapshot.
#[derive(Clone)]
struct Disk {
    blocks: Vec<Block>,
    is_qcow2: bool,
    /// The snapshot that this disk was cloned from.
    source: Option<String>,
    has_lost_writes: bool,
    /// A volume's last applied size, which exceeds its real size while a growth is refused.
    declared: u64,
}

impl Disk {
    fn bytes(&self) -> u64 {
        (self.blocks.len() * BLOCK) as u64
    }

    fn manifest(&self, name: &str) -> String {
        let layout = match (&self.source, self.is_qcow2) {
            (Some(snapshot), _) => format!("source: {{snapshot: {snapshot}}}"),
            (None, true) => "format: qcow2".into(),
            (None, false) => "format: raw".into(),
        };
        volume(name, &format!("size: {}, onFull: error, {layout}", quantity::format(self.declared)))
    }

    #[track_caller]
    fn assert_is(&self, bytes: &[u8], what: &str) {
        assert_eq!(bytes.len() as u64, self.bytes(), "{what}");
        for (index, (found, block)) in bytes.chunks(BLOCK).zip(&self.blocks).enumerate() {
            let is_right = block.readable.iter().any(|&tag| content(tag) == found);
            assert!(
                is_right,
                "{what}: block {index} is {:?}, not {:?}",
                &found[..8],
                block.readable
            );
        }
    }
}

/// The daemon under test, with the state that it is expected to have.
struct Model {
    daemon: Daemon,
    filesystem: Filesystem,
    random: fastrand::Rng,
    volumes: BTreeMap<String, Disk>,
    snapshots: BTreeMap<String, Disk>,
    is_full: bool,
    last_tag: u32,
    history: Vec<String>,
    counts: BTreeMap<&'static str, u32>,
}

impl Drop for Model {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "last steps:\n{}",
                self.history[self.history.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

fn namespace() -> String {
    manifest(
        "Namespace",
        "name: default",
        &format!("quota: {{storage: {}}}", quantity::format(QUOTA)),
    )
}

/// Retries `look` until it succeeds. On a timeout, fails with its last error.
#[track_caller]
fn settle<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match look() {
            Ok(found) => return found,
            Err(wrong) => assert!(Instant::now() < deadline, "{wrong}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn agree<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Result<(), String> {
    if found == expected {
        Ok(())
    } else {
        Err(format!("{what}: {found:?}, and the model has {expected:?}"))
    }
}

impl Model {
    fn note(&mut self, kind: &'static str, detail: impl std::fmt::Display) {
        *self.counts.entry(kind).or_default() += 1;
        self.history.push(format!("{kind} {detail}"));
    }

    fn pick(&mut self, of_snapshots: bool) -> Option<String> {
        let objects = if of_snapshots { &self.snapshots } else { &self.volumes };
        self.random.choice(objects.keys()).cloned()
    }

    /// Names are few, so that a new object often has the name of a deleted one.
    fn free_name(&mut self, prefix: char) -> Option<String> {
        let name = format!("{prefix}{}", self.random.u8(..4));
        (!self.volumes.contains_key(&name) && !self.snapshots.contains_key(&name)).then_some(name)
    }

    fn list(&self, kind: &str) -> BTreeMap<String, Value> {
        let items = self.daemon.get(kind)["items"].as_array().cloned().unwrap_or_default();
        items
            .into_iter()
            .map(|item| (item["metadata"]["name"].as_str().unwrap().into(), item))
            .collect()
    }

    fn file(&self, name: &str) -> PathBuf {
        let extension = if name.starts_with('s') { "snapshot" } else { "img" };
        self.daemon.state_dir.join(format!("volumes/default/{name}.{extension}"))
    }

    fn tenant(&self, name: &str) -> Tenant {
        let volume = self.daemon.get(&format!("volume/{name}"));
        attach(volume["status"]["socket"].as_str().unwrap().as_ref())
    }

    fn disks(&self) -> impl Iterator<Item = (&String, &Disk)> {
        self.volumes.iter().chain(&self.snapshots)
    }

    /// Whether the quota must accept or must refuse `bytes` more. `None` if that depends on qcow2 overhead.
    fn quota_allows(&self, bytes: u64) -> Option<bool> {
        let declared = self.disks().map(|(_, disk)| disk.declared).sum::<u64>() + bytes;
        let overhead =
            OVERHEAD * (1 + self.disks().filter(|(_, disk)| disk.is_qcow2).count() as u64);
        if declared > QUOTA { Some(false) } else { (declared + overhead <= QUOTA).then_some(true) }
    }

    fn kill_something(&mut self) {
        let processes = self.daemon.processes();
        let with = |word: &str| -> Vec<Process> {
            let chosen = processes.iter().filter(|(_, line)| line.contains(word));
            chosen.map(|(process, _)| process.clone()).collect()
        };
        match self.random.u8(..6) {
            0 => {
                self.note("kill the daemon", "");
                assert!(self.daemon.replace(&[]), "{}", self.daemon.log());
            }
            1 => {
                self.note("kill every backend", "");
                self.daemon.kill_processes(|_| true);
                self.kill_orphans();
            }
            2 => {
                self.note("kill everything", "");
                self.daemon.kill();
                self.daemon.kill_processes(|_| true);
                self.kill_orphans();
                assert!(self.daemon.replace(&[]), "{}", self.daemon.log());
            }
            3 => {
                let volumes = self.daemon.state_dir.join("volumes").display().to_string();
                let is_image_job = |proc: &std::path::Path| {
                    let line = fs::read_to_string(proc.join("cmdline")).unwrap_or_default();
                    line.contains("\0image-job\0") && line.contains(&volumes)
                };
                process::find(is_image_job).iter().for_each(Process::kill);
                self.note("kill the image jobs", "");
            }
            _ => {
                // Kill a supervisor only if it has a deputy, or its tenders would be left unsupervised.
                let tenders = with("internal tender");
                let supervisor = self.pick(false).and_then(|name| {
                    let output =
                        self.daemon.command(&format!("status volume/{name} -o json")).output();
                    let status: Value = serde_json::from_slice(&output.ok()?.stdout).ok()?;
                    status["deputyPid"].as_i64()?;
                    Process::open(status["supervisorPid"].as_i64()? as i32).ok()
                });
                let victim =
                    if self.random.bool() { supervisor } else { self.random.choice(tenders) };
                victim.iter().for_each(Process::kill);
                self.note("kill one process", format!("{:?}", victim.map(|victim| victim.pid())));
            }
        }
    }

    /// Kills any tender that a supervisor started just before it was stopped and killed.
    fn kill_orphans(&self) {
        let is_orphan = |process: &Process| {
            let parent = process
                .status_field("PPid")
                .and_then(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).ok());
            parent.is_some_and(|name| !name.starts_with("bulkhead"))
        };
        for (process, line) in self.daemon.processes() {
            if line.contains("internal tender") && is_orphan(&process) {
                process.kill();
            }
        }
    }

    /// Runs a command, and sometimes kills it or another process meanwhile. Returns whether it
    /// succeeded, and whether a kill or a full disk would excuse a failure.
    fn run(&mut self, kind: &'static str, words: &str) -> (bool, bool) {
        self.note(kind, words);
        let mut command = self.daemon.command(words);
        let mut client = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let is_disturbed = self.random.u8(..3) == 0;
        if is_disturbed {
            // Sleep for a random time, so that the fault strikes at a random step.
            std::thread::sleep(Duration::from_micros(self.random.u64(..80_000)));
            if self.random.u8(..4) == 0 {
                self.note("kill the client", "");
                client.kill().unwrap();
                // The daemon may still carry out the call, and no status shows when it no longer can.
                std::thread::sleep(Duration::from_millis(500));
            } else {
                self.kill_something();
            }
        }
        let output = client.wait_with_output().unwrap();
        self.history.push(format!(
            "  {} {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        ));
        (output.status.success(), is_disturbed || self.is_full)
    }

    /// Runs a command that makes an object. Returns whether the object is there, which it must be
    /// if the command succeeded.
    fn create(
        &mut self,
        kind: &'static str,
        words: &str,
        object: &str,
        fits: Option<bool>,
    ) -> bool {
        let (succeeded, is_excused) = self.run(kind, words);
        assert!(is_excused || fits.is_none_or(|fits| fits == succeeded), "the model has {fits:?}");
        let exists = settle(|| {
            let output = self.daemon.command(&format!("get {object} -o json")).output().unwrap();
            let Ok(found) = serde_json::from_slice::<Value>(&output.stdout) else {
                return Ok(false);
            };
            agree(object, found["status"]["phase"].as_str(), Some("Ready")).map(|()| true)
        });
        assert!((exists || !succeeded) && (!exists || fits != Some(false)));
        exists
    }

    fn new_volume(&mut self) {
        let Some(name) = self.free_name('v').filter(|_| !self.is_full) else { return };
        let blocks = self.random.usize(1..=2) * 256;
        let mut disk = Disk {
            blocks: vec![Block::of(0); blocks],
            is_qcow2: self.random.bool(),
            source: None,
            has_lost_writes: false,
            declared: (blocks * BLOCK) as u64,
        };
        let (kind, words) = match (self.random.u8(..3), self.pick(true)) {
            (0, _) => {
                for _ in 0..40 {
                    self.last_tag += 1;
                    disk.blocks[self.random.usize(..blocks)] = Block::of(self.last_tag);
                }
                disk.is_qcow2 = false;
                let bytes = disk.blocks.iter().flat_map(|block| content(block.readable[0]));
                self.daemon.site.write("in", &Vec::from_iter(bytes));
                ("import", format!("volume import {name} in --format raw"))
            }
            (1, Some(snapshot)) if self.depth(&snapshot) < 8 => {
                disk = Disk {
                    is_qcow2: true,
                    source: Some(snapshot.clone()),
                    ..self.snapshots[&snapshot].clone()
                };
                ("clone", "apply -f new.yaml".into())
            }
            _ => ("create", "apply -f new.yaml".into()),
        };
        self.daemon.site.write("new.yaml", disk.manifest(&name).as_bytes());
        if self.create(kind, &words, &format!("volume/{name}"), self.quota_allows(disk.declared)) {
            if kind == "import" {
                self.daemon.apply(&disk.manifest(&name));
            }
            self.volumes.insert(name, disk);
        }
    }

    fn depth(&self, snapshot: &str) -> usize {
        1 + self.snapshots[snapshot].source.as_ref().map_or(0, |beneath| self.depth(beneath))
    }

    /// Reads all of a volume and checks it. This also tells the model what each failed write left.
    fn verify(&mut self, name: &str) {
        self.note("verify", name);
        let (mut tenant, disk) = (self.tenant(name), self.volumes.get_mut(name).unwrap());
        let offsets = (0..disk.bytes()).step_by(MEBIBYTE as usize);
        let bytes: Vec<_> =
            offsets.flat_map(|offset| tenant.read(offset, MEBIBYTE as usize)).collect();
        disk.assert_is(&bytes, name);
        if !disk.has_lost_writes {
            for (block, found) in disk.blocks.iter_mut().zip(bytes.chunks(BLOCK)) {
                block.readable.retain(|&tag| content(tag) == found);
            }
        }
    }

    fn write(&mut self, name: &str) {
        self.note("write", name);
        let (mut tenant, disk) = (self.tenant(name), self.volumes.get_mut(name).unwrap());
        for _ in 0..self.random.u8(1..20) {
            let count = self.random.usize(1..=24);
            let first = self.random.usize(..=disk.blocks.len() - count);
            self.last_tag += 1;
            let write =
                tenant.submit_write((first * BLOCK) as u64, &content(self.last_tag).repeat(count));
            let succeeded = tenant.finish(&write).0 == VIRTIO_BLK_S_OK;
            assert!(succeeded || self.is_full || disk.has_lost_writes, "a write to {name} failed");
            for block in &mut disk.blocks[first..first + count] {
                block.readable.retain(|_| !succeeded || disk.has_lost_writes);
                block.readable.push(self.last_tag);
                block.since_flush.push(self.last_tag);
            }
        }
        if self.random.bool() {
            assert_eq!(flush(&mut tenant) != VIRTIO_BLK_S_OK, disk.has_lost_writes, "{name}");
            for block in disk.blocks.iter_mut().filter(|_| !disk.has_lost_writes) {
                block.since_flush = block.readable.clone();
            }
        }
    }

    /// Makes the host lose a write. The first to sync is the tenant, another program or a later backend.
    fn lose_write(&mut self, name: &str) {
        self.note("lose a write", name);
        let (file, mut tenant) = (self.file(name), self.tenant(name));
        let disk = self.volumes.get_mut(name).unwrap();
        let index = self.random.usize(..disk.blocks.len());
        // Write a good block first: newer ext4 fails every read of a block whose first write was lost.
        self.last_tag += 1;
        tenant.write((index * BLOCK) as u64, &content(self.last_tag));
        assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_OK);
        disk.blocks[index] = Block::of(self.last_tag);
        tenant.write((index * BLOCK) as u64, &content(BAD_TAG));
        disk.blocks[index].since_flush.push(BAD_TAG);
        disk.has_lost_writes = true;
        for block in &mut disk.blocks {
            block.readable.extend(&block.since_flush);
        }
        match self.random.u8(..3) {
            0 => assert_eq!(flush(&mut tenant), VIRTIO_BLK_S_IOERR),
            1 => _ = File::open(file).unwrap().sync_data(),
            _ => {
                drop(tenant);
                self.kill_something();
                settle(|| self.check_backends());
                assert_eq!(flush(&mut self.tenant(name)), VIRTIO_BLK_S_IOERR);
            }
        }
    }

    fn acknowledge(&mut self, name: &str) {
        self.note("acknowledge", name);
        self.daemon.run(&format!("volume acknowledge {name}"));
        let disk = self.volumes.get_mut(name).unwrap();
        disk.has_lost_writes = false;
        for block in &mut disk.blocks {
            block.readable.retain(|&tag| tag != BAD_TAG);
        }
        self.verify(name);
        for block in &mut self.volumes.get_mut(name).unwrap().blocks {
            block.since_flush = block.readable.clone();
        }
    }

    /// Whether a snapshot of the volume must succeed or must fail. `None` if either is allowed.
    fn can_copy(&self, name: &str) -> Option<bool> {
        let disk = &self.volumes[name];
        if disk.has_lost_writes { Some(false) } else { self.quota_allows(disk.bytes()) }
    }

    fn snapshot(&mut self, name: &str) {
        let Some(snapshot) = self.free_name('s') else { return };
        self.verify(name);
        let words = format!("volume snapshot {name} {snapshot}");
        if self.create("snapshot", &words, &format!("snapshot/{snapshot}"), self.can_copy(name)) {
            let mut disk = self.volumes[name].clone();
            disk.declared = disk.bytes();
            disk.blocks.iter_mut().for_each(|block| block.since_flush = block.readable.clone());
            self.snapshots.insert(snapshot, disk);
        }
    }

    fn export(&mut self) {
        let of_snapshot = self.random.bool();
        let Some(name) = self.pick(of_snapshot) else { return };
        let (kind, must) =
            if of_snapshot { ("snapshot", Some(true)) } else { ("volume", self.can_copy(&name)) };
        let out = self.daemon.site.path("out");
        let _ = fs::remove_file(&out);
        let (succeeded, is_excused) =
            self.run("export", &format!("volume export {kind}/{name} out"));
        assert!(is_excused || must.is_none_or(|must| must == succeeded), "the model has {must:?}");
        assert!((out.exists() || !succeeded) && (!out.exists() || must != Some(false)));
        if let Ok(bytes) = fs::read(out) {
            self.disks()
                .find(|(other, _)| **other == name)
                .unwrap()
                .1
                .assert_is(&bytes, "the export");
        }
    }

    fn grow(&mut self, name: &str) {
        let disk = &self.volumes[name];
        let bytes = disk.bytes() + MEBIBYTE;
        if self.is_full || disk.has_lost_writes || bytes > 4 * MEBIBYTE {
            return;
        }
        let fits = self.quota_allows(MEBIBYTE);
        let (succeeded, is_excused) = self.run("grow", &format!("volume resize {name} {bytes}"));
        // A growth may succeed beyond the model's quota, if the volume's overhead already counted that space.
        assert!(is_excused || succeeded || fits != Some(true));
        let declared = self.daemon.get(&format!("volume/{name}"))["spec"]["size"]
            .as_str()
            .map(quantity::bytes);
        assert!(declared == Some(bytes) || !succeeded);
        let disk = self.volumes.get_mut(name).unwrap();
        disk.declared = declared.unwrap();
        disk.blocks.resize(disk.declared as usize / BLOCK, Block::of(0));
    }

    fn delete(&mut self) {
        let of_snapshot = self.random.bool();
        let Some(name) = self.pick(of_snapshot) else { return };
        let object = format!("{}/{name}", if of_snapshot { "snapshot" } else { "volume" });
        let is_needed = self.disks().any(|(_, disk)| disk.source.as_ref() == Some(&name));
        let was_full = std::mem::take(&mut self.is_full);
        let (succeeded, is_excused) = self.run("delete", &format!("delete {object} --timeout=1m"));
        self.is_full = was_full;
        assert!(is_excused || succeeded != is_needed);
        let is_gone = settle(|| {
            let output = self.daemon.command(&format!("get {object} -o json")).output().unwrap();
            let Ok(found) = serde_json::from_slice::<Value>(&output.stdout) else {
                return Ok(true);
            };
            agree(&object, &found["metadata"]["deletionTimestamp"], &Value::Null).map(|()| false)
        });
        assert!((is_gone || !succeeded) && !(is_gone && is_needed));
        if is_gone {
            self.volumes.remove(&name);
            self.snapshots.remove(&name);
        }
    }

    fn fill_or_empty(&mut self) {
        self.is_full = !self.is_full;
        match (self.is_full, self.random.bool()) {
            (false, _) => {
                self.note("empty the disk", "");
                self.filesystem.empty();
            }
            (true, true) => {
                self.note("fill the blocks", "");
                self.filesystem.fill_blocks();
            }
            (true, false) => {
                self.note("fill the inodes", "");
                self.filesystem.fill_inodes();
            }
        }
    }

    fn lose_store(&mut self) {
        self.note("lose the store", "");
        lose_store(&mut self.daemon);
        let volumes = self.volumes.iter().map(|(name, disk)| disk.manifest(name));
        // The quota comes last, since what the volumes hold may have outgrown it.
        self.daemon
            .apply(&(manifest("Namespace", "name: default", "") + &String::from_iter(volumes)));
        self.daemon.apply(&namespace());
    }

    /// Checks that each volume is serving and idle, and has a deputy and a standby.
    fn check_backends(&self) -> Result<(), String> {
        for name in self.volumes.keys() {
            let output =
                self.daemon.command(&format!("status volume/{name} -o json")).output().unwrap();
            let status: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            let is_whole = ["deputyPid", "standbyPid"].iter().all(|role| status[role].is_number());
            let is_idle = status["connected"] == false && status["disk"]["busy"] == false;
            agree(
                name,
                (status["state"].as_str(), is_whole, is_idle),
                (Some("serving"), true, true),
            )?;
        }
        Ok(())
    }

    fn check_statuses(&self) -> Result<(), String> {
        let (volumes, snapshots) = (self.list("volumes"), self.list("snapshots"));
        let names = volumes.keys().chain(snapshots.keys());
        agree(
            "objects",
            Vec::from_iter(names),
            Vec::from_iter(self.disks().map(|(name, _)| name)),
        )?;
        for ((name, disk), object) in self.disks().zip(volumes.values().chain(snapshots.values())) {
            let status = &object["status"];
            let expected = if disk.has_lost_writes {
                ("Degraded", Some("WritesLost"))
            } else {
                ("Ready", None)
            };
            let found = (
                status["phase"].as_str().unwrap_or(""),
                status["conditions"][0]["reason"].as_str(),
            );
            agree(name, found, expected)?;
            agree(name, &status["observedGeneration"], &object["metadata"]["generation"])?;
            if self.volumes.contains_key(name) {
                agree(name, status["size"].as_str().map(quantity::bytes), Some(disk.bytes()))?;
                agree(name, status["conditions"][1]["status"].as_str(), Some("True"))?;
            }
        }
        Ok(())
    }

    fn check_files(&self) -> Result<(), String> {
        let list = |dir: &str| {
            fs::read_dir(self.daemon.state_dir.join(dir)).into_iter().flatten().flatten()
        };
        let files = list("volumes").chain(list("volumes/default")).map(|entry| entry.path());
        let expected = self.disks().map(|(name, _)| self.file(name));
        let expected = expected.flat_map(|file| [file.with_added_extension("origin"), file]);
        let found: BTreeSet<_> = files.filter(|file| !file.ends_with("default")).collect();
        agree("files", found, expected.collect())?;
        agree("run directories", list("run").count(), self.volumes.len())
    }

    fn check_quota(&self) -> Result<(), String> {
        let counted = |(name, disk): (&String, &Disk)| {
            let file = self.file(name).metadata().unwrap();
            disk.declared.max((file.blocks() * 512).min(file.len()))
        };
        let used = self.daemon.get("namespace/default")["status"]["used"]["storage"]
            .as_str()
            .map(quantity::bytes);
        agree("the quota's use", used, Some(self.disks().map(counted).sum()))
    }

    fn step(&mut self) {
        let volume = self.pick(false);
        let has_lost_writes =
            volume.as_ref().is_some_and(|name| self.volumes[name].has_lost_writes);
        match (self.random.u8(..100), volume) {
            (..14, _) => self.new_volume(),
            (14..22, _) => self.delete(),
            (22..30, _) => self.export(),
            (30..40, _) => self.kill_something(),
            (40..44, _) => self.fill_or_empty(),
            (44..51, _) if self.is_full => self.fill_or_empty(),
            (44..46, _) => self.lose_store(),
            (_, None) => {}
            (46..70, Some(name)) if has_lost_writes && !self.is_full => self.acknowledge(&name),
            (46..51, Some(name)) if !self.is_full => self.lose_write(&name),
            (46..60, Some(name)) => self.snapshot(&name),
            (60..66, Some(name)) => self.grow(&name),
            (66..75, Some(name)) => self.verify(&name),
            (_, Some(name)) => self.write(&name),
        }
        settle(|| {
            self.check_backends()?;
            self.check_statuses()?;
            self.check_files()?;
            self.check_quota()
        });
    }
}

fn the_daemon_agrees_with_a_model_through_kills_and_a_full_or_failing_disk() {
    let filesystem = Filesystem::unreliable(96, BAD);
    let mut model = Model {
        daemon: Daemon::start_in(filesystem.path("s")),
        filesystem,
        random: fastrand::Rng::with_seed(seed()),
        volumes: BTreeMap::new(),
        snapshots: BTreeMap::new(),
        is_full: false,
        last_tag: 0,
        history: Vec::new(),
        counts: BTreeMap::new(),
    };
    model.daemon.apply(&namespace());
    let end = Instant::now() + duration();
    while Instant::now() < end {
        model.step();
    }
    for name in Vec::from_iter(model.volumes.keys().cloned()) {
        model.verify(&name);
    }
    println!("{:?}", model.counts);
    model.daemon.run("delete all --all");
    model.volumes.clear();
    model.snapshots.clear();
    settle(|| model.check_files().and_then(|()| model.check_quota()));
    settle(|| agree("processes", model.daemon.processes().len(), 0));
}
