//! Shares served by virtiofsd in a domain, whose init translates and journals the requests. They
//! are tested on a directory and on a volume.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use bulkhead_backends::control::{Fault, Request, State};
use bulkhead_e2e::backend::{Backend, Site, kill};
use bulkhead_e2e::engine::{await_spare, share_on};
use bulkhead_e2e::fuse::{self, Attributes, ENTRY_BYTES, Message, Opened, ROOT, word};
use bulkhead_e2e::mount::Mount;
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::{TIMEOUT, eventually, run};
use bulkhead_recovery::Failpoint;
use libc::*;

use crate::command_line::assert_has;
use crate::file_operations::describe;
use crate::takeover::doom;

crate::tests! {
    each_change_takes_effect_once_wherever_the_domain_dies [Root, Program("virtiofsd")],
    what_is_parked_is_hidden_and_goes_with_its_tenant [Root, Program("virtiofsd")],
    a_file_that_is_open_needs_no_permission [Root, Program("virtiofsd")],
    a_tree_larger_than_the_daemon_keeps_stays_usable [Root, Descriptors(12_000), Program("virtiofsd")],
    a_volume_keeps_what_was_completed_and_is_never_formatted_twice [Program("virtiofsd"), Program(QEMU), Program("mke2fs")],
}

fn in_process() -> Backend {
    Backend::share(1, &["--engine=virtiofsd", "--isolation", "process"])
}

/// The nodes and open files that a change operates on.
struct Scene {
    directory: u64,
    sub: u64,
    file: Opened,
    other: Opened,
}

const CHANGES: &[fn(&Scene) -> Message] = &[
    |scene| fuse::lookup(scene.directory, "file"),
    |scene| fuse::forget(scene.file.node, 1),
    |scene| fuse::open(scene.file.node, O_RDONLY),
    |scene| scene.other.release(false),
    |scene| fuse::create(scene.sub, "new", O_RDWR | O_EXCL, 0o640),
    |scene| fuse::create(scene.directory, "file", O_RDWR | O_EXCL, 0o640),
    |scene| fuse::make_directory(scene.sub, "new"),
    |scene| fuse::symlink(scene.sub, "new", "../file"),
    |scene| fuse::link(scene.file.node, scene.sub, "new"),
    |scene| fuse::unlink(scene.directory, "file"),
    |scene| fuse::remove_directory(scene.directory, "empty"),
    |scene| fuse::rename(scene.directory, "file", scene.directory, "other", 0),
    |scene| fuse::rename(scene.directory, "file", scene.directory, "other", RENAME_NOREPLACE),
    |scene| fuse::rename(scene.directory, "file", scene.directory, "sub", RENAME_EXCHANGE),
    |_| fuse::rename(ROOT, "scene", ROOT, "moved", 0),
    |scene| scene.file.append(b"more"),
    |scene| fuse::set_xattr(scene.file.node, "user.b", b"new", XATTR_CREATE),
    |scene| fuse::remove_xattr(scene.file.node, "user.a"),
];

/// Makes one change in a new directory, with an optional fault. Returns whether the failpoint was
/// reached, and a description of all that the tenant and the host see afterwards.
fn perform(
    backend: &Backend,
    mount: &mut Mount,
    change: fn(&Scene) -> Message,
    fault: Option<(Failpoint, u64)>,
) -> (bool, String) {
    let path = backend.shared().join("scene");
    mount.ok(&fuse::init());
    fs::read_dir(backend.shared())
        .unwrap()
        .for_each(|entry| fs::remove_dir_all(entry.unwrap().path()).unwrap());
    ["sub", "empty"].iter().for_each(|name| fs::create_dir_all(path.join(name)).unwrap());
    ["file", "other"].iter().for_each(|name| fs::write(path.join(name), name).unwrap());
    rustix::fs::setxattr(path.join("file"), "user.a", b"old", rustix::fs::XattrFlags::empty())
        .unwrap();
    let directory = mount.handle(&fuse::lookup(ROOT, "scene"));
    let [file, other] = ["file", "other"].map(|name| mount.open(directory, name, O_RDWR));
    let [again, sub] = ["file", "sub"].map(|name| mount.handle(&fuse::lookup(directory, name)));
    let (mut lookups, mut open) =
        (vec![file.node, again, other.node, sub, directory], vec![file, other]);

    let message = change(&Scene { directory, sub, file, other });
    fault.map(|(at, skip)| doom(backend, at, skip));
    let reply = mount.call(&message);
    let has_come = !backend.status().fault_pending;
    backend.ask(&Request::ClearFailpoint);
    let mut seen = format!("{:?}", reply.as_ref().map(Vec::len));
    match (message.opcode, reply) {
        (1 | 6 | 9 | 13 | 35, Ok(entry)) => {
            seen += &format!("{:?}", Attributes::ending(&entry[..ENTRY_BYTES]));
            lookups.insert(0, word(&entry, 0));
            open.extend(
                (message.opcode == 35)
                    .then(|| Opened { node: word(&entry, 0), file: word(&entry, ENTRY_BYTES) }),
            );
        }
        (14, Ok(opened)) => open.push(Opened { node: message.node, file: word(&opened, 0) }),
        _ => {}
    }
    // Crash the domain, so that a new virtiofsd has to find every file from the journal.
    if fault.is_none() || message.opcode == 12 || message.opcode == 45 || message.opcode == 10 {
        backend.inject(Fault::Crash);
    }
    for file in open {
        seen += &format!("{:?}", (mount.call(&file.read(0, 99)), mount.call(&file.release(false))));
    }
    // Forget one lookup at a time. Which nodes still work reveals a count that was changed twice.
    for &node in &lookups {
        seen += &format!(
            "{:?}",
            mount.call(&fuse::get_attributes(node)).map(|reply| Attributes::ending(&reply))
        );
        mount.ok(&fuse::forget(node, 1));
    }
    assert!(
        lookups.iter().all(|&node| mount.call(&fuse::get_attributes(node)) == Err(ESTALE)),
        "a count is too high"
    );
    (has_come, seen + &describe(&backend.shared()))
}

