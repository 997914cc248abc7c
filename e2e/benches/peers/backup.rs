//! Compares backups with restic's on the same file, and measures what a tenant feels of a backup and of a restore.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bulkhead_e2e::client::Operation;
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::qemu::Console;
use bulkhead_e2e::s3::{Line, MINIO, S3};
use bulkhead_e2e::tenant::Tenant;
use bulkhead_e2e::{TIMEOUT, eventually, image, run};

use crate::disk::{Loader, OPERATIONS};
use crate::guest::CLOUD_IMAGE;
use crate::table::{Reach, SAMPLE, Table, interleave, seconds};

const MEBIBYTES: u64 = 1024;
const RESTIC: &str = "restic";

/// A daemon with the volume `a`, and the repositories of both contenders.
struct Host {
    daemon: Daemon,
    socket: PathBuf,
    backups: usize,
    /// How long the last backup under load took.
    loaded_seconds: f64,
}

impl Host {
    /// A quarter of the volume is random and a quarter compresses well. The rest is zeros.
    fn new() -> Self {
        let (daemon, mut random) = (Daemon::start(&[]), fastrand::Rng::with_seed(1));
        let mut file = File::create(daemon.site.path("image")).unwrap();
        for _ in 0..MEBIBYTES / 16 {
            file.write_all(&image::content(&mut random, 16 << 20)).unwrap();
        }
        daemon.run("volume import a image --format raw");
        fs::remove_file(daemon.site.path("image")).unwrap();
        let socket = daemon.wait("volume/a", "condition=Ready")["status"]["socket"].take();
        Self { socket: socket.as_str().unwrap().into(), daemon, backups: 0, loaded_seconds: 0.0 }
    }

    fn restic(&self, words: &[&str]) {
        let mut command = Command::new(RESTIC);
        command.args(["--quiet", "--repo", "restic", "--cache-dir", "cache"]).args(words);
        run(command.env("RESTIC_PASSWORD", "bench").current_dir(&self.daemon.site.dir));
    }

    /// Gives a contender an empty repository.
    fn empty(&self, contender: usize) {
        let dir = self.daemon.site.path(["vault", "restic"][contender]);
        if contender == 0 {
            self.daemon.run("delete repository/vault --ignore-not-found");
        }
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir(&dir).unwrap();
        if contender == 0 {
            self.daemon.apply(&manifest("Repository", "name: vault", &format!("path: {dir:?}")));
            self.daemon.wait("repository/vault", "condition=Ready");
        } else {
            self.restic(&["init"]);
        }
        rustix::fs::sync();
    }

    fn backup_command(&mut self) -> Command {
        self.backups += 1;
        self.daemon.command(&format!("volume backup a b{} --to vault", self.backups))
    }

    fn time_backup(&mut self, contender: usize) -> f64 {
        let file = self.daemon.state_dir.join("volumes/default/a.img");
        seconds(|| match contender {
            0 => _ = run(&mut self.backup_command()),
            _ => self.restic(&["backup", file.to_str().unwrap()]),
        })
    }

    /// Overwrites a hundredth of the volume, in writes of this size at random places.
    fn change(&self, write_bytes: u64) {
        eventually("no tenant is attached", || {
            (!self.daemon.backend("volume/a").connected).then_some(())
        });
        let (mut tenant, mut data) = (Tenant::connect(&self.socket), vec![0; write_bytes as usize]);
        for _ in 0..(MEBIBYTES << 20) / 100 / write_bytes {
            fastrand::fill(&mut data);
            tenant.write(fastrand::u64(..((MEBIBYTES << 20) - write_bytes) / 4096) * 4096, &data);
        }
        rustix::fs::sync();
    }

