//! How a share recovers from faults of its component and deaths of its tender.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bulkhead_backends::control::{Fault, Request, Rollout};
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS, kill};
use bulkhead_e2e::fuse::{self, Attributes, Message, Opened, ROOT, word};
use bulkhead_e2e::fuse_disk::{FuseDisk, LoopDevice};
use bulkhead_e2e::mount::{Mount, Pending};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_recovery::Failpoint;
use libc::*;
use rustix::process::Signal;

use crate::files::{WHOLE, await_share, is_locked};
use crate::guests::await_progress;
use crate::shares::Mounted;
use crate::takeover::doom;

crate::tests! {
    open_files_positions_and_options_outlive_every_process,
    two_tenants_append_and_rename_through_200_faults,
    an_append_in_doubt_is_not_misled_by_another_write,
    a_host_side_writer_racing_a_takeover_loses_nothing,
    a_rollout_repeats_no_call_that_the_host_has_undone,
    no_call_of_a_dead_generation_lands_late [Mounts],
    a_failed_sync_is_not_replayed_into_a_success [Mounts],
    no_sync_of_the_hosts_hides_a_lost_write [Mounts],
    no_tenants_sync_hides_a_lost_write_from_another [Mounts],
    a_synchronous_append_in_doubt_is_made_durable [Mounts],
    a_long_batch_is_forgotten_whole_and_once,
    the_journal_holds_100000_files_and_then_empties [Descriptors(12_600)],
    either_store_process_may_die_and_both_end_the_backend,
    after_total_loss_old_handles_mean_nothing,
}

fn open_files_positions_and_options_outlive_every_process() {
    for isolation in
        ["microvm", "process"].into_iter().skip(bulkhead_vmms::check_kvm().is_err().into())
    {
        let backend = Backend::share(1, &["--isolation", isolation, "--stuck-after", "1s"]);
        let (mut mount, shared) = (Mount::new(&backend.socket), backend.shared());
        fs::create_dir(shared.join("many")).unwrap();
        (0..100).for_each(|name| _ = File::create(shared.join(format!("many/{name}"))).unwrap());
        let (many, [gone, locked]) = (
            mount.open(ROOT, "many", O_DIRECTORY),
            ["gone", "locked"].map(|name| mount.create(ROOT, name)),
        );
        mount.ok(&fuse::unlink(ROOT, "gone"));
        mount.ok(&locked.lock(F_SETLK, Some(1), F_WRLCK, WHOLE));
        fs::rename(shared.join("many"), shared.join("moved")).unwrap();

        let kill_both = |pick: fn(&bulkhead_backends::control::Status) -> [Option<i32>; 2]| {
            let doomed = pick(&backend.await_whole()).map(kill);
            assert!(doomed.iter().all(|process| process.ends_within(TIMEOUT)));
            backend.await_whole();
        };
        let faults: [&dyn Fn(); 7] = [
            &|| _ = backend.inject(Fault::Crash),
            &|| _ = backend.inject(Fault::Hang),
            &|| _ = backend.inject(Fault::KillTender),
            &|| _ = backend.inject(Fault::StopTender),
            &|| _ = backend.ask(&Request::Rollout(Rollout::Restart)),
            &|| kill_both(|status| [Some(status.supervisor_pid), status.tender_pid]),
            &|| kill_both(|status| [status.standby_pid, status.tender_pid]),
        ];
        let (mut position, mut names) = (0, Vec::new());
        for (round, fault) in faults.iter().enumerate() {
            let listed = fuse::listing(&mount.ok(&many.list(position, 320, false)), false);
            position = listed.last().unwrap().next;
            names.extend(listed.into_iter().map(|entry| entry.name));
            mount.ok(&gone.append(&[round as u8]));
            fault();
            assert_eq!(mount.ok(&gone.read(0, 99)), Vec::from_iter(0..=round as u8));
            assert!(is_locked(&shared.join("locked")));
        }
        names.extend(
            fuse::listing(&mount.ok(&many.list(position, 4096, false)), false)
                .into_iter()
                .map(|entry| entry.name),
        );
        assert!(names.len() == 102 && BTreeSet::from_iter(&names).len() == 102);
        assert_eq!(Attributes::ending(&mount.ok(&fuse::get_attributes(gone.node))).links, 0);
        mount.ok(&fuse::lookup(many.node, "7"));
        mount.ok(&locked.flush(1));
        assert!(!is_locked(&shared.join("locked")));
    }
}

