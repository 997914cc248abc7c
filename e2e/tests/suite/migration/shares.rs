//! A mount that moves to another backend with its files open.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;

use bulkhead_backends::control::Request;
use bulkhead_e2e::backend::{Backend, Site, bulkhead};
use bulkhead_e2e::fuse::{self, Attributes, ROOT};
use bulkhead_e2e::migration::{load_state, save_state};
use bulkhead_e2e::mount::Mount;
use bulkhead_e2e::seed;
use bulkhead_host::process::Process;
use bulkhead_recovery::Failpoint;
use libc::{EBADF, ESTALE, F_SETLK, F_UNLCK, F_WRLCK, O_DIRECTORY, O_RDONLY, O_RDWR};
use rustix::process::Signal;
use strum::VariantArray;
use vhost::VhostBackend;
use vhost::vhost_user::message::VhostUserProtocolFeatures;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use crate::command_line::assert_has;
use crate::takeover::{doom, is_about_messages};

crate::tests! {
    every_kind_of_handle_moves,
    a_tender_may_die_at_each_step_of_a_save_and_a_load,
    what_cannot_follow_is_named_and_the_mount_goes_on,
    a_state_that_does_not_fit_is_refused,
    a_damaged_state_reaches_nothing_outside_the_share,
    a_socket_for_the_state_may_follow_another_message_at_once,
    cloud_hypervisor_is_offered_a_state_only_on_request,
}

/// Another backend for the directory that `first` serves.
pub fn beside(first: &Backend, flags: &[&str]) -> Backend {
    let site = Site::default();
    let mut command = bulkhead();
    command.args(["backend", "fs", "--migratable", "--shared-dir"]).arg(first.shared());
    command.arg("--socket-path").arg(&site.socket).args(flags);
    site.serve_with(command)
}

fn save(mount: &mut Mount) -> vhost::Result<Vec<u8>> {
    mount.tenant.frontend.get_vring_base(0).unwrap();
    save_state(&mount.tenant.frontend)
}

fn load(mount: &mut Mount, to: &Backend, state: &[u8]) -> vhost::Result<()> {
    // The port takes a new frontend only when the last has gone.
    let _ = mount.tenant.socket.shutdown(std::net::Shutdown::Both);
    mount.tenant.move_to(&to.socket);
    load_state(&mount.tenant.frontend, state)?;
    mount.tenant.start_queue()
}

#[track_caller]
fn migrate(mount: &mut Mount, to: &Backend) {
    let state = save(mount).unwrap();
    load(mount, to, &state).unwrap();
}

fn last_error(backend: &Backend) -> String {
    backend.status().last_port_error.unwrap()
}

fn every_kind_of_handle_moves() {
    let source = Backend::share(1, &["--migratable"]);
    let destination = beside(&source, &[]);
    let mut mount = Mount::new(&source.socket);
    let directory = mount.handle(&fuse::make_directory(ROOT, b"odd \xff (deleted)"));
    let listing =
        fuse::Opened { node: directory, file: mount.handle(&fuse::open(directory, O_DIRECTORY)) };
    let [moved, linked, deleted] = ["moved", "linked", "deleted"].map(|name| {
        let file = mount.create(ROOT, name);
        mount.ok(&file.write(0, name.as_bytes()));
        file
    });
    let reply = mount.ok(&fuse::create(ROOT, "/", O_RDWR | libc::O_TMPFILE, 0o600));
    let temporary =
        fuse::Opened { node: fuse::word(&reply, 0), file: fuse::word(&reply, fuse::ENTRY_BYTES) };
    mount.ok(&temporary.write(0, b"temporary"));
    let reader = mount.open(ROOT, "deleted", O_RDONLY);
    let link = mount.handle(&fuse::symlink(ROOT, "link", "/etc"));
    mount.ok(&fuse::rename(ROOT, "moved", directory, "here", 0));
    fs::hard_link(source.shared().join("linked"), source.shared().join("other")).unwrap();
    mount.ok(&fuse::unlink(ROOT, "linked"));
    mount.ok(&fuse::unlink(ROOT, "deleted"));
    let gone = mount.handle(&fuse::make_directory(ROOT, "gone"));
    fs::remove_dir(source.shared().join("gone")).unwrap();
    // A lock that has been released is no obstacle.
    for (owner, kind) in
        [Some(1), None].into_iter().flat_map(|owner| [(owner, F_WRLCK), (owner, F_UNLCK)])
    {
        mount.ok(&moved.lock(F_SETLK, owner, kind, [0, 9]));
    }
    let many =
        mount.call_all((0..3000).map(|name| fuse::make_directory(directory, name.to_string())));
    let many = Vec::from_iter(many.into_iter().map(|reply| fuse::word(&reply.unwrap(), 0)));

    // The last move is onto the same backend, as in a restore.
    for (round, backend) in (1..).zip([&destination, &source, &source]) {
        migrate(&mut mount, backend);
        for (file, name) in
            [(moved, "moved"), (linked, "linked"), (deleted, "deleted"), (temporary, "temporary")]
        {
            mount.ok(&file.append(b"+"));
            assert_eq!(mount.ok(&file.read(0, 99)), [name, &"+".repeat(round)].concat().as_bytes());
        }
        assert_eq!(mount.ok(&reader.read(0, 99)).len(), "deleted".len() + round);
        assert_eq!(mount.call(&reader.write(0, b"x")), Err(EBADF));
        let attributes = Attributes::ending(&mount.ok(&fuse::get_attributes(deleted.node)));
        assert_eq!((attributes.links, attributes.mode), (0, libc::S_IFREG | 0o644));
        assert_eq!(mount.ok(&fuse::read_link(link)), b"/etc");
        assert!(fuse::listing(&mount.ok(&listing.list(0, 4096, false)), false).len() > 100);
        assert_eq!(mount.call(&fuse::get_attributes(gone)), Err(ESTALE));
        assert!(
            mount
                .call_all(many.iter().map(|&node| fuse::get_attributes(node)))
                .iter()
                .all(Result::is_ok)
        );
        // A name leads to the node that the tenant knows, and a new file gets a number that it has never seen.
        assert_eq!(mount.handle(&fuse::lookup(directory, "here")), moved.node);
        assert!(mount.create(ROOT, &format!("new{round}")).node >> 20 > many[2999] >> 20);
    }
    assert_eq!(fs::read(source.shared().join("other")).unwrap(), b"linked+++");
    // The count of lookups has come along: one from the create, and one from each round.
    mount.call(&fuse::forget(moved.node, 3)).unwrap();
    mount.ok(&fuse::get_attributes(moved.node));
    mount.call(&fuse::forget(moved.node, 1)).unwrap();
    assert_eq!(mount.call(&fuse::get_attributes(moved.node)), Err(ESTALE));
    destination
        .await_status("it holds nothing", |status| status.share.as_ref().unwrap().handles == 0);
}

