//! The fuzz target for the window of a share, with a real directory and the real workers.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use bulkhead_abi::fs::{
    AclKind, AclMode, Answer, CacheMode, Changes, Completion, Durability, FileCall, FileOp, Handle,
    Lock, LockKind, LockMode, MAX_COUNTS, MAX_STAGED_COUNTS, Name, NameRule, NewFile, NewTime,
    Node, OP_ORDER, Order, Outcome, Owner, Payload, Prediction, ShareSettings, Time, decode,
    encode,
};
use bulkhead_abi::{Call, Command, MAX_COMMANDS_PER_REQUEST};
use bulkhead_host::ipc::{self, Fd};
use bulkhead_host::sandbox::filesystem::SandboxMode;
use nix::sched::{CloneFlags, unshare};
use rustix::net::{RecvFlags, Shutdown, shutdown};

use super::input::plausible;
use super::rig::{BUFFERS, FuzzRig, MEMORY_BYTES};
use crate::services::fs::share::{CallReport, Share};
use crate::services::fs::{SharedDirectory, grant};
use crate::shared::config::ShareConfig;
use crate::shared::state::SharedState;
use crate::tender::grant::{Answered, identify};

const LEN: u64 = 1024;
const WRITABLE: u64 = BUFFERS + 2 * LEN;
/// A path out of the share. The request's readable bytes begin with it, so an order can make a link to it.
const WAY_OUT: &[u8] = b"../outside/secret\0";
/// The names that orders use. None leads out of the target's own temporary directory, even if a check is
/// broken.
const NAMES: [&[u8]; 14] = [
    b"file",
    b"file",
    b"directory",
    b"directory",
    b"link",
    b"a",
    b"b",
    b"",
    b".",
    b"..",
    b"../outside",
    b"../outside/secret",
    b"link/secret",
    b"a\0",
];
const XATTRS: [&[u8]; 4] = [b"user.a", b"user.\0", b"trusted.a", b"security.capability"];
/// An access control list that gives the owner, the group and others every right.
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\0\0\0\0\x04\0\x07\0\0\0\0\0\x20\0\x07\0\0\0\0\0";

/// Whatever a component orders, nothing changes outside the directory or the request's writable
/// bytes, and nothing privileged is left. Returns how many calls succeeded.
///
/// Landlock and the tender's own root are left out, so that only the checks protect anything.
pub fn share(bytes: &[u8]) -> usize {
    let top = tempfile::tempdir_in("/dev/shm").unwrap();
    let [directory, outside] = ["shared", "outside"].map(|name| top.path().join(name));
    fs::create_dir_all(directory.join("directory")).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(directory.join("file"), "inside").unwrap();
    fs::write(outside.join("secret"), "secret").unwrap();
    symlink("../outside", directory.join("link")).unwrap();

    let mut input = Unstructured::new(bytes);
    let read_only = input.ratio(1, 4).unwrap_or(false);
    let guarded = || {
        let all = describe(top.path()).into_iter();
        Vec::from_iter(all.filter(|(path, _)| read_only || !path.starts_with(&directory)))
    };
    let before = guarded();
    let forbidden =
        [top.path(), &outside, &outside.join("secret")].map(|path| path.metadata().unwrap().ino());
    // Workers name descriptors relative to the working directory, so the target runs on a thread that has its
    // own working directory.
    let succeeded = std::thread::scope(|scope| {
        let attacker = scope.spawn(|| {
            unshare(CloneFlags::CLONE_FS).unwrap();
            std::env::set_current_dir("/proc/self/fd").unwrap();
            attack(&mut input, &directory, read_only, &forbidden)
        });
        attacker.join().unwrap()
    });
    assert_eq!(guarded(), before);
    for (path, _) in describe(&directory) {
        let found = path.symlink_metadata().unwrap();
        // The character device 0:0 is a whiteout.
        let is_device = found.file_type().is_block_device()
            || (found.file_type().is_char_device() && found.rdev() != 0);
        assert!(!is_device && (found.is_dir() || found.mode() & 0o6000 == 0), "{path:?}");
    }
    succeeded
}

/// Each file of a tree, with what any change to it would alter.
fn describe(path: &Path) -> Vec<(PathBuf, [i64; 4])> {
    let Ok(found) = path.symlink_metadata() else { return Vec::new() };
    let facts = [found.ctime(), found.ctime_nsec(), found.mode().into(), found.len() as i64];
    let listing = found.is_dir().then(|| fs::read_dir(path).ok()).flatten();
    let beneath = listing.into_iter().flatten().flat_map(|entry| describe(&entry.unwrap().path()));
    let mut all = Vec::from_iter(beneath.chain([(path.into(), facts)]));
    all.sort();
    all
}