fn two_tenants_append_and_rename_through_200_faults() {
    const RECORD: usize = 9000;
    let backend = Backend::share(2, &[]);
    ["log", "left"].iter().for_each(|name| fs::write(backend.shared().join(name), "").unwrap());
    let stop = AtomicBool::new(false);
    // Each tenant returns how many records it appended, and its renames from `left` to `right`
    // minus those back.
    let tenant = |port: usize| {
        let mut mount = Mount::new(&backend.port(port));
        let (log, mut records, mut moves) = (mount.open(ROOT, "log", O_WRONLY), 0u32, 0i32);
        while !stop.load(Relaxed) {
            let record = |number: u32| (2 * number + port as u32).to_le_bytes().repeat(RECORD / 4);
            let appends: Vec<Pending> = (records..records + 4)
                .map(|number| mount.submit(&log.append(&record(number))))
                .collect();
            let renames = mount.call_all(
                [("left", "right"), ("right", "left")]
                    .repeat(8)
                    .iter()
                    .map(|(from, to)| fuse::rename(ROOT, from, ROOT, to, 0)),
            );
            assert!(renames.iter().all(|reply| matches!(reply, Ok(_) | Err(ENOENT))));
            moves += renames
                .iter()
                .zip([1, -1].iter().cycle())
                .filter(|(reply, _)| reply.is_ok())
                .map(|(_, step)| step)
                .sum::<i32>();
            appends.into_iter().for_each(|append| {
                assert_eq!(word(&mount.finish(append).unwrap(), 0), RECORD as u64)
            });
            records += 4;
        }
        (records, moves)
    };
    let done = std::thread::scope(|scope| {
        let tenants = [0, 1].map(|port| scope.spawn(move || tenant(port)));
        let faults = scope.spawn(|| {
            for fault in
                [Fault::Crash, Fault::KillTender, Fault::DropRequest, Fault::KillTender].repeat(50)
            {
                await_progress(&backend.control, 20);
                backend.inject(fault);
            }
        });
        let injected = faults.join();
        stop.store(true, Relaxed);
        injected.map(|()| tenants.map(|tenant| tenant.join().unwrap())).unwrap()
    });
    let log = fs::read(backend.shared().join("log")).unwrap();
    let whole = log.chunks(RECORD).filter(|record| *record == record[..4].repeat(RECORD / 4));
    let numbers: BTreeSet<_> = whole.map(|record| &record[..4]).collect();
    assert_eq!([log.len() / RECORD, numbers.len()], [(done[0].0 + done[1].0) as usize; 2]);
    assert_eq!(done[0].1 + done[1].1, i32::from(backend.shared().join("right").exists()));
    print!("[{} records, {} replayed] ", numbers.len(), backend.status().requests_replayed);
}

fn an_append_in_doubt_is_not_misled_by_another_write() {
    const LONG: usize = 3 << 20;
    let backend = Backend::share(1, &[]);
    let mut mount = Mount::connect(&backend.socket, 2);
    mount.ok(&fuse::init());
    for round in 0..20 {
        let file = mount.create(ROOT, &round.to_string());
        doom(&backend, Failpoint::CallMade, 1);
        let replies = mount.call_all([file.write(0, &vec![1; LONG]), file.append(b"once")]);
        backend.await_status("the tender has died", |status| status.recovery_count > round);
        let content = fs::read(backend.shared().join(round.to_string())).unwrap();
        assert!(
            replies.iter().all(Result::is_ok) && content[LONG..] == *b"once",
            "{}",
            content.len()
        );
    }
}

