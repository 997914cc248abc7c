//! Backups and restores while processes die, and while the repository is damaged, full, faulty or unreachable.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use bulkhead_backends::control::Fault;
use bulkhead_chaos::test_bed::guest::{self, EXITED, READY};
use bulkhead_e2e::backend::{kill, program};
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::filesystem::Filesystem;
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::s3::{KEY_ID, Line, MINIO, S3, SECRET};
use bulkhead_e2e::{eventually, find_program, run, seed};
use bulkhead_host::process;
use bulkhead_linux_images::Kernel;
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_IOERR;

use crate::backups::{BYTES, Vault, assert_reads, import_random, scribble};
use crate::command_line::{assert_has, refusal};
use crate::machines::machine;
use crate::objects::{connect, volume};

crate::tests! {
    a_database_restores_from_backups_that_were_made_through_kills [Kvm, Root, Program(QEMU), Program(MINIO), Program("sqlite3"), Program("mke2fs")],
    an_unreachable_repository_holds_a_restore_and_says_so [Kvm, Program(MINIO)],
    damage_is_named_and_never_served_and_the_next_backup_is_sound [Kvm],
    a_restore_that_loses_its_files_says_so_and_can_be_rolled_back [Kvm],
    a_backup_is_never_of_other_data_than_its_volumes [Kvm],
    a_full_repository_fails_a_backup_and_loses_none [Kvm, Mounts, Program("mke2fs")],
    a_restore_outlasts_the_deletion_of_its_backup_by_another_host [Kvm, Program(MINIO)],
}

/// A transaction moves 7 between two accounts that are in databases on different disks, and logs that in both.
const TRANSFER: &str = "begin immediate; update main.account set balance = balance + 7; \
    update other.account set balance = balance - 7; insert into main.log values (randomblob(9000)); \
    insert into other.log values (randomblob(9000)); commit;\n";
const ATTACH: &str = "attach '/b/db' as other;";
const CHECK: &str = "select 'checked', (select * from pragma_integrity_check), \
    (select balance from main.account) + (select balance from other.account), \
    (select balance from main.account) - 7 * (select count(*) from other.log), (select count(*) from main.log);";

/// The image `linux`: a guest that mounts two disks, and runs what is typed.
fn database_image(daemon: &Daemon) -> String {
    let init = format!(
        "#!/bin/busybox sh\n/bin/busybox --install -s /bin\nmkdir -p /proc /tmp /a /b\n\
        mount -t proc proc /proc; mount -t devtmpfs dev /dev\nfor module in /modules/*; do insmod $module; done\n\
        mount -t ext4 /dev/vda /a && mount -t ext4 /dev/vdb /b && stty -echo && echo '{READY}'\n\
        while read -r line; do sh -c \"$line\" </dev/null; echo \"{EXITED} $?\"; done\n"
    );
    let (kernel, path) = (Kernel::get(|_| {}).unwrap(), daemon.site.path("initramfs"));
    let mut initramfs = guest::begin_initramfs(&path, &kernel, &program()).unwrap();
    initramfs.add_program("/bin/sqlite3", &find_program("sqlite3").unwrap()).unwrap();
    initramfs.add_file("/init", init.as_bytes()).unwrap();
    initramfs.add_file("/load.sql", format!("{ATTACH}{}", TRANSFER.repeat(20)).as_bytes()).unwrap();
    initramfs.add_file("/check.sql", format!("{ATTACH}{CHECK}").as_bytes()).unwrap();
    initramfs.finish().unwrap();
    let spec =
        format!("kernel: {:?}, initrd: {path:?}, cmdline: quiet no_timer_check", kernel.image);
    manifest("Image", "name: linux", &spec)
}

fn workers(daemon: &Daemon) -> Vec<process::Process> {
    let parent = format!("\nPPid:\t{}\n", daemon.process.process.pid());
    process::find(|proc| {
        let read = |file| fs::read_to_string(proc.join(file)).unwrap_or_default();
        read("cmdline").ends_with("repository\0backup\0") && read("status").contains(&parent)
    })
}