    /// The tenant's requests a second, from the start of a full backup to its end, or while none does.
    fn rate(&mut self, operation: Operation, with_backup: bool) -> f64 {
        self.empty(0);
        let mut loader = Loader::connect(&self.socket, operation, 32, 1);
        loader.run_for(SAMPLE / 5);
        if !with_backup {
            return loader.run_for(SAMPLE * 4).rate;
        }
        let mut backup = self.backup_command().stdout(Stdio::null()).spawn().unwrap();
        let mut due = Instant::now();
        let sample = loader.run_until(|now| {
            let is_due = now > due;
            due = if is_due { now + SAMPLE / 50 } else { due };
            is_due && backup.try_wait().unwrap().is_some()
        });
        assert!(backup.wait().unwrap().success());
        self.loaded_seconds = sample.requests as f64 / sample.rate;
        sample.rate
    }
}

pub fn compare(table: &mut Table) {
    if table.skip("backup", RESTIC) {
        return;
    }
    let mut host = Host::new();
    let [ours, theirs] = interleave(|contender| {
        host.empty(contender);
        MEBIBYTES as f64 / host.time_backup(contender)
    });
    table.add("backup: MiB/s of a full one", ours, Some((RESTIC, theirs)), Reach::AtLeast(1.0));
    for (name, write_bytes, reach) in
        [("1 MiB", 1 << 20, Reach::AtLeast(10.0)), ("4 KiB", 4096, Reach::None)]
    {
        let [ours, theirs] = interleave(|contender| {
            if contender == 0 {
                host.change(write_bytes);
            }
            1.0 / host.time_backup(contender)
        });
        let measure = format!("backup: per second, with 1% changed in writes of {name}");
        table.add(&measure, ours, Some((RESTIC, theirs)), reach);
    }
    for (operation, name) in OPERATIONS {
        let [calm, busy] = interleave(|index| host.rate(operation, index == 1));
        let measure = format!("backup: a tenant's {name} a second at depth 32 meanwhile");
        table.add(&measure, busy, Some(("with no backup", calm)), Reach::AtLeast(0.8));
        let rate = MEBIBYTES as f64 / host.loaded_seconds;
        table.add(
            &format!("backup: MiB/s of a full one under those {name}"),
            rate,
            None,
            Reach::None,
        );
    }
}

/// Declares a machine on a volume with this source, and waits for its login prompt. Returns the seconds until the
/// volume was ready, and until the prompt.
fn boot(daemon: &Daemon, source: &str) -> [f64; 2] {
    let machine = manifest("Machine", "name: m", "volumes: [root], memory: 512Mi, stopTimeout: 0s");
    let ready = seconds(|| {
        daemon.apply(&(manifest("Volume", "name: root", source) + &machine));
        daemon.run("wait volume/root");
    });
    let booted =
        seconds(|| _ = Console::spawn(daemon.command("logs -f m")).expect("ttyS0", TIMEOUT * 4));
    daemon.run("delete machine/m volume/root");
    [ready, ready + booted]
}

/// Boots a cloud image from a backup in S3 that is 50 ms away, and as a clone of a local copy.
pub fn measure_restore(table: &mut Table) {
    let measure = "restore: seconds to a login prompt, 50 ms from S3";
    let Ok(base) = std::env::var(CLOUD_IMAGE) else {
        return table.add_skipped(measure, &format!("{CLOUD_IMAGE} is not set"));
    };
    if table.skip(measure, MINIO) {
        return;
    }
    let (s3, daemon) = (S3::start(), Daemon::start(&[]));
    let image =
        manifest("Image", "name: base", &format!("disk: {:?}, format: qcow2", Path::new(&base)));
    daemon.apply(&(s3.repository() + &image));
    daemon.run(&format!("volume import whole {base}"));
    daemon.run("volume backup whole whole --to vault");
    let size = daemon.wait("image/base", "condition=Ready")["status"]["size"].take();
    s3.set(Line { round_trip: Duration::from_millis(50), ..Line::default() });
    let [ready, restored] = boot(&daemon, "source: {backup: whole}");
    let [_, local] = boot(&daemon, &format!("size: {size}, source: {{image: base}}"));
    table.add(
        "restore: seconds until the volume is ready, 50 ms from S3",
        ready,
        None,
        Reach::AtMost(1.0),
    );
    table.add(measure, restored, Some(("a local clone", local)), Reach::None);
}