/// Submits the message, kills the tender at the failpoint, and runs `meanwhile` before the standby
/// takes over.
fn between_tenders(
    backend: &Backend,
    mount: &mut Mount,
    at: Failpoint,
    message: &Message,
    meanwhile: impl FnOnce(),
) -> Pending {
    let standby =
        bulkhead_host::process::Process::open(backend.await_whole().standby_pid.unwrap()).unwrap();
    let tender = doom(backend, at, 0);
    standby.signal(Signal::STOP);
    eventually("the standby has stopped", || {
        standby.main_thread().filter(|&(state, _)| state == 'T')
    });
    let pending = mount.submit(message);
    assert!(tender.ends_within(TIMEOUT));
    meanwhile();
    standby.signal(Signal::CONT);
    pending
}

fn a_host_side_writer_racing_a_takeover_loses_nothing() {
    use Failpoint::{CallIntended, CallMade};
    let backend = Backend::share(1, &[]);
    let (mut mount, path) = (Mount::new(&backend.socket), backend.shared().join("file"));
    let file = mount.create(ROOT, "file");
    let mut race = |at, message: Message, text: &str| {
        let append = || {
            File::options()
                .append(true)
                .create(true)
                .open(&path)
                .unwrap()
                .write_all(text.as_bytes())
                .unwrap()
        };
        let pending = between_tenders(&backend, &mut mount, at, &message, append);
        (mount.finish(pending).map(drop), fs::read_to_string(&path).unwrap())
    };
    assert_eq!(race(CallMade, file.append(b"guest "), "host "), (Ok(()), "guest host ".into()));
    assert_eq!(
        race(CallIntended, file.append(b"guest "), "HOST "),
        (Ok(()), "guest host HOST guest ".into())
    );
    // The host's append must not be mistaken for the guest's, even when the bytes are equal.
    assert_eq!(
        race(CallIntended, file.append(b"twin "), "twin ").1,
        "guest host HOST guest twin twin "
    );
    assert_eq!(race(CallMade, fuse::unlink(ROOT, "file"), "new"), (Ok(()), "new".into()));
    assert_eq!(
        race(CallMade, fuse::rename(ROOT, "file", ROOT, "old", 0), "newer"),
        (Ok(()), "newer".into())
    );
    assert_eq!(fs::read_to_string(backend.shared().join("old")).unwrap(), "new");
    fs::remove_file(&path).unwrap();
    let exclusive = fuse::create(ROOT, "file", O_RDWR | O_EXCL | O_TRUNC, 0o644);
    assert_eq!(race(CallIntended, exclusive, "the host's"), (Err(EEXIST), "the host's".into()));
}

fn a_rollout_repeats_no_call_that_the_host_has_undone() {
    let backend = Backend::share(1, &[]);
    let (mut mount, path) = (Mount::new(&backend.socket), backend.shared().join("job"));
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let rollouts = scope.spawn(|| {
            for _ in 0..40 {
                await_progress(&backend.control, 20);
                backend.ask(&Request::Rollout(Rollout::Restart));
            }
        });
        // The host removes each file as soon as it appears, so a repeated create would be counted twice.
        let consumer = scope.spawn(|| {
            let mut taken = 0;
            while !is_over.load(Relaxed) {
                taken += u32::from(fs::remove_file(&path).is_ok());
                std::thread::yield_now();
            }
            taken + u32::from(path.exists())
        });
        let mut made = 0;
        while !rollouts.is_finished() {
            made += u32::from(
                mount
                    .call(&fuse::create(ROOT, "job", O_RDWR | O_EXCL, 0o644))
                    .inspect(|reply| {
                        let file = Opened { node: word(reply, 0), file: word(reply, 128) };
                        mount.call_all([file.release(false), fuse::forget(file.node, 1)]);
                    })
                    .is_ok(),
            );
        }
        is_over.store(true, Relaxed);
        assert!(made > 40);
        assert_eq!(consumer.join().unwrap(), made);
    });
}

fn slow_share() -> (FuseDisk, Backend, Mount, Opened) {
    let (disk, site) = (FuseDisk::mount(), Site::default());
    symlink(disk.path.parent().unwrap(), site.shared()).unwrap();
    let backend = site.serve_share(1, &[]);
    let mut mount = Mount::new(&backend.socket);
    let file = mount.open(ROOT, "disk", O_RDWR);
    (disk, backend, mount, file)
}