fn a_database_restores_from_backups_that_were_made_through_kills() {
    let (s3, mut first) = (S3::start(), Daemon::start(&[]));
    File::create(first.site.path("empty")).unwrap().set_len(96 << 20).unwrap();
    run(Command::new(find_program("mke2fs").unwrap())
        .args(["-qt", "ext4"])
        .arg(first.site.path("empty")));
    first.run("volume import a empty");
    let disk = manifest("Image", "name: base", &format!("disk: {:?}", first.site.path("empty")));
    let clone = volume("b", "size: 96Mi, source: {image: base}");
    let guest = machine("db", "volumes: [a, b], memory: 256Mi, stopTimeout: 0s");
    first.apply(&[s3.repository(), database_image(&first), disk, clone, guest].concat());
    let mut console = first.attach("db");
    let schema =
        "create table account (balance); insert into account values (0); create table log (entry);";
    console.shell(&format!("sqlite3 /a/db '{schema}' && sqlite3 /b/db '{schema}'"));
    console.shell(
        "(while sqlite3 -bail /a/db </load.sql && [ ! -e /stop ]; do :; done; touch /stopped) &",
    );
    drop(console);

    // The latency makes each backup last long enough for its kill, and the refusals are S3's own way to say "retry".
    s3.set(Line { round_trip: Duration::from_millis(60), refusals: 0.05, is_down: false });
    let victims = ["nothing", "worker", "component", "tender", "supervisor", "backend", "daemon"];
    let mut random = fastrand::Rng::with_seed(seed());
    for victim in victims {
        first.await_progress("volume/a", 100);
        let volume = random.choice(["volume/a", "volume/b"]).unwrap();
        let control = first.control(volume);
        first.apply(&manifest(
            "Backup",
            &format!("name: {victim}"),
            "repository: vault, machine: db",
        ));
        let status = eventually("the backup reads the volume", || {
            control.status().ok().filter(|status| status.disk.as_ref().unwrap().busy)
        });
        match victim {
            "worker" => workers(&first).iter().for_each(|worker| worker.kill()),
            "component" => _ = control.inject(Fault::Crash).unwrap(),
            "tender" => _ = kill(status.tender_pid),
            "supervisor" => _ = kill(Some(status.supervisor_pid)),
            "backend" => first.kill_processes(|line| {
                line.starts_with("bulkhead") && !line.contains("internal runner")
            }),
            "daemon" => assert!(first.replace(&[])),
            _ => {}
        }
        first.wait(&format!("backup/{victim}"), "condition=Ready");
    }
    let mut console = first.attach("db");
    console
        .shell("[ ! -e /stopped ] && touch /stop && until [ -e /stopped ]; do usleep 10000; done");
    drop((console, first));

    let second = Daemon::start(&[]);
    second.apply(&(s3.repository() + &database_image(&second)));
    second.wait("repository/vault", "condition=Ready");
    let mut transfers = Vec::new();
    for victim in victims {
        // The image's files were those of the first host.
        let manifests = second.run(&format!("backup manifests {victim}"));
        let own =
            manifests.split("---\n").filter(|it| !it.is_empty() && !it.contains("kind: Image"));
        second.apply(&String::from_iter(own.flat_map(|it| ["---\n", it])));
        second.wait("volume/a", "condition=Ready");
        second.kill_processes(|line| line.contains("internal fetch"));
        let mut console = second.attach("db");
        console.type_in(b"sqlite3 /a/db </check.sql\n");
        let checked = console.expect("checked|", bulkhead_e2e::TIMEOUT);
        let count =
            checked.trim().strip_prefix("ok|0|0|").unwrap_or_else(|| panic!("{victim}: {checked}"));
        transfers.push(count.parse::<u64>().unwrap());
        drop(console);
        second.run("delete all --all");
    }
    print!("[transactions in each backup: {transfers:?}] ");
    assert!(transfers[0] > 0 && transfers.is_sorted_by(|earlier, later| earlier < later));
}

/// A daemon whose repository has the backup `one`, of 64 MiB of random bytes, and those bytes.
fn host_with_backup(s3: &S3) -> (Daemon, Vec<u8>) {
    let daemon = Daemon::start(&[]);
    daemon.apply(&s3.repository());
    let model = import_random(&daemon, 4 * BYTES);
    daemon.run("volume backup a one --to vault");
    (daemon, model)
}

