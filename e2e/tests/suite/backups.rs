//! Backups, restores and schedules, while nothing fails.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use bulkhead_e2e::backend::Site;
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::image;
use bulkhead_e2e::tenant::Tenant;
use bulkhead_e2e::{eventually, run, seed};
use bulkhead_proto::quantity;

use crate::command_line::{assert_has, refusal};
use crate::objects::{connect, refused, volume};
use crate::tenancy::{apply_as, as_tenant, host_tenants};
use crate::volumes::base;

crate::tests! {
    each_kind_of_volume_restores_on_a_host_that_never_saw_it [Kvm],
    a_mebibyte_changed_in_a_tebibyte_is_all_that_is_read [Kvm],
    a_lost_record_of_changes_costs_reading_and_not_sending [Kvm],
    a_schedule_keeps_its_last_backups_and_their_chunks_alone [Kvm],
    tenants_back_up_only_where_and_what_they_may [Kvm],
}

pub const BYTES: usize = 16 << 20;

/// A directory as the repository `vault`.
pub struct Vault(Site);

impl Vault {
    pub fn new() -> Self {
        Self(Site::default())
    }

    pub fn path(&self) -> &Path {
        self.0.dir.path()
    }

    pub fn manifest(&self, more: &str) -> String {
        manifest("Repository", "name: vault", &format!("path: {:?}, {more}", self.path()))
    }

    /// A new daemon that has listed the repository.
    pub fn host(&self) -> Daemon {
        let daemon = Daemon::start(&[]);
        daemon.apply(&self.manifest(""));
        daemon.wait("repository/vault", "condition=Ready");
        daemon
    }

    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let found =
            Command::new("find").arg(self.path().join(folder)).args(["-type", "f"]).output();
        String::from_utf8(found.unwrap().stdout).unwrap().lines().map(PathBuf::from).collect()
    }

    fn bytes(&self) -> u64 {
        self.files("").iter().map(|file| file.metadata().unwrap().len()).sum()
    }
}

/// Writes random bytes to a few places, in the volume and in its model.
pub fn scribble(tenant: &mut Tenant, model: &mut [u8], random: &mut fastrand::Rng, writes: usize) {
    for _ in 0..writes {
        let len = random.usize(1..200) * 512;
        let offset = random.usize(..(model.len() - len) / 512) * 512;
        random.fill(&mut model[offset..][..len]);
        tenant.write(offset as u64, &model[offset..][..len]);
    }
}

/// Makes the volume `a` of this size from random bytes, and returns those.
pub fn import_random(daemon: &Daemon, bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    fastrand::Rng::with_seed(seed()).fill(&mut content);
    daemon.site.write("random", &content);
    daemon.run("volume import a random --format raw");
    content
}

/// Kills every process of every backend, and waits until this one is back.
pub fn restart_backend(daemon: &Daemon, object: &str) {
    let control = daemon.control(object);
    daemon.kill_processes(|_| true);
    eventually("the backend is back", || control.status().ok());
    daemon.wait(object, "condition=Ready");
}

#[track_caller]
pub fn assert_reads(tenant: &mut Tenant, model: &[u8]) {
    // From the end, so that a restore is asked for what its fetcher would bring last.
    for (index, expected) in model.chunks(1 << 20).enumerate().rev() {
        assert!(
            tenant.read((index as u64) << 20, expected.len()) == expected,
            "mebibyte {index} differs"
        );
    }
}