fn no_call_of_a_dead_generation_lands_late() {
    let (disk, backend, mut mount, file) = slow_share();
    for kills_tender in [false, true] {
        let (before, old) =
            (backend.await_whole(), disk.stall(0, || mount.submit(&file.write(0, b"old"))));
        match kills_tender {
            true => _ = kill(before.tender_pid),
            false => _ = doom(&backend, Failpoint::BeforeCall, 0),
        }
        let probe = mount.submit(&fuse::get_attributes(ROOT));
        assert!(
            mount.tenant.try_collect(TIMEOUT / 200).is_none()
                && backend.status().generation == before.generation
        );
        disk.release();
        assert!(mount.finish(old).is_ok() && mount.finish(probe).is_ok());
        assert_eq!(backend.status().generation, before.generation + 1);
    }
}

/// A share on a real filesystem whose disk can fail. The fields are in the order of teardown.
struct FailingShare {
    backend: Backend,
    _mounted: Mounted,
    _device: LoopDevice,
    disk: FuseDisk,
}

impl FailingShare {
    fn serve(ports: usize) -> Self {
        let (disk, site) = (FuseDisk::mount(), Site::default());
        let device = LoopDevice::attach(&disk.path, 512);
        bulkhead_e2e::run(
            std::process::Command::new("mke2fs").args(["-q", "-t", "ext2"]).arg(&device.path),
        );
        let mounted = Mounted::temporary(&["-t", "ext4"], &device.path);
        symlink(&mounted.path, site.shared()).unwrap();
        Self { backend: site.serve_share(ports, &[]), _mounted: mounted, _device: device, disk }
    }
}

fn a_failed_sync_is_not_replayed_into_a_success() {
    let (disk, backend, mut mount, file) = slow_share();
    disk.medium().failing = true;
    let pending =
        between_tenders(&backend, &mut mount, Failpoint::CallNoted, &file.sync(false), || {
            disk.medium().failing = false
        });
    assert_eq!((mount.finish(pending), disk.medium().flushes), (Err(EIO), 1));

    // Now a real writeback failure, which Linux reports once to each open file description.
    let share = FailingShare::serve(1);
    let FailingShare { backend, disk, .. } = &share;
    let mut mount = Mount::new(&backend.socket);
    let file = mount.create(ROOT, "file");
    for step in [file.write(0, b"kept"), file.sync(false), file.write(0, b"lost")] {
        mount.ok(&step);
    }
    disk.medium().failing = true;
    let pending =
        between_tenders(backend, &mut mount, Failpoint::CallMade, &file.sync(false), || {
            disk.medium().failing = false
        });
    assert_eq!([mount.finish(pending), mount.call(&file.sync(false))], [Err(EIO), Ok(Vec::new())]);
}

fn no_sync_of_the_hosts_hides_a_lost_write() {
    for is_submount in [false, true] {
        let share = FailingShare::serve(1);
        let FailingShare { backend, disk, .. } = &share;
        let (failing, outer) = (backend.shared(), is_submount.then(|| Backend::share(1, &[])));
        let _mounted = outer.as_ref().map(|outer| {
            fs::create_dir(outer.shared().join("beneath")).unwrap();
            Mounted::on(&outer.shared().join("beneath"), &["--bind"], &failing)
        });
        let backend = outer.as_ref().unwrap_or(backend);
        let mut mount = Mount::new(&backend.socket);
        let directory =
            if is_submount { word(&mount.ok(&fuse::lookup(ROOT, "beneath")), 0) } else { ROOT };
        let file = mount.create(directory, "file");
        for step in [file.write(0, b"kept"), file.sync(false), file.write(0, b"lost")] {
            mount.ok(&step);
        }
        disk.medium().failing = true;
        File::open(failing.join("file")).unwrap().sync_data().unwrap_err();
        disk.medium().failing = false;
        let pending =
            between_tenders(backend, &mut mount, Failpoint::CallMade, &file.sync(false), || {});
        assert_eq!(mount.finish(pending), Err(EIO));
    }
}