fn attack(input: &mut Unstructured, directory: &Path, read_only: bool, forbidden: &[u64]) -> usize {
    let mut rig = FuzzRig::started();
    let mut requests = rig.take_request(&[(BUFFERS, LEN as u32)], Some((WRITABLE, LEN as u32)));
    let id = requests.offer(0, 7, Duration::ZERO).id;
    let command = Command {
        call: Call { op: OP_ORDER, request: id, ..Call::default() },
        ..Command::default()
    };
    rig.poke(BUFFERS, WAY_OUT);
    let mut expected = rig.peek(0, MEMORY_BYTES);

    let (mut share, fd_store) =
        open(directory, SharedState::open(rig.shared.file().clone()).unwrap());
    let request = &requests[0];
    let now = Duration::ZERO;
    share.receive(0, request, now);
    share.begin(0, 1);
    await_outcome(&mut share, &fd_store);
    let mut handles = vec![Handle::ROOT];
    let mut succeeded = 0;
    let mut obey = |input: &mut Unstructured| -> Result<()> {
        let Ok(Answered::Request { .. }) = identify(&command, &requests, MAX_COMMANDS_PER_REQUEST)
        else {
            panic!("an order was not granted");
        };
        let order = order(input, &handles)?;
        if input.ratio(1, 8)? {
            // A damaged order is checked but never carried out, since its names and lengths could be anything.
            let mut bytes = encode(&order);
            let place = input.choose_index(bytes.len())?;
            bytes[place] = input.arbitrary()?;
            let _ = decode(&bytes).map(|order| grant::check(&order, &request.chain, read_only));
        }
        if grant::check(&order, &request.chain, read_only).is_err() {
            return Ok(());
        }
        let is_call = matches!(order, Order::Call(_) | Order::LastCall(..));
        match order {
            Order::Call(call) => share.call(0, call, now),
            Order::LastCall(call, Prediction { completion, .. }) => {
                assert!(u64::from(completion.written).max(completion.reply.len() as u64) <= LEN);
                share.call(0, call, now);
            }
            Order::Begin(options) => share.begin(0, options),
            Order::AwaitLeases(millis) => {
                share.await_leases(0, Duration::from_millis(millis.into()), now)
            }
            Order::Interrupt(victim) => share.interrupt(0, requests.find(victim)),
            Order::Stage { counts, next } => share.stage(0, &counts, next),
            Order::Complete(Completion { reply, written, counts }) => {
                assert!(u64::from(written).max(reply.len() as u64) <= LEN);
                request.chain.write(0, &reply);
                share.commit(0, &counts, written);
                share.release(0, true);
                share.receive(0, request, now);
                return Ok(());
            }
        }
        let Some(Ok(answer)) = await_outcome(&mut share, &fd_store) else { return Ok(()) };
        let (nodes, file): (Vec<Node>, _) = match answer {
            Answer::Node(node) => (vec![node], None),
            Answer::Created(node, file) => (vec![node], Some(file)),
            Answer::Opened(file) => (Vec::new(), Some(file)),
            Answer::Listing(all) => (all.iter().filter_map(|listed| listed.node).collect(), None),
            _ => Default::default(),
        };
        assert!(nodes.iter().all(|node| !forbidden.contains(&node.status.inode)));
        handles.extend(nodes.iter().map(|node| node.handle).chain(file));
        succeeded += usize::from(is_call);
        Ok(())
    };
    while !input.is_empty() && obey(input).is_ok() {}

    let found = rig.peek(0, MEMORY_BYTES);
    let allowed = WRITABLE as usize..(WRITABLE + LEN) as usize;
    expected[allowed.clone()].copy_from_slice(&found[allowed]);
    assert!(found == expected, "tenant memory changed outside the grant");
    succeeded
}