fn a_tender_may_die_at_each_step_of_a_save_and_a_load() {
    let source = Backend::share(1, &["--migratable"]);
    let destination = beside(&source, &[]);
    let mut mount = Mount::new(&source.socket);
    let files = Vec::from_iter((0..50).map(|name| mount.create(ROOT, &name.to_string())));
    mount.ok(&fuse::unlink(ROOT, "7"));
    let mut backends = [&source, &destination];
    let mut rounds = 0;
    for &at in Failpoint::VARIANTS.iter().filter(|at| is_about_messages(at)) {
        for skip in 0..2 {
            mount.tenant.frontend.get_vring_base(0).unwrap();
            let tender = doom(backends[0], at, skip);
            let state = save_state(&mount.tenant.frontend).unwrap();
            assert!(tender.ends_within(bulkhead_e2e::TIMEOUT), "{at:?}");
            mount.tenant.move_to(&backends[1].socket);
            // The answer to the last message may still be on its way past the failpoint.
            backends[1].inject(bulkhead_backends::control::Fault::Crash);
            let tender = doom(backends[1], at, skip);
            load_state(&mount.tenant.frontend, &state).unwrap();
            assert!(tender.ends_within(bulkhead_e2e::TIMEOUT), "{at:?}");
            backends[1].ask(&Request::ClearFailpoint);
            mount.tenant.start_queue().unwrap();
            rounds += 1;
            for file in &files {
                mount.ok(&file.append(b"+"));
                assert_eq!(mount.ok(&file.read(0, 99)).len(), rounds);
            }
            backends.reverse();
        }
    }
    backends[0].await_status("nothing has leaked", |status| {
        status.share.as_ref().is_some_and(|share| (share.handles, share.open_files) == (100, 50))
    });
}

fn what_cannot_follow_is_named_and_the_mount_goes_on() {
    let backend = Backend::share(1, &["--migratable"]);
    let mut mount = Mount::new(&backend.socket);
    let refuse = |mount: &mut Mount, words: &str| {
        assert!(save(mount).is_err());
        assert_has(&last_error(&backend), words);
        mount.tenant.start_queue().unwrap();
    };
    let file = mount.create(ROOT, "database");
    for owner in [Some(1), None] {
        mount.ok(&file.lock(F_SETLK, owner, F_WRLCK, [0, 9]));
        backend.inject(bulkhead_backends::control::Fault::KillTender);
        refuse(&mut mount, "has a lock on database");
        mount.ok(&file.lock(F_SETLK, owner, F_UNLCK, [0, 9]));
    }
    fs::rename(backend.shared().join("database"), backend.path("outside")).unwrap();
    refuse(&mut mount, "cannot be found in the share");
    mount.ok(&file.write(1 << 30, b"x"));
    fs::remove_file(backend.path("outside")).unwrap();
    refuse(&mut mount, "deleted files");
    mount.ok(&file.release(false));
    migrate(&mut mount, &backend);
}