fn an_unreachable_repository_holds_a_restore_and_says_so() {
    let s3 = S3::start();
    let (mut daemon, mut model) = host_with_backup(&s3);
    s3.set(Line { is_down: true, ..Line::default() });
    daemon.apply(&volume("b", "source: {backup: one}"));
    let status = &daemon.wait("volume/b", "phase=Degraded")["status"];
    assert_eq!(status["conditions"][0]["reason"], "RepositoryUnavailable");
    let mut tenant =
        bulkhead_e2e::tenant::Tenant::connect(status["socket"].as_str().unwrap().as_ref());
    let read = tenant.submit_read(40 << 20, 4096);
    eventually("the read is held", || {
        (daemon.backend("volume/b").state.to_string() == "fetching").then_some(())
    });
    assert_has(&refusal(&mut daemon.command("delete backup/one")), "in use by volume/b");
    assert_has(&refusal(&mut daemon.command("delete repository/vault")), "being restored from it");
    assert_has(&refusal(&mut daemon.command("volume rollback a backup/one")), "cannot");
    assert_reads(&mut connect(&daemon, "volume/a"), &model);

    daemon.run("support-bundle -o bundle");
    let bundle =
        String::from_utf8_lossy(&fs::read(daemon.site.path("bundle")).unwrap()).into_owned();
    let shown = bundle + &daemon.log() + &daemon.run("describe volumes,backups,repositories");
    let mut search = Command::new("grep");
    search
        .args(["-rqF", "-D", "skip", "-e", SECRET, "-e", KEY_ID])
        .arg(daemon.state_dir.join("run"));
    assert!(
        !shown.contains(SECRET)
            && !shown.contains(KEY_ID)
            && search.status().unwrap().code() == Some(1)
    );

    assert!(daemon.replace(&[]));
    assert_eq!(tenant.uncollected(), 0);
    s3.set(Line { round_trip: Duration::from_millis(50), refusals: 0.2, is_down: false });
    assert!(tenant.finish(&read) == (0, model[40 << 20..][..4096].into()));
    let mut random = fastrand::Rng::with_seed(seed());
    for _ in 0..3 {
        scribble(&mut tenant, &mut model, &mut random, 4);
        daemon.kill_processes(|line| line.contains("internal fetch"));
        kill(daemon.backend("volume/b").tender_pid);
    }
    daemon.wait("volume/b", "condition=Restored");
    assert_reads(&mut tenant, &model);
}

fn damage_is_named_and_never_served_and_the_next_backup_is_sound() {
    type Harm = fn(&std::path::Path);
    let harms: [(Harm, bool); 4] = [
        (|file| fs::remove_file(file).unwrap(), true),
        (|file| File::options().write(true).open(file).unwrap().set_len(5000).unwrap(), true),
        (
            |file| {
                std::os::unix::fs::FileExt::write_all_at(
                    &File::options().write(true).open(file).unwrap(),
                    b"rot!",
                    9000,
                )
                .unwrap()
            },
            true,
        ),
        (|file| fs::write(file, "").unwrap(), false),
    ];
    for (harm, is_chunk) in harms {
        let vault = Vault::new();
        let daemon = vault.host();
        let model = import_random(&daemon, 4 << 20);
        daemon.run("volume backup a one --to vault");
        let is_large = |file: &std::path::PathBuf| file.metadata().unwrap().len() > 1 << 19;
        let file =
            vault.files("chunks").into_iter().find(|file| is_large(file) == is_chunk).unwrap();
        harm(&file);
        let name = file.file_name().unwrap().to_str().unwrap();

        daemon.apply(&volume("b", "source: {backup: one}"));
        assert_has(&daemon.wait("volume/b", "phase=Degraded")["status"].to_string(), name);
        let mut tenant = connect(&daemon, "volume/b");
        let mut errors = 0;
        for (index, expected) in (0..).zip(model.chunks(1 << 20)) {
            let read = tenant.submit_read(index << 20, 1 << 20);
            match tenant.finish(&read) {
                (VIRTIO_BLK_S_IOERR, _) => errors += 1,
                served => assert!(served == (0, expected.into())),
            }
        }
        assert_eq!(errors, if is_chunk { 1 } else { 4 });

        assert_has(&refusal(&mut daemon.command("volume rollback a backup/one")), name);
        assert_reads(&mut connect(&daemon, "volume/a"), &model);

        let verified = daemon.command("backup verify one").stderr(Stdio::null()).output().unwrap();
        assert!(!verified.status.success());
        assert_has(&String::from_utf8_lossy(&verified.stdout), name);
        assert_eq!(daemon.get("backup/one")["status"]["phase"], "Degraded");
        // The volume still has the data, so its next backup mends the first too.
        daemon.run("volume backup a two --to vault");
        assert_has(&daemon.run("backup verify repository/vault"), "no damage");
        assert_eq!(daemon.get("backup/one")["status"]["phase"], "Ready");
    }
}