fn each_change_takes_effect_once_wherever_the_domain_dies() {
    let backend = in_process();
    let (mut mount, mut faults) = (Mount::new(&backend.socket), 0);
    for (number, &change) in CHANGES.iter().enumerate() {
        let (_, unharmed) = perform(&backend, &mut mount, change, None);
        assert!(!unharmed.contains("bulkhead-parked"), "{unharmed}");
        let points = (0..).map(|skip| (Failpoint::JournalTaken, skip));
        for fault in [(Failpoint::ReplyWritten, 0)].into_iter().chain(points) {
            let (has_come, seen) = perform(&backend, &mut mount, change, Some(fault));
            assert_eq!(seen, unharmed, "change {number} at {fault:?}");
            if !has_come {
                assert!(fault.1 > 1, "change {number} is not journalled");
                break;
            }
            faults += 1;
        }
    }
    print!("[{} changes, {faults} faults] ", CHANGES.len());
}

fn what_is_parked_is_hidden_and_goes_with_its_tenant() {
    let backend = in_process();
    let mut mount = Mount::new(&backend.socket);
    let file = mount.create(ROOT, "gone");
    mount.ok(&file.write(0, b"still here"));
    mount.ok(&fuse::unlink(ROOT, "gone"));
    kill(await_spare(&backend).component_pid);
    assert_eq!(mount.ok(&file.read(0, 99)), b"still here");
    assert_eq!(Attributes::ending(&mount.ok(&fuse::get_attributes(file.node))).links, 0);

    let on_host = || {
        Vec::from_iter(
            fs::read_dir(backend.shared())
                .unwrap()
                .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
        )
    };
    let (parking, root) = (
        on_host().remove(0),
        Opened { node: ROOT, file: mount.handle(&fuse::open(ROOT, O_DIRECTORY)) },
    );
    let listed = fuse::listing(&mount.ok(&root.list(0, 4096, false)), false);
    assert_eq!(BTreeSet::from_iter(listed.iter().map(|entry| entry.name.len())), [1, 2].into());
    assert_eq!(
        [
            mount.call(&fuse::lookup(ROOT, &parking)),
            mount.call(&fuse::remove_directory(ROOT, &parking))
        ],
        [Err(ENOENT), Err(EPERM)]
    );
    for (message, errno) in [
        (fuse::lookup(ROOT, ".."), EINVAL),
        (fuse::create(ROOT, "program", O_RDWR, 0o4755), EPERM),
        (fuse::make_node(ROOT, "device", S_IFBLK | 0o666, 0x801), EPERM),
        (fuse::get_attributes(77), ESTALE),
        (Opened { file: 77, ..file }.read(0, 1), EBADF),
    ] {
        assert_eq!(mount.call(&message), Err(errno), "{message:?}");
    }
    fs::set_permissions(backend.shared(), PermissionsExt::from_mode(0o777)).unwrap();
    mount.uid = 1234;
    mount.create(ROOT, "theirs");
    assert_eq!(backend.shared().join("theirs").metadata().unwrap().uid(), 1234);
    drop(mount);
    eventually("only the tenant's file is left", || (on_host() == ["theirs"]).then_some(()));
}