fn a_state_that_does_not_fit_is_refused() {
    let source = Backend::share(2, &["--migratable"]);
    let mut mount = Mount::new(&source.socket);
    let file = mount.create(ROOT, "file");
    let state = save(&mut mount).unwrap();
    let refuse = |mount: &mut Mount, backend: &Backend, words: &str| {
        assert!(load(mount, backend, &state).is_err());
        assert_has(&last_error(backend), words);
    };
    refuse(&mut mount, &Backend::share(1, &["--migratable"]), "another directory");
    refuse(&mut mount, &beside(&source, &["--readonly"]), "Read-only");
    source.await_status("it holds nothing", |status| status.share.as_ref().unwrap().handles == 0);
    let mut other = Mount::new(&source.port(1));
    let theirs = other.open(ROOT, "file", O_RDWR);
    refuse(&mut mount, &source, "another tenant");
    other.ok(&theirs.write(0, b"still mine"));
    drop(other);

    let [path, aside] = ["file", "aside"].map(|name| source.shared().join(name));
    fs::rename(&path, &aside).unwrap();
    refuse(&mut mount, &source, "has file open, which cannot be opened again");
    fs::write(&path, "another").unwrap();
    refuse(&mut mount, &source, "another file now");
    fs::rename(&aside, &path).unwrap();
    load(&mut mount, &source, &state).unwrap();
    assert_eq!(mount.ok(&file.read(0, 99)), b"still mine");
}

fn a_damaged_state_reaches_nothing_outside_the_share() {
    let backend = Backend::share(1, &["--migratable"]);
    let mut mount = Mount::new(&backend.socket);
    // The file has a second name outside, so only its path can tell the two apart.
    fs::create_dir(backend.shared().join("in")).unwrap();
    fs::write(backend.shared().join("in/f"), "secret").unwrap();
    fs::hard_link(backend.shared().join("in/f"), backend.path("f")).unwrap();
    symlink("..", backend.shared().join("up")).unwrap();
    let directory = mount.handle(&fuse::lookup(ROOT, "in"));
    mount.open(directory, "f", O_RDWR);
    mount.create(ROOT, "deleted");
    mount.ok(&fuse::unlink(ROOT, "deleted"));
    let state = save(&mut mount).unwrap();
    for way_out in [b"./../f", b"./up/f"] {
        let mut forged = state.clone();
        while let Some(at) = forged.windows(6).position(|path| path == b"./in/f") {
            forged[at..at + 6].copy_from_slice(way_out);
        }
        assert!(load_state(&mount.tenant.frontend, &forged).is_err());
    }
    let mut random = fastrand::Rng::with_seed(seed());
    for _ in 0..300 {
        let mut damaged = state.clone();
        let at = random.usize(..state.len());
        let len = random.usize(..10);
        damaged.splice(at..=at, std::iter::repeat_with(|| random.u8(..) | random.u8(..)).take(len));
        let _ = load_state(&mount.tenant.frontend, &damaged);
    }
    load_state(&mount.tenant.frontend, &state).unwrap();
    assert_eq!(backend.status().recovery_count, 0);
}

/// Linux shows a message's descriptors to whoever peeks at the end of the message before it.
fn a_socket_for_the_state_may_follow_another_message_at_once() {
    const SET_OWNER: u32 = 3;
    const SET_DEVICE_STATE_FD: u32 = 42;
    let backend = Backend::share(1, &["--migratable"]);
    let mut socket = UnixStream::connect(&backend.socket).unwrap();
    let mut frontend = Frontend::from_stream(socket.try_clone().unwrap(), 2);
    frontend.set_features(frontend.get_features().unwrap()).unwrap();
    frontend.set_protocol_features(VhostUserProtocolFeatures::DEVICE_STATE).unwrap();
    let tender = Process::open(backend.await_whole().tender_pid.unwrap()).unwrap();
    tender.signal(Signal::STOP);
    socket.write_all([SET_OWNER, 1, 0].as_bytes()).unwrap();
    let (_ours, theirs) = UnixStream::pair().unwrap();
    socket.send_with_fd([SET_DEVICE_STATE_FD, 1, 8, 1, 0].as_bytes(), theirs.as_raw_fd()).unwrap();
    tender.signal(Signal::CONT);
    let mut reply = [0u32; 5];
    socket.read_exact(reply.as_mut_bytes()).unwrap();
    assert_eq!(reply, [SET_DEVICE_STATE_FD, 5, 8, 0, 0]);
}

fn cloud_hypervisor_is_offered_a_state_only_on_request() {
    let needed = VhostUserProtocolFeatures::DEVICE_STATE | VhostUserProtocolFeatures::LOG_SHMFD;
    let backend = Backend::share(1, &[]);
    for begins_with_owner in [true, false] {
        let mut frontend = Frontend::connect(&backend.socket, 2).unwrap();
        if begins_with_owner {
            frontend.set_owner().unwrap();
        }
        frontend.get_features().unwrap();
        let offered = frontend.get_protocol_features().unwrap() & needed;
        assert!(if begins_with_owner { offered.is_empty() } else { offered == needed });
    }
}