fn a_restore_that_loses_its_files_says_so_and_can_be_rolled_back() {
    let vault = Vault::new();
    let daemon = vault.host();
    let model = import_random(&daemon, 4 << 20);
    daemon.run("volume snapshot a saved");
    daemon.run("volume backup a one --to vault");
    // The missing chunk keeps each restore from ending.
    let is_large = |file: &std::path::PathBuf| file.metadata().unwrap().len() > 1 << 19;
    fs::remove_file(vault.files("chunks").into_iter().find(is_large).unwrap()).unwrap();
    for (name, harm) in
        [("b", "rm -r b.work"), ("c", "cp c.img new && mv new c.img && rm c.img.origin")]
    {
        let object = format!("volume/{name}");
        daemon.apply(&volume(name, "source: {backup: one}"));
        daemon.wait(&object, "phase=Degraded");
        run(Command::new("sh")
            .args(["-c", harm])
            .current_dir(daemon.state_dir.join("volumes/default")));
        daemon.wait(&object, "jsonpath={.status.conditions[0].reason}=RestoreLost");
        daemon.run(&format!("volume rollback {name} saved"));
        assert_reads(&mut connect(&daemon, &object), &model);
    }
    eventually("nothing is left of the restores", || {
        (!daemon.state_dir.join("volumes/default/c.work").exists()).then_some(())
    });
    assert_eq!(vault.files("pins").len(), 2);
    daemon.run("delete backup/one");
    eventually("the chunks are freed", || vault.files("chunks").is_empty().then_some(()));
}

fn a_backup_is_never_of_other_data_than_its_volumes() {
    let vault = Vault::new();
    let (mut first, second) = (vault.host(), vault.host());
    import_random(&first, 4 << 20);
    second.apply(&volume("a", "size: 4Mi"));
    first.run("volume backup a one --to vault");
    second.apply(&manifest("Backup", "name: one", "repository: vault, volume: a"));
    assert_has(&second.wait("backup/one", "phase=Failed").to_string(), "from another host");
    second.run("delete backup/one");
    assert_eq!(vault.files("backups").len(), 1);

    // Another program writes to the file some seconds after its backend was killed.
    first.kill();
    first.kill_processes(|_| true);
    let mut file =
        File::options().write(true).open(first.state_dir.join("volumes/default/a.img")).unwrap();
    std::io::Write::write_all(&mut file, &[3; 4 << 20]).unwrap();
    file.set_modified(std::time::SystemTime::now() + Duration::from_secs(3)).unwrap();
    assert!(first.replace(&[]));
    first.run("volume backup a two --to vault");
    first.apply(&volume("b", "source: {backup: two}"));
    assert_reads(&mut connect(&first, "volume/b"), &[3; 4 << 20]);
}

fn a_full_repository_fails_a_backup_and_loses_none() {
    let (disk, daemon) = (Filesystem::new("ext4", 64), Daemon::start(&[]));
    fs::create_dir(disk.path("vault")).unwrap();
    daemon.apply(&manifest(
        "Repository",
        "name: vault",
        &format!("path: {:?}", disk.path("vault")),
    ));
    let mut model = import_random(&daemon, BYTES);
    daemon.run("volume backup a one --to vault");
    let mut tenant = connect(&daemon, "volume/a");
    let mut random = fastrand::Rng::with_seed(seed() + 1);
    scribble(&mut tenant, &mut model, &mut random, 8);
    disk.fill_blocks();
    daemon.apply(&manifest("Backup", "name: two", "repository: vault, volume: a"));
    let failed = daemon.wait("backup/two", "jsonpath={.status.failures}=1");
    assert_has(&failed["status"].to_string(), "No space left");
    scribble(&mut tenant, &mut model, &mut random, 8);
    assert_has(&daemon.run("backup verify one"), "no damage");
    disk.empty();
    daemon.wait("backup/two", "condition=Ready");
    daemon.apply(&volume("b", "source: {backup: two}"));
    assert_reads(&mut connect(&daemon, "volume/b"), &model);
}

fn a_restore_outlasts_the_deletion_of_its_backup_by_another_host() {
    let s3 = S3::start();
    let (first, model) = host_with_backup(&s3);
    let second = Daemon::start(&[]);
    second.apply(&s3.repository());
    second.wait("repository/vault", "condition=Ready");
    s3.set(Line { round_trip: Duration::from_millis(200), ..Line::default() });
    second.apply(&volume("b", "source: {backup: one}"));
    let mut tenant = connect(&second, "volume/b");
    assert!(tenant.read(0, 4096) == model[..4096]);
    let fetchers =
        second.processes().into_iter().filter(|(_, line)| line.contains("internal fetch"));
    let fetchers = Vec::from_iter(fetchers.map(|(fetcher, _)| fetcher));
    assert_eq!(fetchers.len(), 1);
    fetchers[0].signal(rustix::process::Signal::STOP);
    s3.set(Line::default());

    let collected_at = || first.get("repository/vault")["metadata"]["resourceVersion"].clone();
    let before = collected_at();
    first.run("delete backup/one");
    eventually("a collection has begun", || (collected_at() != before).then_some(()));
    first.wait("repository/vault", "condition=Collected");
    fetchers[0].kill();
    assert_reads(&mut tenant, &model);
}