/// Opens the share, writable whatever the grant says. Also returns the far ends of its fd store, which has
/// no store processes.
fn open(directory: &Path, shared: SharedState) -> (Share, Vec<Fd>) {
    let settings = ShareSettings {
        read_only: false,
        allows_privilege: false,
        cache: CacheMode::Never,
        xattrs: true,
        acls: AclMode::Auto,
        posix_locks: true,
        flocks: true,
        readdirplus: true,
        submounts: true,
        uids: Default::default(),
        gids: Default::default(),
    };
    let config = ShareConfig {
        directory: directory.into(),
        settings,
        impersonates: false,
        sandbox_mode: SandboxMode::None,
        tag: None,
        workers: Some(1),
        max_open_files: None,
        quota: None,
        is_migratable: false,
        headroom: Some(directory.into()),
    };
    let (directory, far_ends) = SharedDirectory::open(&config).unwrap();
    directory.state().unwrap().location.expect_no_answer();
    // No store process will answer. Shut their ends down, so that fetching a descriptor fails and does not
    // hang.
    far_ends.iter().flatten().for_each(|end| shutdown(end, Shutdown::Write).unwrap());
    let mut share = Share::new(&directory, &config, shared).unwrap();
    share.start_workers().unwrap();
    share.inherit();
    share.end_inheritance();
    (share, far_ends.concat())
}

/// Waits for the outcome of the one call. None if the call would wait for a lock.
fn await_outcome(share: &mut Share, fd_store: &[Fd]) -> Option<Outcome> {
    loop {
        let report = share.next_report(Duration::ZERO);
        for socket in fd_store {
            let take = || ipc::receive_bytes(socket.as_fd(), &mut [0; 256], RecvFlags::DONTWAIT);
            while take().is_ok_and(|(len, _)| len > 0) {}
        }
        match report {
            Some((_, CallReport::Finished(outcome))) => return Some(decode(&outcome).unwrap()),
            Some((_, CallReport::Waiting)) => {
                share.withdraw(|_| true);
                return None;
            }
            None => std::thread::yield_now(),
        }
    }
}

fn order(input: &mut Unstructured, handles: &[Handle]) -> Result<Order> {
    let handle = |input: &mut Unstructured| match input.int_in_range(0..=15)? {
        0 => Ok(Handle(input.choose(handles)?.0 ^ 1 << input.int_in_range(0..=63)?)),
        1..=4 => Ok(Handle::ROOT),
        _ => input.choose(handles).copied(),
    };
    let counts = |input: &mut Unstructured, most: usize| {
        let count = (handle(input)?, plausible(input, 2)? as i64);
        Ok(vec![count; *input.choose(&[0, 1, 1, most, most + 1])?])
    };
    let completion = |input: &mut Unstructured| {
        Ok(Completion {
            reply: vec![0xff; input.int_in_range(0..=LEN as usize + 64)?],
            written: plausible(input, LEN)? as u32,
            counts: counts(input, MAX_COUNTS)?,
        })
    };
    let call = |input: &mut Unstructured| {
        Ok(FileCall {
            on: handle(input)?,
            other: input.ratio(7, 8)?.then(|| handle(input)).transpose()?,
            caller: Owner { uid: 0, gid: 0 },
            umask: *input.choose(&[0, 0o77, !0o700])?,
            drops_privilege: input.arbitrary()?,
            op: op(input)?,
        })
    };
    Ok(match input.int_in_range(0..=127)? {
        0 => Order::Begin(plausible(input, 9)?),
        1 => Order::Interrupt(plausible(input, 1)?),
        8 => Order::AwaitLeases(input.arbitrary()?),
        2..=4 => Order::Stage { counts: counts(input, MAX_STAGED_COUNTS)?, next: payload(input)? },
        5..=7 => Order::Complete(completion(input)?),
        9..=16 => {
            let prediction =
                Prediction { outcome: Ok(Answer::Done), completion: completion(input)? };
            Order::LastCall(call(input)?, prediction)
        }
        _ => Order::Call(call(input)?),
    })
}

fn payload(input: &mut Unstructured) -> Result<Payload> {
    Ok(Payload { start: plausible(input, LEN / 2)? as u32, len: plausible(input, LEN)? as u32 })
}