fn each_kind_of_volume_restores_on_a_host_that_never_saw_it() {
    let (vault, mut random) = (Vault::new(), fastrand::Rng::with_seed(seed()));
    let first = vault.host();
    let content = image::content(&mut random, BYTES);
    let key = format!("encryption: {{keyFile: {:?}}}", first.site.write("key", b"open sesame"));
    first.site.write("base", &content);
    first.apply(&base(&first.site.path("base"), "format: raw"));
    let host_path = first.site.write("own", &content);
    let clone = "size: 16Mi, source: {image: base}";
    let cases = [
        ("raw", "size: 16Mi".into(), ""),
        ("qcow2", "size: 16Mi, format: qcow2".into(), ""),
        ("luks", format!("size: 16Mi, {key}"), key.as_str()),
        ("clone", clone.into(), ""),
        ("secret-clone", format!("{clone}, {key}"), &key),
        ("own", format!("hostPath: {host_path:?}"), ""),
    ];
    let mut backups = Vec::new();
    for (name, spec, more) in &cases {
        first.apply(&volume(name, spec));
        let mut tenant = connect(&first, &format!("volume/{name}"));
        let mut model = Vec::from_iter((0..16).flat_map(|index| tenant.read(index << 20, 1 << 20)));
        for round in 0..2 {
            // Nothing is flushed, so a qcow2 file has entries that are still pending.
            scribble(&mut tenant, &mut model, &mut random, 6);
            assert_has(
                &first.run(&format!("volume backup {name} {name}-{round} --to vault")),
                "16Mi at",
            );
            backups.push((format!("{name}-{round}"), *more, model.clone()));
        }
    }
    assert_has(
        &refusal(&mut first.command("volume backup raw raw-0 --to vault")),
        "exists already",
    );
    assert_has(&first.run("backup verify repository/vault"), "backups: 12");

    let second = vault.host();
    assert_eq!(second.run("get backups -o name").lines().count(), 12);
    assert_has(&refused(&second, &volume("v", "source: {backup: luks-0}")), "needs its key");
    assert_has(&refused(&second, &volume("v", "size: 8Mi, source: {backup: raw-0}")), "has 16Mi");
    for (name, more, mut model) in backups {
        let manifest = volume(&name, &format!("source: {{backup: {name}}}, {more}"));
        second.apply(&manifest);
        let object = format!("volume/{name}");
        let mut tenant = connect(&second, &object);
        scribble(&mut tenant, &mut model, &mut random, 3);
        assert_reads(&mut tenant, &model);
        second.wait(&object, "condition=Restored");
        assert_reads(&mut tenant, &model);
        second.run(&format!("delete backup/{name}"));
        assert_has(&second.apply(&manifest), "unchanged");
        drop(tenant);
        restart_backend(&second, &object);
        second.run(&format!("volume export {name} out --decrypt --format qcow2"));
        assert!(image::read(&second.site.dir, "out") == model, "{name}");
        fs::remove_file(second.site.path("out")).unwrap();
        second.run(&format!("delete {object}"));
    }
    eventually("every chunk is freed", || vault.files("chunks").is_empty().then_some(()));
    second.run("delete repository/vault");
    second.assert_nothing_left();
}

fn a_mebibyte_changed_in_a_tebibyte_is_all_that_is_read() {
    let vault = Vault::new();
    let daemon = vault.host();
    daemon.apply(&volume("a", "size: 1Ti"));
    let (mut tenant, mut data) = (connect(&daemon, "volume/a"), vec![0; 1 << 20]);
    for place in 0..64 {
        fastrand::fill(&mut data);
        tenant.write(place << 34, &data);
    }
    daemon.run("volume backup a full --to vault");
    // The record of changes outlives every process of the backend.
    fastrand::fill(&mut data);
    let offset = (700 << 30) + (512 << 10);
    tenant.write(offset, &data);
    drop(tenant);
    restart_backend(&daemon, "volume/a");

    let (before, began) = (vault.bytes(), Instant::now());
    daemon.run("volume backup a next --to vault");
    let (time, stored) = (began.elapsed(), vault.bytes() - before);
    print!("[{stored} bytes in {time:.2?}] ");
    assert!(stored < 4 << 20);
    assert_eq!(daemon.get("backup/next")["status"]["readBytes"], 2 << 20);

    let began = Instant::now();
    daemon.apply(&volume("b", "source: {backup: next}"));
    let mut tenant = connect(&daemon, "volume/b");
    print!("[restored and ready in {:.2?}] ", began.elapsed());
    assert!(tenant.read(offset, 1 << 20) == data);
    assert_eq!(daemon.wait("volume/b", "condition=Restored")["status"]["size"], "1Ti");
}

fn a_lost_record_of_changes_costs_reading_and_not_sending() {
    let vault = Vault::new();
    let daemon = vault.host();
    let mut model = import_random(&daemon, BYTES);
    daemon.run("volume backup a full --to vault");
    connect(&daemon, "volume/a").write(5 << 20, &[9; 4096]);
    model[5 << 20..][..4096].fill(9);
    let socket = PathBuf::from(daemon.get("volume/a")["status"]["socket"].as_str().unwrap());
    fs::remove_file(socket.with_file_name("changes")).unwrap();
    restart_backend(&daemon, "volume/a");
    daemon.run("volume backup a next --to vault");
    let status = &daemon.get("backup/next")["status"];
    assert_eq!(status["readBytes"], BYTES);
    assert!(quantity::bytes(status["added"].as_str().unwrap()) < 2 << 20, "{status}");
    daemon.apply(&volume("b", "source: {backup: next}"));
    assert_reads(&mut connect(&daemon, "volume/b"), &model);
}