fn no_tenants_sync_hides_a_lost_write_from_another() {
    let share = FailingShare::serve(2);
    let FailingShare { backend, disk, .. } = &share;
    let [mut writer, mut other] = [0, 1].map(|port| Mount::new(&backend.port(port)));
    let file = writer.create(ROOT, "file");
    let theirs = other.open(ROOT, "file", O_RDWR);
    for step in [file.write(0, b"kept"), fuse::sync_all(), file.write(0, b"lost")] {
        writer.ok(&step);
    }
    disk.medium().failing = true;
    assert_eq!(other.call(&theirs.sync(false)), Err(EIO));
    disk.medium().failing = false;

    // A host program calls `syncfs` first, and so is the first to be told of the error.
    assert!(rustix::fs::syncfs(File::open(backend.shared()).unwrap()).is_err());

    // The writer's sync gets the error, but the tender dies before it can reply.
    let pending =
        between_tenders(backend, &mut writer, Failpoint::CallMade, &file.sync(false), || {});
    assert_eq!(writer.finish(pending), Err(EIO));

    // Each tenant's next `syncfs` must still report the error, once.
    for mount in [&mut other, &mut writer] {
        let syncs = [(); 2].map(|()| mount.call(&fuse::sync_all()));
        assert_eq!(syncs, [Err(EIO), Ok(Vec::new())]);
    }
}

fn a_synchronous_append_in_doubt_is_made_durable() {
    const LINE: &[u8] = b"a line that has to reach the disk";
    let share = FailingShare::serve(1);
    let FailingShare { backend, disk, .. } = &share;
    let mut mount = Mount::new(&backend.socket);
    let first = mount.create(ROOT, "log");
    [first.write(0, b"first"), fuse::sync_all()].iter().for_each(|step| _ = mount.ok(step));
    let log = mount.open(ROOT, "log", O_WRONLY | O_APPEND | O_DSYNC);
    disk.medium().failing = true;
    let pending =
        between_tenders(backend, &mut mount, Failpoint::CallMade, &log.append(LINE), || {
            disk.medium().failing = false
        });
    mount.finish(pending).unwrap();
    assert_eq!(fs::read(backend.shared().join("log")).unwrap(), [b"first", LINE].concat());
    assert!(fs::read(&disk.path).unwrap().windows(LINE.len()).any(|bytes| bytes == LINE));
}

fn a_long_batch_is_forgotten_whole_and_once() {
    const FILES: usize = 1000;
    let backend = Backend::share(1, &[]);
    (0..FILES).for_each(|name| fs::write(backend.shared().join(name.to_string()), "").unwrap());
    let mut mount = Mount::new(&backend.socket);
    let replies =
        mount.call_all((0..2 * FILES).map(|name| fuse::lookup(ROOT, (name / 2).to_string())));
    let nodes = replies.into_iter().step_by(2).map(|reply| word(&reply.unwrap(), 0));
    let nodes = Vec::from_iter(nodes);
    let batch = fuse::forget_many(&Vec::from_iter(nodes.iter().map(|&node| [node, 1])));

    // The component crashes with some of the batch staged.
    backend.control.ask(&Request::Failpoint { at: Failpoint::AfterCall, skip: 1 }).unwrap();
    mount.ok(&batch);
    assert_eq!(backend.status().recovery_count, 1);
    assert!(
        mount
            .call_all(nodes.iter().map(|&node| fuse::get_attributes(node)))
            .iter()
            .all(Result::is_ok)
    );
    let pending = between_tenders(&backend, &mut mount, Failpoint::CountsCommitted, &batch, || {});
    mount.finish(pending).unwrap();
    await_share(&backend, "every node is forgotten", |share| share.handles == 0);
}