fn op(input: &mut Unstructured) -> Result<FileOp> {
    let name = |input: &mut Unstructured| input.choose(&NAMES).map(|&name| Name::from(name));
    let xattr = |input: &mut Unstructured| input.choose(&XATTRS).map(|&name| Name::from(name));
    let acl_kind =
        |input: &mut Unstructured| input.choose(&[AclKind::Access, AclKind::Default]).copied();
    let offset = |input: &mut Unstructured| plausible(input, 2 * LEN);
    // A length is either small or too large for the kernel to try, so that no call fills the filesystem.
    let len = |input: &mut Unstructured| {
        offset(input).map(|len| if len > 2 * LEN { len | 1 << 63 } else { len })
    };
    let flags = |input: &mut Unstructured| plausible(input, 3).map(|flags| flags as u32);
    let mode =
        |input: &mut Unstructured| input.arbitrary::<u16>().map(|mode| u32::from(mode) | 0o700);
    let owner = |input: &mut Unstructured| Ok(input.arbitrary::<Option<bool>>()?.map(u64::from));
    Ok(match input.int_in_range(0..=30)? {
        0..=3 => FileOp::Lookup(name(input)?),
        4..=6 => FileOp::Open { flags: flags(input)? },
        7 | 8 => FileOp::Create {
            name: input.ratio(3, 4)?.then(|| name(input)).transpose()?,
            mode: mode(input)? & *input.choose(&[0o777, u32::MAX])?,
            flags: flags(input)?,
        },
        9 | 10 => {
            let way_out = Payload { start: 0, len: WAY_OUT.len() as u32 };
            let makings = [
                NewFile::Directory { mode: mode(input)? },
                NewFile::Special { mode: mode(input)?, device: *input.choose(&[(1, 3), (0, 0)])? },
                NewFile::Symlink(if input.ratio(3, 4)? { way_out } else { payload(input)? }),
                NewFile::Link,
            ];
            FileOp::Make(name(input)?, *input.choose(&makings)?)
        }
        11 | 12 => {
            let time = Time { seconds: offset(input)? as i64, nanos: offset(input)? as u32 };
            FileOp::Change(Changes {
                mode: input.ratio(1, 2)?.then(|| mode(input)).transpose()?,
                uid: *input.choose(&[None, None, Some(77), Some(u32::MAX)])?,
                gid: *input.choose(&[None, None, Some(77), Some(u32::MAX)])?,
                size: input.ratio(1, 3)?.then(|| offset(input)).transpose()?,
                accessed: input.ratio(1, 3)?.then_some(NewTime::Now),
                modified: input.ratio(1, 3)?.then_some(NewTime::At(time)),
            })
        }
        13 => FileOp::Remove { name: name(input)?, directory: input.arbitrary()? },
        14 => FileOp::Rename {
            name: name(input)?,
            new_name: name(input)?,
            flags: plausible(input, 4)? as u32,
        },
        15 => FileOp::List {
            from: plausible(input, 1)?,
            room: offset(input)? as u32,
            with_nodes: input.arbitrary()?,
        },
        16 => FileOp::ReadLink(payload(input)?),
        17 => FileOp::Read(offset(input)?, payload(input)?),
        18 => FileOp::Write(offset(input)?, payload(input)?),
        19 => FileOp::Append(payload(input)?),
        20 => FileOp::Allocate { mode: flags(input)?, offset: offset(input)?, len: len(input)? },
        21 => FileOp::Copy { from: offset(input)?, to: offset(input)?, len: len(input)? },
        22 => FileOp::GetXattr(xattr(input)?, payload(input)?),
        23 => FileOp::SetXattr {
            name: xattr(input)?,
            value: input.ratio(3, 4)?.then(|| payload(input)).transpose()?,
            flags: flags(input)?,
        },
        24 => FileOp::Lock {
            owner: owner(input)?,
            lock: Lock {
                kind: *input.choose(&[
                    LockKind::Shared,
                    LockKind::Exclusive,
                    LockKind::Unlocked,
                ])?,
                start: offset(input)? as i64,
                len: offset(input)? as i64,
            },
            mode: *input.choose(&[LockMode::Test, LockMode::Try, LockMode::Wait])?,
        },
        25 => FileOp::Close { owner: owner(input)? },
        26 => FileOp::Seek { from: offset(input)?, to_hole: input.arbitrary()? },
        27 => {
            let rule = NameRule { prefix: xattr(input)?, cut: input.arbitrary()? };
            FileOp::ListXattrs(vec![rule], payload(input)?)
        }
        28 => FileOp::GetAcl(acl_kind(input)?),
        29 => {
            let len = *input.choose(&[ACL.len(), ACL.len(), 5])?;
            FileOp::SetAcl(acl_kind(input)?, input.ratio(3, 4)?.then(|| ACL[..len].into()))
        }
        _ => {
            let syncs =
                [Durability::Data, Durability::File, Durability::Filesystem].map(FileOp::Sync);
            input.choose(&[&syncs[..], &[FileOp::Status, FileOp::Usage]].concat())?.clone()
        }
    })
}