fn a_schedule_keeps_its_last_backups_and_their_chunks_alone() {
    let vault = Vault::new();
    let daemon = vault.host();
    let schedule = |more: &str| {
        let spec = format!("repository: vault, volume: a, every: 1s, keep: {{last: 2}}, {more}");
        manifest("BackupSchedule", "name: often", &spec)
    };
    // The schedule and two backups fill the quota.
    let quota = manifest("Namespace", "name: default", "quota: {backups: 3}");
    daemon.apply(&(quota + &volume("a", "size: 1Mi") + &schedule("")));
    let mut tenant = connect(&daemon, "volume/a");
    let mut seen = Vec::new();
    for round in 1..=4 {
        tenant.write(0, &[round; 4096]);
        seen.push(eventually("another backup is whole", || {
            let last = daemon.get("schedule/often")["status"]["lastBackup"].clone();
            (last.as_str().is_some_and(|name| !name.is_empty()) && !seen.contains(&last))
                .then_some(last)
        }));
    }
    daemon.apply(&schedule("").replace("every: 1s", "every: 365d"));
    eventually("two backups are left", || {
        (daemon.run("get backups -o name").lines().count() == 2).then_some(())
    });
    // Each backup has a top index, a leaf and a chunk.
    eventually("the others' chunks are freed", || (vault.files("chunks").len() <= 6).then_some(()));
    assert_has(&daemon.run("backup verify repository/vault"), "backups: 2");

    drop(tenant);
    daemon.wait("volume/a", "jsonpath={.status.attached}=false");
    daemon.run("delete all --all");
    daemon.run("delete repository/vault");
    assert_eq!(daemon.run("get backups -o name"), "");
    assert_eq!(
        vault.files("backups").len(),
        2,
        "neither `all` nor the repository takes backups with it"
    );
}

fn tenants_back_up_only_where_and_what_they_may() {
    let (vault, daemon) = (Vault::new(), host_tenants("backups: 2, storage: 20Mi"));
    let acme = |words: &str| as_tenant(&daemon, "acme", words);
    daemon.apply(&vault.manifest("namespaces: [acme]"));
    daemon.site.write("data", &image::content(&mut fastrand::Rng::with_seed(1), 8 << 20));
    for tenant in ["acme", "rival"] {
        run(&mut as_tenant(&daemon, tenant, "volume import a data --format raw"));
    }
    let rival = || as_tenant(&daemon, "rival", "volume backup a one --to vault");
    assert_has(&refusal(&mut rival()), "not granted");
    run(&mut acme("volume backup a one --to vault"));
    let seen = run(&mut acme("get repositories,backups -o yaml"))
        + &run(&mut acme("backup manifests one"));
    assert!(!seen.contains(vault.path().to_str().unwrap()), "{seen}");
    assert_has(&refusal(&mut acme("backup verify repository/vault")), "only the operator");
    run(&mut acme("backup verify one"));
    run(&mut apply_as(&daemon, "acme", &volume("b", "source: {backup: one}")));
    assert_has(
        &refusal(&mut apply_as(&daemon, "acme", &volume("c", "source: {backup: one}"))),
        "quota",
    );
    let often = manifest("BackupSchedule", "name: s", "repository: vault, volume: a, every: 1s");
    assert_has(&refusal(&mut apply_as(&daemon, "acme", &often)), "less than 5m");

    let host_path = daemon.site.write("own", &[1; 1 << 20]);
    daemon.apply(&manifest(
        "Volume",
        "name: own, namespace: acme",
        &format!("hostPath: {host_path:?}"),
    ));
    assert_has(&refusal(&mut acme("volume backup own two --to vault")), "only the operator");
    daemon.run("volume backup own two --to vault -n acme");
    assert_has(&refusal(&mut acme("volume backup a three --to vault")), "quota");
    assert_has(&refusal(&mut acme("volume rollback a backup/two")), "only the operator");
    assert_has(&refusal(&mut acme("delete backup/two")), "only the operator");

    daemon.apply(&vault.manifest("namespaces: ['*']"));
    run(&mut rival());
    let chunks = |pool: &str| vault.files(&format!("chunks/{pool}")).len();
    assert!(
        chunks("rival") > 2 && chunks("acme") > chunks("rival"),
        "the same data is stored for each"
    );
}