fn the_journal_holds_100000_files_and_then_empties() {
    const FILES: u64 = 100_000;
    let (site, memory) = (Site::default(), tempfile::tempdir_in("/dev/shm").unwrap());
    symlink(memory.path(), site.shared()).unwrap();
    (0..FILES).for_each(|size| {
        File::create(memory.path().join(size.to_string())).unwrap().set_len(size).unwrap()
    });
    let backend = site.serve_share(1, &[]);
    let mut mount = Mount::new(&backend.socket);
    let look_up = |mount: &mut Mount| {
        let replies = mount.call_all((0..FILES).map(|name| fuse::lookup(ROOT, name.to_string())));
        Vec::from_iter(replies.into_iter().map(|reply| word(&reply.unwrap(), 0)))
    };
    let nodes = look_up(&mut mount);
    [Fault::Crash, Fault::KillTender].into_iter().for_each(|fault| _ = backend.inject(fault));
    let attributes = mount.call_all(nodes.iter().map(|&node| fuse::get_attributes(node)));
    assert!(
        attributes.into_iter().map(|reply| Attributes::ending(&reply.unwrap()).size).eq(0..FILES)
    );
    assert!(look_up(&mut mount) == nodes);
    for (forgotten, lookups, left) in
        [(&nodes[..], 1, FILES), (&nodes[100..], 1, 100), (&nodes[..100], 1, 0)]
    {
        mount.call_all(forgotten.iter().map(|&node| fuse::forget(node, lookups)));
        backend.inject(Fault::KillTender);
        await_share(&backend, "the journal has shrunk", |share| share.handles == left);
    }
}

fn either_store_process_may_die_and_both_end_the_backend() {
    let mut backend = Backend::share(1, WITH_HEARTBEATS);
    let (mut mount, command) = (
        Mount::new(&backend.socket),
        format!("bulkhead\0internal\0fd-store\0{}\0", backend.control_socket.display()),
    );
    let store_processes = || {
        bulkhead_host::process::find(|proc| {
            fs::read_to_string(proc.join("cmdline")).is_ok_and(|found| found == command)
        })
    };
    let pairs = backend
        .status()
        .share
        .unwrap()
        .max_handles
        .div_ceil(backend.status().share.unwrap().max_open_files);
    let whole = || {
        eventually("each fd store has two store processes", || {
            Some(store_processes())
                .filter(|store_processes| store_processes.len() == 2 * pairs as usize)
        })
    };
    let mut kept = Vec::new();
    std::thread::scope(|scope| {
        let killer = scope.spawn(|| {
            for _ in 0..30 * pairs {
                let victim = fastrand::choice(whole()).unwrap();
                victim.kill();
                victim.ends_within(TIMEOUT);
            }
        });
        // Meanwhile, keep adding files to the fd store and removing others.
        for number in (0u32..).take_while(|_| !killer.is_finished()) {
            let file = mount.create(ROOT, "file");
            mount.ok(&file.write(0, &number.to_le_bytes()));
            mount.ok(&fuse::unlink(ROOT, "file"));
            kept.push((file, number));
            if kept.len() > 50 {
                let (old, _) = kept.swap_remove(fastrand::usize(..50));
                mount.call_all([old.release(false), fuse::forget(old.node, 1)]);
            }
        }
    });
    backend.inject(Fault::KillTender);
    kept.iter()
        .for_each(|(file, number)| assert_eq!(mount.ok(&file.read(0, 9)), number.to_le_bytes()));
    await_share(&backend, "the rest are closed", |share| share.handles == 2 * kept.len() as u64);

    let all = whole();
    all.iter().for_each(|store_process| store_process.signal(Signal::STOP));
    all.iter().for_each(|store_process| store_process.kill());
    mount.tenant.await_disconnect();
    assert!(
        backend.foreground.process.ends_within(TIMEOUT)
            && !backend.stop().success()
            && backend.log().contains("both store processes")
    );
}

fn after_total_loss_old_handles_mean_nothing() {
    let mut backend = Backend::share(1, &[]);
    let mut mount = Mount::new(&backend.socket);
    let file = mount.create(ROOT, "file");
    mount.ok(&file.lock(F_SETLK, None, F_WRLCK, WHOLE));
    backend.kill_all();
    eventually("the lock has ended", || (!is_locked(&backend.shared().join("file"))).then_some(()));
    backend.run_again();
    mount.tenant.reconnect(&backend.socket).unwrap();
    assert_eq!(mount.call(&file.write(0, b"astray")), Err(ENOTCONN));
    mount.ok(&fuse::init());
    mount.open(ROOT, "file", O_RDWR);
}