fn a_file_that_is_open_needs_no_permission() {
    let site = Site::default();
    fs::create_dir(site.shared()).unwrap();
    [site.dir.path(), &site.shared()]
        .iter()
        .for_each(|dir| std::os::unix::fs::chown(dir, Some(4321), None).unwrap());
    let backend =
        site.serve_share(1, &["--engine=virtiofsd", "--isolation", "process", "--user=4321"]);
    let mut mount = Mount::new(&backend.socket);
    let made = mount.ok(&fuse::create(ROOT, "object", O_RDWR | O_EXCL, 0o444));
    backend.inject(Fault::Crash);
    mount
        .ok(&Opened { node: word(&made, 0), file: word(&made, ENTRY_BYTES) }
            .write(0, b"as git does"));
    let file = backend.shared().join("object").metadata().unwrap();
    assert_eq!((file.len(), file.mode() & 0o777, file.uid()), (11, 0o444, 4321));
}

fn a_tree_larger_than_the_daemon_keeps_stays_usable() {
    let backend = in_process();
    let (mut mount, names) =
        (Mount::new(&backend.socket), Vec::from_iter((0..14_000).map(|number| number.to_string())));
    names.iter().for_each(|name| _ = fs::File::create(backend.shared().join(name)).unwrap());
    let look_up = |mount: &mut Mount, names: &[String]| {
        let entries = mount.call_all(names.iter().map(|name| fuse::lookup(ROOT, name)));
        Vec::from_iter(entries.into_iter().map(|entry| word(&entry.unwrap(), 0)))
    };
    let nodes = look_up(&mut mount, &names);
    let open = fs::read_dir(format!("/proc/{}/fd", await_spare(&backend).component_pid.unwrap()))
        .unwrap()
        .count();
    assert!(open < 11_000, "{open}");
    assert_eq!(look_up(&mut mount, &names[..100]), nodes[..100]);
    print!("[{:?} µs to recover] ", backend.inject(Fault::Crash).restore_micros);
    assert!(
        mount
            .call_all(nodes.iter().step_by(100).map(|&node| fuse::get_attributes(node)))
            .iter()
            .all(Result::is_ok)
    );
}

fn a_volume_keeps_what_was_completed_and_is_never_formatted_twice() {
    let mut volume = Backend::start(&[]);
    let mut share = share_on(&volume, &[]);
    let mut mount = Mount::new(&share.socket);
    let [kept, unlinked] = ["kept", "unlinked"].map(|name| mount.create(ROOT, name));
    mount.ok(&unlinked.write(0, b"no name"));
    mount.ok(&fuse::unlink(ROOT, "unlinked"));
    for round in 0..4u8 {
        let (appends, pid) = (
            Vec::from_iter((0..20).map(|_| mount.submit(&kept.append(&[round])))),
            await_spare(&share).component_pid,
        );
        mount.await_end(&appends[0]);
        match round {
            0 => _ = kill(pid),
            1 => _ = share.inject(Fault::PanicKernel),
            2 => _ = volume.inject(Fault::KillTender),
            _ => {
                volume.kill_all();
                share.await_status("it waits for its volume", |status| status.state == State::Down);
                volume.run_again();
            }
        }
        appends.into_iter().skip(1).for_each(|append| _ = mount.finish(append).unwrap());
    }
    assert_eq!(
        mount.ok(&kept.read(0, 999)),
        (0..4).flat_map(|round| [round; 20]).collect::<Vec<_>>()
    );
    // A create, a rename and an unlink that parks make some twenty writes to the journal.
    for skip in (0..20).step_by(2) {
        let tender = doom(&share, Failpoint::JournalTaken, skip);
        let file = mount.create(ROOT, "new");
        mount.ok(&file.append(b"once"));
        mount.ok(&fuse::rename(ROOT, "new", ROOT, "moved", RENAME_NOREPLACE));
        mount.ok(&fuse::unlink(ROOT, "moved"));
        assert!(tender.ends_within(TIMEOUT));
        assert_eq!(mount.ok(&file.read(0, 99)), b"once");
        [file.release(false), fuse::forget(file.node, 1)]
            .iter()
            .for_each(|message| _ = mount.ok(message));
    }
    assert_eq!(mount.ok(&unlinked.read(0, 99)), b"no name");
    drop(mount);
    assert!(share.stop().success() && volume.stop().success());
    let tool = |name: &str| Command::new(crate::needs::find_program(name).unwrap());
    run(tool("e2fsck").args(["-p", "-E", "journal_only"]).arg(&volume.image));
    run(tool("e2fsck").arg("-fn").arg(&volume.image));
    assert_eq!(run(tool("debugfs").args(["-R", "cat /files/kept"]).arg(&volume.image)).len(), 80);

    // A filesystem that has lost its superblock must be left for repair, and not formatted again.
    let mut damaged = fs::read(&volume.image).unwrap();
    damaged[..4096].fill(0);
    fs::write(&volume.image, &damaged).unwrap();
    volume.run_again();
    share.run_again();
    let status = share.await_status("it gives up", |status| status.state == State::Down);
    assert_has(&status.why_down(), "no ext4 filesystem");
    assert!(fs::read(&volume.image).unwrap() == damaged);
}
